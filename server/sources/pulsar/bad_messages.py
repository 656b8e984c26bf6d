"""Keeps a queue's latest bad messages, one a file: the cause on a line, then the message."""

import hashlib
from pathlib import Path

from glideway.common.errors import StateError
from glideway.common.messages.calls import MAX_MESSAGE_BYTES
from glideway.common.messages.names import escape
from glideway.common.storage.sqlite import sync
from glideway.common.text import printable

KEPT = 50


class SetAside:
    """Methods block."""

    def __init__(self, state_dir: Path, site: str) -> None:
        self.folder = state_dir / "set-aside" / escape(site)

    def add(self, body: bytes, cause: str) -> None:
        """Returns once it is on disk. A redelivery replaces its own file."""
        file = self.folder / f"{hashlib.sha256(body).hexdigest()[:24]}.txt"
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            file.write_bytes(f"{printable(cause)}\n".encode() + body[:MAX_MESSAGE_BYTES])
            for old in [each for each in self._oldest_first() if each != file][: 1 - KEPT]:
                old.unlink(missing_ok=True)
            sync(file, *file.parents[:3])
        except OSError as error:
            raise StateError(f"cannot write in {self.folder}: {error.strerror}") from None

    def summary(self) -> str | None:
        """None once somebody has removed the files."""
        try:
            files = self._oldest_first()
            with files[-1].open(encoding="utf-8", errors="replace") as latest:
                cause = latest.readline(1000).strip()
        except (IndexError, OSError):
            return None
        return f"{len(files)} set aside in {self.folder}, the latest because {cause}"

    def _oldest_first(self) -> list[Path]:
        return sorted(self.folder.glob("*.txt"), key=lambda file: file.stat().st_mtime_ns)
