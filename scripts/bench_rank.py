"""Times `rank` against a bare Tornado WebSocket echo, while reports arrive. Exits 1 on a miss.

Run it as: scripts/bench rank
"""

import argparse
import asyncio
import itertools
import random
import statistics
import time

from benchtools import call, echo_server, exchange, glideway_server, request
from tornado.websocket import websocket_connect

from glideway.client.monitoring.metrics import summarize
from glideway.client.snapshot import Job, Node, Snapshot, State
from glideway.common.messages.job_events import Finished, Start
from glideway.common.messages.report import Report, Resources

SITES = [f"site{number}" for number in range(100)]
TOOLS = [f"toolshed.example.org/repos/iuc/tool{number}/tool{number}/1.0" for number in range(5000)]
GOAL = 25
CPUS, WALLTIMES = (1, 2, 4, 8, 16), (0, 3600, 14400, 86400)
chance, numbers = random.Random(1), itertools.count()


def report(site, tools, age=0):
    now = time.time() - age
    jobs = [
        Job(
            id=str(number),
            state=chance.choice([State.IDLE, State.RUNNING]),
            partitions=("main",),
            cpus=chance.choice(CPUS),
            walltime=chance.choice(WALLTIMES),
            eligible_at=now - chance.expovariate(1 / 900),
            started_at=now - 600,
        )
        for number in range(40)
    ]
    free = Resources(chance.choice([0, 4, 64]), 10**5, 0)
    size = Resources(256, 10**6, 0)
    nodes = [Node(name="n", partitions=("main",), total=size, unused=free, usable=True)]
    total, partitions = summarize(Snapshot(time=now, jobs=jobs, nodes=nodes))
    waits = [chance.expovariate(1 / 300) for _ in range(3)]
    made = Report(id=str(next(numbers)), time=now, total=total, partitions=partitions)
    made.starts = [Start("main", chance.choice(CPUS), 0, 3600, wait, 10) for wait in waits]
    made.finished = [Finished(60, chance.lognormvariate(6, 1), tool, "main") for tool in tools]
    return {"site": site, "report": made}


def question(unique):
    """The commonest tools have run everywhere, and jobs come in 20 sizes."""
    tool = chance.choice(TOOLS[:100] if chance.random() < 0.5 else TOOLS)
    job = {"tool_id": tool, "cpus": chance.choice(CPUS), "walltime": chance.choice(WALLTIMES)}
    job["walltime"] += chance.randrange(10**5) if unique else 0
    return request("rank", {"job": job | {"memory_mb": 4096}, "candidates": SITES})


async def fill(connection):
    for minute in range(30, 0, -1):
        for site in SITES:
            await call(connection, "report", report(site, [], age=60 * minute))
    for number, site in enumerate(SITES):
        await call(connection, "report", report(site, TOOLS[:100] + TOOLS[number::20]))
    probe = {"job": {"tool_id": TOOLS[-1]}, "candidates": SITES[-1:], "dry_run": True}
    while "ran this tool" not in str(await call(connection, "rank", probe)):
        await asyncio.sleep(0.5)


async def keep_reporting(connection, messages, interval):
    for message in messages:
        await exchange(connection, message)
        await asyncio.sleep(interval)


async def measure(url, echo_url, queries, per_second, unique):
    ours, reporter, echo = [await websocket_connect(each) for each in (url, url, echo_url)]
    await fill(reporter)
    answer = await call(ours, "rank", {"candidates": SITES})
    assert len(answer["ranked"]) == len(SITES), answer["excluded"][:1]
    reports = (
        request("report", report(s, chance.sample(TOOLS, 3))) for s in itertools.cycle(SITES)
    )
    reporting = asyncio.create_task(keep_reporting(reporter, reports, 1 / per_second))
    echoes, ranks = [], []
    for _ in range(queries // 100):  # in turns, so that both meet the same machine
        questions = [question(unique) for _ in range(100)]
        echoes += [(await exchange(echo, each))[1] for each in questions]
        ranks += [(await exchange(ours, each))[1] for each in questions]
    assert not reporting.done()
    reporting.cancel()
    return echoes, ranks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queries", type=int, default=5000)
    parser.add_argument("--reports-per-second", type=float, default=10)
    parser.add_argument("--unique", action="store_true", help="no size and walltime comes twice")
    options = parser.parse_args()
    with glideway_server() as url, echo_server() as echo_url:
        work = measure(url, echo_url, options.queries, options.reports_per_second, options.unique)
        echoes, ranks = asyncio.run(work)
    floor, p99 = statistics.median(echoes), statistics.quantiles(ranks, n=100)[-1]
    for name, seconds in ("echo, median", floor), ("rank, median", statistics.median(ranks)):
        print(f"{name:<14}{seconds * 1000:7.3f} ms {seconds / floor:6.1f} times")
    print(
        f"{'rank, p99':<14}{p99 * 1000:7.3f} ms {p99 / floor:6.1f} times; the goal is under {GOAL}"
    )
    return int(p99 >= GOAL * floor)


if __name__ == "__main__":
    raise SystemExit(main())
