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

from glideway.common.allocation.backlog import NEGLIGIBLE, Backlog, SiteName
from glideway.common.allocation.job_classes import ClassSet, JobClass
from glideway.common.allocation.kind_state import KindState
from glideway.common.allocation.probes import share_probes
from glideway.common.allocation.site_state import MOST_PER_JOB, SOON, SiteState, weight_of
from glideway.common.allocation.sizing import jobs_that_fit, size_for, usable
from glideway.common.allocation.standing import FIRST_CREDIT, Trust, claimed_cpus
from glideway.common.messages.glideins import (
    Counted,
    Demand,
    Grant,
    Match,
    Supply,
)

# A kind gets new glideins if its delay is at most this many times as long as other sites will take
# to start the open jobs. More shortens the jobs' waits, and has more glideins cancelled.
PATIENCE = 1.25


class Shares(NamedTuple):
    """The allocator's answer, by site."""

    grants: dict[str, list[Grant]]
    counted: dict[str, dict[str, Counted]]  # and then by kind
    covers: dict[str, int]  # the jobs that its glideins count for; only of the believed sites


def allocate(
    demand: Demand,
    supplies: Mapping[str, Supply],
    other_waiting: Sequence[tuple[float, int]] = (),
    matches: Mapping[str, Mapping[str, Match]] | None = None,
    patience: float = PATIENCE,
    trusts: Mapping[str, Trust] | None = None,
) -> Shares:
    """Returns each site's grants, and what was counted for each of its kinds.

    `other_waiting` holds (age, count) for the glideins that wait at pyglidein clients' sites.
    `matches` is by site and kind; without it, every job matches. A kind that is offered but is not
    in `matches` is left out of the answer, so that its site leaves it as it is.
    `trusts` is by site; without it, all are taken at their word.
    """
    verdicts = [match.verdicts for kinds in (matches or {}).values() for match in kinds.values()]
    of_slots = [slot.verdicts for slot in demand.free_slots if slot.verdicts is not None]
    if any(len(each) != len(demand.needs) for each in verdicts + of_slots):
        raise ValueError("the verdicts are for another demand: each must have a letter per class")
    backlog = Backlog(demand, verdicts)
    sites = [
        SiteState(
            backlog,
            name,
            supplies[name],
            None if matches is None else matches.get(name, {}),
            trusts[name] if trusts else Trust(),
            demand.joined,
        )
        for name in sorted(supplies)
    ]
    believed = [site for site in sites if site.trust.believed]
    doubted = [site for site in sites if not site.trust.believed]
    shares = Shares({}, {site.name: {} for site in sites}, {})
    if trusts:
        backlog.credit = {site.name: site.trust.credit for site in believed}
        served = reduce(or_, (kind.runs for kind in _kinds(sites)), 0)
        jobs = sum(each.unmet for each in backlog.classes.members(served))
        backlog.credit[None] = max(FIRST_CREDIT, jobs // 2)
    _serve(backlog, believed, other_waiting, patience, shares)
    shares.covers.update((site.name, backlog.covered_by(site.name)) for site in believed)
    for site in sorted(doubted, key=lambda site: claimed_cpus(site.supply)):
        _serve(backlog, [site], (), patience, shares)
    ages: dict[ClassSet, float] = {0: 0}
    shares.grants.update((site.name, _grants(backlog, site, ages)) for site in sites)
    return shares


def _kinds(sites: Iterable[SiteState]) -> list[KindState]:
    return [kind for site in sites for kind in site.kinds.values()]


def _serve(
    backlog: Backlog,
    sites: list[SiteState],
    others: Sequence[tuple[float, int]],
    patience: float,
    shares: Shares,
) -> None:
    """Shares the open jobs among these sites: first within their credit, and then the rest."""
    kinds = _kinds(sites)
    if backlog.unmet:
        for kind in kinds:
            _retry(backlog, kind)
        _share(backlog, sites, others, patience)
        backlog.credit.clear()
        rest = [site for site in sites if site.name in backlog.cut_short]
        backlog.cut_short.clear()
        if rest:
            _share(backlog, rest, (), patience)
        share_probes(backlog, kinds)
    summaries = backlog.summarize([(kind.site, kind.runs) for kind in kinds])
    for kind, counted in zip(kinds, summaries, strict=True):
        counted.probe, counted.too_slow = kind.probe, bool(kind.too_slow_for)
        shares.counted[kind.site][kind.offer.kind] = counted


def _share(
    backlog: Backlog, sites: list[SiteState], others: Sequence[tuple[float, int]], patience: float
) -> None:
    """Decides which waiting glideins to keep and which new ones to start, tier by tier."""
    # Waiting glideins count before new ones, so that none is cancelled to make way for a new one.
    for granted in True, False:
        alike = [site for site in sites if site.trust.granted == granted]
        for site in alike:
            _count_starting(backlog, site)
        for tier in _tiers(alike):
            _keep(backlog, tier)
    _count_others(backlog, others, reduce(or_, (kind.runs for kind in _kinds(sites)), 0))
    tiers = _tiers(sites)
    for tier in tiers:
        _start(backlog, tier, patience, spend_gpus=False)
    for tier in tiers:
        with_gpus = [k for k in tier if k.offer.sizing.fixed and k.offer.sizing.largest.gpus]
        _start(backlog, with_gpus, patience, spend_gpus=True)


def _tiers(sites: list[SiteState]) -> list[list[KindState]]:
    by_tier: dict[int, list[KindState]] = defaultdict(list)
    for kind in _kinds(sites):
        by_tier[kind.tier].append(kind)
    return [by_tier[tier] for tier in sorted(by_tier)]


def _count_starting(backlog: Backlog, site: SiteState) -> None:
    """Counts glideins that have started, but have not yet joined the pool, against the demand."""
    weight = weight_of(site.trust.least_delay)
    for (kind, shape), count in site.unjoined.items():
        used = backlog.cover(site.name, site.runs(kind), shape, count, weight)
        site.unjoined[kind, shape] = count - used


def _count_others(backlog: Backlog, others: Sequence[tuple[float, int]], served: ClassSet) -> None:
    """Counts pyglidein clients' waiting glideins against the demand.

    What they can run is unknown, so each covers one of the easiest jobs. Only jobs that some kind
    serves count: others would use these glideins up, and leave the rest to be supplied twice.
    """
    easiest_last = list(backlog.classes.members(served))
    for age, claimed in sorted(others):
        count = backlog.within_credit(None, claimed, 1)
        weight = weight_of(age)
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
        kept = kind.kept.get(cohort.shape, 0)
        kind.kept[cohort.shape] = kept + backlog.cover(
            kind.site, kind.runs, cohort.shape, cohort.waiting_count - kept, kind.weight, kind.rate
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
            left = classes & backlog.open & ~kind.too_slow_for
            if left and kind.has_room() and kind.site not in backlog.cut_short:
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
            if not kind.has_room() or kind.site in backlog.cut_short:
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


def _grants(backlog: Backlog, site: SiteState, ages: dict[ClassSet, float]) -> list[Grant]:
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
