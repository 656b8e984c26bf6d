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
    """What ranking needs."""

    count: int  # of the jobs that succeeded, so at least 1
    wait_p50: float
    wait_p95: float
    run_p50: float
    run_p95: float
    dataset_bytes: float | None = None  # the average


class ImportedQueue(Struct, frozen=True):
    queued: int
    running: int
    time: float


class Spread(Struct, frozen=True, gc=False):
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
    """None is unknown."""

    destination: str
    queued: int | None = None
    running: int | None = None
    capacity: Capacity | None = None
    source: Source | None = None  # of `queued` and `running`
    age: float | None = None  # likewise
    capacity_age: float | None = None
    all_tools: StatsRow | None = None


class StatsQuery(Struct):
    tool: Tool | None = None
    destination: Name | None = None
    after: tuple[Name, Tool] | None = None  # the `next` of the page before
    limit: Annotated[int, Meta(ge=1, le=MAX_ROWS_PER_CALL)] = MAX_ROWS_PER_CALL


class Stats(Struct):
    """A destination's state is on the first page that reaches it."""

    time: float
    window: float
    tools: list[StatsRow]
    destinations: list[DestinationState]
    notes: list[str] = []
    next: tuple[str, str] | None = None


class FinishedJob(Struct, gc=False):
    id: Name | int
    destination: Name
    queue_time: Time
    run_time: Time
    tool: Tool = ""
    end_time: Time | None = None  # None is now
    dataset_bytes: Count | None = None
    succeeded: bool = True


class JobsCall(Struct):
    jobs: Annotated[list[FinishedJob], Meta(max_length=MAX_ROWS_PER_CALL)]


class JobsReceipt(Struct):
    added: int
    repeated: int
    too_old: int
    notes: list[str] = []


class ImportedRow(Struct, gc=False):
    destination: Name
    tool: Tool
    count: Annotated[int, Meta(ge=1, le=10**10)]
    queue_time: Spread
    run_time: Spread


class TimesImport(Struct):
    """Rows `offset` and on of an import, which takes effect once all `total` have come."""

    id: Name
    offset: Count
    total: Annotated[int, Meta(ge=0, le=MAX_IMPORTED_ROWS)]
    rows: Annotated[list[ImportedRow], Meta(max_length=MAX_ROWS_PER_CALL)]


def split_import(rows: Sequence[ImportedRow]) -> Iterator[TimesImport]:
    """Each fits in a message, also where JSON spells its text out in escapes."""
    part, size = TimesImport(secrets.token_hex(8), 0, len(rows), []), 0
    for offset, row in enumerate(rows):
        if len(part.rows) == MAX_ROWS_PER_CALL or size > MAX_MESSAGE_BYTES // 4:
            yield part
            part, size = TimesImport(part.id, offset, len(rows), []), 0
        part.rows.append(row)
        size += len(msgspec.json.encode(row))
    yield part


class QueueRow(Struct):
    destination: Name
    queued: Count = 0
    running: Count = 0


class QueueImport(Struct):
    rows: Annotated[list[QueueRow], Meta(max_length=MAX_IMPORTED_DESTINATIONS)]
    age: Time = 0
