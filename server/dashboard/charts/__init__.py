"""Charts. A page describes a `Panel` of `Chart`s, and `charts.html` draws it.

`ChartPage` reads the chosen period with `span`, and answers a request for CSV with `sent_csv`.
"""

from glideway.server.dashboard.charts.panel import PERIODS, Chart, Line, Panel, Series, in_words
from glideway.server.dashboard.charts.trends import Trend, draw
from glideway.server.dashboard.charts.units import (
    DURATION,
    NUMBER,
    SIZE,
    Unit,
    duration,
    number,
    share,
    size,
)

__all__ = [
    "DURATION",
    "NUMBER",
    "PERIODS",
    "SIZE",
    "Chart",
    "Line",
    "Panel",
    "Series",
    "Trend",
    "Unit",
    "draw",
    "duration",
    "in_words",
    "number",
    "share",
    "size",
]
