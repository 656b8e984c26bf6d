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
from prometheus_client.samples import Sample

from glideway.common import VERSION
from glideway.common.messages.problems import Problem
from glideway.common.messages.report import Section
from glideway.common.messages.status import SiteState, Status
from glideway.server.api.http import GuardedHandler
from glideway.server.api.methods.status import StatusMethods
from glideway.server.problems.codes import OF_SERVER, known_code
from glideway.server.sinks.budgets import budget_metrics
from glideway.server.sinks.demand import DemandMetrics
from glideway.server.sinks.usage import METRICS
from glideway.server.sites.state import state_of
from glideway.server.storage.store import SiteRecord, Store
from glideway.server.usage.totals import Totals

Labels = dict[str, str]
Samples = Iterable[tuple[Labels, float]]

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_MB = 1024 * 1024
# Each resource's field in a report, its name in a metric and in help text, and its factor to
# Prometheus's base unit.
_RESOURCES = [
    ("cpus", "cpus", "CPUs", 1),
    ("memory_mb", "memory_bytes", "Memory", _MB),
    ("gpus", "gpus", "GPUs", 1),
]
# Each field of DemandMetrics, its name in a metric, and its help text.
_DEMAND = [
    ("idle_jobs", "idle_jobs", "The pool's idle jobs."),
    ("idle_cpus", "idle_cpus", "CPUs that the pool's idle jobs ask for."),
    ("idle_gpus", "idle_gpus", "GPUs that the pool's idle jobs ask for."),
    ("max_idle_time", "max_idle_seconds", "The longest wait so far of the pool's idle jobs."),
    ("unservable_jobs", "unservable_jobs", "Idle jobs that no site's glideins can run."),
    ("free_cpus", "free_cpus", "CPUs of the pool's free slots."),
    ("free_gpus", "free_gpus", "GPUs of the pool's free slots."),
]
_STATES = ("running", "idle", "held")
_HOUR = 3600  # Prometheus's base unit of time is the second
# Each number of a budget, its name in a metric, its help text, and its factor to the base unit.
_BUDGET = [
    ("total", "seconds", "The budget, in core-seconds or GPU-seconds.", _HOUR),
    ("spent", "spent_seconds", "What is spent of the budget.", _HOUR),
    ("reserved", "reserved_seconds", "What waiting and running glideins may still use.", _HOUR),
    ("left", "left_seconds", "What is neither spent nor reserved.", _HOUR),
    ("runs_out", "runs_out_timestamp_seconds", "When it runs out, at the recent rate.", 1),
]
_renderer = ThreadPoolExecutor(1, "metrics")  # one thread, so scrapes cannot starve the loop


class MetricsHandler(GuardedHandler):
    """`/metrics`: the numbers of the server and of all sites, for a reader's token."""

    status: StatusMethods
    usage: Totals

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
        """Sends no ETag. No reply repeats, so hashing it would be wasted work."""

    async def _families(self) -> Iterator[Metric]:
        """Returns a lazy iterator over a copy of the state, for the rendering thread to run."""
        source = self.status
        stored = await source.store.run(Store.count_stored)
        status, demand = await source.of_server()
        return chain(
            _server_families(status, stored, len(source.connections)),
            _demand_families(demand),
            problem_families(status.problems, source.problems.of_all(status.time)),
            site_families(source.sites.copy(), source.sites.expected(), status.time),
            usage_families(self.usage, status.time),
        )


class _OneFamily(Collector):
    def __init__(self, metric: Metric) -> None:
        self._metric = metric

    def collect(self) -> list[Metric]:
        return [self._metric]


def render(families: Iterable[Metric], *, zipped: bool = False) -> bytes:
    """Returns the metrics in Prometheus's text format.

    It renders one family at a time, which keeps memory use and garbage collection pauses small.
    """
    text = b"".join(generate_latest(_OneFamily(each)) for each in families if each.samples)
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


def _demand_families(demand: DemandMetrics | None) -> Iterator[Metric]:
    for field, name, meaning in _DEMAND if demand else ():
        if (value := getattr(demand, field)) is not None:
            yield family(f"demand_{name}", meaning, [({}, value)])


def problem_families(
    of_server: Iterable[Problem], of_sites: Iterable[tuple[str, list[Problem]]]
) -> Iterator[Metric]:
    """Yields the problems by code. A site has series only for those that it has."""
    present = {each.code for each in of_server}
    flags = [({"code": str(code)}, code in present) for code in OF_SERVER]
    yield family("server_problem", "1 while the server has a problem of this code.", flags)
    found = (
        ({"site": site, "code": code}, 1)
        for site, problems in of_sites
        for code in sorted({known_code(each) for each in problems})
    )
    yield family("site_problem", "1 while the site has a problem of this code.", found)


class _SectionMetric(NamedTuple):
    """A metric that is read from a report's section, for each site and each partition."""

    name: str
    meaning: str
    path: str  # within a section; {} stands for each of the states
    states: tuple[str, ...] = ("",)
    scale: int = 1


