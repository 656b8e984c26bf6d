"""Hours as tables for people, and as CSV."""

import csv
import io
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from rich.console import RenderableType

from glideway.cli import tables
from glideway.common.messages.usage import UsageRow, UsageTable
from glideway.common.text import escape_formula

_KEYS = "site", "kind", "group", "user", "day", "month"
_AMOUNTS = [name for name in UsageRow.__struct_fields__ if name not in _KEYS]
_SHARE = "share"  # of the core-hours whose use is known, those that ran jobs that completed
_CHARGES = {
    "Glideins": "glideins",
    "Charged\ncore-hours": "charged_core_hours",
    "Charged\nGPU-hours": "charged_gpu_hours",
    "Busy\ncore-hours": "busy_core_hours",
    "Completed\nshare": _SHARE,
}
_PARTS = {
    "Completed": "completed_core_hours",
    "Killed": "killed_core_hours",
    "Starting": "starting_core_hours",
    "Idle": "idle_core_hours",
    "Unknown": "unknown_core_hours",
}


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


def view(found: UsageTable, by: Sequence[str], site: str | None) -> Iterator[RenderableType]:
    """Yields the period, the charges, and where the core-hours went."""
    sites = {row.site for row in found.rows}
    if len(sites) == 1 and "site" in by and len(by) > 1:  # a title is narrower than a column
        site, by = site or sites.pop(), [key for key in by if key != "site"]
    if site:
        yield tables.plain(f"Site {site}", "bold")
    start = f"From {_moment(found.since)}" if found.since else "From the first record"
    yield tables.plain(f"{start} until {_moment(found.until)} (UTC)", "bold")
    if not found.rows:
        yield tables.plain("No glidein is known to have run in this period.")
        return
    total = UsageRow()
    for name in _AMOUNTS:
        setattr(total, name, sum(getattr(row, name) for row in found.rows))
    yield from ("", _table(found.rows, total, by, _CHARGES))
    yield from ("", tables.plain("Where the charged core-hours went", "bold"))
    yield _table(found.rows, total, by, _PARTS)
    yield from map(tables.plain, _remarks(total, by))


def _table(
    rows: list[UsageRow], total: UsageRow, by: Sequence[str], columns: dict[str, str]
) -> RenderableType:
    def amounts(row: UsageRow) -> list[str]:
        return [_amount(row, name, total) for name in columns.values()]

    cells: list[Sequence[object]] = [
        [*(getattr(row, key) or "(none)" for key in by), *amounts(row)] for row in rows
    ]
    last = ["Total", *[""] * (len(by) - 1), *amounts(total)]
    cells.append([tables.plain(cell, "bold") for cell in last])
    return tables.simple_table([key.title() for key in by], cells, numbers=list(columns))


def _remarks(total: UsageRow, by: Sequence[str]) -> Iterator[str]:
    yield ""
    yield f"Jobs that ended: {total.completed_jobs:,} completed, {total.killed_jobs:,} killed."
    if "user" in by or "group" in by:
        yield "(none) also has the glideins' own hours: starting, idle and unknown."
    if total.unknown_core_hours > 0:
        yield "Unknown hours are of glideins that still run, or whose log says nothing."
        yield "The completed share leaves them out."
    if total.estimated_core_hours > 0:
        yield (
            f"{_hours(total.estimated_core_hours, total)} of the charged core-hours are estimates, "
            "which err on the high side."
        )


def _amount(row: UsageRow, name: str, total: UsageRow) -> str:
    if name == _SHARE:
        known = row.charged_core_hours - row.unknown_core_hours
        return f"{row.completed_core_hours / known:.0%}" if known > 1e-6 else "?"
    value = getattr(row, name)
    return _hours(value, total) if name.endswith("_hours") else f"{value:,}"


def _hours(value: float, total: UsageRow) -> str:
    """Returns hours with one decimal, or with none in a table of large numbers."""
    if total.charged_core_hours >= 10_000:
        return "<1" if 0 < value <= 0.5 else f"{value:,.0f}"
    return "<0.1" if 0 < value < 0.05 else f"{value:,.1f}"


def _moment(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%F %T}".removesuffix(":00")
