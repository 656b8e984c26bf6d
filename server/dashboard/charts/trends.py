"""Series as SVG paths. A drawing is 1000 by 100, and is stretched to fit."""

from collections.abc import Callable
from dataclasses import dataclass

from glideway.server.dashboard.charts.axes import value_ticks
from glideway.server.dashboard.charts.panel import Series
from glideway.server.dashboard.charts.units import NUMBER, duration, number

Scale = Callable[[float], float]


@dataclass(frozen=True)
class Trend:
    """A small line without axes, ready for `drawing.html`."""

    title: str
    line: str
    area: str
    peak: str
    span: str


def scale(zero: float, hundred: float) -> Scale:
    """Returns a function that says how many percent of the way a value lies."""
    return lambda value: 100 * (value - zero) / ((hundred - zero) or 1)


def paths(series: Series, x_of: Scale, y_of: Scale) -> tuple[str, str]:
    """Returns the path of the line, and that of the area between it and zero."""
    line, area, floor = [], [], f"{y_of(0):.1f}"
    for run in filter(None, series):
        xs = [f"{10 * x_of(time):.1f}" for time, _ in run]
        points = " ".join(f"{x},{y_of(value):.1f}" for x, (_, value) in zip(xs, run, strict=True))
        line.append(f"M{points}" + "h0.1" * (len(run) == 1))  # a lone point shows as a dot
        area.append(f"M{xs[0]},{floor} {points} {xs[-1]},{floor}Z")
    return "".join(line), "".join(area)


def draw(title: str, series: Series, since: float, until: float) -> Trend:
    values = [value for run in series for _, value in run]
    shapes = paths(series, scale(since, until), scale(value_ticks(values, NUMBER)[-1], 0))
    return Trend(title, *shapes, number(max(values, default=None)), duration(until - since))
