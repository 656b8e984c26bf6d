"""What a page says about its charts: their lines, their period and what a point stands for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from urllib.parse import parse_qsl, urlencode

from glideway.server.dashboard.charts.units import NUMBER, Unit

Series = list[list[tuple[float, float]]]  # unbroken runs of time and value, with gaps between them

PERIODS = {"hour": 3600, "day": 86400, "month": 30 * 86400, "year": 365 * 86400}


@dataclass(frozen=True)
class Line:
    """A named series. A `reference`, such as a limit, is dashed and straight between its points."""

    name: str
    series: Series
    reference: bool = False

    @property
    def values(self) -> list[float]:
        return [value for run in self.series for _, value in run]


@dataclass(frozen=True)
class Chart:
    """Lines on one value axis. With more than one line it has a legend.

    `headline` is a word and how to get its figure from the values of the first line.
    """

    title: str
    lines: Sequence[Line]
    unit: Unit = NUMBER
    meaning: str = ""  # what a point stands for, such as "The highest in 4 hours"
    headline: tuple[str, Callable[[list[float]], float]] | None = ("peak", max)


@dataclass(frozen=True)
class Panel:
    """Charts with one time axis and one CSV file.

    If `stepped`, a point stands for the `step` seconds that begin at its time. If not, it stands
    for an instant, and `step` is the usual distance between two points.
    """

    id: str  # unique on its page; of letters, digits and hyphens
    charts: Sequence[Chart]
    since: float
    until: float
    step: float
    page: str  # the relative URL of the page
    span: str = ""  # the chosen one of PERIODS; without it there is no choice
    title: str = ""
    notes: Sequence[str] = ()  # sentences below the charts
    stepped: bool = True
    subject: str = ""  # such as the site, for the name of the CSV file

    def link(self, **changes: str) -> str:
        """Returns the page's URL with the same period, and some arguments changed."""
        path, _, query = self.page.partition("?")
        arguments = dict(parse_qsl(query)) | ({"span": self.span} if self.span else {}) | changes
        return f"{path}?{urlencode(arguments)}"


def in_words(seconds: float) -> str:
    """Returns the length of a step in the form "4 hours"."""
    whole = max(1, round(seconds))
    units = ("day", 86400), ("hour", 3600), ("minute", 60), ("second", 1)
    name, count = next((name, whole // unit) for name, unit in units if whole % unit == 0)
    return f"{count} {name}{'s' * (count != 1)}"
