"""Summaries of job times that can be merged, and whose size does not grow with their jobs."""

import math
from bisect import bisect_right
from itertools import accumulate

from ddsketch.mapping import LogarithmicMapping
from msgspec import Struct, field

from glideway.common.messages.statistics import Spread, StatsRow

_BINS = LogarithmicMapping(relative_accuracy=0.01)  # stored sketches depend on this
_SHORTEST = 0.001  # seconds; shorter times share one bin with 0, which limits the bins
_ZERO = _BINS.key(_SHORTEST) - 1


class Sketch(Struct, array_like=True):
    """A histogram of durations in DDSketch's bins, which gives quantiles to within 1%.

    It stores only the bins in use. The ddsketch package stores whole ranges of bins, which wastes
    space because most tools run only a few times a day.
    """

    count: int = 0
    sum: float = 0
    min: float = math.inf
    max: float = 0
    bins: dict[int, int] = {}

    def add(self, seconds: float, count: int = 1) -> None:
        key = _BINS.key(seconds) if seconds >= _SHORTEST else _ZERO
        self.merge(Sketch(count, seconds * count, seconds, seconds, {key: count}))

    def merge(self, other: "Sketch") -> None:
        self.count += other.count
        self.sum += other.sum
        self.min, self.max = min(self.min, other.min), max(self.max, other.max)
        for key, count in other.bins.items():
            self.bins[key] = self.bins.get(key, 0) + count

    def spread(self) -> Spread:
        """Returns the mean, extremes and quantiles, interpolated as by SQL's percentile_cont."""
        keys = sorted(self.bins)
        ends = list(accumulate(map(self.bins.__getitem__, keys)))

        def nth(rank: int) -> float:
            if not 0 < rank < self.count - 1:
                return self.max if rank else self.min
            key = keys[bisect_right(ends, rank)]
            return min(self.max, max(self.min, 0 if key == _ZERO else _BINS.value(key)))

        def quantile(share: float) -> float:
            rank, part = divmod(share * (self.count - 1), 1)
            return nth(int(rank)) * (1 - part) + nth(int(rank) + 1) * part

        median, p95, p99 = map(quantile, (0.5, 0.95, 0.99))
        figures = self.sum / self.count, self.min, median, p95, p99, self.max
        return Spread(*(round(seconds, 6) for seconds in figures))


class JobTimes(Struct, array_like=True):
    """The queue times, run times and dataset sizes of a group of finished jobs."""

    waits: Sketch = field(default_factory=Sketch)
    runs: Sketch = field(default_factory=Sketch)
    dataset_bytes: float = 0
    sized: int = 0  # how many of the jobs gave their datasets' size

    def add(
        self, wait: float, run: float, succeeded: bool, count: int = 1, size: int | None = None
    ) -> None:
        self.waits.add(wait, count)
        if succeeded:  # otherwise a site where a tool crashes at once would look fast
            self.runs.add(run, count)
        if size is not None:
            self.dataset_bytes += size * count
            self.sized += count

    def merge(self, other: "JobTimes") -> None:
        self.waits.merge(other.waits)
        self.runs.merge(other.runs)
        self.dataset_bytes += other.dataset_bytes
        self.sized += other.sized

    def row(self, destination: str, tool: str) -> StatsRow:
        return StatsRow(
            destination,
            tool,
            count=self.waits.count,
            queue_time=self.waits.spread(),
            run_time=self.runs.spread() if self.runs.count else None,
            failed=self.waits.count - self.runs.count,
            dataset_bytes=self.dataset_bytes / self.sized if self.sized else None,
        )
