"""Shares the pool's demand among the sites.

The idle jobs are counted down in a `Backlog`: first by free slots, then by glideins that are
starting or waiting. New glideins are granted for the jobs that remain, at the quickest sites first.
docs/operator/allocation.md gives the rule and its reasons.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from glideway.common.allocation.backlog import Backlog, UncoveredJobs, usable
from glideway.common.allocation.sizing import by_priority, jobs_that_fit
from glideway.common.messages.glideins import (
    Cohort,
    Counted,
    Demand,
    Grant,
    Headroom,
    Match,
    Offer,
    Priority,
    Shape,
    Sizing,
    Supply,
)

SOON = 90  # seconds; a glidein that is expected to start within this time counts in full
MOST_PER_JOB = 16  # the most glideins that slow sites may hold, between them, for one job
QUICKEST = 60  # seconds; the unit of the tiers, so quicker sites than this rank no higher

# Jobs that a kind serves, each with the shape of the glidein that it would start for them.
Candidates = list[tuple[UncoveredJobs, Shape]]


@dataclass(slots=True, eq=False)
class _KindState:
    """One kind at one site during an allocation: its offer, and its grants so far."""

    site: str
    offer: Offer
    room: int
    site_room: Headroom  # shared by the site's kinds
    tier: int  # 0 for the quickest; each tier takes twice as long to start a glidein
    weight: float  # how much each of its glideins counts against the demand
    cohorts: dict[Shape, Cohort]
    start: dict[Shape, int] = field(default_factory=dict)
    kept: dict[Shape, int] = field(default_factory=dict)

    def has_room(self) -> bool:
        return min(self.room, self.site_room.glideins, self.site_room.cpus) > 0

    def room_for(self, shape: Shape) -> int:
        room = self.site_room
        most = min(self.room, room.glideins, room.cpus // shape.cpus)
        return min(most, room.gpus // shape.gpus) if shape.gpus else most

    def grant(self, shape: Shape, count: int) -> None:
        self.start[shape] = self.start.get(shape, 0) + count
        self.room -= count
        self.site_room.glideins -= count
        self.site_room.cpus -= count * shape.cpus
        self.site_room.gpus -= count * shape.gpus

    def backs_off(self, shape: Shape) -> bool:
        return shape in self.cohorts and self.cohorts[shape].allowed is not None


class Shares(NamedTuple):
    """The allocator's answer, by site."""

    grants: dict[str, list[Grant]]
    counted: dict[str, dict[str, Counted]]  # and then by kind


def allocate(
    demand: Demand,
    supplies: Mapping[str, Supply],
    other_waiting: Sequence[tuple[float, int]] = (),
    matches: Mapping[str, Mapping[str, Match]] | None = None,
) -> Shares:
    """Returns each site's grants.

    `other_waiting` holds (age, count) for the glideins that wait at pyglidein clients' sites.
    """
    backlog = Backlog(demand)
    sites = {site: _kinds_of(site, supplies[site]) for site in sorted(supplies)}
    if any(jobs.unmet for jobs in backlog.jobs):
        for site, kinds in sites.items():
            _count_starting(backlog, site, supplies[site], kinds, demand.joined)
        _share(backlog, [k for kinds in sites.values() for k in kinds.values()], other_waiting)
    ages: dict[tuple[Sizing | None, Shape], float] = {}
    grants = {site: _grants(backlog, supplies[site], kinds, ages) for site, kinds in sites.items()}
    return Shares(grants, {})


def _share(backlog: Backlog, kinds: list[_KindState], others: Sequence[tuple[float, int]]) -> None:
    """Decides which waiting glideins to keep and which new ones to start, tier by tier."""
    by_tier: dict[int, list[_KindState]] = defaultdict(list)
    for kind in kinds:
        _probe(backlog, kind)
        by_tier[kind.tier].append(kind)
    tiers = [by_tier[tier] for tier in sorted(by_tier)]
    # Waiting glideins count before new ones, so that none is cancelled to make way for a new one.
    for tier in tiers:
        _keep(backlog, tier)
    _count_others(backlog, others)
    for tier in tiers:
        _start(backlog, tier, spend_gpus=False)
    for tier in tiers:
        with_gpus = [k for k in tier if k.offer.sizing.fixed and k.offer.sizing.largest.gpus]
        _start(backlog, with_gpus, spend_gpus=True)


