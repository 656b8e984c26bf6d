"""Puts back the points that a statsd overwrites when it wakes from a hang."""

import math
from collections import deque
from collections.abc import Iterable

from glideway.server.storage.store import LoggedReport

_EXPOSED_SECONDS = 60.0  # a step, and the time that we may need to notice that statsd is back


class Repair:
    """The reports that went to Carbon around the end of a fault of statsd.

    statsd stamps what it still held with the time of its next flush, so its old values replace
    theirs. They are due again once that flush is over. `now` is always the time of day.
    """

    def __init__(self) -> None:
        self._reports: deque[LoggedReport] = deque()
        self._due: float | None = None  # infinite while statsd is away

    def statsd_lost(self) -> None:
        self._due = math.inf

    def statsd_back(self, flushed_by: float) -> None:
        if self._due:
            self._due = flushed_by

    def note(self, reports: Iterable[LoggedReport], now: float) -> None:
        if not self._due:
            return
        oldest = now - _EXPOSED_SECONDS
        self._reports += (each for each in reports if each.report.time > oldest)
        while self._due == math.inf and self._reports and self._reports[0].report.time <= oldest:
            self._reports.popleft()

    def due(self, now: float) -> list[LoggedReport]:
        return list(self._reports) if self._due and now >= self._due else []

    def finish(self, now: float) -> None:
        """Forgets the reports that `due` has returned."""
        if self._due and now >= self._due:
            self._reports.clear()
            self._due = None
