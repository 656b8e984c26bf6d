"""Notes of the glideins that the client or a command has cancelled or removed.

Without them, a glidein that a scheduler has forgotten would be charged as if it had run until the
next reading. Each note is a file in the state folder, since commands must not write the ledger. A
note that is lost only makes an estimate higher.
"""

import contextlib
import secrets
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec import Struct

from glideway.client.glideins.tracking import is_waiting
from glideway.client.snapshot import Job

_FOLDER = "removals"
_LONGEST_READING = 600  # seconds; a note from further ahead comes from a clock that was set back


class Removal(Struct):
    """One call to the scheduler that succeeded."""

    time: float  # of the reading that showed the glideins
    waiting: dict[str, int]  # by tag, how many had not started
    emptied: list[str] = []  # the tags of which no glidein was left


def note(state_dir: Path, time: float, jobs: Iterable[Job], emptied: Iterable[str] = ()) -> None:
    """Notes that these jobs were cancelled or removed."""
    waiting: Counter[str] = Counter()
    for job in filter(is_waiting, jobs):
        waiting[job.label] += job.count
    removal = Removal(time, dict(waiting), sorted(emptied))
    if not removal.waiting and not removal.emptied:
        return
    draft = state_dir / _FOLDER / f"{secrets.token_hex(8)}.new"
    with contextlib.suppress(OSError):
        draft.parent.mkdir(mode=0o700, exist_ok=True)
        draft.write_bytes(msgspec.json.encode(removal))
        draft.replace(draft.with_suffix(".json"))


def since(state_dir: Path, before: float, now: float, *, dry_run: bool) -> list[Removal]:
    """Returns the notes from the reading at `before` on, and deletes the others.

    A note outlives the cycle that uses it, in case the client crashes before it saves the ledger.
    """
    found = []
    for file in (state_dir / _FOLDER).glob("*.json"):
        with contextlib.suppress(OSError, ValueError):
            removal = msgspec.json.decode(file.read_bytes(), type=Removal)
            if before <= removal.time < now + _LONGEST_READING:
                found.append(removal)
                continue
        if not dry_run:
            with contextlib.suppress(OSError):
                file.unlink()
    return found
