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
    draft = state_dir / _FOLDER / f"{secrets.token_hex(8)}.new"
    with contextlib.suppress(OSError):
        draft.parent.mkdir(mode=0o700, exist_ok=True)
        draft.write_bytes(msgspec.json.encode(Removal(time, dict(waiting), sorted(emptied))))
        draft.replace(draft.with_suffix(".json"))


def take(state_dir: Path, now: float, *, dry_run: bool) -> list[Removal]:
    """Returns the notes, and deletes those that are older than the reading at `now`."""
    found = []
    for file in (state_dir / _FOLDER).glob("*.json"):
        with contextlib.suppress(OSError):
            try:
                found.append(removal := msgspec.json.decode(file.read_bytes(), type=Removal))
                used = not now <= removal.time < now + _LONGEST_READING
            except ValueError:
                used = True
            if used and not dry_run:
                file.unlink()
    return found
