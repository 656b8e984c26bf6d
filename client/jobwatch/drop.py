"""The drop folder, `jobwatch_dir`: samplers write files to it, and the client takes them out.

Any user can put anything in it, so the client trusts no file's type, size or content.
"""

import contextlib
import heapq
import itertools
import logging
import os
import secrets
import stat
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import msgspec

from glideway.common.errors import ConfigError
from glideway.common.messages.jobwatch import Trace

log = logging.getLogger(__name__)

MODE = 0o1733  # users may add files, but neither list them nor remove another's
MAX_FILE_BYTES = 4096
MAX_WAITING = 1000  # a sampler keeps only its newest files if the client does not take them
_MAX_LISTED = 200_000
_UNFINISHED = ".part"
_ABANDONED_SECONDS = 600
_decode = msgspec.json.Decoder(Trace).decode


class Outbox:
    """A sampler's side of the drop folder. File names sort by time, and cannot be guessed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._written: deque[Path] = deque()

    def put(self, trace: Trace) -> None:
        """Writes one file. If the folder is full or missing, only this sample is lost."""
        file = self._folder / f"{time.time_ns()}-{secrets.token_hex(12)}"
        unfinished = file.with_suffix(_UNFINISHED)
        try:
            unfinished.write_bytes(msgspec.json.encode(trace))
            unfinished.chmod(0o644)
            self._written.append(unfinished.rename(file))
        except OSError as error:
            log.warning("cannot write to %s: %s", self._folder, error.strerror)
            remove(unfinished)
        if len(self._written) > MAX_WAITING:
            remove(self._written.popleft())


def check(folder: Path) -> str:
    """Raises ConfigError unless the folder's owner and mode keep users from each other's files.

    Returns a line for `glideway doctor` to print.
    """
    fix = "create it as the client's user, with `install -d -m 1733`"
    try:
        found = folder.stat()
    except OSError as error:
        raise ConfigError(f"`jobwatch_dir` {folder}: {error.strerror}; {fix}") from None
    is_ours = os.geteuid() in (0, found.st_uid)
    if not is_ours or found.st_mode & ~stat.S_ISGID != stat.S_IFDIR | MODE:
        raise ConfigError(f"`jobwatch_dir` {folder} has the wrong owner or mode; {fix}")
    return f"{folder} is ready for samples"


def oldest(folder: Path, count: int) -> list[Path]:
    """The oldest `count` files that are completely written."""
    return [folder / name for name in heapq.nsmallest(count, _finished_files(folder))]


def _finished_files(folder: Path) -> Iterator[str]:
    """Yields their names. On the way, it removes empty folders and abandoned partial files."""
    with os.scandir(folder) as entries:
        for entry in itertools.islice(entries, _MAX_LISTED):
            with contextlib.suppress(OSError):
                if entry.is_dir(follow_symlinks=False):
                    Path(entry).rmdir()
                elif not entry.name.endswith(_UNFINISHED):
                    yield entry.name
                elif time.time() - entry.stat(follow_symlinks=False).st_ctime > _ABANDONED_SECONDS:
                    Path(entry).unlink()


def read(file: Path) -> tuple[Trace, os.stat_result] | None:
    """A sampler's file and its status, or None for anything else.

    It follows no symbolic link and does not block on a pipe. A hard link is refused too, because
    another user could have made it.
    """
    try:
        descriptor = os.open(file, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        found = os.fstat(descriptor)
        if stat.S_ISREG(found.st_mode) and found.st_nlink == 1 and found.st_size <= MAX_FILE_BYTES:
            return _decode(os.read(descriptor, MAX_FILE_BYTES)), found
    except (OSError, ValueError, RecursionError, msgspec.MsgspecError):
        pass
    finally:
        os.close(descriptor)
    return None


def remove(file: Path) -> None:
    with contextlib.suppress(OSError):
        file.unlink()