def _kinds_of(site: str, supply: Supply) -> dict[str, _KindState]:
    cohorts: dict[str, dict[Shape, Cohort]] = defaultdict(dict)
    for cohort in supply.cohorts:
        cohorts[cohort.kind][cohort.shape] = cohort
    site_room, kinds = replace(supply.room), {}
    for offer in supply.offers:
        own = cohorts[offer.kind]
        delay = max(offer.start_delay or 0, _mean_age(own.values()))
        tier = int(math.log2(min(max(1, (supply.interval + delay) / QUICKEST), 2**16)))
        kinds[offer.kind] = _KindState(
            site, offer, offer.room, site_room, tier, _weight(delay), own
        )
    return kinds


def _mean_age(cohorts: Iterable[Cohort]) -> float:
    """How long the cohorts' waiting glideins have waited, on average."""
    waiting = [batch for cohort in cohorts for batch in cohort.waiting]
    return sum(age * count for age, count in waiting) / max(1, sum(n for _, n in waiting))


def _weight(delay: float) -> float:
    """How much a glidein counts if it is expected after `delay` seconds: (SOON / delay) ** 2.

    The result is at most 1, and at least 1 / MOST_PER_JOB.
    """
    return max(1 / MOST_PER_JOB, (SOON / max(SOON, delay)) ** 2)


def _count_starting(
    backlog: Backlog,
    site: str,
    supply: Supply,
    kinds: dict[str, _KindState],
    joined: dict[str, int],
) -> None:
    """Counts glideins that have started, but have not yet joined the pool, against the demand."""
    for cohort in supply.cohorts:
        if cohort.starting and cohort.allowed is None:
            unjoined = (min(s.recent, s.running - joined.get(s.tag, 0)) for s in cohort.starting)
            sizing = kinds[cohort.kind].offer.sizing if cohort.kind in kinds else None
            backlog.cover(site, sizing, cohort.shape, sum(max(0, n) for n in unjoined), 1)


def _count_others(backlog: Backlog, others: Sequence[tuple[float, int]]) -> None:
    """Counts pyglidein clients' waiting glideins against the demand.

    Their size is unknown, so each covers one of the smallest jobs.
    """
    smallest = list(backlog.jobs)
    for age, count in sorted(others):
        weight = _weight(age)
        while count and smallest:
            number = min(count, backlog.wanted(None, smallest[-1], weight))
            backlog.count(None, smallest[-1], number, weight)
            if count := count - number:
                smallest.pop()


def _probe(backlog: Backlog, kind: _KindState) -> None:
    """Grants or keeps one probe for each shape whose pause is over, if jobs still need it.

    A probe is not counted against the demand, because it may well fail.
    """
    if probing := [cohort for cohort in kind.cohorts.values() if cohort.allowed]:
        sizes = backlog.served_by(kind.offer.sizing)
        needed = {shape for jobs, shape in sizes.items() if jobs.unmet}
        for cohort in (cohort for cohort in probing if cohort.shape in needed):
            if cohort.waiting_count:
                kind.kept[cohort.shape] = 1
            elif kind.room_for(cohort.shape):
                kind.grant(cohort.shape, 1)


