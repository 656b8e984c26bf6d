"""A panel's data as CSV."""

import csv
import io

from glideway.common.text import escape_formula
from glideway.server.dashboard.charts.axes import utc
from glideway.server.dashboard.charts.panel import Chart, Line, Panel
from glideway.server.dashboard.charts.stops import stops_of, values_at


def as_csv(panel: Panel) -> str:
    """Returns a row for each time with a point, and a column for each line. Unknown is empty."""
    stops = [stop for stop in stops_of(panel) if stop.time is not None]
    times = [stop.time for stop in stops if stop.time is not None]
    header = ["From (UTC)", "Until (UTC)"] if panel.stepped else ["Time (UTC)"]
    columns = [list(map(_time, times))]
    if panel.stepped:
        columns.append([_time(min(time + panel.step, panel.until)) for time in times])
    for chart in panel.charts:
        for line in chart.lines:
            points = dict(point for run in line.series for point in run)
            values = values_at(line, stops) if line.reference else map(points.get, times)
            header.append(escape_formula(_heading(chart, line)))
            columns.append(list(map(_exact, values)))
    text = io.StringIO()
    csv.writer(text).writerows([header, *zip(*columns, strict=True)])
    return text.getvalue()


def _heading(chart: Chart, line: Line) -> str:
    name = chart.title if line.name == chart.title else f"{chart.title}: {line.name}"
    return f"{name} ({chart.unit.name})" if chart.unit.name else name


def _time(seconds: float) -> str:
    return f"{utc(seconds):%FT%TZ}"


def _exact(value: float | None) -> str:
    return "" if value is None else str(value).removesuffix(".0")
