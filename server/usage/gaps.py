"""Notes on the sites whose hours the server lacks, or only estimates."""

from collections.abc import Mapping

from glideway.common.messages.fields import MAX_TEXT
from glideway.common.messages.report import Report
from glideway.common.text import some_of
from glideway.common.usage.amounts import date_of, day_of

_SITES_NAMED = 10


def notes(reports: Mapping[str, Report], unended: list[str], since: float) -> list[str]:
    """Returns the notes on a period, from each site's latest report.

    The `unended` sites are not online, and have glideins that count as running.
    """
    sites = {
        "left out, as they send no records (an older client, pyglidein, or Pulsar's broker)": [
            name
            for name, report in reports.items()
            if report.records_since is None and _runs_glideins(report)
        ],
        "counted only from the day on which their clients were upgraded": [
            f"{name} ({date_of(day_of(report.records_since))})"
            for name, report in reports.items()
            if report.records_since and since < report.records_since
        ],
        "not online, so their running glideins are estimates until their clients report": unended,
    }
    return [
        f"these sites are {what}: {some_of(sorted(names), _SITES_NAMED)}"[:MAX_TEXT]
        for what, names in sites.items()
        if names
    ]


def _runs_glideins(report: Report) -> bool:
    """Says whether the site offers glideins, or has shown any. All clients report a count."""
    seen = report.total and report.total.glideins
    return bool(report.supply or (seen and (seen.running or seen.idle or seen.submitted_total)))
