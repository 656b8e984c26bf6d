"""Drives the testbed's Slurm. Import `slurm_queue` to have the queue emptied after a test."""

import contextlib
import re
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from tests.support import eventually

AS_PILOT = ["runuser", "-u", "pilot", "--"]
CONFIG = Path("/etc/slurm/slurm.conf")
NODE = "CPUs=16 RealMemory=32000"
SELECT = "SelectType=select/cons_tres\nSelectTypeParameters=CR_Core_Memory"
SMALL_DATABASE = ["--innodb-log-file-size=8M", "--innodb-flush-log-at-trx-commit=0"]
SLURMDBD = """\
DbdHost=testbed
SlurmUser=root
StorageType=accounting_storage/mysql
StorageHost=localhost
StorageUser=root
LogFile=/var/log/slurmdbd.log
"""
WITH_DATABASE = """\
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
"""


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout


def sbatch(*options, script="sleep 600", as_pilot=True):
    """Submits a job, by default as `pilot`, and returns its id."""
    submit = ["sbatch", "--parsable", "--chdir=/tmp", "--output=/dev/null", f"--wrap={script}"]
    return run(*(AS_PILOT if as_pilot else []), *submit, *options).strip()


def squeue(*options):
    """The ids of the jobs and tasks that squeue itself lists."""
    return run("squeue", "--all", "--noheader", "--array", "--format=%i", *options).split()


def wait_until_running(count):
    eventually(lambda: len(squeue("--states=RUNNING")) == count, timeout=60)


def empty_queue():
    for user in ("pilot", "root"):
        run("scancel", f"--user={user}")
    eventually(lambda: not squeue(), timeout=90)


@contextlib.contextmanager
def reconfigured(extra_lines="", **changes):
    """Slurm as `configure` sets it up, and as it was afterwards."""
    with restored() as configure:
        configure(extra_lines, **changes)
        yield


@contextlib.contextmanager
def restored():
    """Yields a function that empties Slurm and configures it anew. All is undone afterwards."""
    original = CONFIG.read_text()

    def configure(extra_lines="", node=NODE, select=SELECT, gres=""):
        empty_queue()
        for name in re.findall(r"^ReservationName=(\S+)", run("scontrol", "show", "res"), re.M):
            eventually(lambda name=name: run("scontrol", "delete", f"reservation={name}") == "")
        for device in range(4):
            Path(f"/run/gpu{device}").touch()
        CONFIG.with_name("gres.conf").write_text(gres)
        CONFIG.write_text(original.replace(NODE, node).replace(SELECT, select) + extra_lines + "\n")
        before = int(time.time())
        run("scontrol", "reconfigure")
        eventually(lambda: _node_is_ready(before), timeout=60)
        # Slurm may tie new shards to their GPUs only when it reads them for the second time.
        if "Count=" in gres and "(0/" not in run("scontrol", "--details", "show", "node"):
            time.sleep(1)
            before = int(time.time())
            run("scontrol", "reconfigure")
            eventually(lambda: _node_is_ready(before), timeout=60)

    try:
        yield configure
    finally:
        configure()


@contextlib.contextmanager
def accounting_database():
    """Slurm with slurmdbd and an empty MariaDB, and as it was afterwards."""
    original = CONFIG.read_text()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as undo:

        def start(*command):
            undo.callback((daemon := subprocess.Popen(command, cwd=folder)).wait, 60)
            undo.callback(daemon.terminate)

        options = ["--no-defaults", "--user=root", f"--datadir={folder}", *SMALL_DATABASE]
        run("mariadb-install-db", *options, "--skip-test-db")
        Path("/run/mysqld").mkdir(exist_ok=True)
        start("/usr/sbin/mariadbd", *options, "--skip-networking", "--log-error=errors.log")
        eventually(lambda: _succeeds("mariadb-admin", "status"), timeout=60)
        run("mariadb-admin", "create", "slurm_acct_db")
        (settings := CONFIG.with_name("slurmdbd.conf")).touch(0o600)
        settings.write_text(SLURMDBD)
        start("/usr/sbin/slurmdbd", "-D")
        undo.callback(_restart_with, original)
        CONFIG.write_text(with_database := original + WITH_DATABASE)  # for sacctmgr
        eventually(lambda: _succeeds("sacctmgr", "show", "cluster"), timeout=60)
        _restart_with(with_database)
        eventually(lambda: "testbed" in run("sacctmgr", "show", "cluster"), timeout=60)
        yield


def _succeeds(*command):
    return subprocess.run(command, capture_output=True, timeout=120).returncode == 0


def _restart_with(config):
    empty_queue()
    CONFIG.write_text(config)
    Path("/var/spool/slurmctld/clustername").unlink(missing_ok=True)  # it has the cluster's id
    before = int(time.time())
    run("scontrol", "reconfigure")
    eventually(lambda: _node_is_ready(before), timeout=60)


def _node_is_ready(since):
    """The node is drained if it registers before it has read its new size."""
    shown = run("env", "SLURM_TIME_FORMAT=%s", "scontrol", "show", "node", "testbed")
    if "DRAIN" in shown:
        run("scontrol", "update", "node=testbed", "state=resume")
    started = re.search(r"SlurmdStartTime=(\d+)", shown)
    return "State=IDLE " in shown and started and int(started[1]) >= since


def reserve(name, *options, start="now", minutes=600, users="root"):
    """Reserves the node, or with "corecnt=N" a part of it."""
    when = [f"starttime={start}", f"duration={minutes}"]
    run(
        "scontrol",
        "create",
        f"reservation={name}",
        *when,
        "nodes=testbed",
        f"users={users}",
        *options,
    )


def allocate(*options, as_pilot=True):
    """Returns the id of a job if Slurm starts it at once, or None. The job runs no program."""
    command = [*(AS_PILOT if as_pilot else []), "salloc", "--no-shell", "--immediate", *options]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, cwd="/tmp")
    granted = re.search(r"Granted job allocation (\d+)", result.stderr)
    # salloc also says that of a job which it has given up because of a partition's limits.
    return granted[1] if granted and granted[1] in squeue("--states=RUNNING") else None


def release(job_id):
    run("scancel", job_id)
    eventually(lambda: job_id not in squeue(), timeout=60)


@pytest.fixture
def slurm_queue():
    """Slurm still lists the ended jobs of earlier tests for five minutes."""
    yield
    empty_queue()
