"""Copies client.db for a reader, while its client may be writing.

The client opens the file without SQLite's locks. A second connection would see half of a commit,
or take the client's journal for that of a crash and roll it back. So a reader never opens the
file with SQLite. It copies the file and its journal, and tries again if either changed meanwhile.
SQLite then rolls an unfinished commit back in the copy.
"""

import shutil
import time
from pathlib import Path

from glideway.common.errors import StateError
from glideway.common.storage.sqlite import explained

_HEADER_BYTES = 100  # they hold a counter of commits
_PATIENCE = 30  # seconds


def copy_database(file: Path, target: Path) -> None:
    """Makes `target` hold what `file` held at one moment. Raises StateError."""
    deadline = time.monotonic() + _PATIENCE
    with explained(file):
        while True:
            # The marks enclose the journal's readings, so no commit can pass between them unseen.
            before = _marks(file), _journal(file)
            shutil.copyfile(file, target)
            journal = _journal(file)
            if (_marks(file), journal) == before:
                Path(f"{target}-journal").write_bytes(journal)
                return
            if time.monotonic() > deadline:
                raise StateError(f"{file} changes too often to be read; try again later")
            time.sleep(0.02)


def _marks(file: Path) -> tuple[bytes, int]:
    with file.open("rb") as opened:
        return opened.read(_HEADER_BYTES), file.stat().st_mtime_ns


def _journal(file: Path) -> bytes:
    try:
        return Path(f"{file}-journal").read_bytes()
    except FileNotFoundError:
        return b""
