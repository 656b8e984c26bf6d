"""Keeps count, during an allocation, of the idle jobs that still need a glidein."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from msgspec.structs import replace

from glideway.common.allocation.sizing import jobs_that_fit, size_for, usable_time
from glideway.common.messages.glideins import Demand, FreeSlot, Need, Shape, Sizing

# If a job stays idle for this many seconds beside a free slot that is not a glidein's, that slot
# evidently refuses the job, and does not count for it.
REFUSED_AFTER = 300
# Once jobs have been idle for this many seconds, one site's glideins count for at most half of
# them. So a site that promises glideins and never starts them cannot hold the jobs back.
OVERDUE_AFTER = 1800

SiteName = str | None  # None stands for all pyglidein clients


@dataclass(slots=True, eq=False)
class UncoveredJobs:
    """The idle jobs of one shape."""

    shape: Shape
    age: float = 0
    unmet: int = 0  # how many have no free slot
    open: float = 0  # `unmet`, less the weighted glideins that are counted for them


class Backlog:
    """The pool's idle jobs, less those that free slots and glideins are expected to run.

    A glidein counts with a weight of at most 1. The later it is expected to start, the smaller its
    weight, so several slow sites may each hold a glidein for the same job.
    """

    def __init__(self, demand: Demand) -> None:
        self.jobs = _largest_first(demand.needs)
        self._least_memory = min((jobs.shape.memory_mb for jobs in self.jobs), default=0)
        # How many jobs each site holds glideins for: (the plain number, the weighted number).
        self._held: dict[tuple[SiteName, UncoveredJobs], tuple[int, float]] = {}
        self._runnable: dict[tuple[Sizing | None, Shape], list[UncoveredJobs]] = {}
        self._served: dict[Sizing, dict[UncoveredJobs, Shape]] = {}
        for slot in sorted(demand.free_slots, key=lambda slot: _by_size(slot.shape)):
            self._occupy(slot)
        for jobs in self.jobs:
            jobs.open = jobs.unmet

    def served_by(self, sizing: Sizing) -> dict[UncoveredJobs, Shape]:
        """The jobs that a kind serves, each with the glidein that it would start for them."""
        if sizing not in self._served:
            sizes = ((jobs, size_for(sizing, jobs.shape)) for jobs in self.jobs)
            self._served[sizing] = {jobs: shape for jobs, shape in sizes if shape}
        return self._served[sizing]

    def runnable(self, sizing: Sizing | None, glidein: Shape) -> list[UncoveredJobs]:
        """The jobs that a glidein of this kind and shape could run, the largest first.

        `sizing` is None if the site no longer offers the kind.
        """
        if (found := self._runnable.get((sizing, glidein))) is None:
            room = usable(glidein)
            served = self.served_by(sizing) if sizing else self.jobs
            found = self._runnable[sizing, glidein] = list(_that_fit(room, served))
        return found

    def wanted(self, site: SiteName, jobs: UncoveredJobs, weight: float) -> int:
        """For how many more of these jobs a site may hold glideins of this weight.

        A site never holds two glideins for the same job.
        """
        held, counted = self._held.get((site, jobs), (0, 0))
        untrusted = max(0, counted - _most_trusted(jobs)) if counted else 0
        return max(0, min(jobs.unmet - held, math.ceil((jobs.open - untrusted) / weight - 1e-6)))

    def count(self, site: SiteName, jobs: UncoveredJobs, number: int, weight: float) -> None:
        """Records that a site's glideins will run `number` of these jobs."""
        held, before = self._held.get((site, jobs), (0, 0))
        after, most = before + number * weight, _most_trusted(jobs)
        self._held[site, jobs] = held + number, after
        jobs.open -= min(after, most) - min(before, most)

    def cover(
        self,
        site: SiteName,
        sizing: Sizing | None,
        glidein: Shape,
        count: int,
        weight: float,
        first: UncoveredJobs | None = None,
    ) -> int:
        """Assigns open jobs to up to `count` equal glideins, and returns how many got a job.

        Each glidein is filled with the jobs of `first`, if given, before any others.
        """
        used = 0
        while used < count:
            others = (j for j in self.runnable(sizing, glidein) if j.open > 0 and j is not first)
            candidates = chain([first] if first else [], others)
            load, times = self._pack(
                glidein, candidates, lambda jobs: self.wanted(site, jobs, weight), count - used
            )
            if not load:
                break
            for jobs, each in load:
                self.count(site, jobs, each * times, weight)
            used += times
        return used

    def _occupy(self, slot: FreeSlot) -> None:
        """Takes the jobs that these free slots can run out of the demand."""
        left = slot.count
        while left:
            fitting = _that_fit(slot.shape, self.jobs)
            accepted = (jobs for jobs in fitting if slot.glidein or jobs.age < REFUSED_AFTER)
            load, times = self._pack(slot.shape, accepted, lambda jobs: jobs.unmet, left)
            if not load:
                break
            for jobs, each in load:
                jobs.unmet -= each * times
            left -= times

    def _pack(
        self,
        room: Shape,
        candidates: Iterable[UncoveredJobs],
        wanted: Callable[[UncoveredJobs], int],
        most: int,
    ) -> tuple[list[tuple[UncoveredJobs, int]], int]:
        """Fills one slot with jobs, each of which must fit the empty slot.

        Returns how many it takes of each group, and how many slots (up to `most`) can be filled in
        the same way.
        """
        cpus, memory, disk, gpus = room.cpus, room.memory_mb, room.disk_mb, room.gpus
        load = []
        for jobs in candidates:
            job = jobs.shape
            if job.cpus > cpus or job.memory_mb > memory or not (number := wanted(jobs)):
                continue
            each = min(
                number,
                cpus // job.cpus,
                memory // job.memory_mb if job.memory_mb else number,
                disk // job.disk_mb if job.disk_mb else number,
                gpus // job.gpus if job.gpus else number,
            )
            if each:
                load.append((jobs, each))
                most = min(most, number // each)
                cpus, memory = cpus - each * job.cpus, memory - each * job.memory_mb
                disk, gpus = disk - each * job.disk_mb, gpus - each * job.gpus
                if not cpus or memory < self._least_memory:
                    break
        return load, most


def usable(glidein: Shape) -> Shape:
    """A glidein's shape, with its walltime cut to the part that jobs can use."""
    return replace(glidein, walltime=usable_time(glidein.walltime))


def _that_fit(room: Shape, candidates: Iterable[UncoveredJobs]) -> Iterator[UncoveredJobs]:
    """The jobs for which `jobs_that_fit` is not 0.

    The comparisons are written out, because calling that function for every job triples the time
    that an allocation takes.
    """
    cpus, memory, disk, gpus = room.cpus, room.memory_mb, room.disk_mb, room.gpus
    walltime = room.walltime or math.inf
    for jobs in candidates:
        job = jobs.shape
        if (
            job.cpus <= cpus
            and job.memory_mb <= memory
            and job.disk_mb <= disk
            and job.gpus <= gpus
            and job.walltime <= walltime
            and (not job.os or jobs_that_fit(room, job))
        ):
            yield jobs


def _most_trusted(jobs: UncoveredJobs) -> float:
    """How many of these jobs the glideins of a single site may count for."""
    if jobs.age < OVERDUE_AFTER:
        return jobs.unmet
    return 0.5 if jobs.unmet == 1 else math.ceil(jobs.unmet / 2)


def _by_size(shape: Shape) -> tuple[int, Shape]:
    return shape.gpus, shape


def _largest_first(needs: Iterable[Need]) -> list[UncoveredJobs]:
    """Merges needs of equal shape, and sorts them: the most GPUs first, then the largest."""
    alike: dict[Shape, list[Need]] = defaultdict(list)
    for need in needs:
        if need.count:
            alike[need.shape if need.shape.cpus else replace(need.shape, cpus=1)].append(need)
    return [
        UncoveredJobs(shape, max(n.age for n in alike[shape]), sum(n.count for n in alike[shape]))
        for shape in sorted(alike, key=_by_size, reverse=True)
    ]
