"""The part of bench_server.py in which thousands of sites stay connected."""

import asyncio
import contextlib
import gc
import random
import resource
import statistics
import sys
import time
from pathlib import Path

from benchtools import call
from server_pool import make_pool, with_grants_waiting
from server_rig import Listener, Reporter, Server, Statsd, full_report, verdict
from tornado.httpclient import AsyncHTTPClient, HTTPClientError
from tornado.iostream import StreamClosedError
from tornado.websocket import WebSocketError

from glideway.client.settings import ClientSettings
from glideway.common.retry import Backoff
from glideway.server.prediction.by_site import share_of
from glideway.server.prediction.predictor import Predictor
from glideway.server.storage.store import Store

INTERVAL = 60
JOIN_AT_ONCE = 500
MAX_CORES, MAX_MEGABYTES, MAX_RETURN_SECONDS = 1, 1000, 120
MAX_RANK_SECONDS, MAX_OVERVIEW_SECONDS = 0.05, 1
MAX_POSTGRES_RATIO = 1.5
_LINK_ERRORS = (OSError, HTTPClientError, StreamClosedError, WebSocketError, TypeError)


class Crowd:
    """Each site connects and pings as the client does, and reports at its own time of a minute."""

    def __init__(self, server, reporter, supplies):
        self._server, self._reporter, self._supplies = server, reporter, supplies
        self._sites, self.allocations = [], []  # each call's wait, and the pause it was told
        self.heard, self.reports = {}, 0  # when each site last connected

    async def join(self, names):
        began = time.monotonic()
        while joining := names[len(self._sites) : len(self._sites) + JOIN_AT_ONCE]:
            self._sites += [asyncio.create_task(self._site(name)) for name in joining]
            await self.wait_for(len(self._sites), began)

    async def leave(self):
        for site in self._sites:
            site.cancel()
        await asyncio.gather(*self._sites, return_exceptions=True)

    async def _site(self, name):
        backoff, phase = Backoff(first=1, longest=INTERVAL), random.uniform(0, INTERVAL)
        while True:
            with contextlib.suppress(*_LINK_ERRORS):  # TypeError: no reply, for it closed
                connection = await self._server.connect(name, ClientSettings.network_timeout)
                with contextlib.closing(connection):
                    await call(connection, "hello", {"site": name})
                    await self._report(connection, name)  # as from the spool
                    self.heard[name] = time.monotonic()
                    backoff.reset()
                    await self._keep_reporting(connection, name, phase)
            await asyncio.sleep(backoff.pause())

    async def wait_for(self, count, since):
        """The seconds until that many sites have connected and reported."""
        while time.monotonic() - since < 1.5 * MAX_RETURN_SECONDS:
            if sum(at > since for at in self.heard.values()) == count:
                break
            await asyncio.sleep(0.2)
        return time.monotonic() - since

    async def _keep_reporting(self, connection, name, phase):
        while True:
            try:
                async with asyncio.timeout((phase - time.monotonic()) % INTERVAL):
                    while await connection.read_message() is not None:  # a pushed allocation
                        pass
                    return
            except TimeoutError:
                await self._ask(connection, name)
                await self._report(connection, name)

    async def _ask(self, connection, name):
        if supply := self._supplies.get(name):
            started = time.monotonic()
            answer = await call(connection, "allocation", {"site": name, "supply": supply})
            self.allocations.append((time.monotonic() - started, answer["pause"]))
            supply.serial += any(grant["start"] for grant in answer["grants"])

    async def _report(self, connection, name):
        await self._reporter.send(connection, name, self._supplies.get(name))
        self.reports += 1


async def keep_timing(action, pause, seconds):
    while True:
        started = time.perf_counter()
        try:
            await action()
        finally:  # one that is cut off took at least this long
            seconds.append(time.perf_counter() - started)
        await asyncio.sleep(pause)


async def watch(server, names):
    """For one interval, ranks 100 sites five times a second and loads the overview every 10 s."""
    reader, ranks, pages = await server.connect("reader"), [], []

    async def rank():
        question = {"job": {"cpus": 4}, "candidates": random.sample(names, 100)}
        assert len((await call(reader, "rank", question))["ranked"]) == 100

    async def overview():
        await AsyncHTTPClient().fetch(server.request("reader", "/", "http"))

    with contextlib.closing(reader), contextlib.suppress(TimeoutError):
        async with asyncio.timeout(INTERVAL):
            await asyncio.gather(keep_timing(rank, 0.2, ranks), keep_timing(overview, 10, pages))
    return ranks, pages


def busy_report():
    """Jobs keep arriving and some have waited for hours, so its predictor uses all its room."""
    report = full_report(1)
    report.total.jobs.submitted, report.total.jobs.max_idle_time = 3, 6 * 3600
    return report


def age_predictors(server, names):
    """A minute is too short for them to fill, so each starts as after six hours of reports."""
    predictor, report, budget = Predictor(), busy_report(), share_of(len(names), 2**60)
    for ago in range(6 * 3600, 0, -INTERVAL):
        predictor.observe(time.time() - ago, report.total, report.starts, budget)
    state = predictor.dump()
    store = Store(server.folder, server.database)
    with contextlib.closing(store), store.transaction() as database:
        rows = ((name, state) for name in names)
        database.executemany("INSERT INTO predictors VALUES (?, '', ?)", rows)


async def offer_glideins(server, count):
    """Sets the demand, and returns each site's supply."""
    demand, supplies = make_pool(count, 1000)
    with contextlib.closing(await server.connect("admin")) as admin:
        await call(admin, "set_demand", {"needs": demand.needs})
    return with_grants_waiting(demand, supplies)


