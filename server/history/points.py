"""Points: what the reports of one step of time add up to. Pure functions.

Merging is commutative and associative, so the order in which reports arrive does not matter.
"""

import bisect
import math
from collections.abc import Callable, Iterator
from operator import add
from typing import TypeVar

import msgspec
from msgspec import Struct

from glideway.common.messages.glideins import Decision
from glideway.common.messages.job_events import Start
from glideway.common.messages.report import QueueMetrics

N = TypeVar("N", int, float)
TOTAL = ""  # in the place of a partition's name
WAIT_LIMITS = (60, 300, 900, 3600, 4 * 3600, 86400)
_DUE_INTERVALS = 2.5


class Point(Struct, array_like=True, gc=False):
    """The queue metrics of one or more reports. None is unknown. The fields' order is stored."""

    reports: int
    covered: float  # the sum of the reports' intervals; what it lacks of the step is a gap
    first: int  # the time of the first report
    due: int  # if no report follows by this time, a gap does
    submitted: int | None
    min_running: int
    max_running: int
    sum_running: int
    min_idle: int
    max_idle: int
    sum_idle: int
    min_idle_time: float | None  # of each idle time, the highest that a report gave
    avg_idle_time: float | None
    max_idle_time: float | None


class Slot(Struct, array_like=True, gc=False):
    """One step of a partition or a site's total. `waits` counts job starts by WAIT_LIMITS."""

    jobs: Point | None = None
    glideins: Point | None = None
    waits: list[int] | None = None


class _Section(Struct, gc=False):
    jobs: QueueMetrics | None = None
    glideins: QueueMetrics | None = None


class Charted(Struct, gc=False):
    """The parts of a report that charts need. Leaving out the rest makes it decode quickly."""

    id: str
    time: float
    interval: float
    total: _Section | None = None
    partitions: dict[str, _Section] = {}
    starts: list[Start] = []
    decisions: list[Decision] = []


decode_charted = msgspec.json.Decoder(Charted).decode


def slots_of(report: Charted) -> Iterator[tuple[str, Slot]]:
    """Yields a slot for the report's total and for each of its partitions, by name."""
    for name in (TOTAL, *report.partitions):
        if slot := slot_of(report, name):
            yield name, slot


def slot_of(report: Charted, partition: str) -> Slot | None:
    section = report.partitions.get(partition) if partition else report.total
    if not section:
        return None
    waits = None
    for start in report.starts:
        if partition in (TOTAL, start.partition):
            waits = waits or [0] * (len(WAIT_LIMITS) + 1)
            waits[bisect.bisect(WAIT_LIMITS, start.wait)] += start.count
    return Slot(_point(report, section.jobs), _point(report, section.glideins), waits)


def merge(one: Slot | None, other: Slot) -> Slot:
    if not one:
        return other
    waits = one.waits or other.waits
    if one.waits and other.waits:
        waits = list(map(add, one.waits, other.waits))
    return Slot(
        merge_points(one.jobs, other.jobs), merge_points(one.glideins, other.glideins), waits
    )


def merge_points(one: Point | None, other: Point | None) -> Point | None:
    if not one or not other:
        return one or other
    return Point(
        one.reports + other.reports,
        one.covered + other.covered,
        min(one.first, other.first),
        max(one.due, other.due),
        _of_known(add, one.submitted, other.submitted),
        min(one.min_running, other.min_running),
        max(one.max_running, other.max_running),
        one.sum_running + other.sum_running,
        min(one.min_idle, other.min_idle),
        max(one.max_idle, other.max_idle),
        one.sum_idle + other.sum_idle,
        _of_known(max, one.min_idle_time, other.min_idle_time),
        _of_known(max, one.avg_idle_time, other.avg_idle_time),
        _of_known(max, one.max_idle_time, other.max_idle_time),
    )


def _point(report: Charted, metrics: QueueMetrics | None) -> Point | None:
    if not metrics:
        return None
    running, idle = metrics.running, metrics.idle
    due = math.ceil(report.time + _DUE_INTERVALS * report.interval)
    return Point(
        reports=1,
        covered=report.interval,
        first=int(report.time),
        due=due,
        submitted=metrics.submitted,
        min_running=running,
        max_running=running,
        sum_running=running,
        min_idle=idle,
        max_idle=idle,
        sum_idle=idle,
        min_idle_time=metrics.min_idle_time,
        avg_idle_time=metrics.avg_idle_time,
        max_idle_time=metrics.max_idle_time,
    )


def _of_known(combine: Callable[[N, N], N], one: N | None, other: N | None) -> N | None:
    return other if one is None else one if other is None else combine(one, other)
