"""The route `/metrics`, for Prometheus."""

import asyncio
import gzip
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.registry import Collector

from glideway.common import VERSION
from glideway.common.messages.calls import StatusQuery
from glideway.common.messages.status import Status
from glideway.server.gatehouse import GuardedHandler
from glideway.server.prometheus_sites import family, site_families
from glideway.server.store import Store

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_NO_SITE = StatusQuery("")  # listing thousands of sites would hold up the event loop
_renderer = ThreadPoolExecutor(1, "metrics")  # one, so that scrapes cannot crowd out the loop


class MetricsHandler(GuardedHandler):
    async def get(self) -> None:
        self.caller.act_as_reader()
        self.caller.spend()
        families = await self._families()
        zipped = "gzip" in self.request.headers.get("Accept-Encoding", "")
        body = await asyncio.wrap_future(_renderer.submit(render, families, zipped=zipped))
        self.set_header("Content-Type", CONTENT_TYPE)
        if zipped:
            self.set_header("Content-Encoding", "gzip")
        self.write(body)

    def compute_etag(self) -> None:
        """No answer repeats, so Tornado need not hash it."""

    async def _families(self) -> Iterator[Metric]:
        """Copies what the event loop changes. The work is left to whoever iterates."""
        service = self.service
        stored = await service.store.run(_reports_stored)
        status = await service.reading.status(self.caller, _NO_SITE)
        return chain(
            _server_families(status, stored, len(service.connections)),
            site_families(dict(service.intake.records), service.expected_sites(), status.time),
        )


class _One(Collector):
    def __init__(self, metric: Metric) -> None:
        self._metric = metric

    def collect(self) -> list[Metric]:
        return [self._metric]


def render(families: Iterable[Metric], *, zipped: bool = False) -> bytes:
    """A family at a time, which keeps the memory and the garbage collector's pauses small."""
    text = b"".join(generate_latest(_One(each)) for each in families if each.samples)
    return gzip.compress(text, compresslevel=1) if zipped else text


def _server_families(status: Status, stored: int, connections: int) -> Iterator[Metric]:
    yield from ProcessCollector(registry=None).collect()
    yield family("build_info", "The server's version.", [({"version": VERSION}, 1)])
    yield family("reports_stored_total", "Reports that the server has stored.", [({}, stored)])
    yield family("connections", "Open WebSockets.", [({}, connections)])
    backlogs = [({"sink": sink.name}, sink.backlog) for sink in status.sinks]
    yield family("sink_backlog_reports", "Reports that wait for the sink.", backlogs)
    errors = [({"sink": sink.name}, sink.error is not None) for sink in status.sinks]
    yield family("sink_failing", "1 while `glideway status` shows an error for the sink.", errors)
    if demand := status.demand:
        yield family("demand_stale", "1 while demand is too old to use.", [({}, demand.too_old)])
        if demand.age is not None:
            yield family("demand_age_seconds", "Time since demand was read.", [({}, demand.age)])
        if not demand.too_old:
            idle = sum(need.count for need in demand.needs)
            yield family("demand_idle_jobs", "The pool's idle jobs.", [({}, idle)])


def _reports_stored(store: Store) -> int:
    """Unlike the log's last position, this does not fall when all reports are pruned."""
    with store.transaction() as database:
        found = database.execute("SELECT seq FROM sqlite_sequence WHERE name = 'reports'")
        return int((found.fetchone() or [0])[0])
