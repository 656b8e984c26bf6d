"""What a job finds on arrival: the waiting jobs, the free capacity and the latest starts."""

from math import log1p, log2

from msgspec import Struct

from glideway.common.messages.job_events import Start
from glideway.common.messages.report import Section

USUAL_WALLTIME = 3600  # where no job at the site states one
_RECENT_SHAPES = 24
_AMPLE_CPUS = 1024


def level(seconds: float) -> float:
    """Returns `ln(1 + seconds / 60)`, the scale on which waits are learnt and scored."""
    return log1p(seconds / 60)


class Waiting(Struct, array_like=True, gc=False):
    """A group of waiting jobs of similar size. Times are in seconds."""

    max_cpus: int
    gpu: bool
    walltime: int
    count: int
    min_age: int
    max_age: int


class Recent(Struct, array_like=True, gc=False):
    """The latest start of one shape of job."""

    size: float  # log2 of its CPUs
    length: float  # log2 of its requested time
    gpu: bool
    time: int
    wait: float  # on the scale of `level`


class QueueState(Struct, array_like=True, gc=False):
    """A site or partition at the time of one report, as the features need it."""

    time: float
    blind: bool  # other users' jobs are hidden
    cpus: int
    free_cpus: int
    gpus: int
    free_gpus: int | None  # None if unknown
    usual_walltime: int
    waiting: list[Waiting]
    ending: list[int]  # entry n: the busy CPUs that reach their time limit within 2**n minutes
    recent: list[Recent]  # the oldest first


def queue_state_of(time: float, section: Section, recent: list[Recent]) -> QueueState:
    """Returns the state that a section describes, with guesses for what it leaves out."""
    queue = section.jobs or section.glideins
    walltime = _usual_walltime(section, recent)
    waiting = [
        Waiting(s.max_cpus, s.gpu, s.walltime or walltime, s.count, int(s.min_age), int(s.max_age))
        for s in section.waiting or ()
    ]
    if queue and queue.idle and not waiting:
        ages = int(queue.min_idle_time or 0), int(queue.max_idle_time or 0)
        each = queue.requested.idle.cpus // queue.idle if queue.requested else 1
        waiting = [Waiting(max(1, each), False, walltime, queue.idle, *ages)]
    if capacity := section.capacity:
        cpus, free_cpus = capacity.cpus.total, capacity.cpus.free
    else:  # without a capacity, assume that the site is full if and only if jobs wait
        cpus = (queue.requested.running.cpus if queue.requested else queue.running) if queue else 0
        free_cpus = 0 if waiting else max(_AMPLE_CPUS, cpus)
    return QueueState(
        time=time,
        blind=not section.jobs,
        cpus=max(1, cpus),
        free_cpus=free_cpus,
        gpus=capacity.gpus.total if capacity else 0,
        free_gpus=capacity.gpus.free if capacity else None,
        usual_walltime=walltime,
        waiting=waiting,
        ending=section.ending or [],
        recent=recent,
    )


def remember(recent: list[Recent], start: Start, time: float) -> list[Recent]:
    """Returns the recent starts, with this one in place of the previous one of its shape."""
    size, length = log2(start.cpus or 1), log2(start.walltime or USUAL_WALLTIME)
    gpu = start.gpus > 0
    others = [old for old in recent if old.size != size or old.length != length or old.gpu != gpu]
    new = Recent(size, length, gpu, int(time - start.ago), level(start.wait))
    return [*others[1 - _RECENT_SHAPES :], new]


def _usual_walltime(section: Section, recent: list[Recent]) -> int:
    """Returns the geometric mean of the time that waiting and recent jobs requested."""
    lengths = [log2(size.walltime) for size in section.waiting or () if size.walltime]
    lengths += [start.length for start in recent]
    return round(2 ** (sum(lengths) / len(lengths))) if lengths else USUAL_WALLTIME
