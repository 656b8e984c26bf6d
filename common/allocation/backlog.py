"""Keeps count, during an allocation, of the idle jobs that still need a glidein."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress

from glideway.common.allocation.job_classes import ClassSet, JobClass, JobClasses
from glideway.common.allocation.sizing import by_priority, usable
from glideway.common.messages.fields import MAX_COUNT
from glideway.common.messages.glideins import YES, Counted, Demand, FreeSlot, Priority, Shape

# If a job stays idle for this many seconds beside a free slot that is not a glidein's, that slot
# evidently refuses the job, and does not count for it.
REFUSED_AFTER = 300
# Once jobs have been idle for this many seconds, one site's glideins count for at most half of
# them. So a site that promises glideins and never starts them cannot hold the jobs back.
OVERDUE_AFTER = 1800
LARGEST_NODE = 512  # jobs; a site's last glidein may take it past its credit, if it has no more
NEGLIGIBLE = 1e-6  # of a job; sums of weights are not exact

SiteName = str | None  # None stands for all pyglidein clients


class Backlog:
    """The pool's idle jobs, less those that free slots and glideins are expected to run.

    A glidein counts with a weight of at most 1. The later it is expected to start, the smaller its
    weight, so several slow sites may each hold a glidein for the same job.
    """

    def __init__(self, demand: Demand, verdicts_of_kinds: Iterable[str]) -> None:
        self.classes = classes = JobClasses(demand.needs, verdicts_of_kinds)
        # What each site holds for a class: (the number of jobs, the weighted number, their rate).
        self._held: dict[SiteName, dict[JobClass, tuple[int, float, float]]] = defaultdict(dict)
        self.credit: dict[SiteName, float] = {}  # the jobs that a site may still cover; else any
        self.cut_short: set[SiteName] = set()  # the sites that have met the end of their credit
        self._fitting: dict[Shape, ClassSet] = {}
        self._preferred: dict[tuple[Priority, ...], list[JobClass]] = {}
        self.unmet = classes.all  # the classes with jobs that have no free slot
        young = classes.where(lambda jobs: jobs.age < REFUSED_AFTER)
        for slot in sorted(demand.free_slots, key=lambda slot: (slot.shape.gpus, slot.shape)):
            self._occupy(slot, classes.all if slot.glidein else young)
        for jobs in classes.in_order:
            jobs.open = jobs.unmet
        self.open = self.unmet  # the classes with jobs that glideins do not cover either

    def that_fit(self, glidein: Shape) -> ClassSet:
        """The classes that a glidein has the size and the time for."""
        if (found := self._fitting.get(glidein)) is None:
            found = self._fitting[glidein] = self.classes.that_fit(usable(glidein))
        return found

    def preferred(
        self, classes: ClassSet, priorities: tuple[Priority, ...] = ()
    ) -> Iterator[JobClass]:
        """The classes of a set, sorted by a kind's priorities and then the oldest first."""
        if priorities not in self._preferred:
            self._preferred[priorities] = sorted(
                self.classes.in_order,
                key=lambda jobs: (by_priority(priorities, jobs.shape), -jobs.age),
            )
        return (jobs for jobs in self._preferred[priorities] if jobs.bit & classes)

    def wanted(self, site: SiteName, jobs: JobClass, weight: float) -> int:
        """For how many more of these jobs a site may hold glideins of this weight.

        A site never holds two glideins for the same job.
        """
        held, counted, _ = self._held[site].get(jobs, (0, 0, 0))
        untrusted = max(0, counted - _most_trusted(jobs)) if counted else 0
        uncovered = math.ceil((jobs.open - untrusted - NEGLIGIBLE) / weight)
        return max(0, min(jobs.unmet - held, uncovered))

    def rate_elsewhere(self, site: SiteName, jobs: JobClass) -> float:
        """How many of these jobs a second the glideins that wait at other sites will start.

        For overdue jobs the site that promises most is left out, as it may never deliver.
        """
        _, _, own = self._held[site].get(jobs, (0, 0, 0))
        return jobs.rate - own - (jobs.top_rate if jobs.age >= OVERDUE_AFTER else 0)

    def held_by(self, site: SiteName) -> ClassSet:
        """The classes for which a site's glideins have been counted."""
        return sum(jobs.bit for jobs in self._held[site])

    def covered_by(self, site: SiteName) -> int:
        """For how many jobs a site's glideins have been counted, whatever their weight."""
        return sum(held for held, _, _ in self._held[site].values())

    def within_credit(self, site: SiteName, glideins: int, jobs_each: int) -> int:
        """Charges a site for as many of these glideins as its credit allows, and returns that."""
        if (left := self.credit.get(site, math.inf)) < glideins * jobs_each:
            self.cut_short.add(site)
            whole = math.ceil if jobs_each <= LARGEST_NODE else math.floor
            glideins = whole(max(0, left) / jobs_each)
        self.credit[site] = left - glideins * jobs_each
        return glideins

    def count(
        self, site: SiteName, jobs: JobClass, number: int, weight: float, rate: float = 0
    ) -> None:
        """Records that a site's glideins will run `number` of these jobs."""
        held, before, site_rate = self._held[site].get(jobs, (0, 0, 0))
        after, most = before + number * weight, _most_trusted(jobs)
        site_rate += number * rate
        self._held[site][jobs] = held + number, after, site_rate
        jobs.rate += number * rate
        jobs.top_rate = max(jobs.top_rate, site_rate)
        jobs.open -= min(after, most) - min(before, most)
        if jobs.open <= NEGLIGIBLE:
            self.open &= ~jobs.bit

    def cover(
        self,
        site: SiteName,
        runs: ClassSet,
        glidein: Shape,
        count: int,
        weight: float,
        rate: float = 0,
        first: JobClass | None = None,
    ) -> int:
        """Assigns open jobs of `runs` to up to `count` equal glideins. Returns how many got a job.

        Each glidein is filled with the jobs of `first`, if given, before any others.
        """
        used, runs = 0, runs & self.that_fit(glidein)
        while used < count and (candidates := runs & self.open):
            load, times = self._pack(
                glidein, candidates, lambda j: self.wanted(site, j, weight), count - used, first
            )
            if load:
                times = self.within_credit(site, times, sum(each for _, each in load))
            if not load or not times:
                break
            for jobs, each in load:
                self.count(site, jobs, each * times, weight, rate)
            used += times
        return used

    def summarize(self, kinds: Sequence[tuple[str, ClassSet]]) -> Iterator[Counted]:
        """What has been counted so far, for each (site, the classes that one of its kinds runs)."""
        in_order = self.classes.in_order
        counts = [jobs.count for jobs in in_order]
        unmets = [jobs.unmet for jobs in in_order]
        opens = [max(0, jobs.open) for jobs in in_order]
        idle = sum(counts)
        totals: dict[ClassSet, tuple[int, int, float]] = {}
        for runs in {runs for _, runs in kinds}:
            flags = self.classes.flags(runs)
            totals[runs] = (
                sum(compress(counts, flags)),
                sum(compress(unmets, flags)),
                sum(compress(opens, flags)),
            )
        for site, runs in kinds:
            runnable, unmet, still_open = totals[runs]
            here, covered_here = 0, 0.0
            for jobs, (held, counted, _) in self._held[site].items():
                if jobs.bit & runs:
                    here += held
                    covered_here += min(counted, _most_trusted(jobs))
            elsewhere = max(0, min(unmet - here, round(unmet - still_open - covered_here)))
            yield Counted(
                idle=min(MAX_COUNT, idle),
                runnable=min(MAX_COUNT, runnable),
                free_slots=min(MAX_COUNT, runnable - unmet),
                here=min(MAX_COUNT, here),
                elsewhere=min(MAX_COUNT, elsewhere),
            )

    def _occupy(self, slot: FreeSlot, accepted: ClassSet) -> None:
        """Takes the jobs that these free slots can run out of the demand."""
        accepted &= self.unmet & self.classes.that_fit(slot.shape)
        if accepted and slot.verdicts is not None:
            accepted &= self.classes.with_verdict(slot.verdicts, YES)
        left = slot.count
        while left and (candidates := accepted & self.unmet):
            load, times = self._pack(slot.shape, candidates, lambda jobs: jobs.unmet, left)
            for jobs, each in load:
                jobs.unmet -= each * times
                if not jobs.unmet:
                    self.unmet &= ~jobs.bit
            left -= times

    def _pack(
        self,
        room: Shape,
        candidates: ClassSet,
        wanted: Callable[[JobClass], int],
        most: int,
        first: JobClass | None = None,
    ) -> tuple[list[tuple[JobClass, int]], int]:
        """Fills one slot with jobs, each of which must fit the empty slot.

        Returns how many it takes of each class, and how many slots (up to `most`) can be filled in
        the same way.
        """
        cpus, memory, disk, gpus = room.cpus, room.memory_mb, room.disk_mb, room.gpus
        load = []
        while candidates:
            jobs = first if first and first.bit & candidates else self.classes.first(candidates)
            candidates ^= jobs.bit
            if number := wanted(jobs):
                job = jobs.shape
                each = min(
                    number,
                    cpus // job.cpus,
                    memory // job.memory_mb if job.memory_mb else number,
                    disk // job.disk_mb if job.disk_mb else number,
                    gpus // job.gpus if job.gpus else number,
                )
                load.append((jobs, each))
                most = min(most, number // each)
                cpus, memory = cpus - each * job.cpus, memory - each * job.memory_mb
                disk, gpus = disk - each * job.disk_mb, gpus - each * job.gpus
                candidates &= self.classes.within(cpus, memory, disk, gpus) if cpus else 0
        return load, most


def _most_trusted(jobs: JobClass) -> float:
    """How many of these jobs the glideins of a single site may count for."""
    if jobs.age < OVERDUE_AFTER:
        return jobs.unmet
    return 0.5 if jobs.unmet == 1 else math.ceil(jobs.unmet / 2)
