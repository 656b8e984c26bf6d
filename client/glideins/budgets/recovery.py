"""Finds out what was spent before a ledger began, from the server and the scheduler's history.

It runs once for each ledger, and errs on the high side.
"""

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
from glideway.client.schedulers.base import PartialHistoryError, Scheduler
from glideway.client.settings import ClientSettings
from glideway.client.snapshot import Job
from glideway.common.errors import GlidewayError, LinkError, RpcError, SchedulerError
from glideway.common.messages.budgets import BudgetStatus
from glideway.common.messages.calls import ErrorCode, StatusQuery
from glideway.common.messages.problems import Code
from glideway.common.messages.status import Status
from glideway.common.messages.usage import UsageQuery, UsageTable

_LONGEST_HISTORY = 366 * DAY  # that is read for a budget without `from`
_LONGEST_SILENCE = DAY  # beyond it, the caps bound the site's spending too loosely to be of use
_SAME = 0.99  # the history is taken as whole if it has this share of the server's hours


class UnknownBalanceError(GlidewayError):
    """Nothing tells what was spent. The text says why."""


class SilentServerError(UnknownBalanceError):
    """The server gives no answer."""


@dataclass
class ServerMemory:
    """What the server knows of a site."""

    charges: Charges
    # The budgets of the site's last report, and what the server had counted by then.
    reported: list[BudgetStatus] = field(default_factory=list)
    charges_by_then: Charges = field(default_factory=dict)
    reported_at: float = 0  # 0 if those figures are older than the report
    forgotten: bool = False  # a report without figures has replaced the last one with them

    def last(self, budget: Budget) -> BudgetStatus | None:
        key = budget.kind, budget.unit
        return next((each for each in self.reported if (each.kind, each.unit) == key), None)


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
        memory.forgotten = any(each.code == Code.BUDGET_UNKNOWN for each in last.problems)
        if last.budgets and last.time:
            memory.reported, memory.charges_by_then = last.budgets, charges(last.time)
            memory.reported_at = last.time if last.total else 0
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
        raise SilentServerError(f"the server has yet to say what was spent ({error})") from None
    since = min(budget.start or state.began - _LONGEST_HISTORY for budget in unknown)
    jobs, is_whole = _read_history(scheduler, since, is_needed=not server)
    history = _from_history(ledger, jobs, settings.glideins, owner)
    delivered = server.charges if server else {}
    in_history, on_server = _total(history, since), _total(delivered, since)
    if server and server.forgotten and (in_history or on_server):
        raise UnknownBalanceError(
            "glideins ran before this ledger began, and the server no longer has the report "
            "that would show any hours that an admin entered"
        )
    if is_whole and in_history + _billed_before(ledger) >= _SAME * on_server:
        before_history = {
            kind: {day: charge for day, charge in days.items() if (day + 1) * DAY <= since}
            for kind, days in delivered.items()
        }
        state.earlier = _highest(history, before_history)
    elif in_history or on_server or state.had_predecessor or (server and server.reported):
        if (
            not server
            or not all(map(server.last, unknown))
            or state.began - server.reported_at > _LONGEST_SILENCE
        ):
            raise UnknownBalanceError(
                "glideins may have run before this ledger began, and neither the server nor the "
                "scheduler's history is sure to know all of them"
            )
        state.earlier = _highest(history, delivered)
        _add_unreported(ledger, settings.glideins, balances, server.reported_at)
    state.recovered = True
    if server:
        _restore_corrections(server, unknown, balances)


def _read_history(scheduler: Scheduler, since: float, *, is_needed: bool) -> tuple[list[Job], bool]:
    """The glideins that the scheduler remembers, and whether those are surely all."""
    try:
        with calling("read_history", PartialHistoryError):
            jobs = scheduler.read_history(since)
    except PartialHistoryError as partial:
        return partial.jobs, False
    except SchedulerError as error:
        if is_needed:
            raise UnknownBalanceError(f"the scheduler's history is unreadable ({error})") from None
        jobs = None
    return jobs or [], jobs is not None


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


def _add_unreported(
    ledger: Ledger, settings: GlideinSettings, balances: Balances, reported_at: float
) -> None:
    """Charges the most that the caps allow, from the site's last report until the ledger began.

    The report has the site's own count, so this holds whichever records have reached the server.
    """
    state = ledger.budgets
    for name, kind in settings.partitions.items():
        held = balances.held(name, kind.sizing.largest)
        cpus, gpus = kind.max_total * held.cpus, kind.max_total * held.gpus
        cpus, gpus = (
            min(cpus, settings.max_total_cpus or cpus),
            min(gpus, settings.max_total_gpus or gpus),
        )
        add_time(state.earlier, name, reported_at, state.began, cpus, gpus)


def _restore_corrections(server: ServerMemory, budgets: list[Budget], balances: Balances) -> None:
    """Adds what the last report had beyond the server's records: entered or undelivered hours."""
    spending = balances.spending
    for budget in budgets:
        last = server.last(budget)
        if (
            last
            and (budget.start or 0) <= balances.now
            and (last.end or 1e11) > (budget.start or 0)
        ):
            extra = last.spent * HOUR - spending.share(budget, server.charges_by_then)
            if extra >= 1:
                spending.correct(budget, spending.spent(budget) + extra, balances.now)
