"""Retrying what fails: how long to pause, and how to log a lasting error only once."""

import logging
import random

from glideway.common.text import printable


class Backoff:
    """Pauses that double up to `longest`, with jitter so that senders do not retry together."""

    def __init__(self, first: float, longest: float) -> None:
        self._first, self._longest = first, longest
        self._next = first

    def reset(self) -> None:
        self._next = self._first

    def pause(self) -> float:
        """Returns the seconds to wait next: between half of the current ceiling and all of it."""
        ceiling, self._next = self._next, min(2 * self._next, self._longest)
        return random.uniform(ceiling / 2, ceiling)


class ErrorLatch:
    """Logs a lasting problem when it begins, changes and ends, not at each try."""

    def __init__(self, log: logging.Logger, recovered: str) -> None:
        self._log, self._recovered = log, recovered
        self.problem: str | None = None

    def update(self, problem: str | None) -> None:
        """Records the current problem, or None if there is none."""
        if problem and problem != self.problem:
            self._log.warning(printable(problem))
        elif self.problem and not problem:
            self._log.info(self._recovered)
        self.problem = problem
