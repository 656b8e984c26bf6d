"""Which glidein runs which job. The server and the sites share these rules."""

import math
from collections.abc import Sequence
from functools import lru_cache

from msgspec.structs import replace

from glideway.common.messages.glideins import Priority, Shape, Sizing

# Coarse steps keep the number of shapes small.
MEMORY_STEP = 256
DISK_STEP = 1024
_AMOUNTS = ("cpus", "memory_mb", "disk_mb", "gpus")
_FIELDS = {"memory": "memory_mb", "disk": "disk_mb"}


def usable_time(walltime: int) -> int:
    """The part of a glidein's walltime that jobs can use. The rest is to start and shut down."""
    return walltime - min(600, walltime // 5)


def usable(glidein: Shape) -> Shape:
    """A glidein's shape, with its walltime cut to the part that jobs can use."""
    return replace(glidein, walltime=usable_time(glidein.walltime))


def largest_job(sizing: Sizing) -> Shape:
    """The most that a job may need, if a kind is to serve it."""
    room = usable(sizing.largest)
    if sizing.memory_per_core and not sizing.fixed:
        return replace(room, memory_mb=min(room.memory_mb, room.cpus * sizing.memory_per_core))
    return room


def jobs_that_fit(room: Shape, job: Shape) -> int:
    """How many such jobs can run at once in `room`, whose whole walltime must be usable."""
    if job.os and room.os and job.os.lower() != room.os.lower():
        return 0
    if room.walltime and job.walltime > room.walltime:
        return 0
    limits = (getattr(room, name) // need for name in _AMOUNTS if (need := getattr(job, name)))
    return int(min(limits, default=room.cpus))


@lru_cache(maxsize=1 << 17)
def size_for(sizing: Sizing, job: Shape) -> Shape | None:
    """The glidein that a kind would start for a job, or None if it does not serve the job."""
    largest = sizing.largest
    too_small = any(getattr(job, name) < getattr(sizing.smallest, name) for name in _AMOUNTS)
    if too_small or not jobs_that_fit(largest_job(sizing), job):
        return None
    if sizing.fixed:
        return largest
    cpus, most_memory = max(1, job.cpus), largest.memory_mb
    if sizing.memory_per_core:
        cpus = max(cpus, math.ceil(job.memory_mb / sizing.memory_per_core))
        most_memory = min(most_memory, cpus * sizing.memory_per_core)
    memory_mb = min(most_memory, round_up(job.memory_mb, MEMORY_STEP))
    disk_mb = min(largest.disk_mb, round_up(job.disk_mb, DISK_STEP))
    return replace(largest, cpus=cpus, memory_mb=memory_mb, disk_mb=disk_mb, gpus=job.gpus)


def allows(sizing: Sizing, glidein: Shape) -> bool:
    """Whether a kind's own limits permit a glidein that the server asks for."""
    largest = sizing.largest
    if sizing.fixed:
        return glidein == largest
    most_memory = glidein.cpus * sizing.memory_per_core or largest.memory_mb
    return (
        (glidein.walltime, glidein.os) == (largest.walltime, largest.os)
        and glidein.cpus > 0
        and 0 < glidein.memory_mb <= most_memory
        and all(
            getattr(sizing.smallest, name) <= getattr(glidein, name) <= getattr(largest, name)
            for name in _AMOUNTS
        )
    )


def by_priority(priorities: Sequence[Priority], shape: Shape) -> tuple[int, ...]:
    """A sort key for shapes: the largest first, or the smallest if a priority begins with `-`."""
    names = [(name.lstrip("-"), 1 if name.startswith("-") else -1) for name in priorities]
    return tuple(sign * getattr(shape, _FIELDS.get(name, name)) for name, sign in names)


def round_up(amount: int, step: int) -> int:
    return max(1, math.ceil(amount / step)) * step
