"""Turns a site's past into the series of its charts, each of at most about BINS points."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import add, attrgetter

from glideway.server.history import reader
from glideway.server.history.points import WAIT_LIMITS, Point, merge_points
from glideway.server.history.rolling import Action
from glideway.server.storage.store import Store

Series = list[list[tuple[float, float]]]  # unbroken runs of time and value, with gaps between them

BINS = 180
_CACHED = 500
_REUSE_FACTOR = 50  # a result is reused for this many times as long as it took to read

# What each chart shows of a step. Taking the maximum keeps short peaks visible.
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
    """

    since: float
    until: float
    step: float
    begins: float | None
    actions: list[Action]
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
    data = ChartData(since, until, past.step, past.begins, past.actions)
    for _, slot in past.slots:
        if slot.waits:
            data.waits = list(map(add, data.waits, slot.waits))
    runs = [[(max(since, each.first), each) for each in run] for run in _runs(past, scope)]
    for name, value_of in METRICS.items():
        known = ([(at, v) for at, each in run if (v := value_of(each)) is not None] for run in runs)
        data.series[name] = [run for run in known if run]
    return data


def _runs(past: reader.Past, scope: str) -> list[list[Point]]:
    """Returns the unbroken runs, with one point for each of their steps."""
    runs: list[list[Point]] = []
    due, last_start = -1, 0.0  # a point after `due` begins a new run
    for start, slot in past.slots:
        if not (point := getattr(slot, scope)):
            due = -1
            continue
        if point.first > due and (start > last_start + 1.5 * past.step or len(runs) < BINS):
            runs.append([point])
        elif start - last_start < past.step / 2:
            runs[-1][-1] = merge_points(runs[-1][-1], point) or point
        else:
            runs[-1].append(point)
        due, last_start = point.due, start
    return runs
