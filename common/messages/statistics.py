"""The messages about finished jobs by tool and destination. Times are seconds, sizes bytes."""

import secrets
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from glideway.common.messages.calls import MAX_MESSAGE_BYTES
from glideway.common.messages.fields import Count, Name, Time, Tool
from glideway.common.messages.report import Capacity

MAX_IMPORTED_DESTINATIONS = 2000
MAX_IMPORTED_ROWS = 100_000
MAX_ROWS_PER_CALL = 1000

Source = Literal["reported", "gxadmin"]


class Summary(Struct, frozen=True, gc=False, array_like=True):
    """The part of a tool's statistics at one destination that ranking uses."""

    count: int  # of the jobs that succeeded, so at least 1
    wait_p50: float
    wait_p95: float
    run_p50: float
    run_p95: float
    dataset_bytes: float | None = None  # the average


class ImportedQueue(Struct, frozen=True):
    """A destination's job counts, as gxadmin gave them at `time`."""

    queued: int
    running: int
    time: float


class Spread(Struct, frozen=True, gc=False):
    """The distribution of some jobs' queue times or run times."""

    avg: Time
    min: Time
    median: Time
    p95: Time
    p99: Time
    max: Time


class StatsRow(Struct, gc=False):
    """The finished jobs of one tool at one destination."""

    destination: Name
    tool: Tool
    count: Count
    queue_time: Spread
    run_time: Spread | None  # of the jobs that succeeded, if any did
    failed: Count = 0
    dataset_bytes: float | None = None
    source: Source = "reported"


class DestinationState(Struct):
    """A destination's current queue and capacity, and its totals. None is unknown."""

    destination: str
    queued: int | None = None
    running: int | None = None
    capacity: Capacity | None = None
    source: Source | None = None  # of `queued` and `running`
    age: float | None = None  # of `queued` and `running`
    capacity_age: float | None = None
    all_tools: StatsRow | None = None


class StatsQuery(Struct):
    """The parameters of `stats`: which rows to return, and from which page."""

    tool: Tool | None = None
    destination: Name | None = None
    after: tuple[Name, Tool] | None = None  # the `next` of the page before
    limit: Annotated[int, Meta(ge=1, le=MAX_ROWS_PER_CALL)] = MAX_ROWS_PER_CALL


class Stats(Struct):
    """One page of statistics. A destination's state is on the first page that reaches it."""

    time: float
    window: float
    tools: list[StatsRow]
    destinations: list[DestinationState]
    notes: list[str] = []
    next: tuple[str, str] | None = None


class FinishedJob(Struct, gc=False):
    """One finished job, as `add_jobs` takes it."""

    id: Name | int
    destination: Name
    queue_time: Time
    run_time: Time
    tool: Tool = ""
    end_time: Time | None = None  # None is now
    dataset_bytes: Count | None = None
    succeeded: bool = True


class JobsCall(Struct):
    """The parameters of `add_jobs`."""

    jobs: Annotated[list[FinishedJob], Meta(max_length=MAX_ROWS_PER_CALL)]


class JobsReceipt(Struct):
    """How many of a batch's jobs were added, were already known, or were too old."""

    added: int
    repeated: int
    too_old: int
    notes: list[str] = []


class ImportedRow(Struct, gc=False):
    """One row of gxadmin's `destination-queue-run-time`."""

    destination: Name
    tool: Tool
    count: Annotated[int, Meta(ge=1, le=10**10)]
    queue_time: Spread
    run_time: Spread


class TimesImport(Struct):
    """One part of an import, from row `offset` on. It takes effect when all `total` have come."""

    id: Name
    offset: Count
    total: Annotated[int, Meta(ge=0, le=MAX_IMPORTED_ROWS)]
    rows: Annotated[list[ImportedRow], Meta(max_length=MAX_ROWS_PER_CALL)]


def split_import(rows: Sequence[ImportedRow]) -> Iterator[TimesImport]:
    """Yields the parts of an import. Each fits in a message even if JSON escapes all its text."""
    part, size = TimesImport(secrets.token_hex(8), 0, len(rows), []), 0
    for offset, row in enumerate(rows):
        if len(part.rows) == MAX_ROWS_PER_CALL or size > MAX_MESSAGE_BYTES // 4:
            yield part
            part, size = TimesImport(part.id, offset, len(rows), []), 0
        part.rows.append(row)
        size += len(msgspec.json.encode(row))
    yield part


class QueueRow(Struct):
    """One destination in gxadmin's `queue --by destination`."""

    destination: Name
    queued: Count = 0
    running: Count = 0


class QueueImport(Struct):
    """The parameters of `import_queue`. `age` is the seconds since the query ran."""

    rows: Annotated[list[QueueRow], Meta(max_length=MAX_IMPORTED_DESTINATIONS)]
    age: Time = 0
