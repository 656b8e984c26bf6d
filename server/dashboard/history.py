"""Reads a site's stored reports, and merges them into at most about BINS points for a chart."""

import bisect
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from glideway.common.messages.glideins import Decision
from glideway.common.messages.job_events import Start
from glideway.common.messages.report import QueueMetrics
from glideway.server.storage.store import Store

Point = tuple[float, float]  # time and value
Series = list[list[Point]]  # unbroken runs; between two of them is a gap

WAIT_LIMITS = (60, 300, 900, 3600, 4 * 3600, 86400)
BINS = 180
_DECISIONS_KEPT = 6
_CACHED = 500
_REUSE_FACTOR = 50  # a result is reused for this many times as long as it took to read


def _mean(values: list[float]) -> float:
    return sum(values) / len(values)


# How the values in one bin are merged. Taking the maximum keeps short peaks visible.
METRICS: dict[str, Callable[[list[float]], float]] = {
    "submitted": sum,
    "running": max,
    "idle": max,
    "min_idle_time": min,
    "avg_idle_time": _mean,
    "max_idle_time": max,
}


class _Section(msgspec.Struct):
    jobs: QueueMetrics | None = None
    glideins: QueueMetrics | None = None


class _Report(msgspec.Struct):
    """The parts of a report that charts need. Leaving out the rest makes a month decode quickly."""

    time: float
    interval: float
    total: _Section | None = None
    partitions: dict[str, msgspec.Raw] = {}
    starts: list[Start] = []
    decisions: list[Decision] = []


_decode_report = msgspec.json.Decoder(_Report).decode
_decode_section = msgspec.json.Decoder(_Section).decode


@dataclass
class ChartData:
    """What the charts of one site or partition show for one span of time.

    `waits` counts job starts in the bands of WAIT_LIMITS, and `actions` holds the latest decisions
    to start or cancel glideins.
    """

    since: float
    until: float
    series: dict[str, Series] = field(default_factory=dict)
    waits: list[int] = field(default_factory=lambda: [0] * (len(WAIT_LIMITS) + 1))
    actions: deque[tuple[float, Decision]] = field(
        default_factory=lambda: deque(maxlen=_DECISIONS_KEPT)
    )


class ChartDataCache:
    """Reuses chart data for a while: the longer it took to read, the longer it is kept."""

    def __init__(self) -> None:
        self._cache: dict[tuple[str, str, str, float], tuple[float, ChartData]] = {}

    def get(self, store: Store, site: str, partition: str, scope: str, span: float) -> ChartData:
        key, started = (site, partition, scope, span), time.monotonic()
        good_until, history = self._cache.get(key, (0, None))
        if not history or good_until < started:
            if len(self._cache) >= _CACHED:
                self._cache.clear()
            with store.database.explained():
                history = read(store, site, partition, scope, time.time() - span, time.time())
            self._cache[key] = started + _REUSE_FACTOR * (time.monotonic() - started), history
        return history


def read(
    store: Store, site: str, partition: str, scope: str, since: float, until: float
) -> ChartData:
    """Returns the chart data of a site or partition. `scope` is "jobs" or "glideins"."""
    history, step = ChartData(since, until), (until - since) / BINS
    runs: list[dict[int, list[tuple[float, QueueMetrics]]]] = []  # each by bin
    due = 0.0  # a report after this time, or after one without numbers, begins a new run
    for body in store.bodies(site, since):
        report = _decode_report(body)
        _note_events(history, report, partition)
        if not (metrics := _metrics(report, partition, scope)):
            due = 0
            continue
        seen_last = next(reversed(runs[-1])) if runs else -2
        slot = int(report.time // step)
        if report.time > due and (slot > seen_last + 1 or len(runs) < BINS):
            runs.append({})
        runs[-1].setdefault(slot, []).append((report.time, metrics))
        due = report.time + 2.5 * report.interval
    for name in METRICS:
        series = ([p for each in run.values() if (p := _merge(each, name))] for run in runs)
        history.series[name] = [run for run in series if run]
    return history


def _metrics(report: _Report, partition: str, scope: str) -> QueueMetrics | None:
    section = report.total
    if partition:
        raw = report.partitions.get(partition)
        section = _decode_section(raw) if raw else None
    return getattr(section, scope, None)


def _note_events(history: ChartData, report: _Report, partition: str) -> None:
    for start in report.starts:
        if partition in ("", start.partition):
            history.waits[bisect.bisect(WAIT_LIMITS, start.wait)] += start.count
    history.actions.extendleft((report.time, d) for d in report.decisions if d.start or d.cancel)


def _merge(reports: list[tuple[float, QueueMetrics]], name: str) -> Point | None:
    values = [value for _, each in reports if (value := getattr(each, name)) is not None]
    return (reports[-1][0], METRICS[name](values)) if values else None
