"""Finds out what was spent before a ledger began, from the server and the scheduler's history.

It runs once for each ledger, and errs on the high side.
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import date

from glideway.client.delivery import rpc_client
from glideway.client.glidein_settings import GlideinSettings
from glideway.client.glideins.accounting.charges import DAY, add_time
from glideway.client.glideins.budgets.balances import Balances
from glideway.client.glideins.budgets.spending import HOUR, Budget, midnight
from glideway.client.glideins.hooks import calling
from glideway.client.glideins.ledger import Charge, Charges, Ledger
from glideway.client.glideins.pool import Owner
from glideway.client.glideins.tracking import adopt
from glideway.client.schedulers.base import Scheduler
from glideway.client.settings import ClientSettings
from glideway.client.snapshot import Job
from glideway.common.errors import GlidewayError, LinkError, RpcError, SchedulerError
from glideway.common.messages.budgets import BudgetStatus
from glideway.common.messages.calls import ErrorCode, StatusQuery
from glideway.common.messages.status import Status
from glideway.common.messages.usage import UsageQuery, UsageTable

_LONGEST_HISTORY = 366 * DAY  # that is read for a budget without `from`
_SAME = 0.99  # the history is taken as whole if it has this share of the server's hours


class UnknownBalanceError(GlidewayError):
    """Nothing tells what was spent. The text says why."""


@dataclass
class ServerMemory:
    """What the server knows of a site."""

    charges: Charges
    # The budgets of the site's last report, and what the server had counted by then.
    reported: list[BudgetStatus] = field(default_factory=list)
    charges_by_then: Charges = field(default_factory=dict)


def ask_server(settings: ClientSettings, until: float) -> ServerMemory | None:
    """Returns None if the site has no server that keeps accounts. Raises if it gives no answer."""
    if settings.transport == "none" or settings.pulsar_config:
        return None
    site = settings.required_site()

    def charges(end: float) -> Charges:
        query = UsageQuery(until=end, by=["kind", "day"], site=site)
        found: Charges = {}
        for row in rpc_client.call(settings, "usage", query, UsageTable).rows:
            day = int((midnight(date.fromisoformat(row.day or "")) or 0) // DAY)
            charge = Charge(row.charged_core_hours * HOUR, row.charged_gpu_hours * HOUR)
            found.setdefault(row.kind or "", {})[day] = charge
        return found

    try:
        memory = ServerMemory(charges(until))
    except RpcError as error:
        if error.code == ErrorCode.METHOD_NOT_FOUND:  # a server of the first release
            return None
        raise
    except LinkError:
        names_none = settings.server == ClientSettings.server and not settings.token_file
        if names_none and settings.glideins and settings.glideins.demand_file:
            return None
        raise
    for last in rpc_client.call(settings, "status", StatusQuery(site), Status).sites:
        if last.budgets:
            memory.reported, memory.charges_by_then = (
                last.budgets,
                charges(last.time or time.time()),
            )
    return memory


def recover(
    ledger: Ledger,
    scheduler: Scheduler,
    balances: Balances,
    owner: Owner,
) -> None:
    """Fills in `ledger.budgets.earlier`, or raises UnknownBalanceError and changes nothing."""
    state, settings = ledger.budgets, scheduler.settings
    assert settings.glideins
    unknown = [each.budget for each in balances.all if not each.known]
    try:
        server = ask_server(settings, state.began)
    except GlidewayError as error:
        raise UnknownBalanceError(f"the server has yet to say what was spent ({error})") from None
    since = min(budget.start or state.began - _LONGEST_HISTORY for budget in unknown)
    try:
        with calling("read_history"):
            jobs = scheduler.read_history(since)
    except SchedulerError as error:
        if not server:
            raise UnknownBalanceError(f"the scheduler's history is unreadable ({error})") from None
        jobs = None
    history = _from_history(ledger, jobs or [], settings.glideins, owner)
    delivered = server.charges if server else {}
    accounted = _total(history, since) + _billed_before(ledger)
    if jobs is not None and accounted >= _SAME * _total(delivered, since):
        before_history = {
            kind: {day: charge for day, charge in days.items() if (day + 1) * DAY <= since}
            for kind, days in delivered.items()
        }
        state.earlier = _highest(history, before_history)
    elif delivered or state.had_predecessor or (server and server.reported):
        if not server or settings.glideins.demand_file:  # it runs on while no record is delivered
            raise UnknownBalanceError(
                "an earlier ledger is lost, and neither the server nor the scheduler's history "
                "is sure to know all of its glideins"
            )
        state.earlier = _highest(history, delivered)
        _add_undelivered(ledger, settings, balances)
    state.recovered = True
    if server:
        _restore_corrections(server, unknown, balances)


def _from_history(
    ledger: Ledger, jobs: Iterable[Job], settings: GlideinSettings, owner: Owner
) -> Charges:
    """The charges of the glideins that had ended when the ledger began, and are not in it."""
    charges: Charges = {}
    for job in jobs:
        billed = job.label in ledger.bills and job.id in ledger.bills[job.label].runs
        ran_before = 0 < job.started_at < job.ended_at <= ledger.budgets.began
        if ran_before and not billed and owner.may_own(job.label):
            kind = adopt(job.label, job, settings, owner.site, ledger.time).kind
            add_time(charges, kind, job.started_at, job.ended_at, job.cpus, job.gpus)
    return charges


def _billed_before(ledger: Ledger) -> float:
    """The core-seconds from before the ledger began, of the glideins that it found in the queue."""
    began = ledger.budgets.began
    runs = (run for bill in ledger.bills.values() for run in bill.runs.values())
    return sum(
        run.cpus * max(0, min(began, run.ended or began) - (run.started or began)) for run in runs
    )


def _total(charges: Charges, since: float) -> float:
    days = (pair for each in charges.values() for pair in each.items())
    return sum(charge.core_seconds for day, charge in days if (day + 1) * DAY > since)


def _highest(*sources: Charges) -> Charges:
    merged: Charges = {}
    for kind, days in (pair for source in sources for pair in source.items()):
        for day, charge in days.items():
            most = merged.setdefault(kind, {}).setdefault(day, Charge())
            most.core_seconds = max(most.core_seconds, charge.core_seconds)
            most.gpu_seconds = max(most.gpu_seconds, charge.gpu_seconds)
    return merged


def _add_undelivered(ledger: Ledger, settings: ClientSettings, balances: Balances) -> None:
    """Charges the most that glideins can have used of which no record reached the server.

    A site that cannot deliver gets no grants. So they are those that waited at the last delivery,
    and those of one more cycle.
    """
    assert settings.glideins
    day = int(ledger.budgets.began // DAY)
    for name, kind in settings.glideins.partitions.items():
        count = min(kind.max_total, kind.max_idle) + min(kind.max_total, kind.max_per_cycle)
        held = balances.held(name, kind.sizing.largest)
        charge = ledger.budgets.earlier.setdefault(name, {}).setdefault(day, Charge())
        charge.core_seconds += count * held.cpus * held.walltime
        charge.gpu_seconds += count * held.gpus * held.walltime


def _restore_corrections(server: ServerMemory, budgets: list[Budget], balances: Balances) -> None:
    """Adds what the last report had beyond the server's own count: the hours an admin entered."""
    spending = balances.spending
    reported = {(each.kind, each.unit): each for each in server.reported}
    for budget in budgets:
        last = reported.get((budget.kind, budget.unit))
        if (
            last
            and (budget.start or 0) <= balances.now
            and (last.end or 1e11) > (budget.start or 0)
        ):
            extra = last.spent * HOUR - spending.share(budget, server.charges_by_then)
            if extra >= 1:
                spending.correct(budget, spending.spent(budget) + extra, balances.now)
