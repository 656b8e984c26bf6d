"""One site as the allocator sees it, with the delay and weight of each of its kinds."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from glideway.common.allocation.backlog import Backlog
from glideway.common.allocation.job_classes import ClassSet
from glideway.common.allocation.kind_state import KindState
from glideway.common.allocation.standing import Trust
from glideway.common.messages.glideins import YES, Cohort, Match, Shape, Supply

SOON = 90  # seconds; a glidein that is expected to start within this time counts in full
MOST_PER_JOB = 16  # the most glideins that slow sites may hold, between them, for one job
QUICKEST = 60  # seconds; the unit of the tiers, so quicker sites than this rank no higher


class SiteState:
    """A site's supply, and the state of each kind that it offers and that has been matched."""

    __slots__ = ("_backlog", "_matches", "kinds", "name", "supply", "trust", "unjoined")

    def __init__(
        self,
        backlog: Backlog,
        name: str,
        supply: Supply,
        matches: Mapping[str, Match] | None,
        trust: Trust,
        joined: Mapping[str, int],
    ) -> None:
        self.name, self.supply, self._backlog, self._matches = name, supply, backlog, matches
        self.trust = trust
        # The glideins that have started, and that are neither in the pool nor counted yet.
        self.unjoined = {
            (cohort.kind, cohort.shape): sum(
                max(0, min(s.recent, s.running - joined.get(s.tag, 0))) for s in cohort.starting
            )
            for cohort in supply.cohorts
            if cohort.starting and cohort.allowed is None
        }
        self.kinds: dict[str, KindState] = {}
        cohorts: dict[str, dict[Shape, Cohort]] = defaultdict(dict)
        for cohort in supply.cohorts:
            cohorts[cohort.kind][cohort.shape] = cohort
        room = replace(supply.room)
        for offer in supply.offers:
            if matches is None or offer.kind in matches:
                own, match = cohorts[offer.kind], matches[offer.kind] if matches else None
                runs = self.runs(offer.kind) & backlog.classes.served_by(offer.sizing)
                delay = max(offer.start_delay or 0, _mean_age(own.values()), trust.least_delay)
                turnover = max(QUICKEST, supply.interval + delay)
                self.kinds[offer.kind] = KindState(
                    site=name,
                    offer=offer,
                    match=match,
                    runs=runs,
                    room=offer.room,
                    site_room=room,
                    delay=delay,
                    tier=int(math.log2(min(turnover / QUICKEST, 2**16))),
                    weight=weight_of(delay),
                    rate=1 / turnover if trust.proven else 0,
                    cohorts=own,
                    budget_room=offer.budget_room and replace(offer.budget_room),
                )

    def runs(self, kind: str) -> ClassSet:
        """The classes that a kind's glideins count for, whether or not it is still offered."""
        if kind in self.kinds:
            return self.kinds[kind].runs
        if self._matches is None:
            return self._backlog.classes.all
        match = self._matches.get(kind)
        return self._backlog.classes.with_verdict(match.verdicts, YES) if match else 0


def _mean_age(cohorts: Iterable[Cohort]) -> float:
    """How long the cohorts' waiting glideins have waited, on average."""
    waiting = [batch for cohort in cohorts for batch in cohort.waiting]
    return sum(age * count for age, count in waiting) / max(1, sum(n for _, n in waiting))


def weight_of(delay: float) -> float:
    """How much a glidein counts if it is expected after `delay` seconds: (SOON / delay) ** 2.

    The result is at most 1, and at least 1 / MOST_PER_JOB.
    """
    return max(1 / MOST_PER_JOB, (SOON / max(SOON, delay)) ** 2)