def family(name: str, meaning: str, samples: Samples) -> Metric:
    """Returns the metric `glideway_<name>`: a counter if it ends in `_total`, else a gauge."""
    kind = "counter" if name.endswith("_total") else "gauge"
    metric = Metric(f"glideway_{name.removesuffix('_total')}", meaning, kind)
    full_name = f"glideway_{name}"
    metric.samples = [Sample(full_name, labels, value) for labels, value in samples]
    return metric


def site_families(
    records: Mapping[str, SiteRecord], expected: Collection[str], now: float
) -> Iterator[Metric]:
    """Yields the sites' metrics. Only a site that is online shows the numbers of its queue.

    `expected` are the sites that have a token or a queue. Until they report, they are offline.
    """
    states = dict.fromkeys(expected, "offline")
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
    yield from _glidein_failures(records.values(), online)
    yield from _budget_families(records.values())
    totals = [({"site": r.name}, r.latest.total) for r in online if r.latest.total]
    partitions = [
        ({"site": record.name, "partition": name}, section)
        for record in online
        for name, section in record.latest.partitions.items()
    ]
    # A site includes its partitions, and its jobs include its glideins. Each of these has metric
    # names of its own, so that a sum over one metric never counts a job twice.
    for level, sections in (("site", totals), ("partition", partitions)):
        by_state = {"": sections}  # the metrics share these labels, which saves much time
        for state in _STATES:
            by_state[state] = [({**labels, "state": state}, each) for labels, each in sections]
        for number in _section_metrics():
            yield family(f"{level}_{number.name}", number.meaning, _samples(number, by_state))


def usage_families(totals: Totals, now: float) -> Iterator[Metric]:
    """Yields the glideins' time so far. These are gauges, since a correction can lower them."""
    sites = {site: totals.of_site(site, now) for site in totals.sites()}
    for field, meaning in METRICS.items():
        name, read = field.replace("_hours", "_seconds"), attrgetter(field)
        of_sites = (({"site": site}, sum(map(read, rows)) * _HOUR) for site, rows in sites.items())
        yield family(f"site_{name}", meaning, of_sites)
        of_kinds = (
            ({"site": site, "kind": row.kind or ""}, read(row) * _HOUR)
            for site, rows in sites.items()
            for row in rows
        )
        yield family(f"kind_{name}", meaning, of_kinds)


def _budget_families(records: Iterable[SiteRecord]) -> Iterator[Metric]:
    """Yields the last known budgets. A kind's is within its site's, so it has names of its own."""
    levels: dict[str, list[tuple[Labels, dict[str, float]]]] = {"site": [], "kind": []}
    for record in records:
        for (kind, unit), numbers in budget_metrics(record.latest.budgets).items():
            labels = {"site": record.name, "resource": unit.removesuffix("_hours")}
            if kind is None:
                levels["site"].append((labels, numbers))
            else:
                levels["kind"].append(({**labels, "kind": kind}, numbers))
    for level, budgets in levels.items():
        for field, name, meaning, scale in _BUDGET:
            samples = ((labels, each[field] * scale) for labels, each in budgets if field in each)
            yield family(f"{level}_budget_{name}", meaning, samples)


def _glidein_failures(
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
            backing_off = {cohort.kind for cohort in supply.cohorts if cohort.allowed is not None}
            for kind in sorted(backing_off | {offer.kind for offer in supply.offers}):
                yield {"site": record.name, "kind": kind}, kind in backing_off


def _section_metrics() -> Iterator[_SectionMetric]:
    for scope in ("jobs", "glideins"):
        yield from _queue_metrics(scope)
    meaning = "The share of ended glideins' CPU time in which they ran jobs."
    yield _SectionMetric("glideins_useful_ratio", meaning, "glideins.useful_share")
    for field, name, words, scale in _RESOURCES:
        path = f"capacity.{field}"
        yield _SectionMetric(name, f"{words} of all nodes.", f"{path}.total", scale=scale)
        yield _SectionMetric(
            f"free_{name}", f"{words} free for a job now.", f"{path}.free", scale=scale
        )


def _queue_metrics(scope: str) -> Iterator[_SectionMetric]:
    yield _SectionMetric(scope, f"The {scope} by state.", f"{scope}.{{}}", _STATES)
    meaning = f"The {scope} that have entered the queue."
    yield _SectionMetric(f"{scope}_submitted_total", meaning, f"{scope}.submitted_total")
    for figure, word in (("min", "shortest"), ("avg", "average"), ("max", "longest")):
        meaning = f"The {word} wait so far of the idle {scope}."
        yield _SectionMetric(
            f"{scope}_{figure}_idle_seconds", meaning, f"{scope}.{figure}_idle_time"
        )
    for field, name, words, scale in _RESOURCES:
        meaning, path = f"{words} that the {scope} ask for.", f"{scope}.requested.{{}}.{field}"
        yield _SectionMetric(f"{scope}_requested_{name}", meaning, path, ("running", "idle"), scale)


def _samples(
    number: _SectionMetric, by_state: Mapping[str, list[tuple[Labels, Section]]]
) -> Samples:
    for state in number.states:
        read = attrgetter(number.path.format(state))
        for labels, section in by_state[state]:
            try:
                value = read(section)
            except AttributeError:  # some struct along the path is None
                continue
            if value is not None:
                yield labels, value * number.scale
