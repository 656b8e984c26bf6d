"""The messages of accounting: a record of each glidein, and the hours that records add up to."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from glideway.common.messages.fields import MAX_NAME, Count, Name, Text, Time

MAX_WORK = 100  # in one record
MAX_RECORDS = 200  # in one call

Label = Annotated[str, Meta(max_length=MAX_NAME)]  # empty if unknown
Digest = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]  # stands for a site and a record's id
# `outlasted` jobs were killed because their glidein's time was up, and `killed` ones for any
# other reason.
Fate = Literal["completed", "killed", "outlasted"]
Grouping = Literal["site", "kind", "group", "user", "day", "month"]


class Work(Struct, array_like=True, gc=False):
    """Pool jobs of one user that ran in a glidein, and ended alike."""

    start: Time  # this and `end` are seconds since the glidein started
    end: Time
    cores: Annotated[float, Meta(ge=0, le=1e9)]  # that they held, on average over that time
    fate: Fate
    jobs: Count = 1
    user: Label = ""
    group: Label = ""


class Activity(Struct, gc=False):
    """What a glidein did, by its log. A pool job can forge it, so no charge depends on it."""

    joined: Time | None = None  # seconds from its start until it could take jobs; None is never
    work: Annotated[list[Work], Meta(max_length=MAX_WORK)] = []


class GlideinRecord(Struct, kw_only=True, omit_defaults=True, gc=False):
    """One glidein. A later record with the same id replaces it."""

    id: Name  # unique at its site, and the same if it is made again after a lost ledger
    kind: Name
    job: Label = ""  # its id in the batch system
    node: Label = ""
    # What the scheduler allocated, which may be more than was asked for.
    cpus: Count
    memory_mb: Count = 0
    gpus: Count = 0
    walltime: Count
    submitted: Time
    started: Time | None = None  # None if it left the queue without running
    ended: Time | None = None  # None while it runs
    estimate: bool = False  # the scheduler no longer knew its times, so they err on the high side
    outcome: Label = ""
    activity: Activity | None = None  # None while it runs, or if its log says nothing


class RecordsCall(Struct):
    """The parameters of `add_records`."""

    site: Name
    records: Annotated[list[GlideinRecord], Meta(max_length=MAX_RECORDS)]
    clock_offset: Annotated[float, Meta(ge=-1e11, le=1e11)] = 0  # how far the site is ahead


class RecordsReceipt(Struct):
    """The result of `add_records`. Each record is on the server's disk, or refused for good."""

    notes: list[Text] = []  # on those that were refused or cut down


class RecordsQuery(Struct):
    """The parameters of `records`, which asks for the glideins that ended in a period."""

    since: Time = 0
    until: Time | None = None  # None is now
    site: Name | None = None
    after: tuple[Time, Digest] | None = None  # the `next` of the page before


class SiteGlidein(Struct, gc=False):
    """A record with its site. Its times are by the server's clock."""

    site: str
    record: GlideinRecord


class RecordsPage(Struct):
    """The result of `records`, in the order in which they ended."""

    since: float
    until: float
    records: list[SiteGlidein]
    next: tuple[float, int] | None = None  # None on the last page
    notes: list[Text] = []


class UsageQuery(Struct):
    """The parameters of `usage`. Without a site, it asks for all that the caller may see."""

    since: Time = 0
    until: Time | None = None  # None is now
    by: Annotated[list[Grouping], Meta(max_length=6)] = []  # none is the same as "site"
    site: Name | None = None
    # [] asks for the first page, and a page's `next` for the one after it. With None, a table
    # that does not fit one answer is refused, so that nobody takes a part for the whole.
    after: Annotated[list[Label], Meta(max_length=6)] | None = None


class UsageRow(Struct, kw_only=True):
    """What glideins were charged and delivered. A key that was not grouped by is None.

    The exception is `site`. It is also set if grouped by kind, or if the table is all of one site.
    A `user` or `group` of "" holds what no named one's jobs used.

    charged = starting + idle + busy + unknown, and busy = completed + killed.
    """

    site: str | None = None
    kind: str | None = None
    group: str | None = None
    user: str | None = None
    day: str | None = None  # in UTC, as 2027-01-31
    month: str | None = None  # as 2027-01
    glideins: int = 0  # that started in the period
    charged_core_hours: float = 0
    charged_gpu_hours: float = 0
    estimated_core_hours: float = 0  # the part of the charge that is an estimate
    busy_core_hours: float = 0
    completed_core_hours: float = 0
    killed_core_hours: float = 0
    starting_core_hours: float = 0
    idle_core_hours: float = 0
    unknown_core_hours: float = 0  # of glideins that still run, or whose log says nothing
    completed_jobs: int = 0  # this and `killed_jobs` ended in the period
    killed_jobs: int = 0


class UsageTable(Struct):
    """The result of `usage`."""

    since: float
    until: float
    rows: list[UsageRow]
    notes: list[Text] = []
    next: list[str] | None = None  # None on the last page; ask for the next with this `until`
