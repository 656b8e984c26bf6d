"""Hours in words and as CSV, for the command `usage` and for the server's page."""

import csv
import io
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from glideway.common.messages.usage import UsageRow, UsageTable
from glideway.common.text import escape_formula

_KEYS = "site", "kind", "group", "user", "day", "month"
_AMOUNTS = [name for name in UsageRow.__struct_fields__ if name not in _KEYS]
NO_NAME = "(none)"
NO_GLIDEINS = "No glidein is known to have run in this period."


def total_of(rows: Sequence[UsageRow]) -> UsageRow:
    total = UsageRow()
    for name in _AMOUNTS:
        setattr(total, name, sum(getattr(row, name) for row in rows))
    return total


def completed_share(row: UsageRow) -> float | None:
    """Of the core-hours whose use is known, the share that ran jobs that completed."""
    known = row.charged_core_hours - row.unknown_core_hours
    return row.completed_core_hours / known if known > 1e-6 else None


def describe_period(found: UsageTable) -> str:
    start = f"From {_moment(found.since)}" if found.since else "From the first record"
    return f"{start} until {_moment(found.until)} (UTC)"


def as_csv(found: UsageTable, by: Sequence[str]) -> str:
    """Returns a header and a line for each row. There is no total, so columns can be summed."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*by, *_AMOUNTS])
    for row in found.rows:
        keys = (escape_formula(getattr(row, key) or "") for key in by)
        amounts = (f"{getattr(row, name):.6f}".rstrip("0").rstrip(".") for name in _AMOUNTS)
        writer.writerow([*keys, *amounts])
    return text.getvalue()


def remarks(total: UsageRow, by: Sequence[str]) -> Iterator[str]:
    """Yields what a reader must know of a table with this total."""
    yield f"Jobs that ended: {total.completed_jobs:,} completed, {total.killed_jobs:,} killed."
    if "user" in by or "group" in by:
        yield "(none) also has the glideins' own hours: starting, idle and unknown."
    if total.unknown_core_hours > 0:
        yield "Unknown hours are of glideins that still run, or whose log says nothing."
        yield "The completed share leaves them out."
    if total.estimated_core_hours > 0:
        estimated = format_hours(total.estimated_core_hours, total)
        yield f"{estimated} of the charged core-hours are estimates, which err on the high side."


def format_hours(value: float, total: UsageRow) -> str:
    """Returns hours with one decimal, or with none in a table of large numbers."""
    if total.charged_core_hours >= 10_000:
        return "<1" if 0 < value <= 0.5 else f"{value:,.0f}"
    return "<0.1" if 0 < value < 0.05 else f"{value:,.1f}"


def _moment(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%F %T}".removesuffix(":00")
