"""The glideins' hours as numbers, for the sinks and for Prometheus.

A sink gets each site's totals, and its hours by day. Records come late and are corrected, so any
day can change. The recent days are read each time. The older ones are read when their sum has
moved, and once a day, since a correction can also move hours between them.
"""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import NamedTuple

from glideway.common.messages.usage import UsageQuery, UsageRow
from glideway.common.storage.usage import UsageTables
from glideway.common.usage.amounts import DAY, day_of
from glideway.common.usage.queries import usage_table
from glideway.server.storage.store import Store
from glideway.server.usage.totals import Totals

# The fields of UsageRow that become metrics, and what each means.
METRICS = {
    "charged_core_hours": "Core time that the scheduler allocated to glideins.",
    "charged_gpu_hours": "GPU time that the scheduler allocated to glideins.",
    "estimated_core_hours": "The part of the charged core time that is an estimate.",
    "busy_core_hours": "Core time that ran jobs, whether completed or killed.",
    "completed_core_hours": "Core time of jobs that finished there.",
    "killed_core_hours": "Core time of jobs that did not finish there.",
    "starting_core_hours": "Core time before glideins could take jobs.",
    "idle_core_hours": "Core time in which glideins had no job.",
    "unknown_core_hours": "Core time of glideins that still run, or whose logs say nothing.",
}
RECENT_DAYS = 7
HISTORY_DAYS = 3650  # as in deploy/graphite/storage-schemas.conf
HISTORIES_AT_ONCE = 20  # so that a server's start does not flood its sinks
_DIGITS = 4  # fewer would hide a short glidein, and more would be written as 1e-05
_ROUNDING = 0.001  # hours by which two sums of the same records may differ

Hours = dict[str, float]  # by metric
Days = dict[int, Hours]  # by the time at which the UTC day begins


class SiteUsage(NamedTuple):
    """A site's hours so far, and those of the days that may have changed."""

    site: str
    total: Hours
    days: Days


def hours_of(rows: Iterable[UsageRow]) -> Hours:
    """Returns the metrics of these rows together."""
    sums = dict.fromkeys(METRICS, 0.0)
    for row in rows:
        for name in METRICS:
            sums[name] += getattr(row, name)
    return {name: round(hours, _DIGITS) for name, hours in sums.items()}


class UsageFeed:
    """What one sink has yet to hear of the usage. A new feed begins with everything."""

    def __init__(self, store: Store, totals: Totals) -> None:
        self._store, self._totals = store, totals
        self._recent: dict[str, Days] = {}
        self._older: dict[str, Hours] = {}  # the sum of the other days, when they were last read
        self._today = 0
        self._first: dict[str, int] = {}  # the earliest day that has had hours

    def updates(self, now: float) -> Iterator[SiteUsage]:
        today = day_of(now) * DAY
        if today != self._today:
            self._today, self._older = today, {}
        since, histories = today - (RECENT_DAYS - 1) * DAY, HISTORIES_AT_ONCE
        recent = self._read(since, None, now)
        for site in self._totals.sites():
            total, days = hours_of(self._totals.of_site(site, now)), recent.get(site, {})
            older = {name: total[name] - sum(day[name] for day in days.values()) for name in total}
            latest = self._filled(site, days, since, today)
            known = self._recent.get(site, {})
            changed = {day: hours for day, hours in latest.items() if known.get(day) != hours}
            if histories and _differ(older, self._older.get(site)):
                first = today - (HISTORY_DAYS - 1) * DAY
                history = self._read(first, site, now).get(site, {})
                changed = self._filled(site, history, first, today)
                self._older[site], histories = older, histories - 1
            self._recent[site] = {day: x for day, x in (latest | changed).items() if day >= since}
            yield SiteUsage(site, total, changed)

    def _read(self, since: int, site: str | None, now: float) -> dict[str, Days]:
        query = UsageQuery(since, by=["site", "day"], site=site)
        with self._store.transaction() as database:
            rows = usage_table(UsageTables(database), query, now).rows
        found: dict[str, Days] = {}
        for row in rows:
            assert row.site and row.day
            midnight = datetime.fromisoformat(row.day).replace(tzinfo=UTC)
            found.setdefault(row.site, {})[int(midnight.timestamp())] = hours_of([row])
        return found

    def _filled(self, site: str, days: Days, since: int, today: int) -> Days:
        """Returns the days, with zeros for those without hours: a correction can empty a day."""
        first = self._first[site] = min([self._first.get(site, today), *days])
        every_day = range(max(first, since), today + DAY, DAY)
        return {day: days.get(day) or hours_of([]) for day in every_day}


def _differ(hours: Hours, before: Hours | None) -> bool:
    return before is None or any(abs(hours[name] - before[name]) > _ROUNDING for name in hours)
