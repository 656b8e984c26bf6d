"""Lays a panel out for `charts.html` and `charts.js`. Places are percentages of the plot."""

import json
from dataclasses import dataclass

from glideway.server.dashboard.charts import axes, trends
from glideway.server.dashboard.charts.panel import Chart, Line, Panel
from glideway.server.dashboard.charts.stops import Stop, place_of, stops_of, values_at
from glideway.server.dashboard.charts.trends import Scale

_MOST_TIME_TICKS = {"narrow": 5, "wide": 13}  # the style sheet shows the set that fits
_COLOURS = 4

Tick = tuple[str, str]  # a place and a label


@dataclass(frozen=True)
class DrawnLine:
    name: str
    style: str
    path: str
    area: str
    dots: list[tuple[str, str]]  # the points without a neighbour
    readings: str  # JSON: for each stop a height and a text, or null


@dataclass(frozen=True)
class Figure:
    title: str
    meaning: str
    headline: tuple[str, str] | None
    ticks: list[Tick]  # none if there is nothing to draw
    lines: list[DrawnLine]


@dataclass(frozen=True)
class Layout:
    figures: list[Figure]
    ticks: dict[str, list[Tick]]
    stops: str  # JSON: for each its left edge, place, label, is it a gap, is it exact


def lay_out(panel: Panel) -> Layout:
    stops, x_of = stops_of(panel), trends.scale(panel.since, panel.until)
    ticks = {
        width: [
            (f"{x_of(time):.2f}%", label)
            for time, label in axes.time_ticks(panel.since, panel.until, most)
        ]
        for width, most in _MOST_TIME_TICKS.items()
    }
    rows = [(round(s.left, 2), round(s.at, 2), s.label, s.time is None, s.is_exact) for s in stops]
    return Layout([_figure(panel, chart, stops) for chart in panel.charts], ticks, _json(rows))


def _figure(panel: Panel, chart: Chart, stops: list[Stop]) -> Figure:
    values = [value for line in chart.lines for value in line.values]
    ticks = axes.value_ticks(values, chart.unit)
    y_of = trends.scale(ticks[-1], ticks[0])
    headline = None
    if chart.headline and (first := chart.lines[0].values):
        word, figure_of = chart.headline
        headline = word, chart.unit.format(figure_of(first))
    labels = [(f"{y_of(t):.2f}%", chart.unit.format_tick(t) if t else "0") for t in ticks]
    lines = [_line(panel, chart, line, stops, y_of) for line in chart.lines]
    return Figure(chart.title, chart.meaning, headline, labels if values else [], lines)


def _line(panel: Panel, chart: Chart, line: Line, stops: list[Stop], y_of: Scale) -> DrawnLine:
    across = trends.scale(panel.since, panel.until)

    def x_of(time: float) -> float:
        return across(time if line.reference else place_of(panel, time))

    path, area = trends.paths(line.series, x_of, y_of)
    solid = [each for each in chart.lines if not each.reference]
    lone = [run[0] for run in line.series if len(run) == 1]
    readings = [
        None if value is None else (round(y_of(value), 1), chart.unit.format(value))
        for value in values_at(line, stops)
    ]
    return DrawnLine(
        line.name,
        "reference" if line.reference else f"colour-{solid.index(line) % _COLOURS}",
        path,
        area if solid and line is solid[0] else "",
        [(f"{x_of(time):.2f}%", f"{y_of(value):.1f}%") for time, value in lone],
        _json(readings),
    )


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)
