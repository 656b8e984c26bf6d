"""Learns the median and the p95 of the wait's level, one start at a time."""

import struct
from itertools import product, starmap
from math import sqrt
from operator import mul, sub
from typing import Self

from msgspec import Struct, field

from glideway.server.prediction.features import FEATURES
from glideway.server.prediction.queue_state import level

LONGEST = level(365 * 86400)
_DOUBT = 0.01  # the variance of each weight before any start
_DRIFT = 1e-6  # added to it with each start, so that old habits of a site fade
_NOISE = 0.5  # errors below this count by their square, and larger ones by their size
_AT_ONCE = level(5)
_MATRIX = struct.Struct(f"<{FEATURES**2}d")  # a quarter of the size of a list of floats
_DIAGONAL = range(0, FEATURES**2, FEATURES + 1)
_ROWS = [slice(at, at + FEATURES) for at in range(0, FEATURES**2, FEATURES)]
_UNTRAINED = tuple(_DOUBT * (index in _DIAGONAL) for index in range(FEATURES**2))
_MISSES = 0.05
_BANDS = 5
_STEP = 0.06
_MAX_SHIFT = 2
_MAX_OWED = 30
_LEAST_MARGIN = 0.1


def median_of(weights: list[float], features: list[float]) -> float:
    return min(LONGEST, max(0.0, _dot(weights, features)))


def _dot(left: list[float], right: list[float]) -> float:
    total: float = sum(map(mul, left, right))
    return total


class Regression(Struct, array_like=True):
    """A Kalman filter over linear weights. It trusts a start less the further off it is,
    which makes it follow the median and not the mean."""

    weights: list[float]
    covariance: bytes = b""  # empty until the first start

    @classmethod
    def untrained(cls, trust_in_starts: float) -> Self:
        return cls([1 - trust_in_starts, trust_in_starts, *[0.0] * (FEATURES - 2)])

    def learn(self, features: list[float], wait: float) -> None:
        guess = _dot(self.weights, features)
        if guess < 0 and wait < _AT_ONCE:
            return  # it says "at once" and is right; how far below zero does not matter
        cells = _MATRIX.unpack(self.covariance) if self.covariance else _UNTRAINED
        gains = [sum(map(mul, cells[row], features)) for row in _ROWS]
        spread = max(0, _dot(gains, features)) + max(_NOISE, abs(wait - guess))
        step = (wait - guess) / spread
        self.weights = [w + gain * step for w, gain in zip(self.weights, gains, strict=True)]
        root = sqrt(spread)
        scaled = [gain / root for gain in gains]
        after = list(map(sub, cells, starmap(mul, product(scaled, scaled))))  # less gain² / spread
        for index in _DIAGONAL:
            if after[index] < _DOUBT:
                after[index] += _DRIFT
        self.covariance = _MATRIX.pack(*after)


class Margin(Struct, array_like=True):
    """How far the p95 lies above the median. Each miss widens it by 19 times as much as each
    hit narrows it, so it rests where one wait in 20 is longer."""

    shared: float = 2.5
    by_band: list[float] = field(default_factory=lambda: [0.0] * _BANDS)
    owed: float = 0  # widening that was held back; hits pay it off before they narrow

    def above(self, median: float) -> float:
        return max(_LEAST_MARGIN, self.shared + self.by_band[_band(median)])

    def learn(self, then: Self, median: float, wait: float) -> None:
        """From a wait that was predicted with that median, and the margin as it was then."""
        old, new = then.above(median), self.above(median)
        step = _STEP * ((wait > median + old) - _MISSES)
        # Outcomes come late and in runs. Rather than overshoot, it then stays wide for longer.
        if (step > 0 and new > old + _MAX_SHIFT) or (step < 0 and self.owed > 0):
            self.owed = min(_MAX_OWED, self.owed + step)
        elif step > 0 or new > max(_LEAST_MARGIN, old - _MAX_SHIFT):
            self.shared += step / 2
            self.by_band[_band(median)] += step


def _band(median: float) -> int:
    return min(int(median / 1.5), _BANDS - 1)
