"""What travels between client and server. Fields may be added; unknown ones are ignored."""

from enum import IntEnum
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from glideway.common.fields import MAX_TEXT, Count, Name, Text, Time
from glideway.common.glideins import (
    MAX_EVENTS,
    MAX_SHAPES,
    Decision,
    Downtime,
    Failure,
    Need,
    Supply,
)
from glideway.common.jobs import MAX_FINISHED, MAX_STARTS, Finished, Start
from glideway.common.jobwatch import MAX_TRACES, Trace
from glideway.common.usage import Usage

PROTOCOL = 1
MAX_MESSAGE_BYTES = 1024 * 1024
MAX_NOTES = 20
MAX_INTERVAL = 86400
CLOCK_TOLERANCE = 5  # seconds; a site whose clock is further off is corrected, and shown


class ErrorCode(IntEnum):
    PARSE_ERROR = -32700
    INVALID_REQUEST = -32600
    INVALID_PARAMS = -32602
    INTERNAL_ERROR = -32603
    UNAUTHORIZED = -32001
    FORBIDDEN = -32002
    TOO_FAST = -32003
    UNAVAILABLE = -32004
    UNSUPPORTED = -32005


class Resources(Struct, frozen=True, gc=False):
    cpus: Count = 0
    memory_mb: Count = 0
    gpus: Count = 0


class Requested(Struct, gc=False):
    running: Resources
    idle: Resources


class QueueMetrics(Struct, kw_only=True, omit_defaults=True, gc=False):
    """One scope of one partition or site. None is unknown."""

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
    total: Count
    free: Count


class Capacity(Struct, gc=False):
    cpus: Amount
    memory_mb: Amount
    gpus: Amount


class SizeClass(Struct, omit_defaults=True, gc=False):
    """Idle jobs that need more than half of `max_cpus`, alike in GPUs and requested time."""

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
    largest_nodes: Annotated[list[Resources], Meta(max_length=8)] | None = None  # all fit in one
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
    usage: Usage | UnsetType = UNSET  # once a period, from a site with [machine_reports]

    def add_note(self, text: str) -> None:
        self.notes = [*self.notes[: MAX_NOTES - 1], text[:MAX_TEXT]]


class Hello(Struct):
    site: Name | None = None
    protocol: int = PROTOCOL


class Welcome(Struct):
    protocol: int
    time: float
    server_version: str
    standby: bool = False


class ReportCall(Struct):
    site: Name
    report: Report
    clock_offset: Annotated[float, Meta(ge=-1e11, le=1e11)] = 0  # the site's clock less ours
    protocol: int = PROTOCOL


class Receipt(Struct):
    """The report is on the server's disk."""

    time: float
    duplicate: bool = False
    notes: list[str] = []


SiteState = Literal["online", "unreadable", "stale", "offline"]


class SiteStatus(Struct, kw_only=True):
    site: str
    state: SiteState
    cause: str | None = None
    connected: bool = False
    time: float | None = None
    age: float | None = None
    interval: float | None = None
    clock_offset: float = 0
    scheduler: str = ""
    client_version: str = ""
    notes: list[str] = []
    total: Section | None = None
    partitions: dict[str, Section] = {}
    downtimes: list[Downtime] = []
    decisions: list[Decision] = []
    failures: list[Failure] = []  # the latest few


class SinkStatus(Struct):
    name: str
    error: str | None  # None while all is well
    backlog: int  # reports that wait to be sent


class DemandStatus(Struct):
    age: float | None
    too_old: bool
    needs: list[Need]
    notes: list[str] = []


class Status(Struct):
    time: float
    sites: list[SiteStatus]
    sinks: list[SinkStatus] = []
    demand: DemandStatus | None = None


class StatusQuery(Struct):
    site: Name | None = None


class HistoryQuery(Struct):
    site: Name
    since: float = 0
    limit: Annotated[int, Meta(ge=1, le=1000)] = 1000


class NoParameters(Struct):
    pass


class DemandCall(Struct):
    needs: Annotated[list[Need], Meta(max_length=MAX_SHAPES)]


class SiteCall(Struct):
    site: Name


class DrainCall(Struct):
    site: Name
    start: Time = 0
    end: Time | None = None
    reason: Text = ""
