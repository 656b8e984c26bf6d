"""Runs an adapter as `pilot`. Import the `folder` fixture for a place that this user can write."""

import pickle
import shutil
import subprocess
import sys
import tempfile
from functools import partialmethod
from pathlib import Path

import pytest

from tests.system.htcondor import USER, as_user, condor

_SERVE = """
import pickle, sys
from glideway.client import schedulers, settings
from glideway.common import runner
adapter = schedulers.create(settings.ClientSettings(scheduler=sys.argv[1]), runner.Runner(60))
while sys.stdin.buffer.peek(1):
    method, argument = pickle.load(sys.stdin.buffer)
    try:
        answer = getattr(adapter, method)(argument)
    except Exception as error:
        answer = error
    if isinstance(answer, runner.CommandError):  # which cannot be unpickled
        answer = runner.SchedulerError(str(answer))
    pickle.dump(answer, sys.stdout.buffer)
    sys.stdout.flush()
"""


class AsPilot(subprocess.Popen):
    def __init__(self, scheduler, **env):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        super().__init__([sys.executable, "-c", _SERVE, scheduler], **pipes, **as_user(**env))

    def _call(self, method, argument):
        pickle.dump((method, argument), self.stdin)
        self.stdin.flush()
        answer = pickle.load(self.stdout)
        if isinstance(answer, Exception):
            raise answer
        return answer

    read = partialmethod(_call, "read")
    read_history = partialmethod(_call, "read_history")
    test_submit = partialmethod(_call, "test_submit")
    submit = partialmethod(_call, "submit")
    cancel_pending = partialmethod(_call, "cancel_pending")
    remove = partialmethod(_call, "remove")


def schedd_access(folder):
    """Variables with which `pilot` logs in by a token."""
    tokens = {"_CONDOR_SEC_TOKEN_DIRECTORY": str(folder / "schedd-tokens")}
    condor("mkdir", "-m700", *tokens.values(), **as_user())
    condor("condor_token_fetch", "-token", "glideway", **as_user(**tokens))
    return tokens


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as name:
        shutil.chown(name, USER)
        yield Path(name)
