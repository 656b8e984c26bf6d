"""Shares the pool's demand among the sites.

The idle jobs are counted down in a `Backlog`: first by free slots, then by glideins that are
starting or waiting. New glideins are granted for the jobs that remain, at the quickest sites first.
docs/operator/allocation.md gives the rule and its reasons.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

from msgspec.structs import replace

from glideway.common.allocation.backlog import NEGLIGIBLE, Backlog, SiteName
from glideway.common.allocation.job_classes import ClassSet, JobClass
from glideway.common.allocation.kind_state import KindState
from glideway.common.allocation.probes import share_probes
from glideway.common.allocation.sizing import jobs_that_fit, size_for, usable
from glideway.common.messages.glideins import (
    YES,
    Cohort,
    Counted,
    Demand,
    Grant,
    Match,
    Shape,
    Supply,
)

SOON = 90  # seconds; a glidein that is expected to start within this time counts in full
MOST_PER_JOB = 16  # the most glideins that slow sites may hold, between them, for one job
# A kind gets new glideins if its delay is at most this many times as long as other sites will take
# to start the open jobs. More shortens the jobs' waits, and has more glideins cancelled.
PATIENCE = 1.25
QUICKEST = 60  # seconds; the unit of the tiers, so quicker sites than this rank no higher


class Shares(NamedTuple):
    """The allocator's answer, by site."""

    grants: dict[str, list[Grant]]
    counted: dict[str, dict[str, Counted]]  # and then by kind


class _Site:
    """A site's supply, and the state of each kind that it offers and that has been matched."""

    __slots__ = ("_backlog", "_matches", "kinds", "name", "supply")

    def __init__(
        self, backlog: Backlog, name: str, supply: Supply, matches: Mapping[str, Match] | None
    ) -> None:
        self.name, self.supply, self._backlog, self._matches = name, supply, backlog, matches
        self.kinds: dict[str, KindState] = {}
        cohorts: dict[str, dict[Shape, Cohort]] = defaultdict(dict)
        for cohort in supply.cohorts:
            cohorts[cohort.kind][cohort.shape] = cohort
        room = replace(supply.room)
        for offer in supply.offers:
            if matches is None or offer.kind in matches:
                own, match = cohorts[offer.kind], matches[offer.kind] if matches else None
                runs = self.runs(offer.kind) & backlog.classes.served_by(offer.sizing)
                delay = max(offer.start_delay or 0, _mean_age(own.values()))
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
                    weight=_weight(delay),
                    rate=1 / turnover,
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


def allocate(
    demand: Demand,
    supplies: Mapping[str, Supply],
    other_waiting: Sequence[tuple[float, int]] = (),
    matches: Mapping[str, Mapping[str, Match]] | None = None,
    patience: float = PATIENCE,
) -> Shares:
    """Returns each site's grants, and what was counted for each of its kinds.

    `other_waiting` holds (age, count) for the glideins that wait at pyglidein clients' sites.
    `matches` is by site and kind; without it, every job matches. A kind that is offered but is not
    in `matches` is left out of the answer, so that its site leaves it as it is.
    """
    verdicts = [match.verdicts for kinds in (matches or {}).values() for match in kinds.values()]
    of_slots = [slot.verdicts for slot in demand.free_slots if slot.verdicts is not None]
    if any(len(each) != len(demand.needs) for each in verdicts + of_slots):
        raise ValueError("the verdicts are for another demand: each must have a letter per class")
    backlog = Backlog(demand, verdicts)
    sites = [
        _Site(backlog, name, supplies[name], None if matches is None else matches.get(name, {}))
        for name in sorted(supplies)
    ]
    kinds = [kind for site in sites for kind in site.kinds.values()]
    if backlog.unmet:
        for site in sites:
            _count_starting(backlog, site, demand.joined)
        _share(backlog, kinds, other_waiting, patience)
        share_probes(backlog, kinds)
    ages: dict[ClassSet, float] = {0: 0}
    shares = Shares(
        {site.name: _grants(backlog, site, ages) for site in sites},
        {site.name: {} for site in sites},
    )
    summaries = backlog.summarize([(kind.site, kind.runs) for kind in kinds])
    for kind, counted in zip(kinds, summaries, strict=True):
        counted.probe, counted.too_slow = kind.probe, bool(kind.too_slow_for)
        shares.counted[kind.site][kind.offer.kind] = counted
    return shares


