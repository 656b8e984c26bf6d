"""The classes of idle jobs in an allocation, and an index that finds those that a slot can run.

A thousand classes meet thousands of kinds and slots, which is too many pairs to compare one by one.
So a set of classes is an integer with a bit for each, and `a & b` is the classes that are in both.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, compress
from operator import or_

from msgspec.structs import replace

from glideway.common.allocation.sizing import largest_job
from glideway.common.messages.glideins import YES, Need, Shape, Sizing

ClassSet = int

_DIGITS_TO_FLAGS = bytes.maketrans(b"01", b"\0\1")


@dataclass(slots=True, eq=False)
class JobClass:
    """Idle jobs that have one shape and match alike."""

    bit: ClassSet  # the set of only this class
    shape: Shape
    age: float
    count: int
    unmet: int  # how many have no free slot
    open: float = 0  # `unmet`, less the weighted glideins that are counted for them
    rate: float = 0  # how many of the jobs a second the waiting and new glideins will start
    top_rate: float = 0  # the largest part of `rate` that one site has


class JobClasses:
    """The demand's classes, in the order in which they fill a slot.

    GPU jobs come first. Next are those that the fewest kinds match, so that a glidein is not
    counted for a job that could run anywhere while one that needs it is left. Then the largest.
    """

    def __init__(self, needs: Sequence[Need], verdicts_of_kinds: Iterable[str]) -> None:
        table = "".join(verdicts_of_kinds)
        shapes = [need.shape if need.shape.cpus else replace(need.shape, cpus=1) for need in needs]

        def precedence(i: int) -> tuple[int, int, Shape, float]:
            return shapes[i].gpus, -table[i :: len(needs)].count(YES), shapes[i], needs[i].age

        present = (i for i, need in enumerate(needs) if need.count)
        self._places = sorted(present, key=precedence, reverse=True)  # in `needs`
        self.all = (1 << len(self._places)) - 1
        self.in_order = [
            JobClass(1 << bit, shapes[i], needs[i].age, needs[i].count, needs[i].count)
            for bit, i in zip(reversed(range(len(self._places))), self._places, strict=True)
        ]
        self._cpus = self._at_most(lambda shape: shape.cpus)
        self._memory = self._at_most(lambda shape: shape.memory_mb)
        self._disk = self._at_most(lambda shape: shape.disk_mb)
        self._gpus = self._at_most(lambda shape: shape.gpus)
        self._walltime = self._at_most(lambda shape: shape.walltime)
        self._by_os: dict[str, ClassSet] = defaultdict(int)
        for jobs in self.in_order:
            self._by_os[jobs.shape.os.lower()] |= jobs.bit
        self.with_gpus = self.all & ~self._gpus(0)
        self._with_verdict: dict[tuple[str, str], ClassSet] = {}
        self._served: dict[Sizing, ClassSet] = {}

    def where(self, condition: Callable[[JobClass], object]) -> ClassSet:
        return sum(jobs.bit for jobs in self.in_order if condition(jobs))

    def first(self, classes: ClassSet) -> JobClass:
        """The first class of a set that is not empty."""
        return self.in_order[-classes.bit_length()]

    def members(self, classes: ClassSet) -> Iterator[JobClass]:
        return compress(self.in_order, self.flags(classes))

    def flags(self, classes: ClassSet) -> bytes:
        """For each class in order, 1 if it is in the set and otherwise 0."""
        return f"{classes:0{len(self.in_order)}b}".encode().translate(_DIGITS_TO_FLAGS)

    def places(self, classes: ClassSet) -> Iterator[int]:
        """Where the classes of a set are in `needs`."""
        return compress(self._places, self.flags(classes))

    def with_verdict(self, verdicts: str, verdict: str) -> ClassSet:
        """The classes that have this letter in `verdicts`, which has one for each `Need`."""
        if verdict not in verdicts:
            return 0
        if (key := (verdicts, verdict)) not in self._with_verdict:
            digits = ["1" if verdicts[i] == verdict else "0" for i in self._places]
            self._with_verdict[key] = int("".join(digits) or "0", 2)
        return self._with_verdict[key]

    def within(self, cpus: int, memory_mb: int, disk_mb: int, gpus: int) -> ClassSet:
        """The classes that need no more than these amounts."""
        return self._cpus(cpus) & self._memory(memory_mb) & self._disk(disk_mb) & self._gpus(gpus)

    def that_fit(self, room: Shape) -> ClassSet:
        """The classes for which `jobs_that_fit` is not 0."""
        classes = self.within(room.cpus, room.memory_mb, room.disk_mb, room.gpus)
        if room.os:
            classes &= self._by_os[""] | self._by_os[room.os.lower()]
        return classes & self._walltime(room.walltime or math.inf)

    def served_by(self, sizing: Sizing) -> ClassSet:
        """The classes for which `size_for` gives a glidein."""
        if sizing not in self._served:
            least = sizing.smallest
            too_small = self._cpus(least.cpus - 1) | self._memory(least.memory_mb - 1)
            too_small |= self._disk(least.disk_mb - 1) | self._gpus(least.gpus - 1)
            self._served[sizing] = self.that_fit(largest_job(sizing)) & ~too_small
        return self._served[sizing]

    def _at_most(self, amount: Callable[[Shape], int]) -> Callable[[float], ClassSet]:
        """A function that returns the classes whose `amount` is within a limit."""
        equal: dict[int, ClassSet] = defaultdict(int)
        for jobs in self.in_order:
            equal[amount(jobs.shape)] |= jobs.bit
        amounts = sorted(equal)
        up_to = list(accumulate((equal[each] for each in amounts), or_, initial=0))
        return lambda limit: up_to[bisect_right(amounts, limit)]
