"""A statsd that hangs. It has a server of its own, since the world's has only a Carbon."""

import contextlib
import tempfile
from pathlib import Path

import msgspec

from glideway.client.delivery.rpc_client import call
from glideway.client.settings import ClientSettings
from tests.faults.world import Part, wait_for
from tests.server.sinks.support import Listener, report
from tests.support import free_port, is_listening

REPORTS = 6


def hung_statsd(world, site, chance):
    """The stand-in for statsd never flushes, so Carbon has only what the server gave it."""
    with contextlib.ExitStack() as stack:
        folder, port = Path(stack.enter_context(tempfile.TemporaryDirectory())), free_port()
        statsd, carbon = Listener().start(), Listener().start()
        stack.callback(statsd.stop)
        stack.callback(carbon.stop)
        server = Part(
            folder / "server",
            *("server", "--no-auth", "--state-dir", folder / "server"),
            *("--listen", f"127.0.0.1:{port}"),
            *("--statsd", str(statsd.address), "--carbon", str(carbon.address)),
        )
        stack.callback(server.kill)
        server.start()
        wait_for("the server to listen", lambda: is_listening(port))
        _strike(ClientSettings(server=f"ws://127.0.0.1:{port}/jsonrpc"), statsd, carbon, chance)
    return f"`status` said that statsd hangs, and Carbon got all {REPORTS} reports"


def _strike(client, statsd, carbon, chance):
    def send(site, idle):
        call(
            client, "report", {"site": site, "report": msgspec.to_builtins(report(idle=idle))}, dict
        )

    def error():
        return call(client, "status", {}, dict)["sinks"][0]["error"] or ""

    def arrived(number):
        return carbon.having(f".site{number}.total.jobs.idle {number} ")

    # A site each, since a site's next report would make the server repeat its last one anyway.
    before = chance.randrange(1, REPORTS)
    for number in range(before):
        send(f"site{number}", number)
    wait_for("the first gauges", lambda: statsd.lines or all(map(arrived, range(before))))
    statsd.reading.clear()
    for number in range(before, REPORTS):
        send(f"site{number}", number)
    wait_for("`status` to say that statsd hangs", lambda: "hangs" in error())
    wait_for("every report in Carbon", lambda: all(map(arrived, range(REPORTS))))
    statsd.reading.set()
    wait_for("the warning to end", lambda: not error())
