"""The ledger: the client's record of its glideins, kept in the file ledger.json.

The queue shows which glideins exist. The ledger adds what the queue cannot show: submissions that
have not appeared in it yet, and which glideins have been failing. Times are by the scheduler's
clock. The structs' field names are the file's format.
"""

import secrets
from pathlib import Path

import msgspec
from msgspec import Struct, field

from glideway.common.allocation.tags import pool_of
from glideway.common.errors import StateError
from glideway.common.messages.budgets import Unit
from glideway.common.messages.glideins import Shape
from glideway.common.messages.usage import Activity, GlideinRecord
from glideway.common.storage.sqlite import explained, write_atomically

FORMAT = 2
FILE_NAME = "ledger.json"


class Entry(Struct, omit_defaults=True):
    """One submission of one or more equal glideins. It is saved before it is submitted."""

    kind: str
    shape: Shape
    submitted_at: float
    waiting: int  # how many have not started; until `seen`, how many were submitted
    seen: bool = False  # whether it has ever appeared in the queue
    adopted: bool = False  # found in the queue by its tag, so its shape is a guess
    readings_missed: int = 0  # readings of the queue in which it had not yet appeared
    started: list[float] = []  # the start time of each running glidein
    held: int = 0  # how many of `waiting` are on hold
    held_since: float | None = None
    cancelled: int = 0  # how many the client cancelled; these do not count as failures
    removed: bool = False  # ended by `glideway stop` or `retire`, which is not a failure either
    demand_age: float = 0  # how long jobs that fit it had been idle, by the latest allocation
    job_ids: list[str] = []  # the batch system's ids of the running glideins, or of the only one
    probe: bool = False  # started to show the server what the nodes offer; it may well get no job
    can_retire: bool = False  # it runs Glideway's worker, and polls for a request to retire
    retiring: bool = False  # it has been asked to retire
    accepted_as: str = ""  # the id that the scheduler answered with, if it confirmed the submission
    extra_cpus: int = 0  # what its running glideins hold beyond their shape, in all
    extra_gpus: int = 0
    through_gateway: bool = False  # the queue has shown that, so its news comes late
    hold_reason: str = ""  # of the latest glidein that was removed from a hold at its gateway
    surplus_since: float | None = None  # since when its glideins at a gateway have been unwanted
    gateway: str = ""  # its kind's, by which it is counted after the kind and site are renamed

    @property
    def size(self) -> int:
        """How many of its glideins may exist, waiting or running."""
        return self.waiting + len(self.started)


class BackoffState(Struct):
    """The failures of one kind and shape since its glideins last succeeded."""

    kind: str
    shape: Shape
    since: float  # when the latest pause began; only later glideins can end the back-off
    cause: str = ""
    needs_claim: bool = False  # they failed to join or to get a job, so a retry must do that
    only_unclaimed: bool = False  # they only got no job, so the back-off ends if no job waits
    failures: int = 0
    pauses: int = 0  # how many pauses so far; with 0, submission is not yet limited
    resume_at: float = 0
    runnable: int | None = None  # the idle jobs that its kind would run, by the latest allocation


class Given(Struct):
    """What the scheduler gave a glidein of one size."""

    asked: Shape
    held: Shape  # only the CPUs and GPUs
    at: float


class Kills(Struct, array_like=True, gc=False):
    """How often glideins of one kind have killed one pool job because their time was up."""

    count: int
    at: float  # this and the next three are of the latest time
    walltime: int
    seconds: float  # that the job had run
    stated: bool  # the job has a MaxRuntime
    repeated: bool = False  # often enough to be a problem


class Charge(Struct, array_like=True):
    """What glideins have been charged."""

    core_seconds: float = 0
    gpu_seconds: float = 0


Charges = dict[str, dict[int, Charge]]  # by kind, and by day since 1970 in UTC


class Run(Struct, omit_defaults=True, gc=False):
    """What one glidein is charged for."""

    started: float | None  # its latest start; None if it left the queue without running
    cpus: int
    gpus: int = 0
    memory_mb: int = 0
    node: str = ""
    ended: float | None = None  # None while it runs
    # The readings between which it stopped, until the scheduler gives its true times.
    gap: tuple[float, float] | None = None
    outcome: str = ""  # as the scheduler or the queue tells it
    settled: bool = False  # the client has stopped looking for its times and its log
    earlier: float = 0  # the seconds that it ran before it was requeued
    requeued: bool = False  # it waits in the queue again
    suspended: bool = False  # it has been, so it may end later than its walltime says
    logged: tuple[str, str, Activity | None] | None = None  # outcome and node, until it is settled
    estimate: bool = False  # its gateway did not tell its times


