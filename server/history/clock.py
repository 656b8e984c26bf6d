"""The time by which the server deletes what is old. A wrong system clock does not move it."""

import logging
import threading
import time

from msgspec import Struct

from glideway.common.config.units import format_duration

log = logging.getLogger(__name__)

JUMP_SECONDS = 900  # a smaller step forward is believed at once
DOUBT_SECONDS = 86400  # a larger one is believed once the server has run this long with it


class Belief(Struct, frozen=True):
    """The time that the server believes, and for how long it has doubted a later one."""

    time: float
    doubted: float | None = None


def advance(belief: Belief, elapsed: float, wall: float) -> Belief:
    """Returns the belief after `elapsed` seconds of running, when the system clock says `wall`."""
    expected = belief.time + elapsed
    doubted = 0 if belief.doubted is None else belief.doubted + elapsed
    if wall - expected <= JUMP_SECONDS or doubted >= DOUBT_SECONDS:
        return Belief(wall)
    return Belief(expected, doubted)


class PruningClock:
    """The one clock for all deleting by age. It is never ahead of the system's, and thread-safe.

    `saved` is the last belief of the previous run. A long outage looks like a jump of the clock,
    so it too puts off the deleting.
    """

    def __init__(self, saved: Belief | None = None) -> None:
        self.belief = saved or Belief(time.time())
        self._read_at = time.monotonic()
        self._warned = False
        self._lock = threading.Lock()

    def now(self) -> float:
        with self._lock:
            wall, read_at = time.time(), time.monotonic()
            self.belief = advance(self.belief, read_at - self._read_at, wall)
            self._read_at = read_at
            self._log_change(wall)
            return self.belief.time

    def _log_change(self, wall: float) -> None:
        doubted = self.belief.doubted
        if doubted is not None and not self._warned:
            log.warning(
                "the clock has jumped %s ahead, or the server was off for that long; nothing is "
                "deleted on that account for %s. If the clock is wrong, check this host's NTP",
                format_duration(wall - self.belief.time),
                format_duration(DOUBT_SECONDS - doubted),
            )
        elif doubted is None and self._warned:
            log.info("old data is deleted by the system's clock again")
        self._warned = doubted is not None
