"""Stores the samples of watched jobs, within limits."""

import time
from collections.abc import Iterable

import msgspec
from msgspec import Struct
from msgspec.structs import astuple, replace

from glideway.common.messages.jobwatch import MAX_SAMPLES, Request, Sample, Trace
from glideway.common.messages.report import CLOCK_TOLERANCE, Report
from glideway.server.jobwatch.efficiency import Consumption, Efficiency, efficiency, total
from glideway.server.storage.dialects.base import Database
from glideway.server.storage.store import Store
from glideway.server.storage.tables import watched_jobs as table

RETENTION = 14 * 86400  # after a job's last sample
MAX_JOBS = 500  # of a site
MAX_NODES = 128  # of a job
MAX_KEPT_SAMPLES = 720  # of a job
MAX_CHARTED_A_DAY = 100  # pairs of a job and a node that get series in Graphite, for each site
SILENCE = 900  # seconds without a sample that end a job, since a killed sampler cannot say so


class WatchedJob(Struct):
    """The summary of a watched job, as the pages show it."""

    site: str
    cluster: str
    id: str
    nodes: int
    requested: Request  # on those nodes together
    first: float
    last: float
    ended: bool
    efficiency: Efficiency


class _Job(Struct):
    shift: int  # from the site's clock to the server's; fixed, so that the nodes' samples line up
    nodes: dict[str, Consumption] = {}
    step: int = 1  # only samples whose time is a multiple of this are kept


class WatchedJobs:
    """Reads and writes watched jobs. Its methods must run in the thread of the given store."""

    def __init__(self, retention: float) -> None:
        self._retention = min(retention, RETENTION)

    def recent(self, store: Store, site: str, limit: int) -> list[WatchedJob]:
        """Returns a site's watched jobs, those with the latest samples first."""
        with store.transaction() as database:
            rows = table.recent(database, site, limit)
            return [_describe(site, cluster, id, _decode_job(state)) for cluster, id, state in rows]

    def load(
        self, store: Store, site: str, cluster: str, job_id: str
    ) -> tuple[WatchedJob, list[Sample]] | None:
        """Returns a job and its samples, which are in order of time and summed over its nodes."""
        with store.transaction() as database:
            found = _read(database, (site, cluster, job_id))
        return found and (_describe(site, cluster, job_id, found[0]), list(found[1].values()))

    def add(self, store: Store, site: str, report: Report, now: float) -> None:
        """Stores a report's samples.

        It leaves in the report only what the sinks should get: the new samples of jobs that have
        series in Graphite, on the server's clock.
        """
        if not report.watched:
            return
        traces, report.watched, room = report.watched, [], MAX_SAMPLES
        with store.transaction() as database:
            for trace in traces:
                trace.samples = trace.samples[:room]
                room -= len(trace.samples)
                if charted := _add_trace(database, site, trace, report.time, now):
                    report.watched.append(charted)
            table.keep_latest(database, site, MAX_JOBS)

    def prune(self, store: Store, now: float) -> None:
        with store.transaction() as database:
            table.drop_before(database, now - self._retention)


_decode_job = msgspec.json.Decoder(_Job).decode
_decode_samples = msgspec.json.Decoder(list[Sample]).decode


def _read(database: Database, key: tuple[str, str, str]) -> tuple[_Job, dict[int, Sample]] | None:
    row = table.read(database, key)
    return row and (_decode_job(row[0]), {each.time: each for each in _decode_samples(row[1])})


def _add_trace(
    database: Database, site: str, trace: Trace, reported: float, now: float
) -> Trace | None:
    """Stores one node's samples. Returns the new ones, if the node has series in Graphite."""
    key = (site, trace.cluster, trace.id)
    shift = round(reported - trace.collected)
    job, kept = _read(database, key) or (_Job(shift if abs(shift) >= CLOCK_TOLERANCE else 0), {})
    usage = job.nodes.get(trace.node) or Consumption()
    fresh = []
    for sample in trace.samples:
        at = sample.time + job.shift
        if usage.last < at <= now + SILENCE:  # skips a sample that was sent before
            fresh.append(replace(sample, time=at))
            usage.add(fresh[-1])
    if trace.node not in job.nodes:
        if not fresh or len(job.nodes) >= MAX_NODES:
            return None
        job.nodes[trace.node], usage.charted = usage, _may_chart(database, site, now)
    usage.requested, usage.ended = trace.requested, trace.ended or (usage.ended and not fresh)
    samples = _thin(job, _merge(kept, fresh))
    last = max(each.last for each in job.nodes.values())
    table.save(database, key, last, msgspec.json.encode(job), msgspec.json.encode(samples))
    return replace(trace, samples=fresh) if fresh and usage.charted else None


def _merge(kept: dict[int, Sample], fresh: Iterable[Sample]) -> list[Sample]:
    """Adds one node's samples to the job's. Samples of the same time are summed."""
    for sample in fresh:
        if other := kept.get(sample.time):
            pairs = zip(astuple(sample)[2:], astuple(other)[2:], strict=True)
            sums = [value and min(round(value, 3), 1e15) for value in map(total, pairs)]
            sample = msgspec.convert([sample.time, sample.seconds, *sums], Sample)
        kept[sample.time] = sample
    return [kept[at] for at in sorted(kept)]


def _thin(job: _Job, samples: list[Sample]) -> list[Sample]:
    """Drops every second sample until few enough are left. All nodes keep the same times."""
    while True:
        samples = [each for each in samples if (each.time - job.shift) % job.step == 0]
        if len(samples) <= MAX_KEPT_SAMPLES:
            return samples
        job.step *= 2


def _may_chart(database: Database, site: str, now: float) -> bool:
    """Counts a job's new node, and returns whether the site's daily limit allows it series."""
    return table.count_charted(database, site, int(now // 86400)) <= MAX_CHARTED_A_DAY


def _describe(site: str, cluster: str, job_id: str, job: _Job) -> WatchedJob:
    nodes = list(job.nodes.values())
    requested = Request(*map(sum, zip(*(astuple(each.requested) for each in nodes), strict=True)))
    first, last = min(each.first for each in nodes), max(each.last for each in nodes)
    ended = all(each.ended or time.time() - each.last > SILENCE for each in nodes)
    summary = efficiency(nodes, requested)
    return WatchedJob(site, cluster, job_id, len(nodes), requested, first, last, ended, summary)
