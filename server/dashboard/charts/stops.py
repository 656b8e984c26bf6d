"""The stops of a panel's readout: one for each time with a point, and one for each gap."""

import bisect
import math
from itertools import pairwise
from typing import NamedTuple

from glideway.server.dashboard.charts.axes import day_of, utc
from glideway.server.dashboard.charts.panel import Line, Panel

_DAY = 86400
_MOST_PIECES = 200  # of the period, where gaps are divided
_LATE_STEPS = 2.5  # at either end of the period, a longer time without a point is a gap


class Stop(NamedTuple):
    """A part of the time axis. It reaches from `left` to the next stop's `left`."""

    left: float
    at: float  # where its marker is drawn
    time: float | None  # that of its points, or None in a gap
    label: str
    is_exact: bool = True  # False for a whole gap, in which the marker follows the pointer


def place_of(panel: Panel, time: float) -> float:
    """Returns where a point is drawn: in the middle of what the period has of its step."""
    end = time + panel.step * panel.stepped
    return sum(min(max(each, panel.since), panel.until) for each in (time, end)) / 2


def times_of(panel: Panel) -> list[float]:
    """Returns the times at which any line but a reference has a point."""
    return sorted({time for run in _runs(panel) for time, _ in run})


def stops_of(panel: Panel) -> list[Stop]:
    """Returns stops that cover the whole period, in order.

    If a reference slopes, as a forecast does, gaps are divided so that it can be read in them.
    """
    stops = _points_and_gaps(panel)
    references = [line for chart in panel.charts for line in chart.lines if line.reference]
    if all(len(set(line.values)) <= 1 for line in references):
        return stops
    rights = [*(stop.left for stop in stops[1:]), panel.until]
    return [piece for pair in zip(stops, rights, strict=True) for piece in _pieces(panel, *pair)]


def _pieces(panel: Panel, stop: Stop, right: float) -> list[Stop]:
    step = panel.step * math.ceil((panel.until - panel.since) / panel.step / _MOST_PIECES)
    if stop.is_exact or not step:
        return [stop]
    times = [n * step for n in range(math.ceil(stop.left / step), math.floor(right / step) + 1)]
    lefts = [stop.left, *(time + step / 2 for time in times)]
    pieces = zip(lefts, times, strict=False)
    return [Stop(left, time, None, _instant(panel, time)) for left, time in pieces] or [stop]


def _points_and_gaps(panel: Panel) -> list[Stop]:
    times = times_of(panel)
    if not times:
        return [_gap(panel, panel.since, panel.until)]
    joined = set()  # the times from which a line leads on
    for run in _runs(panel):
        first, last = (bisect.bisect_left(times, time) for time, _ in (run[0], run[-1]))
        joined.update(times[first:last])
    late = 0 if panel.stepped else _LATE_STEPS * panel.step
    before = 0 if panel.stepped else panel.step / 2  # how far a point reaches into a gap
    after = panel.step - before
    stops, left = [], panel.since
    if times[0] - panel.since > late:
        stops.append(_gap(panel, panel.since, times[0]))
        left = times[0] - before
    for time, following in pairwise(times):
        stops.append(_point(panel, left, time))
        if time in joined:
            left = following if panel.stepped else (time + following) / 2
            continue
        reach = after if panel.stepped else min(after, (following - time) / 3)
        left = following - min(before, reach)
        if time + reach < left:
            stops.append(_gap(panel, time + reach * panel.stepped, following, time + reach))
    stops.append(_point(panel, left, times[-1]))
    if panel.until - times[-1] > max(late, after):
        end = times[-1] + after
        stops.append(_gap(panel, end if panel.stepped else times[-1], panel.until, end))
    return stops


def values_at(line: Line, stops: list[Stop]) -> list[float | None]:
    """Returns the line's value at each stop, or None where it has none.

    Between two points of a run, a reference is on its way, and another line keeps its value.
    """
    if line.reference and len(set(line.values)) == 1:
        return [line.values[0]] * len(stops)
    points = [(*point, point is run[-1]) for run in line.series for point in run]
    times = [time for time, _, _ in points]

    def value_at(at: float) -> float | None:
        index = bisect.bisect(times, at) - 1
        if index < 0:
            return None
        time, value, ends_run = points[index]
        if ends_run:
            return value if time == at else None
        next_time, next_value, _ = points[index + 1]
        return value + line.reference * (next_value - value) * (at - time) / (next_time - time)

    if line.reference:
        return [value_at(stop.at) if stop.is_exact else None for stop in stops]
    return [None if stop.time is None else value_at(stop.time) for stop in stops]


def _runs(panel: Panel) -> list[list[tuple[float, float]]]:
    lines = [line for chart in panel.charts for line in chart.lines if not line.reference]
    return [run for line in lines for run in line.series if run]


def _point(panel: Panel, left: float, time: float) -> Stop:
    if panel.stepped:
        label = _from_to(panel, time, min(time + panel.step, panel.until))
    else:
        label = _instant(panel, time)
    return Stop(left, place_of(panel, time), time, label)


def _gap(panel: Panel, start: float, end: float, left: float | None = None) -> Stop:
    label = _from_to(panel, start, end)
    return Stop(start if left is None else left, (start + end) / 2, None, label, is_exact=False)


def _instant(panel: Panel, time: float) -> str:
    return f"{_day(panel, time)} {utc(time):{_clock(panel)}} UTC"


def _from_to(panel: Panel, start: float, end: float) -> str:
    first, last = _day(panel, start), _day(panel, max(start, end - 1))
    if panel.step >= _DAY:
        if utc(start).year == utc(end - 1).year and first != last:
            first = day_of(start)
        return f"{first} UTC" if first == last else f"{first} to {last} UTC"
    clock = _clock(panel)
    other_day = "" if end - start < _DAY else f"{_day(panel, end)} "
    return f"{first} {utc(start):{clock}} to {other_day}{utc(end):{clock}} UTC"


def _day(panel: Panel, time: float) -> str:
    is_long = panel.until - panel.since > 90 * _DAY
    return f"{day_of(time)} {utc(time):%Y}" if is_long else day_of(time)


def _clock(panel: Panel) -> str:
    is_fine = panel.step < 60 or (not panel.stepped and panel.until - panel.since <= _DAY / 2)
    return "%T" if is_fine else "%R"
