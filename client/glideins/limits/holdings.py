"""The CPUs and GPUs that glideins really hold, which may be more than they asked for.

The partition's limits foretell most of it. What the queue shows beyond that is remembered in the
ledger, and expected of the kind's later glideins.
"""

from collections.abc import Callable, Iterable, Mapping

from glideway.client.glidein_settings import GlideinSettings
from glideway.client.glideins.ledger import Given, Ledger
from glideway.client.glideins.limits.fitting import Fit
from glideway.client.glideins.tracking import has_started, is_live
from glideway.client.schedulers.base import Scheduler
from glideway.client.snapshot import Job
from glideway.common.allocation.sizing import jobs_that_fit, round_up
from glideway.common.messages.glideins import Shape

_LOWERED_AFTER = 86400  # seconds until a smaller amount may replace one that was seen
_FORGOTTEN_AFTER = 30 * 86400
_MOST_SHAPES = 50  # for each kind


class Holdings:
    """Applies the kinds' fits and `ledger.given`, and updates the latter."""

    def __init__(self, ledger: Ledger, fits: Mapping[str, Fit]) -> None:
        self._ledger, self._fits = ledger, fits

    def expected(self, kind: str, shape: Shape) -> Shape:
        """The CPUs and GPUs that a glidein will hold once it starts, at most.

        A size that has not been seen is taken to be rounded up to whatever others were given,
        unless a larger one got no more than was foreseen.
        """
        foreseen, known = self._foreseen(kind, shape, max), self._ledger.given.get(kind, [])
        if same := [given.held for given in known if given.asked == _size(shape)]:
            return _most([foreseen, *same])
        surprises = [given for given in known if self._is_surprise(kind, given.asked, given.held)]
        if any(jobs_that_fit(g.asked, _size(shape)) for g in known if g not in surprises):
            return foreseen
        guesses = [
            Shape(
                round_up(shape.cpus, given.held.cpus) if given.held.cpus > given.asked.cpus else 0,
                gpus=given.held.gpus if given.held.gpus > given.asked.gpus else 0,
            )
            for given in surprises
        ]
        return _most([foreseen, *guesses])

    def held(self, kind: str, shape: Shape, job: Job) -> Shape:
        """The CPUs and GPUs that a job holds. Not every queue shows whole nodes or threads."""
        least = self._foreseen(kind, shape, min)
        return Shape(max(least.cpus, job.cpus), gpus=max(least.gpus, job.gpus))

    def observe(self, jobs: Mapping[str, list[Job]]) -> None:
        """Notes in each entry what its running glideins hold, and learns from the queue."""
        ledger = self._ledger
        for tag, entry in ledger.entries.items():
            kind, shape = entry.kind, entry.shape
            entry.extra_cpus = entry.extra_gpus = 0
            by_size: dict[tuple[int, int], tuple[Shape, bool]] = {}  # most jobs are alike
            for job in filter(is_live, jobs.get(tag, [])):
                if (size := (job.cpus, job.gpus)) not in by_size:
                    held = self.held(kind, shape, job)
                    by_size[size] = held, self._is_surprise(kind, shape, held)
                held, is_surprise = by_size[size]
                if has_started(job):
                    entry.extra_cpus += job.count * (held.cpus - shape.cpus)
                    entry.extra_gpus += job.count * (held.gpus - shape.gpus)
                if is_surprise or (has_started(job) and kind in ledger.given):
                    self._learn(kind, Given(_size(shape), held, ledger.time))
        since = ledger.time - _FORGOTTEN_AFTER
        fresh = {kind: [g for g in each if g.at > since] for kind, each in ledger.given.items()}
        ledger.given = {kind: each for kind, each in fresh.items() if each}

    def _learn(self, kind: str, new: Given) -> None:
        known = self._ledger.given.setdefault(kind, [])
        if old := next((given for given in known if given.asked == new.asked), None):
            most = _most([old.held, new.held])
            if most != new.held and new.at - old.at < _LOWERED_AFTER:
                old.held = most
                return
            known.remove(old)
        known[:] = [*known, new][-_MOST_SHAPES:]

    def _is_surprise(self, kind: str, shape: Shape, held: Shape) -> bool:
        foreseen = self._foreseen(kind, shape, max)
        return held.cpus > foreseen.cpus or held.gpus > foreseen.gpus

    def _foreseen(self, kind: str, shape: Shape, pick: Callable[[Iterable[int]], int]) -> Shape:
        """What the limits say that a glidein holds. `pick` chooses among the sizes of nodes."""
        if not (fit := self._fits.get(kind)):
            return Shape(shape.cpus, gpus=shape.gpus)
        if fit.limits.whole_nodes and (sizes := fit.sizes_for(shape)):
            gpus = max(shape.gpus, pick(size.gpus for size in sizes))
            return Shape(pick(size.cpus for size in sizes), gpus=gpus)
        return Shape(fit.cpus_for(shape), gpus=shape.gpus)


def enforced_walltime(scheduler: Scheduler, kind: str, walltime: int) -> int:
    """The seconds after which the scheduler ends a glidein that asks for this walltime."""
    assert scheduler.settings.glideins
    own = scheduler.settings.glideins.partitions.get(kind)
    templates = (own.size_directives if own else None) or ()
    in_minutes = (own and own.gateway) or any("{walltime_minutes" in line for line in templates)
    return walltime and round_up(walltime, 60 if in_minutes else scheduler.walltime_step)


def forget_excess(ledger: Ledger, settings: GlideinSettings) -> None:
    """Forgets the amounts that exceed a whole cap, as no glidein could start to correct them."""
    cpus, gpus = settings.max_total_cpus, settings.max_total_gpus
    for known in ledger.given.values():
        known[:] = [
            given
            for given in known
            if (cpus is None or given.held.cpus <= cpus)
            and (gpus is None or given.held.gpus <= gpus)
        ]


def _size(shape: Shape) -> Shape:
    return Shape(shape.cpus, shape.memory_mb, gpus=shape.gpus)


def _most(shapes: list[Shape]) -> Shape:
    return Shape(max(each.cpus for each in shapes), gpus=max(each.gpus for each in shapes))
