"""The results of `glideway doctor`, and the checks that the client and the server share."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from msgspec import Struct

from glideway.common.errors import GlidewayError, StateError


class Finding(Struct):
    """The result of one check."""

    check: str
    result: Literal["ok", "warning", "failed"]
    detail: str


class Advice(GlidewayError):
    """Raised by a check for something that works but should be changed. Shown as a warning."""


def examine(name: str, check: Callable[[], str]) -> Finding:
    """Runs a check, which returns a summary or raises, and returns its result."""
    try:
        return Finding(name, "ok", check())
    except GlidewayError as error:
        return Finding(name, "warning" if isinstance(error, Advice) else "failed", str(error))


def check_folder(folder: Path) -> str:
    """Checks that a state folder is writable, or can be created. Leaves nothing behind."""
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    try:
        with tempfile.TemporaryFile(dir=existing) as probe:
            probe.write(b"probe")
    except OSError as error:
        problem = f"cannot write in {existing}: {error.strerror}"
        raise StateError(f"{problem}; fix that, or choose another `state_dir`") from None
    if existing == folder and folder.stat().st_mode & 0o022:
        raise Advice(f"others can write in {folder}; run: chmod 700 {folder}")
    return f"{folder} is writable" if existing == folder else f"{folder} will be created"


def check_private(file: Path) -> str:
    """Warns if other users have access to a file that holds a secret."""
    if file.stat().st_mode & 0o007:
        raise Advice(f"every user can read {file}; run: chmod 600 {file}")
    return f"{file} is private"
