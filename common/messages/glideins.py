"""The messages of the glidein loop: the pool's demand, a site's supply, and its allocation.

A server holds many shapes, cohorts and grants. They form no reference cycles, so `gc=False` spares
the garbage collector from walking them.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from glideway.common.messages.fields import Count, Name, Text, Time

MAX_KINDS = 64
MAX_COHORTS = 1000
MAX_SHAPES = 10_000
MAX_EVENTS = 50
MAX_LOG_TAIL = 2000
MAX_ATTRIBUTES = 100
MAX_START = 6000  # characters

DEMAND = "demand"  # a decision's `limit` when the site did just what the server asked
DEMAND_FILE = "demand_file"  # an offer's `cap` when the site ignores the server's grants

# Whether a worker would run a class of jobs. A string of verdicts has a letter for each `Need`.
YES, NO = "y", "n"
DOUBTFUL = "?"  # the kind's settings allow it, but no node of the kind is known to suit the jobs

Priority = Literal[
    "cpus", "memory", "disk", "gpus", "walltime", "-cpus", "-memory", "-disk", "-gpus", "-walltime"
]


class Shape(Struct, frozen=True, order=True, omit_defaults=True, cache_hash=True, gc=False):
    """What a job needs, or what a glidein or a free slot has."""

    cpus: Count = 1
    memory_mb: Count = 0
    disk_mb: Count = 0
    gpus: Count = 0
    walltime: Count = 0  # seconds; 0 if unknown or unlimited
    os: Text = ""  # empty for any, or unknown


class Need(Struct):
    """Idle jobs of one shape. In a pool's demand they are a class: they also match alike."""

    shape: Shape
    count: Count
    age: Time = 0  # how long the oldest has been idle


class FreeSlot(Struct):
    """Equal unclaimed slots. The shape's walltime is the time that they have left."""

    shape: Shape
    count: Count = 1
    glidein: bool = True  # False for a pool's other workers, which may refuse jobs for ever
    verdicts: str | None = None  # None if they match every job that fits


class Demand(Struct):
    """The pool's idle jobs, and the slots and glideins that it already has."""

    time: Time  # when it was read, by the server's clock
    needs: list[Need]
    free_slots: list[FreeSlot] = []
    joined: dict[str, int] = {}  # by tag: how many glideins have joined the pool
    claimed: set[str] = set()  # the tags that have a glidein running a job
    notes: list[str] = []
    slots: dict[str, int] = {}  # by tag: the slots of its joined glideins, the dynamic ones too


class Sizing(Struct, frozen=True, cache_hash=True, gc=False):
    """Which jobs a kind of glidein serves, and at what size. sizing.py applies it."""

    smallest: Shape  # smaller jobs are left to others
    largest: Shape  # with the kind's walltime and operating system
    fixed: bool = False  # every glidein is `largest`
    memory_per_core: Count = 0


class Headroom(Struct):
    """How many more glideins, CPUs and GPUs a site's caps, or a kind's budgets, allow."""

    glideins: Count
    cpus: Count
    gpus: Count


class WorkerProfile(Struct, kw_only=True):
    """What a kind's settings say of its workers' ClassAd, before any of them has been seen."""

    id: Name  # changes with the settings; workers advertise it as GlidewayProfile
    attributes: Annotated[dict[Name, bool | int | float | Text], Meta(max_length=MAX_ATTRIBUTES)]
    start: Annotated[str, Meta(max_length=MAX_START)]  # the worker's whole START expression
    lifetime: Count  # seconds from a glidein's start until GlidewayRetireTime and GLIDEIN_ToDie
    accepts_for: Count  # seconds from its start until GLIDEIN_ToRetire
    arch: Text = "X86_64"  # the submit host's, as a guess at the nodes'
    start_script: bool = False  # the site's own script runs, and not Glideway's worker


class Match(Struct, frozen=True, gc=False):
    """Which classes of the demand one kind's workers would run."""

    verdicts: str
    learnt: bool = False  # from real workers, so DOUBTFUL means that their nodes did not suit
    probe_due: bool = False  # one glidein may be started for the DOUBTFUL classes


class Offer(Struct):
    """A kind of glidein that a site can start."""

    kind: Name
    sizing: Sizing
    room: Count  # how many more its caps allow in the next cycle
    start_delay: Time | None = None  # the median wait of its latest glideins, if it had any
    priorities: Annotated[tuple[Priority, ...], Meta(max_length=10)] = ()
    worker: WorkerProfile | None = None  # None from a client that does not describe its workers
    cap: Text = ""  # the name of the cap that sets `room`
    # By a setting such as "max_cpus", what has made `sizing` narrower than the setting says.
    cut_by: Annotated[dict[Name, Text], Meta(max_length=10)] = {}
    budget_room: Headroom | None = None  # what the site's budgets still pay for, if it has any


