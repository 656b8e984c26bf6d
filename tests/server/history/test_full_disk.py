"""A server on a real, small file system that fills up."""

import random
import shutil
import subprocess
from pathlib import Path

import pytest

from glideway.common.errors import RpcError
from glideway.server.storage import reserve
from tests.builders import report
from tests.faults.full_disk import fill_blocks
from tests.server.history.test_limits import bulky
from tests.support import Server, eventually, skip_outside_ci

pytestmark = pytest.mark.sqlite


@pytest.fixture
def disk(tmp_path):
    """64 MB of memory, mounted in a namespace that ends with its one process."""
    (place := tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=64m none "$0" && echo mounted && read _'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "-rm", "sh", "-c", script, place], **pipes) as holder:
        if not holder.stdout.readline():
            skip_outside_ci("this machine allows no mount namespace")
        yield holder.pid, place


@pytest.fixture
def state(disk):
    """The server's state folder, as we see it from outside the namespace."""
    holder, place = disk
    return Path(f"/proc/{holder}/root{place}")


@pytest.fixture
def server(disk, state, tmp_path, daemons):
    """A server that holds its reserve, and one report of cedar."""
    holder, place = disk
    (config := tmp_path / "server.toml").write_text("")
    server = Server(tmp_path / "log", "--no-auth", "--config", config, "--state-dir", place)
    server.wrapper = f"nsenter --target {holder} --user --mount --preserve-credentials".split()
    daemons.append(server.start())
    server.send("cedar", report())
    file = state / reserve.FILE_NAME
    eventually(lambda: file.exists() and file.stat().st_size == 16 << 20)
    return server


def takes(server, sent):
    try:
        server.send("bulky", sent)
    except RpcError:
        return False
    return True


def lower_the_limit(server, config):
    server.stop()
    config.write_text('history_limit = "4MB"')
    server.start()
    eventually(lambda: [each["code"] for each in server.status()["problems"]] == ["history_cut"])


@pytest.mark.parametrize(("free_mb", "held"), [(17, False), (31, False), (33, True)])
def test_the_reserve_leaves_sqlite_as_much_room_as_it_takes(state, free_mb, held):
    (state / "ballast").write_bytes(bytes((64 - free_mb) << 20))
    reserve.hold(state)
    assert (state / reserve.FILE_NAME).exists() == held


def test_it_names_the_disk_and_recovers_when_the_limit_is_lowered(server, tmp_path):
    chance = random.Random(1)
    for jobs in 2000, 200, 10:
        with pytest.raises(RpcError, match="disk"):
            for _ in range(1000):
                server.send("bulky", bulky(chance, jobs))
    (found,) = server.status()["problems"]
    assert (found["code"], "disk is full" in found["message"]) == ("storage", True)

    lower_the_limit(server, tmp_path / "server.toml")
    for _ in range(80):  # more than the log holds before SQLite empties it
        server.send("bulky", bulky(chance, 200))
    assert len(server.history("cedar")) == 1


def test_it_reuses_its_own_room_when_another_program_fills_the_disk(server, state, tmp_path):
    chance, config = random.Random(1), tmp_path / "server.toml"
    for each in (sent := [bulky(chance) for _ in range(15)]):
        server.send("bulky", each)
    lower_the_limit(server, config)
    eventually(lambda: server.history("bulky")[0].id in [each.id for each in sent[-6:]])
    server.stop()  # which deletes the log
    config.write_text("")
    server.start()
    for _ in range(5):
        server.send("bulky", bulky(chance, 200))
    fill_blocks(state)
    assert shutil.disk_usage(state).free == 0
    for _ in range(15):  # three times what the log has room for
        eventually(lambda: takes(server, bulky(chance, 200)))
