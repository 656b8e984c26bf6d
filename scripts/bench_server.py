"""Measures the server's CPU time against a bare Tornado handler's. Exits 1 on a miss.

Run it as: scripts/bench server [--only calls|crowd|storage|postgres]
"""

import argparse
import asyncio
import contextlib
import statistics
import time

from benchtools import request
from server_crowd import crowd, on_both_databases
from server_rig import Listener, Reporter, Server, Statsd, full_report, six_metrics, verdict

SITES = [f"site{number}" for number in range(200)]
ROUNDS = 5
WEBSOCKET_GOAL, MAX_GROWTH = 3, 1.1
PYGLIDEIN_METRICS = {
    "glideins_launched": {"Cluster": 7},
    "glideins_running": {"Cluster": 420},
    "glideins_idle": {"Cluster": 96},
    "min_idle_time": {"Cluster": 12},
    "avg_idle_time": {"Cluster": 340},
    "max_idle_time": {"Cluster": 1800},
}


async def by_websocket(reporter, listener, sites):
    """Returns what makes one call for a site."""
    connections = {site: await listener.connect(site) for site in sites}
    for connection in connections.values():
        listener.callback(connection.close)
    return lambda site: reporter.send(connections[site], site)


def by_post(statsd, listener):
    async def post(site):
        body = request("monitoring", {"uuid": site, "metrics": PYGLIDEIN_METRICS})
        head = f"POST /jsonrpc HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
        reader, writer = await asyncio.open_connection("127.0.0.1", listener.port)
        with contextlib.closing(writer):
            writer.write(f"{head}Connection: close\r\n\r\n".encode() + body)
            if b'"result"' not in (reply := await reader.read()):
                raise SystemExit(f"monitoring failed: {reply}")
        statsd.expected += len(PYGLIDEIN_METRICS)

    return post


async def cost(listener, send, sites, calls, statsd):
    """The CPU seconds of one call, with each site calling again as soon as it has its answer."""

    async def repeat(site):
        for _ in range(calls // len(sites)):
            await send(site)

    before = listener.cpu()
    await asyncio.gather(*map(repeat, sites))
    if isinstance(listener, Server) and (missing := await statsd.missing()):
        raise SystemExit(f"{missing} gauges did not reach statsd")
    return (listener.cpu() - before) / calls


async def compare(title, report, sites, calls, goal=None):
    """Without a report, the call is pyglidein's. The floor always gets six metrics."""
    statsd, unused = await Statsd().start(), Statsd()
    with Listener().start() as floor, Server(sites, statsd).start() as server:
        if report:
            to_floor = await by_websocket(Reporter(six_metrics(), unused), floor, sites)
            to_server = await by_websocket(Reporter(report, statsd), server, sites)
        else:
            to_floor, to_server = by_post(unused, floor), by_post(statsd, server)
        await cost(server, to_server, sites, len(sites), statsd)  # its start is no call's cost
        floors, ours = [], []
        for _ in range(ROUNDS):  # in turns, so that both meet the same machine
            floors.append(
                await cost(floor, to_floor, sites, 3 * calls if report else calls, unused)
            )
            ours.append(await cost(server, to_server, sites, calls, statsd))
        size = server.bytes_on_disk("server.db") / (ROUNDS * calls)
    ratio = statistics.median(a / b for a, b in zip(ours, floors, strict=True))
    text = (
        f"{title}, {len(sites)} at once: {1e6 * statistics.median(ours):.0f} µs,"
        f" floor {1e6 * statistics.median(floors):.0f} µs, ratio {ratio:.2f}"
        f" (goal: {goal or 'none'}); {size / 1000:.1f} kB on disk"
    )
    return verdict(text, not goal or ratio <= goal)


async def calls():
    met = [
        await compare("six metrics", six_metrics(), SITES, 2000, WEBSOCKET_GOAL),
        await compare("six metrics", six_metrics(), SITES[:1], 300),
        await compare("one partition", full_report(1), SITES, 1000),
        await compare("ten partitions", full_report(10), SITES, 400),
        await compare("pyglidein's POST", None, SITES, 1000),
        await compare("pyglidein's POST", None, SITES[:1], 300),
    ]
    return all(met)


async def growth(setting):
    """Sends 100 reports a second. Either limit is reached in the first half of the run."""
    sites, statsd, sizes = SITES[:20], await Statsd().start(), []
    with Server(sites, statsd, setting).start() as server:
        send = await by_websocket(Reporter(full_report(1), statsd), server, sites)
        started = time.monotonic()
        for step in range(1, 151):
            await asyncio.gather(*map(send, sites))
            await asyncio.sleep(started + step / 5 - time.monotonic())
            sizes.append(server.bytes_on_disk() / 1e6)
    half, whole = sizes[len(sizes) // 2], sizes[-1]
    text = f"{setting}: {half:.1f} MB after 1,500 reports, {whole:.1f} MB after 3,000"
    return verdict(f"{text} (goal: {MAX_GROWTH} times)", whole <= MAX_GROWTH * half)


async def storage():
    return all([await growth('retention = "8s"'), await growth('history_limit = "4MB"')])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["calls", "crowd", "storage", "postgres"])
    parser.add_argument("--sites", type=int, default=10_000, help="in the crowd; at least 1000")
    flags = parser.parse_args()
    if flags.sites < 1000:
        parser.error("--sites must be at least 1000")
    parts = {
        "calls": calls,
        "crowd": lambda: crowd(flags.sites),
        "storage": storage,
        "postgres": lambda: on_both_databases(flags.sites // 10),
    }
    met = [asyncio.run(part()) for name, part in parts.items() if flags.only in (None, name)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    raise SystemExit(main())
