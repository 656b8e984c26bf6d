"""What a site remembers of its glideins. Times are by the scheduler's clock.

The queue is the truth about what exists. The ledger adds what the queue cannot show: submissions
whose fate is unknown, and how earlier glideins fared.
"""

import secrets
from pathlib import Path

import msgspec
from msgspec import Struct, field

from glideway.common.errors import StateError
from glideway.common.messages.glideins import Shape
from glideway.common.storage.sqlite import explained, sync

FORMAT = 1
FILE_NAME = "ledger.json"


class Entry(Struct, omit_defaults=True):
    """One submission. It is on disk before the scheduler hears of it."""

    kind: str
    shape: Shape
    submitted_at: float
    waiting: int  # all that have not started; until `seen`, all that were sent
    seen: bool = False  # in a reading of the queue
    adopted: bool = False  # found in the queue by its tag alone
    readings_missed: int = 0
    started: list[float] = []  # of those that run
    held: int = 0  # of `waiting`: those that will not start by themselves
    held_since: float | None = None
    cancelled: int = 0  # by us, so that their end is no failure
    removed: bool = False  # by `glideway stop`
    demand_age: float = 0  # from the latest allocation

    @property
    def size(self) -> int:
        return self.waiting + len(self.started)


class BackoffState(Struct):
    """A kind and shape whose glideins have failed since one last did well."""

    kind: str
    shape: Shape
    since: float  # only later glideins prove anything
    cause: str = ""
    needs_claim: bool = False  # whether merely staying alive proves too little
    only_unclaimed: bool = False  # they merely got no job, so this ends when the demand does
    failures: int = 0
    pauses: int = 0
    resume_at: float = 0


class Ledger(Struct):
    format: int = FORMAT
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    folder: int = 0  # its folder's inode; another one means that the folder was copied
    serial: int = 0  # grows with each allocation that grants glideins, so none is used twice
    time: float = 0  # of the latest reading
    entries: dict[str, Entry] = {}  # by tag, oldest first
    health: list[BackoffState] = []
    refusals: dict[str, tuple[float, str]] = {}  # by kind: until when it adds none, and why
    start_delays: dict[str, list[tuple[float, float]]] = {}  # by kind: (when, how long)
    busy_seconds: float = 0  # both weighted by CPUs, and fading
    spent_seconds: float = 0


class _Header(Struct):
    format: int


def load(state_dir: Path) -> Ledger:
    file = state_dir / FILE_NAME
    with explained(file):
        if not file.exists():
            return Ledger()
        text, folder = file.read_bytes(), state_dir.stat().st_ino
    try:
        if (found := msgspec.json.decode(text, type=_Header).format) > FORMAT:
            raise StateError(f"{file} has format {found}, not {FORMAT}; upgrade Glideway")
        ledger = msgspec.json.decode(text, type=Ledger)
    except ValueError as error:
        raise StateError(
            f"{file} is damaged ({error}) and was left as it is; move it away, "
            "and the glideins in the queue will be found by their tags"
        ) from None
    if ledger.folder != folder:  # to the server, a copy must be another client
        ledger.id = Ledger().id
    return ledger


def save(ledger: Ledger, state_dir: Path) -> None:
    """Atomic, so that other commands can read the file while the client runs."""
    file = state_dir / FILE_NAME
    draft = file.with_suffix(".new")
    with explained(file):
        ledger.folder = state_dir.stat().st_ino
        draft.write_bytes(msgspec.json.encode(ledger))
        sync(draft)
        draft.replace(file)
        sync(state_dir)
