"""Turns a job and the state of the queue into the numbers from which its wait is predicted."""

from math import exp, inf, log2, sqrt

from glideway.server.prediction.queue_state import QueueState, Recent, level

CASES = 4  # whether the job fits now, and whether a lesser job waits
OPEN = 0  # the case in which the job fits, and no lesser job waits
FEATURES = 18  # the first two are estimates of the wait, and the last is a constant
_AT_ONCE = 10  # seconds that a scheduler takes to start a job for which it has room
_NEXT_ROUND = 60  # seconds until the scheduler looks at a waiting job again
_QUEUE_WEIGHT = 1e-4  # of the estimate from the queue among the starts; a start just now has 1
_NEVER = 2 * 86400  # the age that is assumed when no such start is remembered


def describe(
    at: QueueState, cpus: int, gpus: int, walltime: float, minutes: int
) -> tuple[int, list[float]]:
    """Returns the case and the features of a job that arrives `minutes` after the report.

    The case is `2 * (the job does not fit now) + (a lesser job is waiting)`. Every feature but the
    constant is a logarithm.
    """
    cpus, walltime, elapsed = cpus or 1, walltime or at.usual_walltime, 60 * minutes + 30
    lacking_gpus = 0 if at.free_gpus is None else max(0, gpus - at.free_gpus)
    fits = cpus <= at.free_cpus and not lacking_gpus
    queue = _Queue(at, cpus, gpus > 0, walltime)
    blocked = queue.youngest_lesser < inf

    backlog = (queue.work + max(0, cpus - at.free_cpus) * at.usual_walltime) / at.cpus
    if gpus and at.gpus:
        backlog = max(backlog, (queue.gpu_work + lacking_gpus * at.usual_walltime) / at.gpus)
    stuck = queue.youngest_lesser if blocked else 0
    by_queue = level(_NEXT_ROUND + backlog + stuck if blocked or not fits else _AT_ONCE)
    by_starts, since_greater, since_same = like_starts(
        at.recent, at.time + elapsed, cpus, gpus > 0, walltime, by_queue, _QUEUE_WEIGHT
    )

    return 2 * (not fits) + blocked, [
        max(by_queue, by_starts) if at.blind else by_queue,
        by_starts,
        level(queue.narrow_work / at.cpus),
        level(queue.lesser_work / at.cpus),
        level(queue.same_work / at.cpus),
        until_free(at, cpus),
        until_free(at, cpus + queue.same_cpus),
        until_free(at, cpus + queue.narrow_cpus),
        until_free(at, cpus + queue.cpus),
        level(elapsed + queue.youngest) if at.waiting else 0,
        level(elapsed + queue.oldest_lesser) if blocked else 0,
        log2(1 + queue.similar),
        level(since_greater),
        level(since_same),
        log2(1 + at.free_cpus),
        log2((at.free_cpus + 0.5) / cpus),
        level(walltime),
        5,
    ]


class _Queue:
    """Sums over the waiting jobs, as they compare with a new job. Work is in CPU seconds.

    A *narrow* job needs no more CPUs than the new one. A *lesser* job is narrow, and asks for no
    more time either. A *same* job has about the same CPUs and time, and a *similar* one is within a
    factor of two in both.
    """

    def __init__(self, at: QueueState, cpus: int, gpu: bool, walltime: float) -> None:
        self.cpus = self.narrow_cpus = self.same_cpus = self.similar = self.oldest_lesser = 0
        self.work = self.narrow_work = self.lesser_work = self.same_work = self.gpu_work = 0
        self.youngest = self.youngest_lesser = inf
        width = 1 << (cpus - 1).bit_length()
        for group in at.waiting:
            wanted = group.count * group.max_cpus
            work, length = wanted * group.walltime, group.walltime / walltime
            self.cpus += wanted
            self.work += work
            if group.min_age < self.youngest:
                self.youngest = group.min_age
            if group.gpu:
                self.gpu_work += group.count * group.walltime
                if not gpu:
                    continue
            if 0.5 <= length <= 2 and width <= 2 * group.max_cpus <= 4 * width:
                self.similar += group.count
            if group.max_cpus > width:
                continue
            self.narrow_cpus += wanted
            self.narrow_work += work
            if length > 1.25:  # with some slack, since a group gives only its mean walltime
                continue
            self.lesser_work += work
            if group.min_age < self.youngest_lesser:
                self.youngest_lesser = group.min_age
            if group.max_age > self.oldest_lesser:
                self.oldest_lesser = group.max_age
            if group.max_cpus == width and length >= 0.75:
                self.same_cpus += wanted
                self.same_work += work


def until_free(at: QueueState, cpus: int) -> float:
    """Returns the time until so many CPUs are free, on the scale of `level`.

    It assumes that the running jobs use all of their time, and that no other job starts.
    """
    lacking, seconds = cpus - at.free_cpus, 45
    if lacking <= 0:
        return 0
    for freed in at.ending:
        lacking -= freed
        if lacking <= 0:
            break
        seconds *= 2
    return level(seconds if at.ending else at.usual_walltime)


def like_starts(
    recent: list[Recent],
    now: float,
    cpus: int,
    gpu: bool,
    walltime: float,
    default: float,
    default_weight: float,
) -> tuple[float, float, float]:
    """Returns three numbers about the jobs that started recently.

    The first is their mean wait, in which jobs that are alike and recent count most:

        weight = exp(-|log2(CPU ratio)| - 0.7 * |log2(walltime ratio)|) / sqrt(1 + age / 60)

    The wait `default` is part of that mean. The second is the seconds since a job started that was
    at least as large and as long as this one. The third is the seconds since one of the same shape
    started.
    """
    size, length, weights = log2(cpus), log2(walltime), default_weight
    total = weights * default
    since_greater = since_same = float(_NEVER)
    for start in recent:
        if start.gpu == gpu:
            wider, longer, age = start.size - size, start.length - length, now - start.time
            weight = exp(-abs(wider) - 0.7 * abs(longer)) / sqrt(1 + age / 60)
            weights += weight
            total += weight * start.wait
            if wider >= 0 and longer >= 0:
                since_greater = age
                if wider == longer == 0:
                    since_same = age
    return total / weights, since_greater, since_same
