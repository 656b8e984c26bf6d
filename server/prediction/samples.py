"""Past states of the queue, kept so that a job's wait can be matched with the queue it found."""

from bisect import bisect_left
from math import inf

from msgspec import Struct, msgpack

from glideway.server.prediction.model import Margin
from glideway.server.prediction.queue_state import QueueState

_ALWAYS_KEPT = 4
_MAX_GAP = 3600
# Seconds by which two reports may disagree on when a job arrived. Times are rounded, a reading
# takes a while, and Slurm lists a new array before it makes it eligible.
_SAME_ARRIVAL = 5


class TrainingSample(Struct, array_like=True):
    """A past state of the queue, with the model as it was then.

    The margin learns from the errors of that model. The current one has learnt from later starts,
    so its errors would look too small.
    """

    queue_state: QueueState
    weights: list[list[float]]  # of each case
    margin: Margin


_DECODER = msgpack.Decoder(TrainingSample)


class TrainingSamples(Struct, array_like=True):
    """The training samples of one predictor, the oldest first."""

    times: list[float] = []
    packed: list[bytes] = []  # as msgpack, since most are read once or never

    @property
    def size(self) -> int:
        return sum(map(len, self.packed))

    def add(self, sample: TrainingSample) -> None:
        if not self.times or sample.queue_state.time > self.times[-1]:
            self.times.append(sample.queue_state.time)
            self.packed.append(msgpack.encode(sample))

    def before(self, arrival: float, wait: float) -> TrainingSample | None:
        """Returns the last sample before a job's arrival.

        Returns None if that is too old to use, or if its youngest waiting job may be this one.
        """
        index = bisect_left(self.times, arrival - 0.5) - 1  # sites round their times
        if index < 0 or arrival - self.times[index] > max(_MAX_GAP, wait):
            return None
        sample = _DECODER.decode(self.packed[index])
        youngest = min((group.min_age for group in sample.queue_state.waiting), default=inf)
        return sample if arrival - self.times[index] + youngest > _SAME_ARRIVAL else None

    def prune(self, now: float, oldest_arrival: float, max_bytes: int) -> None:
        """Drops the samples from before the oldest waiting job, then thins out to `max_bytes`.

        The sample with the smallest `gap to the previous sample / age` goes first, so old samples
        end up further apart than new ones.
        """
        times, packed = self.times, self.packed
        unneeded = min(bisect_left(times, oldest_arrival - 1) - 1, len(times) - _ALWAYS_KEPT)
        del times[: max(0, unneeded)], packed[: max(0, unneeded)]
        while len(packed) > _ALWAYS_KEPT and self.size > max_bytes:
            gaps = [(times[i] - times[i - 1]) / (now + 1 - times[i]) for i in range(1, len(times))]
            index = 1 + gaps.index(min(gaps))
            del times[index], packed[index]
