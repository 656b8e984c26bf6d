"""The budgets of a site's settings, and what the ledger says has been spent of each."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from typing import get_args

from glideway.client.glidein_settings import GlideinSettings
from glideway.client.glideins.accounting.charges import DAY
from glideway.client.glideins.ledger import Charge, Charges, Correction, Ledger
from glideway.common.messages.budgets import Unit
from glideway.common.messages.glideins import Shape

HOUR = 3600


@dataclass(frozen=True)
class Budget:
    """One amount of a `budget` table. Amounts in this package are core-seconds or GPU-seconds."""

    kind: str | None  # None is the whole site
    unit: Unit
    total: float
    start: float | None
    end: float | None
    pace: bool

    @property
    def name(self) -> str:
        owner = "the site's budget" if self.kind is None else f"the budget of {self.kind}"
        return f"{owner} for {self.unit_name}"

    @property
    def unit_name(self) -> str:
        return "core-hours" if self.unit == "core_hours" else "GPU-hours"

    def rate(self, held: Shape) -> int:
        """What a glidein that holds this much is charged each second."""
        return held.cpus if self.unit == "core_hours" else held.gpus

    def amount(self, charge: Charge) -> float:
        return charge.core_seconds if self.unit == "core_hours" else charge.gpu_seconds

    def includes(self, day: int) -> bool:
        """Whether a day's charges count. Those after the period do, as nothing else pays them."""
        return day * DAY >= (self.start or 0)


def budgets_of(settings: GlideinSettings) -> list[Budget]:
    tables = [(None, settings.budget), *((n, k.budget) for n, k in settings.partitions.items())]
    return [
        Budget(kind, unit, hours * HOUR, midnight(table.from_), midnight(table.until), table.pace)
        for kind, table in tables
        if table
        for unit in get_args(Unit)
        if (hours := getattr(table, unit)) is not None
    ]


def midnight(day: date | None) -> float | None:
    """When a day begins, in UTC."""
    return (day - date(1970, 1, 1)).days * DAY if day else None


class Spending:
    """Reads from the ledger what has been spent, and keeps the corrections to that."""

    def __init__(self, settings: GlideinSettings, ledger: Ledger) -> None:
        self._kinds, self._ledger, self._state = settings.partitions.keys(), ledger, ledger.budgets

    def covers(self, budget: Budget, kind: str) -> bool:
        """Whether a kind's glideins count against a budget.

        A kind that has left the settings may have been renamed, so it counts against each kind that
        never stood beside it.
        """
        if budget.kind in (None, kind):
            return True
        together = (kind in kinds and budget.kind in kinds for kinds in self._state.kind_lists)
        return kind not in self._kinds and not any(together)

    def note_kinds(self) -> None:
        known = self._state.kind_lists
        if not any(self._kinds <= set(kinds) for kinds in known):
            known[:] = [*(each for each in known if set(each) - self._kinds), list(self._kinds)]

    def is_known(self, budget: Budget) -> bool:
        """Whether all that was spent is known, also from before this ledger began."""
        if self.lacks_other_sites(budget):
            return False
        began_in_time = 0 < self._state.began <= (budget.start or 0)
        return self._state.recovered or began_in_time or bool(self._own_correction(budget))

    def lacks_other_sites(self, budget: Budget) -> bool:
        """Whether a kind came here from another site's ledger, and no figure was entered since."""
        moves = [at for kind, at in self._state.moved_in.items() if budget.kind in (None, kind)]
        if not moves:
            return False
        own = self._own_correction(budget)
        return max(moves) > max(budget.start or 0, own.last_move if own else 0)

    def spent(self, budget: Budget) -> float:
        own = self._own_correction(budget)
        spent = self.share(budget, self._ledger.charges)
        spent += own.amount if own else self.share(budget, self._state.earlier)
        corrections = self._corrections(budget)
        later = corrections[corrections.index(own) + 1 :] if own else corrections
        return max(0, spent + sum(max(0, each.amount) for each in later))

    def correct(self, budget: Budget, spent: float, at: float) -> None:
        """Sets what has been spent, up to the ledger's last reading of the queue."""
        amount = spent - self.share(budget, self._ledger.charges)
        day = int(max(at, budget.start or 0) // DAY)
        kept = [
            c for c in self._state.corrections if (c.kind, c.unit) != (budget.kind, budget.unit)
        ]
        last_move = max(self._state.moved_in.values(), default=0)
        new = Correction(budget.kind, budget.unit, budget.start, day, amount, last_move)
        self._state.corrections = [*kept, new]

    def first_day(self, budget: Budget) -> float:
        """When the budget began: at `from`, or else with the first day that is accounted for."""
        days = [day * DAY for day, _ in self._days(budget, self._state.earlier)]
        return budget.start or min([self._state.began, *days])

    def recent_rate(self, budget: Budget, days: int) -> float:
        """What the ledger's own glideins were charged each second, in the last few days."""
        now, first = self._ledger.time, int(self._ledger.time // DAY) - days
        recent = sum(n for day, n in self._days(budget, self._ledger.charges) if day >= first)
        return recent / max(HOUR, now - max(first * DAY, budget.start or 0, self._state.began))

    def _corrections(self, budget: Budget) -> list[Correction]:
        """The corrections in the period, the oldest first. The site and the kinds share none."""
        return [
            each
            for each in self._state.corrections
            if each.unit == budget.unit
            and budget.includes(each.day)
            and (each.kind is None) == (budget.kind is None)
            and (each.kind is None or self.covers(budget, each.kind))
        ]

    def _own_correction(self, budget: Budget) -> Correction | None:
        """The correction that was made for this very budget. Any other can only add to it."""
        key = budget.kind, budget.start
        return next((c for c in self._corrections(budget) if (c.kind, c.start) == key), None)

    def share(self, budget: Budget, charges: Charges) -> float:
        """How much of these charges falls to a budget."""
        return sum(amount for _, amount in self._days(budget, charges))

    def _days(self, budget: Budget, charges: Charges) -> Iterator[tuple[int, float]]:
        for kind, days in charges.items():
            if self.covers(budget, kind):
                yield from ((d, budget.amount(c)) for d, c in days.items() if budget.includes(d))
