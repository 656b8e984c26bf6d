"""Logs each of a site's problems once when it comes, and once when it goes."""

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path

import msgspec

from glideway.common.messages.problems import Problem
from glideway.common.text import printable

log = logging.getLogger(__name__)


class ProblemLog:
    """With `remember`, what was logged is kept in the state folder, so that cron mails it once.

    That file only spares repeats, so it does no harm if it is unusable.
    """

    def __init__(self, state_dir: Path, *, remember: bool) -> None:
        self._file = state_dir / "problems.json" if remember else None
        self._logged: list[Problem] = []
        if self._file:
            with contextlib.suppress(OSError, ValueError):
                self._logged = msgspec.json.decode(self._file.read_bytes(), type=list[Problem])

    def update(self, problems: Sequence[Problem]) -> None:
        """Takes all present problems. One whose words have changed has not gone."""
        if list(problems) == self._logged:
            return
        new = [each for each in problems if each not in self._logged]
        reworded = {(each.code, each.kind) for each in new}
        for each in self._logged:
            if each not in problems and (each.code, each.kind) not in reworded:
                log.info(printable(f"no longer a problem ({each.code}): {each.message}"))
        for each in new:
            log.warning(printable(f"problem ({each.code}): {each.message}"))
        self._logged = list(problems)
        if self._file:
            with contextlib.suppress(OSError):
                self._file.write_bytes(msgspec.json.encode(self._logged))
