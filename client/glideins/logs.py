"""Reads how each glidein ended from its log, and deletes old logs.

A log starts in the log folder. It moves to ended/ once it has been read, so it counts only once,
and to uploaded/ once S3 has a copy.
"""

import contextlib
import os
import re
import stat
import time
from collections.abc import Callable, Container
from pathlib import Path
from typing import Literal

from msgspec import Struct

from glideway.common.allocation.tags import tag_prefix

KEEP_SECONDS = 3 * 86400
KEEP_FILES = 1000
_TAIL_BYTES = 8192
_TAG_PARTS = 4  # a file's name begins with its tag, which has this many parts between dots

# `worked`: ran a pool job. `unclaimed`: joined, but got no job. `unjoined`: never joined.
# `unhealthy`: failed a check or its set-up. `unknown`: ran a start script, or left no ending line.
GlideinOutcome = Literal["worked", "unclaimed", "unjoined", "unhealthy", "unknown"]

_LINE = re.compile(
    r"^glideway-ending outcome=(worked|unclaimed|unjoined|unhealthy|unknown)"
    r" code=(\d{1,3}) seconds=(\d{1,9}) busy=(\d{1,9})$",
    re.MULTILINE,
)


class Ending(Struct):
    """How one glidein ended, from the last line of its log or guessed from the queue."""

    outcome: GlideinOutcome
    seconds: float
    code: int = 0
    busy: float = 0  # seconds of jobs, each weighted by its share of the glidein's CPUs
    log_tail: str = ""


def parse_ending(log_tail: str) -> Ending | None:
    """Parses the last `glideway-ending` line in a log, which worker/job.sh prints."""
    if not (found := _LINE.findall(log_tail)):
        return None
    outcome, code, seconds, busy = found[-1]
    return Ending(outcome, int(seconds), int(code), min(int(busy), int(seconds)), log_tail)


class Logs:
    """A site's log folder. Logs only add detail, so a file that is unusable is skipped."""

    def __init__(self, folder: Path, site: str) -> None:
        self.folder, self._prefix = folder, tag_prefix(site)
        self._ended, self._uploaded = folder / "ended", folder / "uploaded"
        self._files: dict[str, list[Path]] = {}

    def scan(self) -> None:
        """Lists the log folder. The methods that take a tag work from this list."""
        self._files = {}
        for file in self._ours(self.folder):
            self._files.setdefault(".".join(file.name.split(".")[:_TAG_PARTS]), []).append(file)

    def take_endings(self, tag: str, limit: int) -> list[Ending]:
        """Returns the endings of up to `limit` glideins, and moves their logs to ended/."""
        endings: list[Ending] = []
        for file in self._files.get(tag, []):
            if len(endings) == limit:
                break
            ending = parse_ending(_tail(file))
            if ending and _move(file, self._ended):
                endings.append(ending)
        return endings

    def log_tail(self, tag: str) -> str:
        """The end of any one log of a submission, for glideins that left no ending line."""
        return next(filter(None, map(_tail, self._files.get(tag, []))), "")

    def tidy(self, live_tags: Container[str]) -> None:
        """Moves the files of finished submissions to ended/, and deletes the oldest logs."""
        for tag, files in self._files.items():
            for file in files if tag not in live_tags else ():
                _move(file, self._ended)
        for folder in (self._ended, self._uploaded):
            with contextlib.suppress(OSError):
                dated = sorted(((f.lstat().st_mtime, f) for f in self._ours(folder)), reverse=True)
                for place, (changed, file) in enumerate(dated):
                    if place >= KEEP_FILES or time.time() - changed > KEEP_SECONDS:
                        file.unlink()

    def upload(self, send: Callable[[Path], None]) -> None:
        """Calls `send` for each log in ended/, and then moves it to uploaded/."""
        for file in self._ours(self._ended):
            if file.suffix == ".log" and file.is_file() and not file.is_symlink():
                send(file)
                _move(file, self._uploaded)

    def _ours(self, folder: Path) -> list[Path]:
        try:
            return sorted(file for file in folder.iterdir() if file.name.startswith(self._prefix))
        except OSError:
            return []


def _move(file: Path, folder: Path) -> bool:
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        file.rename(folder / file.name)
    except OSError:
        return False
    return True


def _tail(file: Path) -> str:
    """The end of a log, or "" if it is not a regular file.

    A pool job may have replaced the log with a link to a secret, or with a pipe that would block.
    """
    if file.suffix != ".log":
        return ""
    try:
        with os.fdopen(os.open(file, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as stream:
            status = os.fstat(stream.fileno())
            if not stat.S_ISREG(status.st_mode):
                return ""
            stream.seek(max(0, status.st_size - _TAIL_BYTES))
            return stream.read(_TAIL_BYTES).decode(errors="replace")
    except OSError:
        return ""
