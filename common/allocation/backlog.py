"""The idle jobs that nothing is on its way for yet, as an allocation counts them down."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from msgspec.structs import replace

from glideway.common.allocation.sizing import jobs_that_fit, size_for, usable_time
from glideway.common.messages.glideins import Demand, FreeSlot, Need, Shape, Sizing

# A worker that is no glidein, and has left a job idle for this long, evidently refuses it.
REFUSED_AFTER = 300
# Once jobs have waited this long, no one site's word counts for more than half of them.
OVERDUE_AFTER = 1800

SiteName = str | None  # None stands for all pyglidein clients


@dataclass(slots=True, eq=False)
class JobGroup:
    """The idle jobs of one shape."""

    shape: Shape
    age: float = 0
    unmet: int = 0  # those without a free slot
    open: float = 0  # of these, the ones that no glidein is counted for


class Backlog:
    """Glideins count with a weight of at most 1: the less, the later they are expected."""

    def __init__(self, demand: Demand) -> None:
        self.jobs = _hardest_first(demand.needs)
        self._least_memory = min((jobs.shape.memory_mb for jobs in self.jobs), default=0)
        self._held: dict[
            tuple[SiteName, JobGroup], tuple[int, float]
        ] = {}  # at face value; weighted
        self._runnable: dict[tuple[Sizing | None, Shape], list[JobGroup]] = {}
        self._served: dict[Sizing, dict[JobGroup, Shape]] = {}
        for slot in sorted(demand.free_slots, key=lambda slot: _by_size(slot.shape)):
            self._occupy(slot)
        for jobs in self.jobs:
            jobs.open = jobs.unmet

    def served_by(self, sizing: Sizing) -> dict[JobGroup, Shape]:
        """The jobs that a kind serves, each with the glidein that it would start for them."""
        if sizing not in self._served:
            sizes = ((jobs, size_for(sizing, jobs.shape)) for jobs in self.jobs)
            self._served[sizing] = {jobs: shape for jobs, shape in sizes if shape}
        return self._served[sizing]

    def runnable(self, sizing: Sizing | None, glidein: Shape) -> list[JobGroup]:
        """The jobs that such a glidein could run, the hardest to place first."""
        if (found := self._runnable.get((sizing, glidein))) is None:
            room = usable(glidein)
            served = self.served_by(sizing) if sizing else self.jobs
            found = self._runnable[sizing, glidein] = list(_that_fit(room, served))
        return found

    def wanted(self, site: SiteName, jobs: JobGroup, weight: float) -> int:
        """For how many more of these jobs a site may hold glideins. Never for one job twice."""
        held, counted = self._held.get((site, jobs), (0, 0))
        doubted = max(0, counted - _most_trusted(jobs)) if counted else 0
        return max(0, min(jobs.unmet - held, math.ceil((jobs.open - doubted) / weight - 1e-6)))

    def count(self, site: SiteName, jobs: JobGroup, number: int, weight: float) -> None:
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
        first: JobGroup | None = None,
    ) -> int:
        """Fills up to `count` equal glideins with open jobs. Returns how many got any."""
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
        left = slot.count
        while left:
            fitting = _that_fit(slot.shape, self.jobs)
            welcome = (jobs for jobs in fitting if slot.glidein or jobs.age < REFUSED_AFTER)
            load, times = self._pack(slot.shape, welcome, lambda jobs: jobs.unmet, left)
            if not load:
                break
            for jobs, each in load:
                jobs.unmet -= each * times
            left -= times

    def _pack(
        self,
        room: Shape,
        candidates: Iterable[JobGroup],
        wanted: Callable[[JobGroup], int],
        most: int,
    ) -> tuple[list[tuple[JobGroup, int]], int]:
        """What one slot takes of jobs that each fit it, and how many slots can take the same."""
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
    return replace(glidein, walltime=usable_time(glidein.walltime))


def _that_fit(room: Shape, candidates: Iterable[JobGroup]) -> Iterator[JobGroup]:
    """As `jobs_that_fit` has it, with the numbers compared in place: this is the inner loop."""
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


def _most_trusted(jobs: JobGroup) -> float:
    if jobs.age < OVERDUE_AFTER:
        return jobs.unmet
    return 0.5 if jobs.unmet == 1 else math.ceil(jobs.unmet / 2)


def _by_size(shape: Shape) -> tuple[int, Shape]:
    return shape.gpus, shape


def _hardest_first(needs: Iterable[Need]) -> list[JobGroup]:
    alike: dict[Shape, list[Need]] = defaultdict(list)
    for need in needs:
        if need.count:
            alike[need.shape if need.shape.cpus else replace(need.shape, cpus=1)].append(need)
    return [
        JobGroup(shape, max(n.age for n in alike[shape]), sum(n.count for n in alike[shape]))
        for shape in sorted(alike, key=_by_size, reverse=True)
    ]
