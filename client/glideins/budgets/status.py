"""Describes the budgets: their figures for a report, their problems, and words for a command."""

import math
from collections.abc import Iterator, Mapping

from msgspec import structs

from glideway.client.glidein_settings import Kind
from glideway.client.glideins.accounting.charges import DAY
from glideway.client.glideins.budgets.balances import Balance, Balances
from glideway.client.glideins.budgets.spending import HOUR, Budget
from glideway.client.glideins.budgets.tail import walltimes
from glideway.client.glideins.limits.fitting import smallest_glidein
from glideway.common.messages.budgets import BudgetStatus
from glideway.common.messages.problems import Code, Problem, problem
from glideway.common.text import format_time

_LOW_SHARE = 0.9
_LOW_DAYS = 7
_RATE_DAYS = 7
_FAR_OFF = 100 * 365 * DAY


def statuses(balances: Balances) -> list[BudgetStatus]:
    """The figures of each budget whose balance is known."""
    return [
        BudgetStatus(
            kind=each.budget.kind,
            unit=each.budget.unit,
            total=_hours(each.budget.total),
            spent=_hours(each.spent),
            reserved=_hours(each.reserved),
            left=_hours(each.left),
            start=each.budget.start,
            end=each.budget.end,
            pace=each.budget.pace,
            runs_out=_runs_out(each, balances),
        )
        for each in balances.all
        if each.known
    ]


def problems(balances: Balances, kinds: Mapping[str, Kind], why_unknown: str) -> Iterator[Problem]:
    """At most one problem for each budget.

    The log repeats a problem whenever its text changes, so the texts have no moving figures.
    """
    for balance in balances.all:
        budget, cheapest = balance.budget, _cheapest(balance.budget, balances, kinds)
        stopped = "so no glidein starts that would use it"
        runs_out = _runs_out(balance, balances)
        code = Code.BUDGET_SPENT
        if budget.start and balances.now < budget.start:
            text = f"begins on {_day(budget.start)}, {stopped} before then"
        elif budget.end and balances.now >= budget.end:
            text = f"ended on {_day(budget.end)}, {stopped}; set the next period's `budget`"
        elif not balance.known:
            code = Code.BUDGET_UNKNOWN
            text = f"has an unknown balance, {stopped}; enter it with `{command(budget)}`"
            text += f". The cause: {why_unknown}"
        elif budget.total - balance.spent < cheapest:
            text = f"is used up, {stopped}; raise `{budget.unit}` if the site has more"
        elif (
            balance.spent >= _LOW_SHARE * budget.total
            or balance.left < cheapest
            or (runs_out and runs_out < balances.now + _LOW_DAYS * DAY)
        ):
            code = Code.BUDGET_LOW
            when = f", and it runs out on {_day(runs_out)}" if runs_out else ""
            text = f"is low{when}; ask for more hours, and raise `{budget.unit}`"
        else:
            continue
        yield problem(code, f"{budget.name} {text}", budget.kind)


def describe(balance: Balance, balances: Balances) -> str:
    budget = balance.budget
    text = f"{budget.name}: {_figure(budget.total)}"
    text += f" from {_day(budget.start)}" if budget.start else ""
    text += f" until {_day(budget.end)}" if budget.end else ""
    text += ", paced" * budget.pace
    if not balance.known:
        return f"{text}; what is spent is not known yet"
    text += f"; {_figure(balance.spent)} spent, {_figure(balance.reserved)} reserved"
    text += f", {_figure(balance.left)} left"
    runs_out = _runs_out(balance, balances)
    return f"{text}; runs out on {_day(runs_out)}" if runs_out else text


def command(budget: Budget) -> str:
    """The command that enters what has been spent of a budget."""
    kind = f" --kind {budget.kind}" if budget.kind else ""
    return f"glideway budget{kind} --spent-{budget.unit.replace('_', '-')} HOURS"


def _cheapest(budget: Budget, balances: Balances, kinds: Mapping[str, Kind]) -> int:
    """The least that a glidein can take from the budget, if it takes anything."""
    costs = []
    for name, kind in kinds.items():
        if balances.spending.covers(budget, name):
            least = structs.replace(smallest_glidein(kind), walltime=min(walltimes(kind)))
            with_gpu = structs.replace(least, gpus=min(1, kind.sizing.largest.gpus))
            costs += [balances.cost(budget, name, shape) for shape in (least, with_gpu)]
    return min(filter(None, costs), default=0)


def _runs_out(balance: Balance, balances: Balances) -> float | None:
    """When all will be spent at the recent rate. A paced budget is made to last."""
    budget = balance.budget
    if (unspent := budget.total - balance.spent) <= 0:
        time = balances.now
    elif not budget.pace and (rate := balances.spending.recent_rate(budget, _RATE_DAYS)) > 0:
        time = balances.now + unspent / rate
    else:
        return None
    return round(time) if time < min(budget.end or math.inf, balances.now + _FAR_OFF) else None


def _hours(amount: float) -> float:
    return round(max(0, amount) / HOUR, 6)


def _figure(amount: float) -> str:
    hours = _hours(amount)
    return f"{hours:,.0f}" if hours >= 100 else f"{round(hours, 4):.3g}"


def _day(time: float) -> str:
    return format_time(time).split()[0]