def _share(
    backlog: Backlog, kinds: list[KindState], others: Sequence[tuple[float, int]], patience: float
) -> None:
    """Decides which waiting glideins to keep and which new ones to start, tier by tier."""
    by_tier: dict[int, list[KindState]] = defaultdict(list)
    for kind in kinds:
        _retry(backlog, kind)
        by_tier[kind.tier].append(kind)
    tiers = [by_tier[tier] for tier in sorted(by_tier)]
    # Waiting glideins count before new ones, so that none is cancelled to make way for a new one.
    for tier in tiers:
        _keep(backlog, tier)
    _count_others(backlog, others, reduce(or_, (kind.runs for kind in kinds), 0))
    for tier in tiers:
        _start(backlog, tier, patience, spend_gpus=False)
    for tier in tiers:
        with_gpus = [k for k in tier if k.offer.sizing.fixed and k.offer.sizing.largest.gpus]
        _start(backlog, with_gpus, patience, spend_gpus=True)


def _mean_age(cohorts: Iterable[Cohort]) -> float:
    """How long the cohorts' waiting glideins have waited, on average."""
    waiting = [batch for cohort in cohorts for batch in cohort.waiting]
    return sum(age * count for age, count in waiting) / max(1, sum(n for _, n in waiting))


def _weight(delay: float) -> float:
    """How much a glidein counts if it is expected after `delay` seconds: (SOON / delay) ** 2.

    The result is at most 1, and at least 1 / MOST_PER_JOB.
    """
    return max(1 / MOST_PER_JOB, (SOON / max(SOON, delay)) ** 2)


def _count_starting(backlog: Backlog, site: _Site, joined: dict[str, int]) -> None:
    """Counts glideins that have started, but have not yet joined the pool, against the demand."""
    for cohort in site.supply.cohorts:
        if cohort.starting and cohort.allowed is None:
            unjoined = (min(s.recent, s.running - joined.get(s.tag, 0)) for s in cohort.starting)
            count = sum(max(0, n) for n in unjoined)
            backlog.cover(site.name, site.runs(cohort.kind), cohort.shape, count, 1)


def _count_others(backlog: Backlog, others: Sequence[tuple[float, int]], served: ClassSet) -> None:
    """Counts pyglidein clients' waiting glideins against the demand.

    What they can run is unknown, so each covers one of the easiest jobs. Only jobs that some kind
    serves count: others would use these glideins up, and leave the rest to be supplied twice.
    """
    easiest_last = list(backlog.classes.members(served))
    for age, count in sorted(others):
        weight = _weight(age)
        while count and easiest_last:
            number = min(count, backlog.wanted(None, easiest_last[-1], weight))
            backlog.count(None, easiest_last[-1], number, weight)
            if count := count - number:
                easiest_last.pop()


def _retry(backlog: Backlog, kind: KindState) -> None:
    """Grants or keeps one glidein for each shape whose back-off pause is over, if jobs need it.

    It is not counted against the demand, because it may well fail.
    """
    for shape, cohort in kind.cohorts.items():
        if not cohort.allowed:
            continue
        fitting = backlog.classes.members(kind.runs & backlog.unmet & backlog.that_fit(shape))
        if any(size_for(kind.offer.sizing, jobs.shape) == shape for jobs in fitting):
            if cohort.waiting_count:
                kind.kept[shape] = 1
            elif kind.room_for(shape):
                kind.grant(shape, 1)


def _keep(backlog: Backlog, kinds: list[KindState]) -> None:
    """Counts waiting glideins against the demand. Those for which no job is left are surplus.

    Glideins that are small or match few classes are counted first, as the others have more uses.
    """
    waiting = [
        (kind, cohort)
        for kind in sorted(kinds, key=lambda kind: kind.runs.bit_count())
        for cohort in kind.cohorts.values()
        if cohort.waiting and cohort.allowed is None
    ]
    for kind, cohort in sorted(waiting, key=lambda pair: (pair[1].shape.gpus, pair[1].shape)):
        kind.kept[cohort.shape] = backlog.cover(
            kind.site, kind.runs, cohort.shape, cohort.waiting_count, kind.weight, kind.rate
        )


