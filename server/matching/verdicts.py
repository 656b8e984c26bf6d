"""Turns the matcher's answers into verdicts: which classes a kind, or a free slot, would run.

A set of classes is an integer in which bit `i` stands for class `i`.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from functools import reduce
from operator import and_
from typing import NamedTuple

from msgspec.structs import replace

from glideway.common.htcondor.expressions import Ad, asked_of_target, project
from glideway.common.messages.glideins import DOUBTFUL, NO, YES, FreeSlot, Match, Need, Offer, Shape
from glideway.server.matching import kind_ads
from glideway.server.matching.messages import Mismatches
from glideway.server.matching.seen_workers import SeenKind
from glideway.server.sources.pool.messages import SlotGroup


class KindAds(NamedTuple):
    """The ads that stand for a kind, cut down to what the jobs and its START refer to."""

    settings: Ad
    without_gpus: list[Ad]  # of its real workers, or else the assumed one
    with_gpus: list[Ad]

    @classmethod
    def of(cls, site: str, offer: Offer, seen: SeenKind, asked: Set[str]) -> "KindAds":
        def cut(ad: Ad) -> Ad:
            return project(ad.get, ["start", *(name for name in ad if name in asked)])

        ads = cls(cut(kind_ads.settings_ad(site, offer)), [], [])
        for variant in seen.variants:
            learnt = cut(kind_ads.learnt_ad(site, offer, variant.ad))
            (ads.with_gpus if variant.has_gpus else ads.without_gpus).append(learnt)
        if not seen.variants:
            ads.without_gpus.append(cut(kind_ads.assumed_ad(site, offer)))
        return ads

    def all(self) -> list[Ad]:
        return [self.settings, *self.without_gpus, *self.with_gpus]

    def job_attributes(self) -> set[str]:
        """The attributes of jobs that these ads refer to."""
        return asked_of_target(self.all()) - kind_ads.SIZE_NAMES


class Classes:
    """The sets of a demand's classes that verdicts depend on."""

    def __init__(self, needs: Sequence[Need]) -> None:
        self.count = len(needs)
        self.all = (1 << self.count) - 1
        self.with_gpus = sum(1 << index for index, need in enumerate(needs) if need.shape.gpus)

    def letters(self, yes: int, doubtful: int = 0) -> str:
        """The string of verdicts for these sets."""
        # Read as hexadecimal, a binary number has a digit to spare for each bit.
        digits = int(f"{yes & self.all:b}", 16) + 2 * int(f"{doubtful & self.all:b}", 16)
        return f"{digits:0{self.count}x}"[::-1][: self.count].translate(_LETTERS)


_LETTERS = str.maketrans("012", NO + YES + DOUBTFUL)


@dataclass(frozen=True)
class KindVerdicts:
    """The classes that a kind's workers run, and those that depend on its nodes."""

    yes: int
    doubtful: int

    @classmethod
    def of(cls, ads: KindAds, found: Sequence[Mismatches], classes: Classes) -> "KindVerdicts":
        """`found` has the answer for each of `ads.all()`. One worker that matches is enough."""
        settings, *workers = found
        refused = _refused_by_all(workers)
        if ads.with_gpus:  # a GPU job gets a worker with GPUs, so only those count for it
            refused |= _refused_by_all(workers[len(ads.without_gpus) :]) & classes.with_gpus
        return cls(classes.all & ~refused, refused & ~settings.certain)

    def as_match(self, offer: Offer, seen: SeenKind, classes: Classes, now: float) -> Match:
        """The verdicts for the allocator. Only classes that are due a probe stay DOUBTFUL."""
        if is_taken_on_trust(offer, seen, now):
            return Match(classes.letters(self.yes | self.doubtful))
        due = unknown = 0
        for gpus, those in (False, ~classes.with_gpus), (True, classes.with_gpus):
            due |= self.doubtful & those if seen.is_probe_due(gpus, now) else 0
            unknown |= 0 if seen.is_learnt(gpus) else due & those
        return Match(classes.letters(self.yes, due), learnt=not unknown, probe_due=bool(due))

    def unknown(self, seen: SeenKind, classes: Classes) -> int:
        """The doubtful classes for which no real worker has been seen yet."""
        if not seen.is_learnt(gpus=False):
            return self.doubtful
        return 0 if seen.is_learnt(gpus=True) else self.doubtful & classes.with_gpus


def is_taken_on_trust(offer: Offer, seen: SeenKind, now: float) -> bool:
    """Whether a kind serves all that its settings allow, because nothing can be learnt of it.

    That is so for a start script whose worker does not advertise its glidein's tag.
    """
    return (not offer.worker or offer.worker.start_script) and seen.stays_unseen(now)


def _refused_by_all(found: Iterable[Mismatches]) -> int:
    return reduce(and_, (each.jobs for each in found))


def free_slots(
    groups: Sequence[SlotGroup], found: Iterable[Mismatches], needs: Sequence[Need]
) -> list[FreeSlot]:
    """The free slots with their verdicts. `found` has the answer for each group that has an ad.

    Slots whose time left makes no difference to any job are added up.
    """
    classes, answers = Classes(needs), iter(found)
    walltimes = sorted({1, *(need.shape.walltime for need in needs)})
    counts: Counter[tuple[Shape, bool, str | None]] = Counter()
    for group in groups:
        verdicts = classes.letters(~next(answers).jobs) if group.ad else None
        for slot in group.slots:
            left = (
                slot.shape.walltime and walltimes[bisect_right(walltimes, slot.shape.walltime) - 1]
            )
            counts[replace(slot.shape, walltime=left), slot.glidein, verdicts] += slot.count
    return [FreeSlot(shape, n, ours, verdicts) for (shape, ours, verdicts), n in counts.items()]
