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

DEMAND = "demand"  # a decision's `limit` when the site did just what the server asked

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
    """The idle jobs of one shape."""

    shape: Shape
    count: Count
    age: Time = 0  # how long the oldest has been idle


class FreeSlot(Struct):
    """Equal unclaimed slots. The shape's walltime is the time that they have left."""

    shape: Shape
    count: Count = 1
    glidein: bool = True  # False for a pool's other workers, which may refuse jobs for ever


class Demand(Struct):
    """The pool's idle jobs, and the slots and glideins that it already has."""

    time: Time  # when it was read, by the server's clock
    needs: list[Need]
    free_slots: list[FreeSlot] = []
    joined: dict[str, int] = {}  # by tag: how many glideins have joined the pool
    claimed: set[str] = set()  # the tags that have a glidein running a job
    notes: list[str] = []


class Sizing(Struct, frozen=True, cache_hash=True, gc=False):
    """Which jobs a kind of glidein serves, and at what size. sizing.py applies it."""

    smallest: Shape  # smaller jobs are left to others
    largest: Shape  # with the kind's walltime and operating system
    fixed: bool = False  # every glidein is `largest`
    memory_per_core: Count = 0


class Headroom(Struct):
    """How many more glideins, CPUs and GPUs the caps of a whole site allow."""

    glideins: Count
    cpus: Count
    gpus: Count


class Offer(Struct):
    """A kind of glidein that a site can start."""

    kind: Name
    sizing: Sizing
    room: Count  # how many more its caps allow in the next cycle
    start_delay: Time | None = None  # the median wait of its latest glideins, if it had any
    priorities: Annotated[tuple[Priority, ...], Meta(max_length=10)] = ()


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
    allowed: Count | None = None  # while backing off, how many may wait: 0, or 1 as a probe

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


class Grant(Struct, gc=False):
    """How many glideins of one kind and shape a site should start, and how many to keep."""

    kind: str
    shape: Shape  # of the glideins
    start: Count
    keep: Count  # waiting glideins beyond this many, the new ones included, are surplus
    demand_age: Time = 0  # how long jobs that such a glidein could run have been idle


class Allocation(Struct, kw_only=True):
    """The server's answer to one supply. The site leaves a cohort without a grant as it is."""

    ledger: str  # this and `serial` repeat those of the supply
    serial: int
    valid_for: float  # seconds
    grants: list[Grant] = []
    claimed: list[str] = []  # the site's `Starting` tags that have a glidein running a job
    pause: str | None = None  # why nothing is granted, in words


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


class Downtime(Struct):
    """A period in which a site should run no glideins. Without `end`, it is a drain.

    No glidein is granted that would still be running at `start`.
    """

    start: Time = 0
    end: Time | None = None
    reason: Text = ""
