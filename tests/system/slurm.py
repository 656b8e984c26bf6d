"""Drives the testbed's Slurm. Import `slurm_queue` to have the queue emptied after a test."""

import contextlib
import subprocess
from pathlib import Path

import pytest

from tests.support import eventually

AS_PILOT = ["runuser", "-u", "pilot", "--"]
CONFIG = Path("/etc/slurm/slurm.conf")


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
def reconfigured(extra_lines):
    """Slurm with more lines in its configuration, and an empty queue afterwards."""
    original = CONFIG.read_text()
    try:
        _configure(f"{original}{extra_lines}\n")
        yield
    finally:
        empty_queue()
        _configure(original)


def _configure(text):
    CONFIG.write_text(text)
    run("scontrol", "reconfigure")
    eventually(lambda: run("sinfo", "-h", "-p", "main", "-o", "%T") == "idle\n", timeout=60)


@pytest.fixture
def slurm_queue():
    """Slurm still lists the ended jobs of earlier tests for five minutes."""
    yield
    empty_queue()
