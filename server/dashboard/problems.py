"""The lines that the pages show for problems and notes. server/problems/ decides what is wrong."""

from dataclasses import dataclass
from typing import Literal

from glideway.common.allocation.wording import describe_downtime, describe_failure
from glideway.common.messages.problems import Problem
from glideway.common.messages.status import SiteStatus, Status
from glideway.server.problems.codes import Severity, rank, severity

Level = Literal["bad", "warn", "note"]
LEVELS: dict[Severity, Level] = {"fault": "bad", "warning": "warn", "planned": "note"}
_RECENT_SECONDS = 3600


@dataclass(frozen=True)
class Line:
    """One line on a page. `level` is its class in the style sheet."""

    level: Level
    text: str


def of_site(site: SiteStatus, now: float) -> list[Line]:
    """A site's problems, and then its latest failure, its notes and its coming downtimes."""
    failed = [describe_failure(f) for f in site.failures if now - f.time < _RECENT_SECONDS]
    coming = [describe_downtime(plan) for plan in site.downtimes if plan.start > now]
    return _lines(site.problems, [*failed[-1:], *site.notes, *coming])


def of_server(status: Status) -> list[Line]:
    """The server's problems, and then the notes on the demand."""
    return _lines(status.problems, status.demand.notes[:5] if status.demand else [])


def worst_first(status: Status) -> list[tuple[SiteStatus, list[Line]]]:
    """Every site with its lines, sorted by the worst problem of each. Notes break ties."""
    judged = [(site, of_site(site, status.time)) for site in status.sites]
    return sorted(judged, key=lambda pair: (rank(pair[0].problems), not pair[1]))


def tone(site: SiteStatus) -> Level | Literal["good"]:
    """The colour of a site's mark: that of its worst problem."""
    return LEVELS[severity(site.problems[0])] if site.problems else "good"


def _lines(problems: list[Problem], notes: list[str]) -> list[Line]:
    lines = [Line(LEVELS[severity(each)], each.message) for each in problems]
    unsaid = [note for note in notes if not any(note in line.text for line in lines)]
    return lines + [Line("note", note) for note in unsaid]
