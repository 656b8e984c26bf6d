"""Turns a site's past into the series of its charts, each of a few hundred points at most."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby
from operator import add, attrgetter

from glideway.server.dashboard.charts import Series
from glideway.server.history import reader
from glideway.server.history.points import WAIT_LIMITS, Point, merge_points
from glideway.server.history.rolling import Action
from glideway.server.storage.store import Store

BINS = 180
_MOST_REPORTS = 400  # with more than this many, the reports are combined into steps
_CACHED = 500
_REUSE_FACTOR = 50  # a result is reused for this many times as long as it took to read

# What each chart shows of a step. All but `submitted` are maxima, so no period hides a peak.
METRICS: dict[str, Callable[[Point], float | None]] = {
    "submitted": attrgetter("submitted"),
    "running": attrgetter("max_running"),
    "idle": attrgetter("max_idle"),
    "min_idle_time": attrgetter("min_idle_time"),
    "avg_idle_time": attrgetter("avg_idle_time"),
    "max_idle_time": attrgetter("max_idle_time"),
}


@dataclass
class ChartData:
    """What the charts of one site or partition show for one span of time.

    `begins` is the site's first time with history. `waits` counts job starts in the bands of
    WAIT_LIMITS, and `actions` holds the latest decisions to start or cancel glideins.
    If `stepped`, a point has the time at which its step starts, and otherwise that of its report.
    """

    since: float
    until: float
    step: float
    begins: float | None
    actions: list[Action]
    stepped: bool
    is_shortened: bool
    is_coarsened: bool
    series: dict[str, Series] = field(default_factory=dict)
    waits: list[int] = field(default_factory=lambda: [0] * (len(WAIT_LIMITS) + 1))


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
            now = time.time()
            history = read(store, site, partition, scope, now - span, now)
            self._cache[key] = started + _REUSE_FACTOR * (time.monotonic() - started), history
        return history


def read(
    store: Store, site: str, partition: str, scope: str, since: float, until: float
) -> ChartData:
    """Returns the chart data of a site or partition. `scope` is "jobs" or "glideins"."""
    past = reader.read(store, site, partition, since, until, BINS)
    stepped = not past.is_raw or len(past.slots) > _MOST_REPORTS
    if stepped:  # the period begins with a whole step
        since += -since % past.step if past.is_raw else -(since % past.step)
        past.slots = [(start, slot) for start, slot in past.slots if start > since - past.step / 2]
    cuts = past.is_shortened, past.is_coarsened
    data = ChartData(since, until, past.step, past.begins, past.actions, stepped, *cuts)
    for _, slot in past.slots:
        if slot.waits:
            data.waits = list(map(add, data.waits, slot.waits))
    runs = _runs(past, scope, stepped)
    for name, value_of in METRICS.items():
        data.series[name] = [
            [(at, value) for at, point in part if (value := value_of(point)) is not None]
            for run in runs
            for is_known, part in groupby(run, key=lambda pair: value_of(pair[1]) is not None)
            if is_known
        ]
    return data


def _runs(past: reader.Past, scope: str, stepped: bool) -> list[list[tuple[float, Point]]]:
    """Returns the unbroken runs of times and points. Only a whole step can be a gap."""
    runs: list[list[tuple[float, Point]]] = []
    due, last = -1, -math.inf  # a point after `due` begins a new run
    for start, slot in past.slots:
        if not (point := getattr(slot, scope)):
            due = -1
            continue
        at = start if stepped else point.first
        if at == last:
            runs[-1][-1] = at, merge_points(runs[-1][-1][1], point) or point
        elif point.first > due and at - last > 1.5 * past.step * stepped:
            runs.append([(at, point)])
        else:
            runs[-1].append((at, point))
        due, last = point.due, at
    return runs
