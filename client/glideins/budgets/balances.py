"""What is left of each budget once glideins have reserved their walltime, and what that allows."""

import bisect
import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from msgspec import structs

from glideway.client.glidein_settings import Kind
from glideway.client.glideins.budgets.spending import Budget, Spending, budgets_of
from glideway.client.glideins.ledger import Entry, Ledger
from glideway.client.glideins.limits.fitting import Fit, smallest_glidein
from glideway.client.glideins.limits.holdings import Holdings, enforced_walltime
from glideway.client.schedulers.base import Scheduler
from glideway.client.snapshot import Job
from glideway.common.messages.glideins import Headroom, Shape

_ALL = 10**9  # glideins


def with_amount(shape: Shape, amount: str, value: int) -> Shape:
    return structs.replace(shape, **{amount: value})


@dataclass
class Balance:
    """The state of one budget."""

    budget: Budget
    known: bool  # if not, `spent` is only a lower bound
    spent: float
    reserved: float
    paced: float  # how much may be spent or reserved by now; infinite without `pace`

    @property
    def left(self) -> float:
        return self.budget.total - self.spent - self.reserved


class Balances:
    """The balances of all budgets. The planner updates them as it decides.

    `jobs` holds the site's glideins by tag. `now` is by the scheduler's clock.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        ledger: Ledger,
        fits: Mapping[str, Fit],
        jobs: Mapping[str, list[Job]],
        now: float,
    ) -> None:
        settings = scheduler.settings.glideins
        assert settings
        self.now, self.interval = now, scheduler.settings.interval
        self.spending = Spending(settings, ledger)
        self._kinds = settings.partitions
        self._enforced = partial(enforced_walltime, scheduler)
        self._expected = Holdings(ledger, fits).expected
        self.all = [self._opening(budget) for budget in budgets_of(settings)]
        for tag, entry in ledger.entries.items() if self.all else ():
            self._reserve(entry, jobs.get(tag, []), ledger.time)

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin.all = [replace(each) for each in self.all]
        return twin

    def of_kind(self, kind: str) -> list[Balance]:
        return [each for each in self.all if self.spending.covers(each.budget, kind)]

    def held(self, kind: str, shape: Shape) -> Shape:
        """The most CPUs and GPUs that one glidein will hold, and for how long."""
        walltime = self._enforced(kind, shape.walltime)
        return structs.replace(self._expected(kind, shape), walltime=walltime)

    def cost(self, budget: Budget, kind: str, shape: Shape) -> int:
        """The most that one glidein will be charged."""
        held = self.held(kind, shape)
        return budget.rate(held) * held.walltime

    def take(self, kind: str, shape: Shape, count: int) -> None:
        """Reserves the walltime of waiting glideins. A negative count gives it back."""
        for each in self.of_kind(kind):
            each.reserved += count * self.cost(each.budget, kind, shape)

    def limits(self, kind: str, shape: Shape) -> dict[str, int]:
        """How many more such glideins each budget allows, by the words that name it as the limit.

        A negative number is that of the waiting glideins to cancel.
        """
        return dict(pair for each in self.of_kind(kind) for pair in self._limits(each, kind, shape))

    def room(self, kind: str, shape: Shape) -> int:
        return min(self.limits(kind, shape).values(), default=_ALL)

    def most(self, kind: str, least: Shape, amount: str, largest: int) -> int:
        """How far one amount of a shape can grow, with the budgets still paying for one glidein."""

        def is_too_much(value: int) -> bool:
            return self.room(kind, with_amount(least, amount, value)) <= 0

        if not is_too_much(largest):
            return largest
        lowest: int = getattr(least, amount)
        return lowest + bisect.bisect_left(range(lowest + 1, largest), True, key=is_too_much)

    def headroom(self, name: str, kind: Kind) -> Headroom | None:
        """How many more glideins, CPUs and GPUs a kind's budgets pay for. None if it has none."""
        if not self.of_kind(name):
            return None
        smallest = smallest_glidein(kind)

        def in_all(amount: str) -> int:
            most = self.most(name, smallest, amount, getattr(kind.sizing.largest, amount))
            return most * self.room(name, with_amount(smallest, amount, most))

        amounts = self.room(name, smallest), in_all("cpus"), in_all("gpus")
        return Headroom(*(min(_ALL, max(0, each)) for each in amounts))

    def _limits(self, balance: Balance, kind: str, shape: Shape) -> Iterator[tuple[str, int]]:
        budget = balance.budget
        if not (cost := self.cost(budget, kind, shape)):
            return
        # A waiting glidein may start at any time until the next cycle has cancelled it.
        latest_end = self.now + 2 * self.interval + self._enforced(kind, shape.walltime)
        if self.now < (budget.start or 0) or latest_end > (budget.end or math.inf):
            yield f"the period of {budget.name}", -_ALL
        elif not balance.known:
            yield f"the unknown balance of {budget.name}", 0
        else:
            yield budget.name, min(_ALL, math.floor(balance.left / cost))
            if budget.pace:  # one glidein may go beyond the pace, or a large one would never start
                ahead = balance.paced - balance.spent - balance.reserved
                yield f"the pace of {budget.name}", min(_ALL, max(0, math.ceil(ahead / cost)))

    def _opening(self, budget: Budget) -> Balance:
        spending, paced = self.spending, math.inf
        if budget.pace and budget.end:
            # What is reserved now is spent over one walltime, so the share is that of its end.
            kinds = [kind for name, kind in self._kinds.items() if spending.covers(budget, name)]
            horizon = self.now + max(kind.walltime for kind in kinds)
            start = spending.first_day(budget)
            paced = budget.total * (horizon - start) / max(1, budget.end - start)
        return Balance(budget, spending.is_known(budget), spending.spent(budget), 0, paced)

    def _reserve(self, entry: Entry, jobs: list[Job], charged_until: float) -> None:
        shape = entry.shape
        if entry.adopted:  # its walltime is a guess, unless the queue shows it
            guess = shape.walltime or max(int(kind.walltime) for kind in self._kinds.values())
            shape = structs.replace(shape, walltime=max([0, *(j.walltime for j in jobs)]) or guess)
        self.take(entry.kind, shape, entry.waiting)
        walltime = self._enforced(entry.kind, shape.walltime)
        remaining = [min(walltime, max(0, at + walltime - charged_until)) for at in entry.started]
        extra = Shape(entry.extra_cpus, gpus=entry.extra_gpus)
        for each in self.of_kind(entry.kind) if remaining else ():
            rate = each.budget.rate
            each.reserved += rate(shape) * sum(remaining) + rate(extra) * max(remaining)
