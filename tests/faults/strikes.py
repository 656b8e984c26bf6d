"""The faults. Each returns the sign that it struck, or fails for want of one."""

import contextlib
import json
import resource
import signal
import socket

import psutil

from tests.faults.evidence import acknowledged, await_reports
from tests.faults.hung_statsd import hung_statsd
from tests.faults.world import wait_for


def _logged(part, words, since):
    wait_for(f"`{words}` in a log", lambda: any(words in line for line in part.log[since:]))


def _kill(part):
    part.kill()
    assert part.process.returncode == -signal.SIGKILL, "it had ended by itself"


def kill_server(world, site, chance):
    since = len(site.log)
    _kill(world.server)
    _logged(site, "wait in the spool", since)
    world.start_server()
    return f"signal 9, and {site.name} spooled"


def kill_client(world, site, chance):
    _kill(site)
    site.start()
    return f"signal 9 ended {site.name}"


def kill_dispatcher(world, site, chance):
    def dispatchers():
        ours = ["glideway.client.schedulers.local.dispatcher", str(site.queue.folder)]
        everyone = psutil.process_iter(["cmdline"])
        return {each for each in everyone if (each.info["cmdline"] or [])[2:4] == ours}

    victim = wait_for("a dispatcher", dispatchers).pop()
    victim.kill()
    wait_for("another dispatcher", lambda: dispatchers() - {victim})
    return f"{site.name} started another"


def cut_link(world, site, chance):
    def repeats():
        return sum(bool(each.receipt.get("duplicate")) for each in acknowledged(site))

    before = repeats()
    site.relay.swallow_reply_with = b'"duplicate"'
    wait_for("a repeated report", lambda: repeats() > before)
    return f"{site.name} missed a receipt, and repeated the report"


def half_open_link(world, site, chance):
    since = len(site.log)
    site.relay.dead_through = float("inf")
    _logged(site, "cannot reach", since)
    site.relay.dead_through = len(site.relay.openings)
    return f"{site.name} gave the link up"


def _fill_disk(part):
    """No file of that process can be written to."""
    since, pid = len(part.log), part.process.pid
    limits = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, limits[1]))
    _logged(part, "check its disk", since)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, limits)
    return f"{part.folder.name} logged failed writes"


def full_server_disk(world, site, chance):
    return _fill_disk(world.server)


def full_client_disk(world, site, chance):
    return _fill_disk(site)


def _jump(world, part, site, offset):
    def shows(seconds):
        shown = world.call("status", site=site.name)["sites"][0]["clock_offset"]
        return abs(abs(shown) - seconds) < 30

    part.set_clock(offset)
    wait_for("the offset in `status`", lambda: shows(abs(offset)))
    await_reports(site)
    part.set_clock(0)
    wait_for("the offset to go", lambda: shows(0))
    return f"`status` showed the {offset:+} s of {part.folder.name}"


def client_clock_jump(world, site, chance):
    return _jump(world, site, site, chance.choice([-1, 1]) * chance.randrange(100, 7200))


def server_clock_jump(world, site, chance):
    return _jump(world, world.server, site, chance.choice([-1, 1]) * chance.randrange(100, 7200))


def stalled_sink(world, site, chance):
    world.carbon.stalled = True
    wait_for("a write to Carbon", lambda: world.carbon.held)
    await_reports(*world.sites, count=3)
    since, world.carbon.stalled = len(world.server.log), False
    _logged(world.server, "takes reports again", since)
    return "reports were acknowledged while Carbon read nothing"


def deaf_peer(world, site, chance):
    """Its calls have long ids, which the answers repeat."""
    call = json.dumps({"jsonrpc": "2.0", "method": "hello", "id": "x" * 500_000}).encode()
    frame = b"\x81\xff" + len(call).to_bytes(8) + bytes(4) + call
    with socket.create_connection(("127.0.0.1", world.port), timeout=60) as peer:
        peer.sendall(
            b"GET /jsonrpc HTTP/1.1\r\nHost: 127.0.0.1\r\nUpgrade: websocket\r\n"
            b"Connection: Upgrade\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: a2V5\r\n\r\n"
        )
        assert b" 101 " in peer.recv(4096)
        peer.settimeout(1)
        with contextlib.suppress(TimeoutError):
            for _ in range(400):
                peer.sendall(frame)
            raise AssertionError("the server took 200 MB from a peer that reads nothing")
        await_reports(*world.sites)
    return "the server stopped reading from it, and served the sites"


def hung_scheduler(world, site, chance):
    before = len(acknowledged(site))

    def said_so():
        return any("locked" in (e.report.get("error") or "") for e in acknowledged(site)[before:])

    with site.queue_database() as database:
        database.execute("BEGIN IMMEDIATE")
        wait_for("a report of the hung queue", said_so)
    return f"{site.name} reported an unreadable queue"


FAULTS = [
    kill_server,
    kill_client,
    kill_dispatcher,
    cut_link,
    half_open_link,
    full_server_disk,
    full_client_disk,
    client_clock_jump,
    server_clock_jump,
    stalled_sink,
    hung_statsd,
    deaf_peer,
    hung_scheduler,
]
