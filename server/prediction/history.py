"""Past situations, so that a start can be matched with what its job met on arrival."""

from bisect import bisect_left

from msgspec import Struct, msgpack

from glideway.server.prediction.model import Margin
from glideway.server.prediction.queue_state import QueueState

_ALWAYS_KEPT = 4
_MAX_GAP = 3600


class TrainingSample(Struct, array_like=True):
    """With the model of its time: today's has seen too much to tell how far off it was."""

    situation: QueueState
    weights: list[list[float]]  # of each case
    margin: Margin


_DECODER = msgpack.Decoder(TrainingSample)


class History(Struct, array_like=True):
    times: list[float] = []
    moments: list[bytes] = []  # packed, as most are read once or never

    @property
    def size(self) -> int:
        return sum(map(len, self.moments))

    def add(self, moment: TrainingSample) -> None:
        if not self.times or moment.situation.time > self.times[-1]:
            self.times.append(moment.situation.time)
            self.moments.append(msgpack.encode(moment))

    def before(self, arrival: float, wait: float) -> TrainingSample | None:
        """None if the nearest is too old to say anything of that wait."""
        index = bisect_left(self.times, arrival - 0.5) - 1  # sites round their times
        if index < 0 or arrival - self.times[index] > max(_MAX_GAP, wait):
            return None
        return _DECODER.decode(self.moments[index])

    def prune(self, now: float, oldest_arrival: float, max_bytes: int) -> None:
        """Drops what no waiting job has met, then what differs least in age from its neighbour."""
        times, moments = self.times, self.moments
        unneeded = min(bisect_left(times, oldest_arrival - 1) - 1, len(times) - _ALWAYS_KEPT)
        del times[: max(0, unneeded)], moments[: max(0, unneeded)]
        while len(moments) > _ALWAYS_KEPT and self.size > max_bytes:
            gaps = [(times[i] - times[i - 1]) / (now + 1 - times[i]) for i in range(1, len(times))]
            index = 1 + gaps.index(min(gaps))
            del times[index], moments[index]
