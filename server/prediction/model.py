"""Learns the median and the p95 of the wait, from one job start at a time.

All waits here are on the logarithmic scale of `level`.
"""

import struct
from itertools import product, starmap
from math import sqrt
from operator import mul, sub

from msgspec import Struct, field

from glideway.server.prediction.queue_state import level

LONGEST = level(365 * 86400)
_INITIAL_VARIANCE = 0.01  # of each weight, before any start
_DRIFT = 1e-6  # added to that variance with each start, so that old evidence fades
_NOISE = 0.5  # errors below this count by their square, and larger ones by their size
_AT_ONCE = level(5)
_MISSES = 0.05  # the share of waits that may exceed the p95
_BANDS = 5  # ranges of the median, each with a margin of its own
_STEP = 0.06
_MAX_SHIFT = 2  # how far the margin may move from the one that a wait was predicted with
_MAX_OWED = 30
_LEAST_MARGIN = 0.1


def median_of(weights: list[float], features: list[float]) -> float:
    """Returns the predicted median: the weighted sum of the features, from 0 to LONGEST."""
    return min(LONGEST, max(0.0, _dot(weights, features)))


def _dot(left: list[float], right: list[float]) -> float:
    total: float = sum(map(mul, left, right))
    return total


class Regression(Struct, array_like=True):
    """The weights of the features in one case, learnt by a Kalman filter.

    The filter takes a start's noise to be `max(_NOISE, |error|)`. Large errors so get less weight,
    which makes it follow the median instead of the mean.
    """

    weights: list[float]
    covariance: bytes = b""  # packed, at a quarter of a list's size; empty until the first start

    def learn(self, features: list[float], wait: float) -> None:
        """Updates the weights with the real wait of a job that had these features."""
        guess = _dot(self.weights, features)
        if guess < 0 and wait < _AT_ONCE:
            return  # a guess below 0 means no wait, which was right
        size = len(features)
        matrix, diagonal = f"<{size**2}d", range(0, size**2, size + 1)
        if self.covariance:
            covariance = struct.unpack(matrix, self.covariance)
        else:
            covariance = tuple(_INITIAL_VARIANCE * (at in diagonal) for at in range(size**2))
        gains = [
            sum(map(mul, covariance[at : at + size], features)) for at in range(0, size**2, size)
        ]
        spread = max(0, _dot(gains, features)) + max(_NOISE, abs(wait - guess))
        step = (wait - guess) / spread
        self.weights = [w + gain * step for w, gain in zip(self.weights, gains, strict=True)]
        root = sqrt(spread)
        scaled = [gain / root for gain in gains]
        # after[i][j] = covariance[i][j] - gains[i] * gains[j] / spread
        after = list(map(sub, covariance, starmap(mul, product(scaled, scaled))))
        for index in diagonal:
            if after[index] < _INITIAL_VARIANCE:
                after[index] += _DRIFT
        self.covariance = struct.pack(matrix, *after)


class Margin(Struct, array_like=True):
    """How far the p95 lies above the median.

    A wait above its predicted p95 widens the margin 19 times as much as a shorter wait narrows it.
    So the margin settles where 1 wait in 20 is longer than the p95.
    """

    shared: float = 2.5
    by_band: list[float] = field(default_factory=lambda: [0.0] * _BANDS)
    owed: float = 0  # widening that was held back; it is used up before the margin narrows

    def above(self, median: float) -> float:
        return max(_LEAST_MARGIN, self.shared + self.by_band[_band(median)])

    def learn(self, old: float, median: float, wait: float) -> None:
        """Learns from a real wait, which was predicted with `median` and the margin `old`."""
        new = self.above(median)
        step = _STEP * ((wait > median + old) - _MISSES)
        # Waits become known late, and many long ones at once. So as not to overshoot, the margin
        # stops widening at _MAX_SHIFT, and stays wide for longer instead.
        if (step > 0 and new > old + _MAX_SHIFT) or (step < 0 and self.owed > 0):
            self.owed = min(_MAX_OWED, self.owed + step)
        elif step > 0 or new > max(_LEAST_MARGIN, old - _MAX_SHIFT):
            self.shared += step / 2
            self.by_band[_band(median)] += step


def _band(median: float) -> int:
    return min(int(median / 1.5), _BANDS - 1)
