"""The sites' budgets, and how each was spent over its period."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple
from zlib import crc32

from glideway.common.config.times import parse_time
from glideway.common.messages.budgets import BudgetStatus
from glideway.common.messages.problems import Code
from glideway.common.messages.usage import UsageQuery, UsageRow
from glideway.common.usage.amounts import DAY, day_of
from glideway.common.usage.budgets import UNITS, format_amount
from glideway.server.dashboard.charts import NUMBER, Chart, Line, Panel
from glideway.server.sites.registry import Sites
from glideway.server.sites.state import state_of

_HOURS = replace(NUMBER, format=format_amount)
_MAX_DAYS = 10 * 366  # no record is older
_NOTED_SHARE = 0.01  # of a budget; records on their way explain a smaller difference


class SiteBudget(NamedTuple):
    """A budget, as its site last reported it."""

    site: str
    budget: BudgetStatus | None  # None if the site does not know what it has spent
    time: float
    is_current: bool  # whether the site is online


def listed(sites: Sites, only: str | None, now: float) -> list[SiteBudget]:
    """Returns the budgets of one site or all. Those that run out soonest come first."""
    found = []
    for name, record in sorted(sites.items()):
        if only in (None, name):
            latest = record.latest
            unknown = [None] * any(each.code == Code.BUDGET_UNKNOWN for each in latest.problems)
            for budget in (*unknown, *latest.budgets):
                is_current = state_of(latest, now)[0] == "online"
                found.append(SiteBudget(name, budget, latest.time, is_current))
    return sorted(found, key=lambda each: (each.budget.runs_out or math.inf) if each.budget else 0)


def days_query(each: SiteBudget) -> UsageQuery:
    """Returns the query for the rows that `burn_down` takes."""
    return UsageQuery(until=each.time, by=["kind", "day"], site=each.site)


def burn_down(each: SiteBudget, days: list[UsageRow], page: str) -> Panel | None:
    """Returns the chart of what was spent, or None if that is unknown or the period has not begun.

    The site's own count is the authority, and the server's records only spread it over the days.
    """
    if not (budget := each.budget) or (budget.start or 0) > each.time:
        return None
    charged: defaultdict[float, float] = defaultdict(float)
    for row in days:
        day = parse_time(row.day or "", each.time)
        if budget.kind in (None, row.kind) and day >= (budget.start or 0):
            charged[day] += getattr(row, f"charged_{budget.unit}")
    start = budget.start or min(charged, default=day_of(each.time) * DAY)
    unrecorded = budget.spent - sum(charged.values())
    points, spent = [(each.time, budget.spent)], budget.spent
    first = max(day_of(start), day_of(each.time) - _MAX_DAYS)
    for midnight in range(day_of(each.time) * DAY, first * DAY - 1, -DAY):
        spent -= charged[midnight]
        if midnight < each.time:
            points.append((midnight, round(max(0, spent), 6)))
    until = max(each.time, budget.end or budget.runs_out or 0)
    lines = [Line("Spent", [points[::-1]]), *_references(budget, start, each.time, until)]
    unit, notes = UNITS[budget.unit], []
    if abs(unrecorded) > _NOTED_SHARE * budget.total:
        notes.append(
            f"The site counts {format_amount(abs(unrecorded))} {unit} "
            f"{'more' if unrecorded > 0 else 'fewer'} than the server's records, as when its admin "
            "has entered a figure. The line is shifted by that much."
        )
    chart = Chart(unit[0].upper() + unit[1:], lines, _HOURS, "Spent up to each midnight", None)
    subject = f"{each.site} {budget.kind or ''} {budget.unit}"
    name = f"budget-{crc32(subject.encode()):08x}"
    return Panel(
        name, [chart], start, until, DAY, page, notes=notes, stepped=False, subject=subject
    )


def _references(budget: BudgetStatus, start: float, now: float, until: float) -> Iterator[Line]:
    """The even pace, or the total of a budget without an end, and then the forecast."""
    if budget.end and budget.end > start:
        yield Line("Even pace", [[(start, 0), (budget.end, budget.total)]], reference=True)
    else:
        yield Line("Budget", [[(start, budget.total), (until, budget.total)]], reference=True)
    if budget.runs_out and budget.runs_out > now and budget.spent < budget.total:
        ahead = [(now, budget.spent), (budget.runs_out, budget.total)]
        yield Line("At the recent rate", [ahead], reference=True)
