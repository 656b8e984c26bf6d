"""Merges late points that share one of Graphite's storage steps.

Whisper applies its aggregation rules only on the way from one archive to the next. A point that is
too old for the finest archive goes straight into a coarser one, where it replaces the whole step.
"""

import re
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from operator import itemgetter
from typing import NamedTuple

from glideway.common.config.retentions import Archive
from glideway.server.sinks.graphite.series import Point
from glideway.server.storage.store import LoggedReport

_KEPT_SERIES = 100_000  # in all the steps that are remembered; about 30 MB
# As in deploy/graphite/storage-aggregation.conf. All other series take the average.
_METHODS = re.compile(
    r"\.(?:(?P<max>max_idle_time|submitted_total|(?:gpu_)?memory_used_mb)"
    r"|(?P<min>min_idle_time)|(?P<sum>submitted)|(?P<last>budget\.(?:core|gpu)_hours\.\w+))$"
)


class Step(NamedTuple):
    """The time that one point of an archive stands for."""

    start: int
    end: int


def coarse_step(archives: Sequence[Archive], at: float, now: float) -> Step | None:
    """Returns the step that a point would replace, or None if it goes into the finest archive.

    A step that has begun to leave the finer archive counts as coarse, since Whisper would
    otherwise compute it again from only the part that is left.
    """
    step = None
    for finer, archive in pairwise(archives):
        start = int(at // archive.step * archive.step)
        if now - start > finer.keeps:
            step = Step(start, start + archive.step)
    return step


def method_of(path: str) -> str:
    found = _METHODS.search(path)
    return (found and found.lastgroup) or "average"


@dataclass(slots=True)
class _Tally:
    """The points of one series in one step, merged."""

    method: str
    value: float
    at: float
    count: int = 1

    def add(self, value: float, at: float) -> None:
        self.count += 1
        if self.method == "max":
            self.value = max(self.value, value)
        elif self.method == "min":
            self.value = min(self.value, value)
        elif self.method != "last":
            self.value += value
        elif at >= self.at:
            self.value, self.at = value, at

    def result(self) -> float:
        return round(self.value / self.count, 3) if self.method == "average" else self.value


@dataclass
class _Merged:
    """One site's series in one step. A report counts once, however often it is added."""

    reports: set[str] = field(default_factory=set)
    tallies: dict[str, _Tally] = field(default_factory=dict)

    def add(self, report_id: str, points: Iterable[Point]) -> None:
        if report_id in self.reports:
            return
        self.reports.add(report_id)
        for path, value, at in points:
            if tally := self.tallies.get(path):
                tally.add(value, at)
            else:
                self.tallies[path] = _Tally(method_of(path), value, at)


class Merger:
    """Turns reports into points, with one point for each series in each coarse step.

    That point covers all that is known of its step, so it may replace an earlier one.
    `stored` yields a site's reports in a step, which may have been sent long ago.
    """

    def __init__(
        self,
        archives: Sequence[Archive],
        points_of: Callable[[LoggedReport], Iterable[Point]],
        stored: Callable[[str, Step], Iterable[LoggedReport]] = lambda site, step: (),
    ) -> None:
        self._archives, self._points_of, self._stored = archives, points_of, stored
        self._recent = OrderedDict[tuple[str, Step], _Merged]()  # the last used is at the end
        self._series = 0

    def points(self, reports: Iterable[LoggedReport], now: float) -> Iterator[Point]:
        late: dict[tuple[str, Step], dict[str, list[Point]]] = defaultdict(dict)
        for logged in reports:
            for at, points in groupby(self._points_of(logged), itemgetter(2)):
                if step := coarse_step(self._archives, at, now):
                    late[logged.site, step].setdefault(logged.report.id, []).extend(points)
                else:
                    yield from points
        for (site, step), by_report in late.items():
            for path, tally in self._merge(site, step, by_report).tallies.items():
                yield path, tally.result(), step.start

    def forget(self) -> None:
        self._recent.clear()
        self._series = 0

    def _merge(self, site: str, step: Step, by_report: dict[str, list[Point]]) -> _Merged:
        if merged := self._recent.pop((site, step), None):
            self._series -= len(merged.tallies)
        else:
            merged = _Merged()
            for logged in self._stored(site, step):
                merged.add(logged.report.id, self._points_of(logged))
        for report_id, points in by_report.items():
            merged.add(report_id, points)
        while self._series > _KEPT_SERIES:
            self._series -= len(self._recent.popitem(last=False)[1].tallies)
        self._recent[site, step] = merged
        self._series += len(merged.tallies)
        return merged
