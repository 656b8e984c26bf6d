"""Grants probes: single glideins that show whether a kind's nodes suit its DOUBTFUL classes.

A probe covers no demand. The glidein that ends a back-off is another thing, and allocator.py calls
it a retry.
"""

from collections.abc import Iterable

from glideway.common.allocation.backlog import NEGLIGIBLE, Backlog
from glideway.common.allocation.job_classes import ClassSet
from glideway.common.allocation.kind_state import KindState
from glideway.common.allocation.sizing import size_for
from glideway.common.messages.glideins import DOUBTFUL, Match, Shape


def share_probes(backlog: Backlog, kinds: Iterable[KindState]) -> None:
    """Keeps or grants at most one probe for each kind, once all else has been shared."""
    doubting = [(k, k.match) for k in kinds if k.match and DOUBTFUL in k.match.verdicts]
    doubting.sort(key=lambda pair: (pair[1].learnt, pair[0].tier))
    probes = _Probes(backlog)
    # Those that exist count first, so that none is cancelled to make way for a new one.
    for kind, match in doubting:
        probes.keep(kind, match)
    for kind, match in doubting:
        if match.probe_due and not kind.probe and kind.has_room():
            probes.start(kind, match)


class _Probes:
    """Counts probes, by weight, so that no class has more of them than it has open jobs."""

    def __init__(self, backlog: Backlog) -> None:
        self._backlog, self._classes = backlog, backlog.classes
        self._wanting = backlog.open
        self._left = {jobs: jobs.open for jobs in self._classes.members(backlog.open)}

    def keep(self, kind: KindState, match: Match) -> None:
        """Counts the kind's probe if it is starting, or keeps one that waits."""
        doubts = self._doubts(kind, match)
        if match.learnt and not match.probe_due:  # a node was seen lately, but perhaps not its GPUs
            doubts &= self._classes.with_gpus
        starting = doubts & self._shown_by(c.shape for c in kind.cohorts.values() if c.starting)
        self._count(starting, kind.weight)
        waiting = [c.shape for c in kind.cohorts.values() if c.waiting_count and c.allowed != 0]
        doubts &= ~starting
        for wanted in doubts & self._classes.with_gpus, doubts:
            if useful := [shape for shape in waiting if wanted & self._shown_by([shape])]:
                kind.kept[min(useful)], kind.probe = 1, True
                self._count(doubts & self._shown_by([min(useful)]), kind.weight)
                return

    def start(self, kind: KindState, match: Match) -> None:
        """Grants a probe for the oldest class that the caps allow, one with GPUs if possible."""
        doubts = self._doubts(kind, match)
        doubts &= ~self._shown_by(c.shape for c in kind.cohorts.values() if c.starting)
        with_gpus = doubts & self._classes.with_gpus
        for wanted in filter(None, (with_gpus, doubts & ~with_gpus)):
            for jobs in self._backlog.preferred(wanted):
                shape = size_for(kind.offer.sizing, jobs.shape)
                if shape and kind.allowed(shape) != 0 and kind.room_for(shape):
                    kind.grant(shape, 1)
                    kind.probe = True
                    self._count(doubts & self._shown_by([shape]), kind.weight)
                    return

    def _doubts(self, kind: KindState, match: Match) -> ClassSet:
        """The classes that want a probe of this kind, as none that it keeps or starts will do."""
        doubts = self._wanting & self._classes.served_by(kind.offer.sizing)
        doubts &= ~self._shown_by([*kind.start, *(s for s, count in kind.kept.items() if count)])
        return doubts and doubts & self._classes.with_verdict(match.verdicts, DOUBTFUL)

    def _shown_by(self, glideins: Iterable[Shape]) -> ClassSet:
        """The classes whose doubts these glideins settle. One without GPUs shows none of them."""
        if not (gpus := [shape.gpus for shape in glideins]):
            return 0
        return self._classes.all if any(gpus) else self._classes.all & ~self._classes.with_gpus

    def _count(self, classes: ClassSet, weight: float) -> None:
        for jobs in self._classes.members(classes) if classes else ():
            self._left[jobs] -= weight
            if self._left[jobs] <= NEGLIGIBLE:
                self._wanting &= ~jobs.bit
