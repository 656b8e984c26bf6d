"""The report: what a site tells the server about one reading of its queue."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType

from glideway.common.messages.account import Account
from glideway.common.messages.budgets import MAX_BUDGETS, BudgetStatus
from glideway.common.messages.fields import MAX_TEXT, Count, Name, Text, Time
from glideway.common.messages.glideins import (
    MAX_EVENTS,
    Decision,
    Failure,
    Supply,
)
from glideway.common.messages.job_events import MAX_FINISHED, MAX_STARTS, Finished, Start
from glideway.common.messages.jobwatch import MAX_TRACES, Trace
from glideway.common.messages.limits import PartitionTerms
from glideway.common.messages.machine_report import MachineReport
from glideway.common.messages.problems import MAX_PROBLEMS, Problem

MAX_NOTES = 20
MAX_INTERVAL = 86400
CLOCK_TOLERANCE = 5  # seconds; a site whose clock is further off is corrected, and shown


class Resources(Struct, frozen=True, gc=False):
    """The CPUs, memory and GPUs of a job or a node, or a sum of them."""

    cpus: Count = 0
    memory_mb: Count = 0
    gpus: Count = 0


class Requested(Struct, gc=False):
    """The resources that running jobs and idle jobs ask for, each summed."""

    running: Resources
    idle: Resources


class QueueMetrics(Struct, kw_only=True, omit_defaults=True, gc=False):
    """The metrics of all jobs, or of the glideins, in a partition or site. None is unknown."""

    submitted: Count | None = None
    submitted_total: Count | None = None
    running: Count
    idle: Count
    held: Count | None = None
    min_idle_time: Time | None = None
    avg_idle_time: Time | None = None
    max_idle_time: Time | None = None
    requested: Requested | None = None
    useful_share: Annotated[float, Meta(ge=0, le=1)] | None = None  # of a site's glideins only


class Amount(Struct, gc=False):
    """How much of one resource there is, and how much of it is free."""

    total: Count
    free: Count


class Capacity(Struct, gc=False):
    """The total and free resources of a partition or site."""

    cpus: Amount
    memory_mb: Amount
    gpus: Amount


class SizeClass(Struct, omit_defaults=True, gc=False):
    """Idle jobs of similar size and requested time, which either all need GPUs or all do not.

    Each needs more than half of `max_cpus`, and at most that many.
    """

    max_cpus: Count
    gpu: bool
    count: Count
    min_age: Time
    median_age: Time
    max_age: Time
    walltime: Count = 0  # the mean of the requested times; 0 if none is known


class Section(Struct):
    """The numbers of one partition, or of the whole site. None is unknown, never empty."""

    jobs: QueueMetrics | None = None
    glideins: QueueMetrics | None = None
    capacity: Capacity | None = None
    # Every node is at most as large as one of these.
    largest_nodes: Annotated[list[Resources], Meta(max_length=8)] | None = None
    closed: bool | None = None  # starts no jobs
    waiting: Annotated[list[SizeClass], Meta(max_length=64)] | None = None
    # Entry n: the busy CPUs whose jobs reach their time limit within 2**n minutes, and no sooner.
    ending: Annotated[list[Count], Meta(max_length=32)] | None = None


class Report(Struct, kw_only=True):
    """One reading of a site's queue: `total` and `partitions`, or else `error`."""

    id: Name
    time: Time
    interval: Annotated[float, Meta(gt=0, le=MAX_INTERVAL)] = 60
    # From a sender with no known interval: the site is online for this long, and then offline.
    lifetime: Annotated[float, Meta(gt=0, le=MAX_INTERVAL)] | None = None
    scheduler: Text = ""
    client_version: Text = ""
    read_seconds: Time = 0
    error: Text | None = None
    notes: Annotated[list[Text], Meta(max_length=MAX_NOTES)] = []
    total: Section | None = None
    partitions: dict[Name, Section] = {}
    supply: Supply | None = None  # of a site that runs glideins; not kept in the history
    decisions: Annotated[list[Decision], Meta(max_length=MAX_EVENTS)] = []
    failures: Annotated[list[Failure], Meta(max_length=MAX_EVENTS)] = []  # since the last report
    starts: Annotated[list[Start], Meta(max_length=MAX_STARTS)] = []
    finished: Annotated[list[Finished], Meta(max_length=MAX_FINISHED)] = []
    watched: Annotated[list[Trace], Meta(max_length=MAX_TRACES)] = []
    usage: MachineReport | UnsetType = UNSET  # once a period, from a site with [machine_reports]
    problems: Annotated[list[Problem], Meta(max_length=MAX_PROBLEMS)] = []
    can_retire: bool = False  # the client obeys `Allocation.retire`
    terms: dict[Name, PartitionTerms] = {}  # of all partitions, or none; not kept in the history
    account: Account | UnsetType = UNSET  # with `router_account`; not kept in the history
    budgets: Annotated[list[BudgetStatus], Meta(max_length=MAX_BUDGETS)] = []
    # Glideins that ended before this have no records. It is None if the client sends none at all.
    records_since: Time | None = None

    def add_note(self, text: str) -> None:
        """Adds a note. If the report has no room for more, it replaces the last one."""
        self.notes = [*self.notes[: MAX_NOTES - 1], text[:MAX_TEXT]]


def numbers(path: str, group: Struct) -> Iterator[tuple[str, float]]:
    """Yields the metric path and the value of each known number in a struct, at any depth."""
    for field in group.__struct_fields__:
        value = getattr(group, field)
        if value is None:
            continue
        if type(value) is int or type(value) is float:
            yield f"{path}.{field}", abs(value)  # statsd would read -0.0 as "no change"
        elif isinstance(value, Struct):
            yield from numbers(f"{path}.{field}", value)