class Bill(Struct, omit_defaults=True, gc=False):
    """What one submission's glideins are charged, for as long as that may change."""

    kind: str
    shape: Shape  # with the longest walltime that the scheduler has shown
    submitted: float
    waiting: int = 0  # how many have yet to start
    runs: dict[str, Run] = {}  # by job id
    # Glideins that left the queue before the client had seen them run, and whose ids are unknown.
    guesses: list[Run] = []
    missed: int | None = None  # readings that lacked the submission; None once one has shown it
    confirmed: bool = True  # the scheduler is known to have accepted the submission
    adopted_at: float = 0  # if it is older than its bill, when the bill was opened
    asked_at: float = 0  # when the scheduler's history was last asked about it
    failures: int = 0  # how often asking has failed
    gone_by: float | None = None  # when `glideway stop` had surely ended all of it


class Correction(Struct):
    """What a budget had spent beyond the ledger's charges, by the figure that an admin entered."""

    kind: str | None  # None is the whole site
    unit: Unit
    start: float | None  # of the budget's period
    day: int  # since 1970
    amount: float  # core-seconds or GPU-seconds; negative if the figure was lower
    last_move: float = 0  # the latest time in `moved_in` when it was entered


class BudgetState(Struct, omit_defaults=True):
    """What the budgets need to know besides the ledger's charges."""

    began: float = 0  # the reading from which the charges are whole
    had_predecessor: bool = False  # there are signs of an earlier ledger that was lost
    recovered: bool = False  # `earlier` has been filled in
    earlier: Charges = {}  # the charges from before `began`
    corrections: list[Correction] = []  # the oldest first
    notes_taken: list[str] = []  # the admin's files that `corrections` has taken in
    kind_lists: list[list[str]] = []  # the kinds that have stood in the settings together
    usual_sizes: dict[str, tuple[Shape, float]] = {}  # by kind: its latest glidein, and when seen
    reserved: dict[str, float] = {}  # by the budget's name, for those who have not read the queue
    moved_in: dict[str, float] = {}  # kinds that were charged at another site, and when they came
    last_submitted: dict[str, float] = {}  # by kind; it shows other sites that a kind was back here


class Ledger(Struct):
    """Everything about a site's glideins that must survive a restart of the client."""

    format: int = FORMAT
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    folder: int = 0  # the state folder's inode, which changes if the folder is copied
    serial: int = 0  # grows with each allocation that grants glideins, so none is used twice
    time: float = 0  # when the queue was last read
    entries: dict[str, Entry] = {}  # by tag, oldest first
    health: list[BackoffState] = []  # the kinds and shapes that have been failing
    refusals: dict[str, tuple[float, str]] = {}  # by kind at a quota: (paused until, why)
    start_delays: dict[str, list[tuple[float, float]]] = {}  # by kind: (when, wait in the queue)
    # CPU seconds of ended glideins: running pool jobs, and in all. Both halve every day.
    busy_seconds: float = 0
    spent_seconds: float = 0
    ended: dict[str, float] = {}  # by tag, oldest first: when a running glidein lately ended
    token_expiry: float | None = None  # of the pool token, when it was last read
    token_lifetime: float | None = None  # how long it was then valid for, if it replaced another
    given: dict[str, list[Given]] = {}  # by kind, if a glidein got more than was foreseen
    scheduler: str = ""  # the one that the glideins were submitted to
    charges: Charges = {}  # running glideins count up to `time`
    outbox: dict[str, GlideinRecord] = {}  # by id: new or changed, and not yet in the spool
    bills: dict[str, Bill] = {}  # by tag
    billed_until: float = 0  # the reading that `bills` and `charges` last took in
    budgets: BudgetState = field(default_factory=BudgetState)
    kills: dict[str, dict[str, Kills]] = {}  # by kind and by pool job
    records_since: float = 0  # the last reading by the first release, which kept no records

    @property
    def is_empty(self) -> bool:
        """Whether no glidein is left to follow, to charge or to record."""
        return not (self.entries or self.bills or self.outbox)

    def own_tags(self) -> set[str]:
        """The tags of the entries that are surely this client's.

        The first release adopted every pool's glideins, so its adoptions prove nothing.
        """
        return {tag for tag, entry in self.entries.items() if pool_of(tag) or not entry.adopted}

    def clear_backoffs(self) -> None:
        self.health, self.refusals = [], {}


class _Header(Struct):
    """The part of the file that every format has."""

    format: int


def load(state_dir: Path) -> Ledger:
    """Returns the saved ledger, or an empty one. Raises StateError if the file is unusable."""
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
            "and the client will find its glideins in the queue by their tags"
        ) from None
    if found == 1:
        ledger.records_since = ledger.time
    ledger.format = FORMAT  # an older format only lacks fields
    # A copied state folder gets a new id, so the server can tell its client from the original.
    if ledger.folder != folder:
        ledger.id = Ledger().id
    return ledger


def save(ledger: Ledger, state_dir: Path) -> None:
    """Writes the ledger to disk atomically, so other commands can read it at any time."""
    file = state_dir / FILE_NAME
    with explained(file):
        ledger.folder = state_dir.stat().st_ino
        write_atomically(file, msgspec.json.encode(ledger))
