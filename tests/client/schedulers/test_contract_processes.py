"""The part of the contract that needs real processes, for every adapter that has commands."""

import os

import psutil
import pytest

from glideway.client import schedulers
from glideway.client.plugins import SCHEDULERS
from glideway.client.settings import ClientSettings
from glideway.common.errors import SchedulerError
from glideway.common.runner import Runner
from tests.support import eventually, write_command

WITH_COMMANDS = [name for name in SCHEDULERS.built_in if SCHEDULERS.load(name).commands]


@pytest.fixture(params=WITH_COMMANDS)
def read_with(request, tmp_path, monkeypatch):
    """Reads the queue with one script in place of each of the adapter's commands."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)

    def read(script, timeout):
        for command in SCHEDULERS.load(request.param).commands:
            write_command(tmp_path / "bin", command, script)
        settings = ClientSettings(scheduler=request.param, site="cedar", state_dir=tmp_path)
        return schedulers.create(settings, Runner(timeout)).read(None)

    return read


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_failing_command_is_an_error_with_its_own_words(read_with):
    with pytest.raises(SchedulerError, match="the master is down"):
        read_with("echo 'the master is down' >&2; exit 1", timeout=60)


def test_a_hanging_command_is_an_error_and_ends_with_its_child(read_with, tmp_path):
    children = tmp_path / "children"
    children.touch()

    def hang():
        with pytest.raises(SchedulerError, match="no answer"):
            read_with(f"sleep 3600 & echo $! >>{children}; wait", timeout=0.5)
        return children.read_text().split()

    pids = eventually(hang)  # on a busy machine, the timeout may come before the child
    eventually(lambda: all(has_ended(int(pid)) for pid in pids))
