"""A server whose history has filled a real, small file system."""

import random
import subprocess
from pathlib import Path

import pytest

from glideway.common.errors import RpcError
from tests.builders import report
from tests.server.history.test_limits import bulky
from tests.support import Server, eventually, skip_outside_ci

pytestmark = pytest.mark.sqlite


@pytest.fixture
def disk(tmp_path):
    """16 MB of memory, mounted in a namespace that ends with its one process."""
    (place := tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=16m none "$0" && echo mounted && read _'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "-rm", "sh", "-c", script, place], **pipes) as holder:
        if not holder.stdout.readline():
            skip_outside_ci("this machine allows no mount namespace")
        yield holder.pid, place


def test_it_names_the_disk_and_recovers_when_the_limit_is_lowered(disk, tmp_path, daemons):
    holder, place = disk
    (config := tmp_path / "server.toml").write_text("")
    server = Server(tmp_path / "log", "--no-auth", "--config", config, "--state-dir", place)
    server.wrapper = [
        "nsenter",
        "--target",
        str(holder),
        "--user",
        "--mount",
        "--preserve-credentials",
    ]
    daemons.append(server.start())
    server.send("cedar", report())
    eventually(Path(f"/proc/{holder}/root{place}/reserve").exists)
    chance = random.Random(1)
    for jobs in 2000, 200, 10:
        with pytest.raises(RpcError, match="disk"):
            for _ in range(1000):
                server.send("bulky", bulky(chance, jobs))
    (found,) = server.status()["problems"]
    assert (found["code"], "disk is full" in found["message"]) == ("storage", True)

    server.stop()
    config.write_text('history_limit = "4MB"')
    server.start()
    eventually(lambda: [each["code"] for each in server.status()["problems"]] == ["history_cut"])
    for _ in range(10):
        server.send("bulky", bulky(chance, 200))
    assert len(server.history("cedar")) == 1
