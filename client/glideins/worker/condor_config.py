"""The worker's HTCondor settings. worker.sh adds those that depend on the node."""

from collections.abc import Mapping

from glideway.client.glidein_settings import GlideinSettings
from glideway.client.glideins.worker.profile import STATE
from glideway.common.messages.glideins import Shape, WorkerProfile

# The worker keeps to its own folder, and needs only outgoing connections.
_SELF_CONTAINED = """
LOCK = $(LOCAL_DIR)/log
RUN = $(LOCAL_DIR)/log
USER_CONFIG_FILE =
SEC_TOKEN_SYSTEM_DIRECTORY = $(SEC_TOKEN_DIRECTORY)
SEC_PASSWORD_DIRECTORY = $(LOCAL_DIR)/no-keys
SEC_TOKEN_POOL_SIGNING_KEY_FILE = $(LOCAL_DIR)/no-keys/POOL
STARTD_HISTORY =
STARTD_PER_JOB_HISTORY_DIR = $(LOCAL_DIR)/history
BASE_CGROUP =
MOUNT_UNDER_SCRATCH =
CREATE_CORE_FILES = False
RUNBENCHMARKS = False
JOB_INHERITS_STARTER_ENVIRONMENT = True
USE_SHARED_PORT = False
CCB_ADDRESS = $(COLLECTOR_HOST)
WANT_UDP_COMMAND_SOCKET = False
"""

# The worker has no signing key, so nobody can log in to it with a token. It accepts only the
# match sessions, whose keys it has sent to the collector itself. The family session is off because
# a collector on the same host would otherwise reject the worker's updates.
_SECURITY = """
SEC_DEFAULT_AUTHENTICATION = REQUIRED
SEC_DEFAULT_ENCRYPTION = REQUIRED
SEC_DEFAULT_INTEGRITY = REQUIRED
SEC_DEFAULT_AUTHENTICATION_METHODS = IDTOKENS
SEC_CLIENT_AUTHENTICATION_METHODS = IDTOKENS
SEC_READ_AUTHENTICATION_METHODS = IDTOKENS
SEC_USE_FAMILY_SESSION = False
SEC_ENABLE_MATCH_PASSWORD_AUTHENTICATION = True
SEC_ENABLE_REMOTE_ADMINISTRATION = True
ALLOW_DAEMON = submit-side@matchsession condor@child condor@parent
ALLOW_WRITE = $(ALLOW_DAEMON)
ALLOW_READ = $(ALLOW_DAEMON)
ALLOW_NEGOTIATOR = negotiator-side@matchsession
ALLOW_ADMINISTRATOR = collector-side@matchsession
ENABLE_RUNTIME_CONFIG = False
ENABLE_PERSISTENT_CONFIG = False
"""

# One partitionable slot. Its START comes from the profile, and its GPUs from advertise.sh.
# A job gets the memory that it asks for, as `jobs_that_fit` assumes, not a multiple of 128 MB.
# condor_submit makes a job with RequestOS require `regexp(RequestOS, TARGET.OS)`. The worker's OS
# repeats the job's request, so that test passes and START alone decides.
_POLICY = """
NUM_SLOTS_TYPE_1 = 1
SLOT_TYPE_1 = 100%
SLOT_TYPE_1_PARTITIONABLE = True
MODIFY_REQUEST_EXPR_REQUESTMEMORY = quantize(RequestMemory, {1})
STARTD_DETECT_GPUS =
ENVIRONMENT_VALUE_FOR_UnAssignedGPUs = 10000
STARTD_ATTRS = GlidewayId GlidewayRetireTime GLIDEIN_ToDie PYGLIDEIN_TIME_TO_LIVE GPU_NAMES OS
GLIDEIN_ToDie = $(GlidewayRetireTime)
PYGLIDEIN_TIME_TO_LIVE = $(GlidewayRetireTime) - time()
OS = TARGET.RequestOS
STARTD.DAEMON_SHUTDOWN_FAST = time() > $(GlidewayRetireTime)
"""


def lines(settings: GlideinSettings, profile: WorkerProfile, shape: Shape, tag: str) -> list[str]:
    """Glideway's own lines of condor_config. The site's `condor_config` follows and overrides."""
    shortest_timeout = int(min(settings.idle_exit, settings.join_timeout))
    values: dict[str, object] = {
        "COLLECTOR_HOST": settings.collector,
        # The server takes a glidein for dead when its ad is 360 s old.
        "UPDATE_INTERVAL": max(2, min(120, shortest_timeout // 4)),
        "NUM_CPUS": shape.cpus,
        "MAXJOBRETIREMENTTIME": shape.walltime,
        "SHUTDOWN_GRACEFUL_TIMEOUT": shape.walltime,
        # A fallback in case worker.sh, which ends an idle worker sooner, has been killed.
        "STARTD_NOCLAIM_SHUTDOWN": int(settings.idle_exit + settings.join_timeout) + 60,
        "START": _without_macros(profile.start),
    }
    known = {"MEMORY": shape.memory_mb, "DISK": shape.disk_mb * 1024}
    values |= {name: amount for name, amount in known.items() if amount}
    fixed = [line for line in (_SELF_CONTAINED + _SECURITY + _POLICY).split("\n") if line]
    attributes = profile.attributes | {"GlidewayTag": tag, "GlidewayProfile": profile.id}
    return fixed + assignments(values) + _advertising(attributes)


def site_lines(settings: GlideinSettings) -> list[str]:
    """The site's `condor_config`. Whatever START it sets, a retiring worker takes no job."""
    own = assignments(settings.condor_config)
    if any(name.upper().rpartition(".")[2] == "START" for name in settings.condor_config):
        own.append("STARTD.START = " + " && ".join(f"({part})" for part in (*STATE, "$(START)")))
    return own


def assignments(values: Mapping[str, object]) -> list[str]:
    return [f"{name} = {value}" for name, value in values.items()]


def _advertising(attributes: Mapping[str, bool | int | float | str]) -> list[str]:
    """The lines that put attributes into the worker's ad.

    An attribute's value is a setting of the same name. The names that a site chooses get the slot's
    prefix, so that an attribute called `Log` does not move HTCondor's logs.
    """
    found = []
    for name, value in attributes.items():
        prefix = "" if name.lower().startswith(("glideway", "glidein_")) else "SLOT_TYPE_1_"
        found.append(f"{prefix}{name} = {_literal(value)}")
        found.append(f"{prefix}STARTD_ATTRS = $({prefix}STARTD_ATTRS) {name}")
    return found


def _literal(value: bool | int | float | str) -> str:
    if isinstance(value, str):
        return '"' + _without_macros(value).replace('"', '\\"') + '"'
    return str(value).lower()


def _without_macros(text: str) -> str:
    return text.replace("$", "$(DOLLAR)")
