"""Charts. A page describes a `Panel` of `Chart`s, and `charts.html` draws it.

span = self.span()  # in a ChartPage; a key of PERIODS
chart = Chart("Idle jobs", [Line("Idle", runs)], meaning="The highest in 4 hours")
panel = Panel("pool", [chart], since, until, step, link("demand"), span, "History")
if not self.sent_csv(panel):
    await self.render("demand.html", panel=panel)  # has {% include "charts.html" %}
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
