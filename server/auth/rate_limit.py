"""How fast a caller may call."""

import time
from collections.abc import Callable

BURST_SECONDS = 4


class RateLimit:
    """A token bucket that holds `burst` calls: by default, a few seconds' worth."""

    def __init__(
        self, per_second: float, clock: Callable[[], float] = time.monotonic, burst: float = 0
    ) -> None:
        self.per_second, self._clock = per_second, clock
        self._size = self._level = burst or max(2.0, per_second * BURST_SECONDS)
        self._checked = clock()

    def allows(self, cost: float = 1) -> bool:
        """Takes `cost` out of the bucket, or returns False if the bucket holds less."""
        now = self._clock()
        self._level = min(self._size, self._level + (now - self._checked) * self.per_second)
        self._checked = now
        if self._level < cost:
            return False
        self._level -= cost
        return True
