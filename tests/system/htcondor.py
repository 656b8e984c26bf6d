"""The testbed's HTCondor pool. Import the `pool` fixture; it leaves no job or worker behind."""

import contextlib
import os
import pwd
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support import eventually

USER = "pilot"  # HTCondor refuses root's jobs
# A submit line that keeps a job idle for a cause that no ClassAd shows: it is over the limit.
NEVER_STARTS = "concurrency_limits = scarce:99999999"

WORKER_CONFIG = """
RELEASE_DIR = /usr
LIBEXEC = /usr/libexec/condor
LOCAL_DIR = {folder}
LOCK = $(LOCAL_DIR)/log
RUN = $(LOCAL_DIR)/log
DAEMON_LIST = MASTER STARTD
COLLECTOR_HOST = 127.0.0.1:9618
NETWORK_INTERFACE = 127.0.0.1
USE_SHARED_PORT = False
SEC_USE_FAMILY_SESSION = False
SEC_TOKEN_DIRECTORY = $(LOCAL_DIR)/tokens
SEC_CLIENT_AUTHENTICATION_METHODS = IDTOKENS
SEC_ENABLE_MATCH_PASSWORD_AUTHENTICATION = True
ALLOW_DAEMON = submit-side@matchsession condor@*
ALLOW_WRITE = submit-side@matchsession
ALLOW_NEGOTIATOR = *
STARTD_NAME = {folder.name}
MASTER_NAME = {folder.name}
NUM_CPUS = {cpus}
MEMORY = {memory_mb}
NUM_SLOTS_TYPE_1 = 1
SLOT_TYPE_1 = 100%
SLOT_TYPE_1_PARTITIONABLE = True
START = True
RUNBENCHMARKS = False
UPDATE_INTERVAL = 2
{extra}
"""


def as_user(**env):
    """Options with which `subprocess` runs a command as the user who owns the jobs."""
    user = pwd.getpwnam(USER)
    env = {**os.environ, "HOME": user.pw_dir, "USER": USER, "LOGNAME": USER, **env}
    return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": [], "env": env}


def condor(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def condor_q(*attributes, constraint="true"):
    return condor("condor_q", "-allusers", "-constraint", constraint, "-af", *attributes).split()


def empty_queue():
    """Removes every job. One whose worker was killed would stay for its lease of 40 minutes."""
    stuck = "JobUniverse == 5 && JobStatus == 3 && time() - EnteredCurrentStatus > 15"

    def is_empty():
        if condor_q("ProcId", constraint=stuck):
            subprocess.run(["condor_rm", "-forcex", "-constraint", stuck], capture_output=True)
        return not condor_q("ProcId")

    subprocess.run(["condor_rm", "-all"], capture_output=True)  # fails if there are none
    eventually(is_empty, timeout=60)


def slots():
    return condor("condor_status", "-af", "Name").split()


def drop_glidein_ads():
    """Removes the ads that killed glideins leave in the collector, which later tests would see."""
    listing = "condor_status", "-constraint", "isString(GlidewayTag)", "-af", "Name", "MyAddress"
    for name, address in map(str.split, condor(*listing).splitlines()):
        query = f'MyType = "Query"\nTargetType = "Machine"\nRequirements = Name == "{name}"\n'
        query += f'Name = "{name}"\nMyAddress = "{address}"\n'
        condor("condor_advertise", "INVALIDATE_STARTD_ADS", input=query, **as_user())
    eventually(lambda: not condor(*listing), timeout=60)


@contextlib.contextmanager
def configured(text, daemon):
    """The pool with more lines of configuration, which `daemon` reads, such as "-schedd"."""
    (config := Path("/etc/condor/config.d/99-zz-test")).write_text(f"{text}\n")
    try:
        condor("condor_reconfig", daemon)
        yield
    finally:
        config.unlink()
        condor("condor_reconfig", daemon)


class Pool:
    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="pool"))  # pytest's own is closed to the user
        shutil.chown(self.folder, USER)
        self.workers = []

    def submit(self, *lines, count=1, seconds=600, flags=()):
        """Submits `count` sleeping jobs with these extra lines, and returns their cluster's id."""
        description = [
            *("executable = /bin/sleep", f"arguments = {seconds}", "transfer_executable = false"),
            *("should_transfer_files = yes", *lines, f"queue {count}\n"),
        ]
        options = {"input": "\n".join(description), "cwd": self.folder, **as_user()}
        reply = condor("condor_submit", "-terse", *flags, errors="surrogateescape", **options)
        return reply.split(".")[0].strip()

    def wait_until_running(self, cluster, count=1):
        running = f"ClusterId == {cluster} && JobStatus == 2"
        eventually(lambda: len(condor_q("ProcId", constraint=running)) == count, timeout=90)

    def remove(self, cluster):
        """Returns when the cluster has left the queue."""
        condor("condor_rm", cluster)
        eventually(lambda: not condor_q("ProcId", constraint=f"ClusterId == {cluster}"), timeout=60)

    def start_worker(self, cpus=2, memory_mb=2000, extra=""):
        """Starts a real startd with one partitionable slot, and waits until the pool knows it."""
        folder = self.folder / f"{self.folder.name}-{len(self.workers)}"
        subfolders = [folder / name for name in ("log", "execute", "spool", "tokens")]
        condor("mkdir", "-p", *subfolders, **as_user())
        rights = ("-authz", "ADVERTISE_STARTD", "-authz", "ADVERTISE_MASTER", "-authz", "READ")
        token = folder / "tokens" / "pool"
        token.touch(0o600)
        token.write_text(condor("condor_token_create", "-identity", f"{USER}@testbed", *rights))
        shutil.chown(token, USER)
        config = folder / "config"
        config.write_text(
            WORKER_CONFIG.format(folder=folder, cpus=cpus, memory_mb=memory_mb, extra=extra)
        )
        options = as_user(CONDOR_CONFIG=str(config))
        self.workers.append(subprocess.Popen(["/usr/sbin/condor_master", "-f"], **options))
        eventually(lambda: any(folder.name in name for name in slots()), timeout=60)

    def close(self):
        try:
            empty_queue()
        finally:
            for worker in self.workers:
                worker.terminate()
            for worker in self.workers:
                worker.wait(timeout=60)
        eventually(lambda: not any(self.folder.name in name for name in slots()), timeout=60)
        shutil.rmtree(self.folder)


@pytest.fixture
def pool():
    pool = Pool()
    yield pool
    pool.close()