def judge_allocations(allocations):
    waits, limit = [wait for wait, _ in allocations], ClientSettings.network_timeout
    served = sum(not pause for _, pause in allocations) / len(allocations)
    text = (
        f"  an allocation in {statistics.median(waits):.1f} s, slowest {max(waits):.1f}"
        f" (goal: {limit}); {served:.1%} of the calls got one (goal: all)"
    )
    return verdict(text, max(waits) < limit and served == 1)


async def measure(count, *, restart=False, glideins=False, database=None, together=None):
    """Returns the cores and megabytes used, and whether the goals were met."""
    names, statsd = [f"site{number}" for number in range(count)], await Statsd().start()
    settings = 'demand_max_age = "1h"'
    with await asyncio.to_thread(Server, names, statsd, settings, database) as server:
        await asyncio.to_thread(age_predictors, server, names)
        await asyncio.to_thread(server.start)
        if together:
            await together.wait()
        supplies = await offer_glideins(server, count) if glideins else {}
        crowd = Crowd(server, Reporter(busy_report(), statsd), supplies)
        await crowd.join(names)
        if glideins:
            await asyncio.sleep(INTERVAL)  # until a round has known all sites
            crowd.allocations.clear()
        cpu, started, before = server.cpu(), time.monotonic(), crowd.reports
        ranks, pages = await watch(server, names)
        cores = (server.cpu() - cpu) / (time.monotonic() - started)
        megabytes, reports = server.process.memory_info().rss / 1e6, crowd.reports - before
        stayed = sum(at < started for at in crowd.heard.values())
        rank, page = statistics.median(ranks), statistics.median(pages)
        slow_rank = sorted(ranks)[int(0.95 * len(ranks))]
        missing = await statsd.missing()
        who = f"{count:,} sites" + " that run glideins" * glideins
        print(f"{who}{', on PostgreSQL' * bool(database)}, {reports:,} reports in {INTERVAL} s")
        met = [
            verdict(f"  {stayed:,} stayed connected", stayed == count),
            verdict(f"  {cores:.3f} cores (goal: {MAX_CORES})", cores < MAX_CORES),
            verdict(f"  {megabytes:.0f} MB (goal: {MAX_MEGABYTES})", megabytes < MAX_MEGABYTES),
            verdict(
                f"  rank {1000 * rank:.1f} ms (goal: {1000 * MAX_RANK_SECONDS:.0f}),"
                f" p95 {1000 * slow_rank:.0f} ms",
                rank < MAX_RANK_SECONDS,
            ),
            verdict(
                f"  overview {page:.2f} s (goal: {MAX_OVERVIEW_SECONDS}),"
                f" slowest {max(pages):.2f} s",
                page < MAX_OVERVIEW_SECONDS,
            ),
            verdict(f"  {statsd.arrived:,} of {statsd.expected:,} gauges arrived", missing <= 0),
        ]
        if glideins:
            met.append(judge_allocations(crowd.allocations))
        if restart:
            stopped = time.monotonic()
            await asyncio.to_thread(server.restart)
            crowd.heard.clear()
            back = await crowd.wait_for(count, stopped)
            text = f"  {len(crowd.heard):,} back {back:.0f} s after a restart"
            met.append(verdict(f"{text} (goal: {MAX_RETURN_SECONDS})", back < MAX_RETURN_SECONDS))
        await crowd.leave()
    statsd.close()
    return cores, megabytes, all(met)


async def floor_cores(count):
    with Listener().start() as floor:
        crowd = Crowd(floor, Reporter(busy_report(), Statsd()), {})
        await crowd.join([f"site{number}" for number in range(count)])
        before = floor.cpu()
        await asyncio.sleep(INTERVAL)
        cores = (floor.cpu() - before) / INTERVAL
        await crowd.leave()
    return cores


async def on_both_databases(count):
    """The sites run glideins. Both servers run at once, so that both meet the same machine."""
    sys.path.append(str(Path(__file__).parent.parent))
    from tests.postgres import Postgres

    prepare(count)
    together = asyncio.Barrier(2)
    with Postgres(durable=True) as postgres:
        print(f"PostgreSQL {postgres.query('SHOW server_version')[0][0]}")
        (sqlite, _, met), (cores, _, met_too) = await asyncio.gather(
            measure(count, glideins=True, together=together),
            measure(count, glideins=True, together=together, database=postgres.new_url()),
        )
    if not (met and met_too):
        return verdict("PostgreSQL: no ratio, since the two did not both carry the load", False)
    text = f"PostgreSQL: {cores / sqlite:.2f} times the server's CPU (goal: {MAX_POSTGRES_RATIO})"
    return verdict(text, cores <= MAX_POSTGRES_RATIO * sqlite)


def prepare(count):
    gc.set_threshold(100_000)  # our own pauses would count as the server's latency
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most < count + 100:
        raise SystemExit(f"{count:,} sites need more open files than {most:,}; raise `ulimit -Hn`")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


async def crowd(count):
    prepare(count)
    few, many = await measure(count // 10), await measure(count, restart=True)
    floor = await floor_cores(count)
    print(f"  the floor takes {floor:.3f} cores for them; ratio {many[0] / floor:.1f}")
    cpu, memory = many[0] / few[0], many[1] / few[1]
    text = f"ten times the sites: {cpu:.1f} times the CPU, {memory:.1f} times the memory (goal: 10)"
    linear = verdict(text, max(cpu, memory) <= 10)
    busy = await measure(count // 10, glideins=True)
    return all([linear, *(met for _, _, met in (few, many, busy))])