class Starting(Struct, array_like=True, gc=False):
    """A submission whose glideins started so recently that they may not have joined yet."""

    tag: Name
    recent: Count  # how many started within the site's `join_timeout`
    running: Count  # how many are running, the recent ones included


class Cohort(Struct, gc=False):
    """A site's glideins of one kind and shape."""

    kind: Name
    shape: Shape
    waiting: Annotated[tuple[tuple[Time, Count], ...], Meta(max_length=32)] = ()  # (age, count)
    starting: Annotated[tuple[Starting, ...], Meta(max_length=MAX_COHORTS)] = ()
    allowed: Count | None = None  # while backing off, how many may wait: 0, or 1 as a retry

    @property
    def waiting_count(self) -> int:
        return sum(count for _, count in self.waiting)


class Supply(Struct, kw_only=True):
    """What a site can start and what it already has: all that the allocator knows of it."""

    ledger: Name  # the ledger's id, which tells two clients of one site apart
    serial: Count  # rises whenever glideins are granted, so that no allocation is used twice
    interval: Annotated[float, Meta(gt=0, le=86400)] = 60
    room: Headroom
    offers: Annotated[list[Offer], Meta(max_length=MAX_KINDS)]
    cohorts: Annotated[list[Cohort], Meta(max_length=MAX_COHORTS)] = []
    # The tags of which a running glidein has lately ended, each with how many still run. The
    # collector keeps the ad of a killed glidein for a while.
    ended: Annotated[dict[Name, Count], Meta(max_length=MAX_COHORTS)] = {}


class Grant(Struct, gc=False):
    """How many glideins of one kind and shape a site should start, and how many to keep."""

    kind: str
    shape: Shape  # of the glideins
    start: Count
    keep: Count  # waiting glideins beyond this many, the new ones included, are surplus
    demand_age: Time = 0  # how long jobs that such a glidein could run have been idle


class Counted(Struct, omit_defaults=True, gc=False):
    """The pool's idle jobs as one kind sees them, and what was counted against them."""

    idle: Count = 0  # in the whole pool
    runnable: Count = 0  # of those, the jobs that this kind's workers would run
    free_slots: Count = 0  # of those, the jobs that free slots cover
    here: Count = 0  # the jobs that this site's glideins cover, the new ones included
    elsewhere: Count = 0  # the jobs that other sites' glideins cover
    probe: bool = False  # one glidein is there only to show what the kind's nodes offer
    too_slow: bool = False  # other sites will start some jobs before a new glidein could start here


class Allocation(Struct, kw_only=True):
    """The server's answer to one supply. The site leaves a cohort without a grant as it is."""

    ledger: str  # this and `serial` repeat those of the supply
    serial: int
    valid_for: float  # seconds
    grants: list[Grant] = []
    claimed: list[str] = []  # the site's `Starting` tags that have a glidein running a job
    pause: str | None = None  # why nothing is granted, in words
    counted: dict[str, Counted] = {}  # by kind
    retire: bool = False  # running glideins are to finish their jobs, and take no more


class AllocationCall(Struct):
    """The parameters of the RPC method `allocation`."""

    site: Name
    supply: Supply
    dry_run: bool = False


class Decision(Struct):
    """What a site did about one kind and shape in one cycle, and why it did not do more."""

    kind: Text
    shape: Shape | None
    limit: Text  # a cap's name, DEMAND, or another reason in words
    granted: Count = 0
    start: Count = 0
    cancel: Count = 0
    backing_off: bool | None = None  # whether `limit` is a back-off; __post_init__ replaces None
    counted: Counted | None = None

    def __post_init__(self) -> None:
        # The released wire format has no `backing_off`, and marks a back-off by this prefix.
        # msgspec calls this as it decodes, so it covers old clients and stored reports alike.
        if self.backing_off is None:
            self.backing_off = self.limit.startswith("back-off")


class Failure(Struct):
    """Glideins of one kind and shape that failed in the same cycle."""

    time: Time
    kind: Text
    shape: Shape
    cause: Text
    count: Count = 1
    log_tail: Annotated[str, Meta(max_length=MAX_LOG_TAIL)] = ""
    node: Text = ""  # where the glidein of `log_tail` ran, if that is known
    job: Text = ""  # its id in the batch system


class Downtime(Struct):
    """A period in which a site should run no glideins. Without `end`, it is a drain.

    No glidein is granted that would still be running at `start`.
    """

    start: Time = 0
    end: Time | None = None
    reason: Text = ""
    retire: bool = False  # from `start` on, running glideins take no more jobs
