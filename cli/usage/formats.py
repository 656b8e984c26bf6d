"""Hours as tables for people."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from glideway.cli import tables
from glideway.common.messages.usage import UsageRow, UsageTable
from glideway.common.usage import wording

_SHARE = "share"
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


def view(found: UsageTable, by: Sequence[str], site: str | None) -> Iterator[RenderableType]:
    """Yields the period, the charges, and where the core-hours went."""
    sites = {row.site for row in found.rows}
    if len(sites) == 1 and "site" in by and len(by) > 1:  # a title is narrower than a column
        site, by = site or sites.pop(), [key for key in by if key != "site"]
    if site:
        yield tables.plain(f"Site {site}", "bold")
    yield tables.plain(wording.describe_period(found), "bold")
    if not found.rows:
        yield tables.plain(wording.NO_GLIDEINS)
        return
    total = wording.total_of(found.rows)
    yield from ("", _table(found.rows, total, by, _CHARGES))
    yield from ("", tables.plain("Where the charged core-hours went", "bold"))
    yield _table(found.rows, total, by, _PARTS)
    yield from map(tables.plain, ["", *wording.remarks(total, by)])


def _table(
    rows: list[UsageRow], total: UsageRow, by: Sequence[str], columns: dict[str, str]
) -> RenderableType:
    def amounts(row: UsageRow) -> list[str]:
        return [_amount(row, name, total) for name in columns.values()]

    cells: list[Sequence[object]] = [
        [*(getattr(row, key) or wording.NO_NAME for key in by), *amounts(row)] for row in rows
    ]
    last = ["Total", *[""] * (len(by) - 1), *amounts(total)]
    cells.append([tables.plain(cell, "bold") for cell in last])
    return tables.simple_table([key.title() for key in by], cells, numbers=list(columns))


def _amount(row: UsageRow, name: str, total: UsageRow) -> str:
    if name == _SHARE:
        share = wording.completed_share(row)
        return "?" if share is None else f"{share:.0%}"
    value = getattr(row, name)
    return wording.format_hours(value, total) if name.endswith("_hours") else f"{value:,}"
