"""Turns series into SVG paths and labels. The drawing is 1000 by 100, and is stretched to fit."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from glideway.common.config.units import format_duration
from glideway.server.dashboard.history import Series

_ROUND_DURATIONS = (10, 60, 300, 600, 1800, 3600, 7200, 21600, 43200, 86400)


@dataclass(frozen=True)
class Chart:
    """A chart that is ready for its template: all values are text."""

    title: str
    line: str  # an SVG path
    area: str  # an SVG path that fills the space below the line
    top: str  # the label at the top of the axis
    peak: str
    span: str
    limit: str  # the y coordinate of a dashed line to compare with, or ""


def number(value: float | None) -> str:
    if value is None:
        return "?"
    return f"{value:,.0f}" if value >= 10 or value == int(value) else f"{value:.1f}"


def share(value: float | None) -> str:
    return "?" if value is None else f"{value:.0%}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "?"
    text = format_duration(seconds)
    return text.partition(" 00")[0].replace(" ", "\N{NO-BREAK SPACE}")


def size(megabytes: float | None) -> str:
    if megabytes is None:
        return "?"
    power = min(3, int(math.log(max(1, megabytes), 1024)))
    return f"{number(round(megabytes / 1024**power, 1))}\N{NO-BREAK SPACE}{'MGTP'[power]}B"


def draw(
    title: str,
    series: Series,
    since: float,
    until: float,
    label: Callable[[float | None], str] = number,
    limit: float = 0,
) -> Chart:
    """Returns the chart of a series. `label` formats a value, and `limit` adds a dashed line."""
    values = [value for run in series for _, value in run]
    top = _ceiling(max([*values, limit]), label)
    line, area = [], []
    for run in series:
        xs = [f"{1000 * (at - since) / max(1e-9, until - since):.1f}" for at, _ in run]
        ys = [f"{100 - 100 * value / top:.1f}" for _, value in run]
        points = " ".join(f"{x},{y}" for x, y in zip(xs, ys, strict=True))
        line.append(f"M{points}" + "h0.1" * (len(run) == 1))  # a lone point shows as a dot
        area.append(f"M{xs[0]},100 {points} {xs[-1]},100Z")
    labels = label(top), label(max(values, default=None)), duration(until - since)
    height = f"{100 - 100 * limit / top:.1f}" if limit else ""
    return Chart(title, "".join(line), "".join(area), *labels, height)


def _ceiling(value: float, label: object) -> float:
    """Returns a round number for the top of the axis, at or above the value."""
    if label is duration and value <= _ROUND_DURATIONS[-1]:
        return next(step for step in _ROUND_DURATIONS if step >= value)
    unit = 86400 if label is duration else 1024 if label is size and value > 1000 else 1
    power = 10.0 ** math.floor(math.log10(max(1, value / unit)))
    return next(step * power * unit for step in (1, 2, 3, 5, 10) if step * power * unit >= value)