def _keep(backlog: Backlog, kinds: list[_KindState]) -> None:
    """Counts waiting glideins against the demand. Those for which no job is left are surplus.

    Small glideins are counted first, because large ones can run more kinds of job.
    """
    waiting = [
        (kind, cohort)
        for kind in kinds
        for cohort in kind.cohorts.values()
        if cohort.waiting and cohort.allowed is None
    ]
    for kind, cohort in sorted(waiting, key=lambda pair: (pair[1].shape.gpus, pair[1].shape)):
        kind.kept[cohort.shape] = backlog.cover(
            kind.site, kind.offer.sizing, cohort.shape, cohort.waiting_count, kind.weight
        )


def _start(backlog: Backlog, kinds: list[_KindState], spend_gpus: bool) -> None:
    """Grants new glideins for the open jobs to the kinds of one tier.

    In a first pass each kind gets an even share. In a second, any kind with room takes what is
    left. Only with `spend_gpus` may a glidein with GPUs be started for jobs that need none.
    """
    kinds = sorted((kind for kind in kinds if kind.has_room()), key=lambda kind: kind.room)
    preferences = [(kind.offer.sizing, kind.offer.priorities) for kind in kinds]
    candidates_by_preference: dict[tuple[Sizing, tuple[Priority, ...]], Candidates] = {}
    competing_kinds: dict[UncoveredJobs, int] = defaultdict(int)
    for preference, number in Counter(preferences).items():
        candidates_by_preference[preference] = _candidates(backlog, *preference, spend_gpus)
        for jobs, _ in candidates_by_preference[preference]:
            competing_kinds[jobs] += number
    even = {jobs: jobs.open / number for jobs, number in competing_kinds.items()}
    for shares in even, {jobs: jobs.open for jobs in competing_kinds}:
        for kind, preference in zip(kinds, preferences, strict=True):
            _take(backlog, kind, candidates_by_preference[preference], shares)


def _candidates(
    backlog: Backlog, sizing: Sizing, priorities: Sequence[Priority], spend_gpus: bool
) -> Candidates:
    """The open jobs that a kind serves, sorted by its priorities and then by age."""
    candidates = [
        (jobs, shape)
        for jobs, shape in backlog.served_by(sizing).items()
        if jobs.open > 0 and (spend_gpus or jobs.shape.gpus or not shape.gpus)
    ]
    candidates.sort(key=lambda item: (by_priority(priorities, item[0].shape), -item[0].age))
    return candidates


def _take(
    backlog: Backlog, kind: _KindState, candidates: Candidates, shares: dict[UncoveredJobs, float]
) -> None:
    """Grants a kind glideins for its share of each candidate, until it has no room left."""
    for jobs, shape in candidates:
        if jobs.open <= 0 or kind.backs_off(shape):
            continue
        if not kind.has_room():
            return
        if (room := kind.room_for(shape)) and (each := jobs_that_fit(usable(shape), jobs.shape)):
            share = math.ceil(shares[jobs] / kind.weight)
            wanted = min(share, backlog.wanted(kind.site, jobs, kind.weight))
            count = min(room, math.ceil(wanted / each))
            if used := backlog.cover(kind.site, kind.offer.sizing, shape, count, kind.weight, jobs):
                kind.grant(shape, used)


def _grants(
    backlog: Backlog,
    supply: Supply,
    kinds: dict[str, _KindState],
    ages: dict[tuple[Sizing | None, Shape], float],
) -> list[Grant]:
    """A site's grants: one for each cohort that it reported, and one for each new shape.

    `ages` caches the grants' `demand_age`, which is the same for all sites with equal sizes.
    """
    known = [(cohort.kind, cohort.shape) for cohort in supply.cohorts]
    new = [(name, shape) for name, kind in kinds.items() for shape in kind.start]
    grants = []
    for name, shape in dict.fromkeys(known + new):
        kind = kinds.get(name)
        start, kept = (kind.start.get(shape, 0), kind.kept.get(shape, 0)) if kind else (0, 0)
        key = kind.offer.sizing if kind else None, shape
        if key not in ages:
            ages[key] = max((jobs.age for jobs in backlog.runnable(*key)), default=0)
        grants.append(Grant(name, shape, start, kept + start, ages[key]))
    return grants
