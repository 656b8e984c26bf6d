"""Reads how each glidein ended from its log, and deletes old logs.

A log starts in the log folder. It moves to ended/ once it has been read, so it counts only once,
and to uploaded/ once S3 has a copy.
"""

import contextlib
import os
import re
import stat
import time
from collections.abc import Callable, Container, Iterable
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from glideway.client.glideins.activity.lines import OutlastedJob, read_activity, without_job_lines
from glideway.client.glideins.pool import Owner
from glideway.client.settings import ClientSettings
from glideway.common.messages.usage import Activity

KEEP_SECONDS = 3 * 86400
KEEP_FILES = 1000
_TAIL_LENGTH = 8192
# Room for the job lines since the last that says everything, and for a site's epilogue of 128 KB.
_END_BYTES = 512 << 10
_HEAD_BYTES = 4096  # some batch systems print a banner before the job's first line
_TAG_PARTS = 4  # a file's name begins with its tag, which has this many parts between dots

# `worked`: ran a pool job. `unclaimed`: joined, but got no job. `unjoined`: never joined.
# `unhealthy`: failed a check or its set-up. `unknown`: ran a start script, or left no ending line.
# `retired`: was asked to retire before it had run a job.
LoggedOutcome = Literal["worked", "unclaimed", "unjoined", "unhealthy", "unknown", "retired"]
# These leave no log. `cancelled`: the scheduler says that it never started. `vanished`: it left
# the queue with no sign of a start. `lost`: it never showed in the queue.
GlideinOutcome = LoggedOutcome | Literal["cancelled", "vanished", "lost"]

_LINE = re.compile(
    r"^glideway-ending outcome=(worked|unclaimed|unjoined|unhealthy|unknown|retired)"
    r" code=(\d{1,3}) seconds=(\d{1,9}) busy=(\d{1,9})( .*)?$",
    re.MULTILINE,
)
_FIRST_LINE = re.compile(r"^glideway-began( .*)$", re.MULTILINE)
# A pool job can write to the log, so only short and plain names are taken from it.
_PLAIN = re.compile(r"\w[\w.\[\]-]{0,99}", re.ASCII)


class Ending(Struct):
    """How one glidein ended, from the last line of its log or guessed from the queue."""

    outcome: GlideinOutcome
    seconds: float
    code: int = 0
    busy: float = 0  # seconds of jobs, each weighted by its share of the glidein's CPUs
    log_tail: str = ""
    node: str = ""  # empty if unknown
    job: str = ""  # its id in the batch system
    activity: Activity | None = None
    outlasted: list[OutlastedJob] = []
    hold_reason: str = ""  # if it was removed from a hold at its gateway


def parse_ending(log_tail: str) -> Ending | None:
    """Parses the last `glideway-ending` line in a log, which worker/job.sh prints.

    The ending's tail stops at that line, so that what others append cannot push the cause out.
    """
    if not (found := list(_LINE.finditer(log_tail))):
        return None
    fields: tuple[Any, ...] = found[-1].groups("")
    outcome, code, seconds, busy, rest = fields
    ending = Ending(outcome, int(seconds), int(code), min(int(busy), int(seconds)))
    ending.node, ending.job = _node_and_job(rest)
    return _with_text(ending, log_tail[: found[-1].end() + 1], ending.seconds)


def _with_text(ending: Ending, text: str, seconds: float | None) -> Ending:
    """Takes the activity from a log's job lines, and the tail from its other lines."""
    ending.activity, ending.outlasted = read_activity(text, seconds)
    ending.log_tail = without_job_lines(text)[-_TAIL_LENGTH:]
    return ending


def _node_and_job(text: str) -> tuple[str, str]:
    """The values of `node=` and `job=` in a line, each empty if it is missing or not plain."""
    pairs = (word.partition("=") for word in text.split(" "))
    values = {name: value for name, _, value in pairs if _PLAIN.fullmatch(value)}
    return values.get("node", ""), values.get("job", "")


def _with_first_line(ending: Ending, head: str) -> Ending:
    """Takes the node and job from the log's first line, which is printed before any job runs."""
    node, job = _node_and_job(found[1] if (found := _FIRST_LINE.search(head)) else "")
    ending.node, ending.job = node or ending.node, job or ending.job
    return ending


