"""The route `/metrics`, for Prometheus."""

import asyncio
import gzip
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from operator import attrgetter
from typing import NamedTuple, get_args

from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.registry import Collector

from glideway.common import VERSION
from glideway.common.messages.calls import StatusQuery
from glideway.common.messages.report import Section
from glideway.common.messages.status import SiteState, Status
from glideway.server.api.http import GuardedHandler
from glideway.server.api.status import StatusMethods
from glideway.server.sites.state import state_of
from glideway.server.storage.store import SiteRecord, Store

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_NO_SITE = StatusQuery("")  # listing thousands of sites would hold up the event loop
_renderer = ThreadPoolExecutor(1, "metrics")  # one, so that scrapes cannot crowd out the loop


class MetricsHandler(GuardedHandler):
    status: StatusMethods

    async def get(self) -> None:
        self.caller.require_reader()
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
        source = self.status
        stored = await source.store.run(Store.count_stored)
        status = await source.status(self.caller, _NO_SITE)
        return chain(
            _server_families(status, stored, len(source.connections)),
            site_families(source.sites.copy(), source.sites.expected(), status.time),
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


Labels = dict[str, str]
Samples = Iterable[tuple[Labels, float]]
_MB = 1024 * 1024
_RESOURCES = [  # its field, its name here, its name for people, and the base units in one
    ("cpus", "cpus", "CPUs", 1),
    ("memory_mb", "memory_bytes", "Memory", _MB),
    ("gpus", "gpus", "GPUs", 1),
]


class _Number(NamedTuple):
    name: str
    meaning: str
    path: str  # within a section; {} stands for each of the states
    states: tuple[str, ...] = ("",)
    scale: int = 1


def family(name: str, meaning: str, samples: Samples) -> Metric:
    kind = "counter" if name.endswith("_total") else "gauge"
    metric = Metric(f"glideway_{name.removesuffix('_total')}", meaning, kind)
    for labels, value in samples:
        metric.add_sample(f"glideway_{name}", labels, value)
    return metric


def site_families(
    records: Mapping[str, SiteRecord], invited: Collection[str], now: float
) -> Iterator[Metric]:
    """`invited` sites have a token or a queue. Only a site that is online shows numbers."""
    states = dict.fromkeys(invited, "offline")
    states |= {name: state_of(record.latest, now)[0] for name, record in records.items()}
    flags = (
        ({"site": site, "state": each}, each == state)
        for site, state in states.items()
        for each in get_args(SiteState)
    )
    yield family("site_state", "1 for the state that the site is in.", flags)
    ages = (({"site": r.name}, max(0, now - r.latest.time)) for r in records.values())
    yield family("site_report_age_seconds", "Time since the site's latest report.", ages)
    online = [record for record in records.values() if states[record.name] == "online"]
    yield from _glidein_trouble(records.values(), online)
    totals = [({"site": r.name}, r.latest.total) for r in online if r.latest.total]
    partitions = [
        ({"site": record.name, "partition": name}, section)
        for record in online
        for name, section in record.latest.partitions.items()
    ]
    # Levels and scopes overlap, so each has its own names: a sum never counts a job twice.
    for level, sections in (("site", totals), ("partition", partitions)):
        for number in _numbers():
            yield family(f"{level}_{number.name}", number.meaning, _samples(number, sections))


def _glidein_trouble(
    records: Iterable[SiteRecord], online: Iterable[SiteRecord]
) -> Iterator[Metric]:
    failed = (
        ({"site": r.name}, max(each.time for each in r.failures) - r.clock_offset)
        for r in records
        if r.failures
    )
    meaning = "When a glidein last failed, or was refused."
    yield family("site_glideins_last_failure_timestamp_seconds", meaning, failed)
    meaning = "1 while failures have paused or slowed some size of this kind of glidein."
    yield family("site_glideins_backing_off", meaning, _back_offs(online))


def _back_offs(records: Iterable[SiteRecord]) -> Samples:
    for record in records:
        if supply := record.latest.supply:
            braked = {cohort.kind for cohort in supply.cohorts if cohort.allowed is not None}
            for kind in sorted(braked | {offer.kind for offer in supply.offers}):
                yield {"site": record.name, "kind": kind}, kind in braked


def _numbers() -> Iterator[_Number]:
    for scope in ("jobs", "glideins"):
        yield from _queue_numbers(scope)
    meaning = "The share of ended glideins' CPU time in which they ran jobs."
    yield _Number("glideins_useful_ratio", meaning, "glideins.useful_share")
    for field, name, words, scale in _RESOURCES:
        path = f"capacity.{field}"
        yield _Number(name, f"{words} of all nodes.", f"{path}.total", scale=scale)
        yield _Number(f"free_{name}", f"{words} free for a job now.", f"{path}.free", scale=scale)


def _queue_numbers(scope: str) -> Iterator[_Number]:
    yield _Number(scope, f"The {scope} by state.", f"{scope}.{{}}", ("running", "idle", "held"))
    meaning = f"The {scope} that have entered the queue."
    yield _Number(f"{scope}_submitted_total", meaning, f"{scope}.submitted_total")
    for figure, word in (("min", "shortest"), ("avg", "average"), ("max", "longest")):
        meaning = f"The {word} wait so far of the idle {scope}."
        yield _Number(f"{scope}_{figure}_idle_seconds", meaning, f"{scope}.{figure}_idle_time")
    for field, name, words, scale in _RESOURCES:
        meaning, path = f"{words} that the {scope} ask for.", f"{scope}.requested.{{}}.{field}"
        yield _Number(f"{scope}_requested_{name}", meaning, path, ("running", "idle"), scale)


def _samples(number: _Number, sections: Collection[tuple[Labels, Section]]) -> Samples:
    for state in number.states:
        read = attrgetter(number.path.format(state))
        for labels, section in sections:
            try:
                value = read(section)
            except AttributeError:  # a part on the way is unknown
                continue
            if value is not None:
                yield {**labels, "state": state} if state else labels, value * number.scale
