import threading

import psutil
import pytest

from glideway.common import runner
from glideway.common.runner import CommandError, Runner
from tests.support import eventually, is_gone


def test_a_failure_carries_the_exit_code_and_stderr():
    with pytest.raises(CommandError, match="sh exited with code 3: no controller") as caught:
        Runner(10).run(["sh", "-c", "echo partial; echo no controller >&2; exit 3"])
    assert caught.value.code == 3


def test_a_missing_command_says_so():
    with pytest.raises(CommandError, match="is it on the PATH"):
        Runner(10).run(["no-such-scheduler"])


@pytest.mark.parametrize("child", ["sleep 3600", "setsid sleep 3600"])
@pytest.mark.parametrize("then", ["wait", "exec >&-; wait"])
def test_a_timeout_ends_the_command_and_its_children(tmp_path, child, then):
    with pytest.raises(CommandError, match="no answer within 1 s") as caught:
        Runner(1).run(["sh", "-c", f"{child} & echo $! >{tmp_path}/pid; {then}"])
    assert caught.value.code is None
    eventually(lambda: is_gone(int((tmp_path / "pid").read_text())))


def test_a_child_that_keeps_stdout_open_is_ended_too(tmp_path):
    with pytest.raises(CommandError, match="no answer"):
        Runner(1).run(["sh", "-c", f"sleep 3600 & echo $! >{tmp_path}/pid"])
    eventually(lambda: is_gone(int((tmp_path / "pid").read_text())))


def test_stop_ends_the_running_command_and_refuses_the_next():
    commands, before = Runner(3600), psutil.Process().children()
    threading.Timer(0.2, commands.stop).start()
    for _ in range(2):
        with pytest.raises(CommandError, match="stopping"):
            commands.run(["sleep", "3600"])
    assert set(psutil.Process().children()) <= set(before)


def test_endless_output_is_refused(monkeypatch):
    monkeypatch.setattr(runner, "MAX_OUTPUT_BYTES", 1 << 20)
    with pytest.raises(CommandError, match="more than 1 MB"):
        Runner(60).run(["yes"])


def test_the_environment_is_filtered(monkeypatch):
    monkeypatch.setenv("SQUEUE_USERS", "me")
    script = ["sh", "-c", 'echo "$SQUEUE_USERS|$TZ|$LC_ALL"']
    assert Runner(10).run(script, env={"TZ": "UTC"}, unset=("SQUEUE_",)) == "|UTC|C\n"
