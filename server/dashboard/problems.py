"""Lists the problems of the sites and the server for the pages, the worst first."""

from dataclasses import dataclass
from typing import Literal

from glideway.common.allocation.wording import describe_downtime, describe_failure
from glideway.common.messages.status import SiteStatus, Status

Severity = Literal["bad", "warn", "note"]
_SEVERITIES: list[Severity] = ["bad", "warn", "note"]
_RECENT_SECONDS = 3600


@dataclass(frozen=True)
class Problem:
    """One line on a page. The level "note" is for something planned, such as a downtime."""

    level: Severity
    text: str


def of_site(site: SiteStatus, now: float) -> list[Problem]:
    """A site's problems, the worst first."""
    found = [Problem("warn" if site.state == "stale" else "bad", site.cause)] if site.cause else []
    if site.state == "online":
        if site.total and site.total.closed:
            found.append(Problem("bad", "it starts no jobs: every partition is closed"))
        paused = [each.limit for each in site.decisions if each.backing_off]
        failed = [describe_failure(f) for f in site.failures if now - f.time < _RECENT_SECONDS]
        found += [Problem("warn", text) for text in paused[:1] or failed[-1:]]
        found += [Problem("warn", note) for note in site.notes]
    return found + [Problem("note", describe_downtime(plan)) for plan in site.downtimes]


def of_server(status: Status) -> list[Problem]:
    """The problems of the server's sinks and of the demand."""
    found = [
        Problem(
            "bad",
            f"{sink.name}: {sink.error}"
            + f" (reports waiting: {sink.backlog})" * bool(sink.backlog),
        )
        for sink in status.sinks
        if sink.error
    ]
    if demand := status.demand:
        found += [Problem("bad", "The demand is too old to start glideins.")] * demand.too_old
        found += [Problem("warn", note) for note in demand.notes[:5]]
    return found


def worst_first(status: Status) -> list[tuple[SiteStatus, list[Problem]]]:
    """Every site with its problems, sorted by the worst problem of each."""
    judged = [(site, of_site(site, status.time)) for site in status.sites]
    return sorted(judged, key=lambda pair: _SEVERITIES.index(pair[1][0].level) if pair[1] else 3)


def needs_attention(problems: list[Problem]) -> bool:
    """Whether a site with these problems needs attention. Notes alone do not count."""
    return bool(problems) and problems[0].level != "note"