def read_log(file: Path) -> Ending | None:
    """What a log shows, finished or not. None if it is empty."""
    head, tail = _head_and_tail(file)
    if not tail:
        return None
    ending = parse_ending(tail) or _with_text(Ending("unknown", 0), tail, None)
    return _with_first_line(ending, head)


def log_folder(settings: ClientSettings) -> Path:
    """The folder to which the site's glideins write their logs."""
    return (settings.glideins and settings.glideins.log_dir) or settings.state_dir / "glidein-logs"


class Logs:
    """A client's logs, in a folder that other pools' clients may share.

    `known` holds the ledger's own tags. Logs only add detail, so an unusable file is skipped.
    """

    def __init__(self, folder: Path, owner: Owner, known: Iterable[str] = ()) -> None:
        self.folder, self._owner, self._known = folder, owner, frozenset(known)
        self._ended, self._uploaded = folder / "ended", folder / "uploaded"
        self._files: dict[str, list[Path]] = {}

    def scan(self) -> None:
        """Lists the log folder. The methods that take a tag work from this list."""
        self._files = {}
        for file in self._ours(self.folder):
            self._files.setdefault(_tag_of(file), []).append(file)

    def take_endings(self, tag: str, limit: int) -> list[Ending]:
        """Returns the endings of up to `limit` glideins, and moves their logs to ended/."""
        endings: list[Ending] = []
        for file in self._files.get(tag, []):
            if len(endings) == limit:
                break
            head, tail = _head_and_tail(file)
            if (ending := parse_ending(tail)) and _move(file, self._ended):
                endings.append(_with_first_line(ending, head))
        return endings

    def unfinished(self, tag: str) -> list[Ending]:
        """What the remaining logs of a submission show, for glideins that left no ending line."""
        return [
            _with_first_line(_with_text(Ending("unknown", 0), tail, None), head)
            for head, tail in map(_head_and_tail, self._files.get(tag, []))
            if tail
        ]

    def by_tag(self) -> dict[str, list[Path]]:
        """Lists the logs in all three folders, whether or not they have been read."""
        files: dict[str, list[Path]] = {}
        for folder in (self.folder, self._ended, self._uploaded):
            for file in self._ours(folder):
                files.setdefault(_tag_of(file), []).append(file)
        return files

    def ended_tags(self) -> set[str]:
        """The tags of which some glidein is known by its log to have ended. It moves nothing."""
        files = [file for file in self._ours(self.folder) if _LINE.search(_head_and_tail(file)[1])]
        return set(map(_tag_of, [*files, *self._ours(self._ended), *self._ours(self._uploaded)]))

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
                # The ledger has forgotten our older tags. Any owner deletes a log of this age.
                for file in self._files_in(folder, self._owner.may_own):
                    if time.time() - file.lstat().st_mtime > KEEP_SECONDS:
                        file.unlink()

    def upload(self, send: Callable[[Path], None]) -> None:
        """Calls `send` for each log in ended/, and then moves it to uploaded/."""
        for file in self._ours(self._ended):
            if file.suffix == ".log" and file.is_file() and not file.is_symlink():
                send(file)
                _move(file, self._uploaded)

    def _ours(self, folder: Path) -> list[Path]:
        return self._files_in(folder, lambda tag: self._owner.owns(tag, self._known))

    def _files_in(self, folder: Path, wanted: Callable[[str], bool]) -> list[Path]:
        try:
            return sorted(file for file in folder.iterdir() if wanted(_tag_of(file)))
        except OSError:
            return []


def _tag_of(file: Path) -> str:
    return ".".join(file.name.split(".")[:_TAG_PARTS])


def _move(file: Path, folder: Path) -> bool:
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        file.rename(folder / file.name)
    except OSError:
        return False
    return True


def _head_and_tail(file: Path) -> tuple[str, str]:
    """The start and the end of a log. Both are empty if it is not a regular file.

    A pool job may have replaced the log with a link to a secret, or with a pipe that would block.
    """
    if file.suffix != ".log":
        return "", ""
    try:
        with os.fdopen(os.open(file, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as stream:
            status = os.fstat(stream.fileno())
            if not stat.S_ISREG(status.st_mode):
                return "", ""
            head = stream.read(_HEAD_BYTES).decode(errors="replace")
            stream.seek(max(0, status.st_size - _END_BYTES))
            return head, stream.read(_END_BYTES).decode(errors="replace")
    except OSError:
        return "", ""
