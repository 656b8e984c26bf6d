"""The worker's HTCondor settings. worker.sh adds those that depend on the node."""

from collections.abc import Mapping

from glideway.client.glidein_settings import GlideinSettings
from glideway.common.messages.glideins import Shape

# The worker keeps to its own folder, and needs only outgoing connections.
_SELF_CONTAINED = """
LOCK = $(LOCAL_DIR)/log
RUN = $(LOCAL_DIR)/log
USER_CONFIG_FILE =
SEC_TOKEN_SYSTEM_DIRECTORY = $(SEC_TOKEN_DIRECTORY)
SEC_PASSWORD_DIRECTORY = $(LOCAL_DIR)/no-keys
SEC_TOKEN_POOL_SIGNING_KEY_FILE = $(LOCAL_DIR)/no-keys/POOL
STARTD_HISTORY = $(LOCAL_DIR)/log/history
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

# One partitionable slot, which starts only jobs that would end before the worker retires.
# condor_submit makes a job with RequestOS require `regexp(RequestOS, TARGET.OS)`. The worker's OS
# repeats the job's request, so that test passes and START alone decides.
_POLICY = """
NUM_SLOTS_TYPE_1 = 1
SLOT_TYPE_1 = 100%
SLOT_TYPE_1_PARTITIONABLE = True
STARTD_DETECT_GPUS =
ENVIRONMENT_FOR_AssignedGPUs = CUDA_VISIBLE_DEVICES
ENVIRONMENT_VALUE_FOR_UnAssignedGPUs = 10000
STARTD_ATTRS = GlidewayTag GlidewaySite GlidewayId GlidewayRetireTime OS
OS = TARGET.RequestOS
START = time() + (TARGET.MaxRuntime ?: 0) < MY.GlidewayRetireTime
STARTD.DAEMON_SHUTDOWN_FAST = time() > $(GlidewayRetireTime)
"""

_ONE_OS = """
STARTD_ATTRS = $(STARTD_ATTRS) GlidewayOS
START = $(START) && ((TARGET.RequestOS ?: "") == "" || TARGET.RequestOS == MY.GlidewayOS)
"""


def lines(settings: GlideinSettings, site: str, shape: Shape, tag: str) -> list[str]:
    """Glideway's own lines of condor_config. The site's `condor_config` follows and overrides."""
    shortest_timeout = int(min(settings.idle_exit, settings.join_timeout))
    values: dict[str, object] = {
        "COLLECTOR_HOST": settings.collector,
        "UPDATE_INTERVAL": max(2, min(120, shortest_timeout // 4)),
        "NUM_CPUS": shape.cpus,
        "MAXJOBRETIREMENTTIME": shape.walltime,
        # A fallback in case worker.sh, which ends an idle worker sooner, has been killed.
        "STARTD_NOCLAIM_SHUTDOWN": int(settings.idle_exit + settings.join_timeout) + 60,
        "GlidewayTag": _string(tag),
        "GlidewaySite": _string(site),
    }
    known = {"MEMORY": shape.memory_mb, "DISK": shape.disk_mb * 1024}
    values |= {name: amount for name, amount in known.items() if amount}
    fixed = _SELF_CONTAINED + _SECURITY + _POLICY
    if shape.os:
        values["GlidewayOS"] = _string(shape.os)
        fixed += _ONE_OS
    return [line for line in fixed.split("\n") if line] + assignments(values)


def assignments(values: Mapping[str, object]) -> list[str]:
    return [f"{name} = {value}" for name, value in values.items()]


def _string(text: str) -> str:
    """Quotes text as a ClassAd string in which no macro expands.

    Backslashes become slashes, because the syntax cannot express a backslash in every position.
    """
    escaped = text.replace("\\", "/").replace('"', '\\"').replace("$", "$(DOLLAR)")
    return f'"{escaped}"'
