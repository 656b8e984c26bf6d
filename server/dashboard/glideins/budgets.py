"""The sites' budgets, and how each was spent over its period."""

import math
from typing import NamedTuple

from glideway.common.messages.budgets import BudgetStatus
from glideway.common.messages.problems import Code
from glideway.server.sites.registry import Sites
from glideway.server.sites.state import state_of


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