def _start(backlog: Backlog, kinds: list[KindState], patience: float, spend_gpus: bool) -> None:
    """Grants new glideins for the open jobs to the kinds of one tier.

    In a first pass each kind gets an even share. In a second, any kind with room takes what is
    left. Only with `spend_gpus` may a glidein with GPUs be started for jobs that need none.
    """
    kinds = sorted((kind for kind in kinds if kind.has_room()), key=lambda kind: kind.room)
    candidates = [_candidates(backlog, kind, spend_gpus) for kind in kinds]
    _rule_out(backlog, kinds, candidates, patience)
    competing_kinds: dict[JobClass, int] = defaultdict(int)
    for classes, number in Counter(candidates).items():
        for jobs in backlog.classes.members(classes):
            competing_kinds[jobs] += number
    even = {jobs: jobs.open / number for jobs, number in competing_kinds.items()}
    for shares in even, {jobs: jobs.open for jobs in competing_kinds}:
        for kind, classes in zip(kinds, candidates, strict=True):
            if (left := classes & backlog.open & ~kind.too_slow_for) and kind.has_room():
                _take(backlog, kind, left, shares, patience)


def _candidates(backlog: Backlog, kind: KindState, spend_gpus: bool) -> ClassSet:
    """The open classes for which a kind may start glideins."""
    sizing, classes = kind.offer.sizing, kind.runs & backlog.open
    if sizing.fixed and sizing.largest.gpus and not spend_gpus:
        return classes & backlog.classes.with_gpus
    return classes


def _rule_out(
    backlog: Backlog, kinds: list[KindState], candidates: list[ClassSet], patience: float
) -> None:
    """Marks the classes for which even a tier's quickest kind is too slow.

    This only saves time: `_take` would find the same, for thousands of kinds one by one.
    """
    delay = min((kind.delay for kind in kinds), default=0)
    hopeless = backlog.classes.where(lambda jobs: _too_slow(backlog, None, delay, jobs, patience))
    for kind, classes in zip(kinds, candidates, strict=True) if hopeless else ():
        kind.too_slow_for |= classes & hopeless & ~backlog.held_by(kind.site)


def _take(
    backlog: Backlog,
    kind: KindState,
    candidates: ClassSet,
    shares: dict[JobClass, float],
    patience: float,
) -> None:
    """Grants a kind glideins for its share of each candidate, until it has no room left."""
    for jobs in backlog.preferred(candidates, kind.offer.priorities):
        if jobs.open > NEGLIGIBLE and _too_slow(backlog, kind.site, kind.delay, jobs, patience):
            kind.too_slow_for |= jobs.bit
            continue
        if not (wanted := backlog.wanted(kind.site, jobs, kind.weight)):
            continue
        shape = size_for(kind.offer.sizing, jobs.shape)
        if not shape or kind.allowed(shape) is not None:
            continue
        if (room := kind.room_for(shape)) and (each := jobs_that_fit(usable(shape), jobs.shape)):
            share = math.ceil(shares[jobs] / kind.weight)
            count = min(room, math.ceil(min(share, wanted) / each))
            if used := backlog.cover(
                kind.site, kind.runs, shape, count, kind.weight, kind.rate, jobs
            ):
                kind.grant(shape, used)
            if not kind.has_room():
                return


def _too_slow(
    backlog: Backlog, site: SiteName, delay: float, jobs: JobClass, patience: float
) -> bool:
    """Whether other sites will start the open jobs within the delay of a site's new glidein.

    Such a glidein would most likely be cancelled. The margin keeps a few jobs from depending on
    the luck of a few glideins.
    """
    started_meanwhile = delay * backlog.rate_elsewhere(site, jobs)
    return delay > SOON and started_meanwhile > patience * jobs.open + MOST_PER_JOB


def _grants(backlog: Backlog, site: _Site, ages: dict[ClassSet, float]) -> list[Grant]:
    """A site's grants: one for each cohort that it reported, and one for each new shape.

    `ages` caches the grants' `demand_age`, by the classes that their glideins could run.
    """
    unmatched = {offer.kind for offer in site.supply.offers} - site.kinds.keys()
    known = [(c.kind, c.shape) for c in site.supply.cohorts if c.kind not in unmatched]
    new = [(name, shape) for name, kind in site.kinds.items() for shape in kind.start]
    grants = []
    for name, shape in dict.fromkeys(known + new):
        kind = site.kinds.get(name)
        start, kept = (kind.start.get(shape, 0), kind.kept.get(shape, 0)) if kind else (0, 0)
        if (runnable := site.runs(name) & backlog.that_fit(shape)) not in ages:
            ages[runnable] = next(backlog.preferred(runnable)).age
        grants.append(Grant(name, shape, start, kept + start, ages[runnable]))
    return grants
