"""`BudgetEnforcer`, through which the factory applies the site's budgets."""

import logging
import time
from collections.abc import Mapping

from glideway.client.glideins.budgets import copies, recovery, status, tail
from glideway.client.glideins.budgets.balances import Balances
from glideway.client.glideins.budgets.spending import HOUR, Spending, budgets_of
from glideway.client.glideins.ledger import Ledger
from glideway.client.glideins.limits.fitting import Fit
from glideway.client.glideins.pool import Owner
from glideway.client.schedulers.base import Scheduler
from glideway.client.snapshot import Job
from glideway.common.messages.budgets import BudgetStatus
from glideway.common.messages.problems import Problem
from glideway.common.retry import ErrorLatch

log = logging.getLogger(__name__)
_RECOVERY_PAUSE = 900  # seconds; a year of the scheduler's history is too much for each cycle
_USUAL_FOR = 3600  # seconds for which a kind's latest size stands for its demand, once it is gone


class BudgetEnforcer:
    """Keeps `ledger.budgets` and the ledger's copies, and gives the balances. The methods block."""

    def __init__(self, scheduler: Scheduler, ledger: Ledger) -> None:
        assert scheduler.settings.glideins
        self._scheduler, self._ledger = scheduler, ledger
        self._settings = scheduler.settings.glideins
        self._budgets = budgets_of(self._settings)
        self._spending = Spending(self._settings, ledger)
        self._spending.note_kinds()
        self._fits = {name: Fit(kind) for name, kind in self._settings.partitions.items()}
        self._jobs: Mapping[str, list[Job]] = {}
        self._why_unknown = "the client has not learnt what was spent before its ledger began"
        self._recover_at = 0.0
        self._has_observed = self._copies_removed = False
        self.copy_error = ErrorLatch(log, "the copies of the ledger are saved again")

    def note_moves(self, last_submitted: Mapping[str, float]) -> None:
        """Takes the kinds that have spent at other sites, and when they last submitted there."""
        moved_in = self._ledger.budgets.moved_in
        for kind, last in last_submitted.items():
            if kind not in moved_in or moved_in[kind] < last:
                moved_in[kind] = max(time.time(), last)

    def take_notes(self) -> None:
        """Takes in what an admin has entered.

        Call it before a reading's charges are added, which may be from after the admin's figure.
        """
        state = self._ledger.budgets
        waiting = copies.read_notes(self._scheduler.settings) if self._budgets else {}
        for notes in (notes for name, notes in waiting.items() if name not in state.notes_taken):
            for note in notes:
                self._spending.correct(note.budget, note.hours * HOUR, self._now())
        state.notes_taken = list(waiting)

    def observe(
        self,
        fits: dict[str, Fit],
        jobs: Mapping[str, list[Job]],
        owner: Owner,
        *,
        is_first: bool,
    ) -> dict[str, Fit]:
        """Follows the ledger's latest reading. Returns the fits, cut to what the budgets allow."""
        ledger, state = self._ledger, self._ledger.budgets
        self._fits, self._jobs, self._has_observed = fits, jobs, True
        state.began = state.began or ledger.time
        state.had_predecessor |= is_first and bool(jobs)
        if not self._budgets:
            return fits
        unknown = [each for each in self._budgets if not self._spending.is_known(each)]
        if unknown and all(map(self._spending.lacks_other_sites, unknown)):
            self._why_unknown = "a kind's earlier glideins were charged to another site"
        elif unknown and ledger.time >= self._recover_at:
            try:
                recovery.recover(ledger, self._scheduler, self.balances(), owner)
            except recovery.UnknownBalanceError as error:
                self._why_unknown = str(error)
                if not isinstance(error, recovery.SilentServerError):
                    self._recover_at = ledger.time + _RECOVERY_PAUSE
        usual = state.usual_sizes | {
            e.kind: (e.shape, ledger.time) for e in ledger.entries.values()
        }
        state.usual_sizes = {k: v for k, v in usual.items() if ledger.time - v[1] < _USUAL_FOR}
        balances = self.balances()
        return {name: self._cut_down(name, fit, balances.copy()) for name, fit in fits.items()}

    def balances(self) -> Balances:
        balances = Balances(self._scheduler, self._ledger, self._fits, self._jobs, self._now())
        if not self._has_observed:  # only a reading shows what the scheduler will allocate
            for each in balances.all:
                each.reserved = max(
                    each.reserved, self._ledger.budgets.reserved.get(each.budget.name, 0)
                )
        return balances

    def note_reserved(self) -> None:
        """Call it before the ledger is saved."""
        self._ledger.budgets.reserved = {b.budget.name: b.reserved for b in self.balances().all}

    def statuses(self) -> list[BudgetStatus]:
        return status.statuses(self.balances())

    def problems(self) -> list[Problem]:
        kinds = {name: fit.kind for name, fit in self._fits.items()}
        return list(status.problems(self.balances(), kinds, self._why_unknown))

    def describe(self) -> list[str]:
        balances = self.balances()
        return [status.describe(each, balances) for each in balances.all]

    def save_copies(self) -> None:
        """Call it each time that the ledger has been saved."""
        settings = self._scheduler.settings
        if not self._budgets:  # they would go out of date
            if not self._copies_removed:
                copies.remove_copies(settings)
            self._copies_removed = True
            return
        self.copy_error.update(copies.save_copies(self._ledger, settings))
        copies.remove_notes(settings, self._ledger.budgets.notes_taken)

    def _cut_down(self, name: str, fit: Fit, balances: Balances) -> Fit:
        if not fit.offered or not balances.of_kind(name):
            return fit
        for entry in self._ledger.entries.values():
            if entry.kind == name and entry.waiting:
                balances.take(name, entry.shape, -entry.waiting)
        usual, _ = self._ledger.budgets.usual_sizes.get(name, (None, 0))
        return tail.cut_down(name, fit, balances, usual)

    def _now(self) -> float:
        return self._ledger.time or time.time()
