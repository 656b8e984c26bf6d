"""`glideway stats`."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

import click
from msgspec.structs import astuple, replace
from rich.filesize import decimal

from glideway.cli import options, output, tables
from glideway.cli.remote import ask_patiently
from glideway.common.config.units import format_duration
from glideway.common.messages.report import Amount
from glideway.common.messages.statistics import (
    DestinationState,
    Spread,
    Stats,
    StatsQuery,
    StatsRow,
)
from glideway.common.text import escape_formula, printable
from glideway.server.sinks.influxdb import line_protocol

_TABLE_ROWS = 2000  # more would take long to lay out, and nobody would read them
_SPREAD = "avg min median p95 p99 max"
_NO_JOBS = StatsRow("", "", 0, Spread(0, 0, 0, 0, 0, 0), None)


@click.command()
@options.calls_server
@click.option(
    "--tool",
    metavar="ID",
    help="Show only this tool. An ID without a version matches all versions.",
)
@click.option("--destination", metavar="NAME", help="Show only this site or destination.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["table", "csv", "json", "influx"], case_sensitive=False),
    default="table",
    show_default=True,
    help="The output format.",
)
@options.as_json
def stats(
    config: Path | None,
    tool: str | None,
    destination: str | None,
    form: str,
    as_json: bool,
    **flags: object,
) -> None:
    """Show queue and run times by tool and destination.

    It also shows each destination's current load.
    """
    form = "json" if as_json else form
    query = StatsQuery(_filter(tool), _filter(destination))
    found = ask_patiently(config, flags, "stats", query, Stats)
    while found.next and (form != "table" or len(found.tools) < _TABLE_ROWS):
        page = ask_patiently(config, flags, "stats", replace(query, after=found.next), Stats)
        found.tools += page.tools
        found.destinations += page.destinations
        found.next = page.next
    _PRINTERS[form](found)
    for note in found.notes:
        click.echo(f"Note: {printable(note)}", err=True)


def _filter(argument: str | None) -> str | None:
    """Returns a flag's value without any bytes that are not UTF-8, which JSON cannot carry."""
    return argument.encode(errors="replace").decode() if argument else None


def _print_table(found: Stats) -> None:
    if not found.destinations:
        click.echo("No statistics match. They come from sites' reports and `glideway import`.")
        return
    headers = ["Destination", "Queued", "Running", "Source", "Age"]
    headers += ["Free CPUs", "Free MB", "Free GPUs", "Age"]
    tables.show(tables.simple_table(headers, map(_load_cells, found.destinations)))
    if rows := [row for _, row in _rows(found) if row]:
        click.echo(f"\nJobs that finished in the last {found.window / 86400:g} days")
        headers = ["Destination", "Tool", "Jobs", "Failed", f"Queue time\n{_SPREAD}"]
        headers += [f"Run time\n{_SPREAD}", "Data", "Source"]
        tables.show(tables.simple_table(headers, map(_job_cells, rows)))
    if found.next:
        click.echo("There are more rows; filter with --tool or --destination, or use --format csv.")


def _print_csv(found: Stats) -> None:
    def cells(state: DestinationState, row: StatsRow | None) -> dict[str, object]:
        return {
            "destination_id": escape_formula(state.destination),
            "tool_id": escape_formula(row.tool) if row else "",
            **(
                line_protocol.row_fields(row)
                if row
                else dict.fromkeys(line_protocol.row_fields(_NO_JOBS))
            ),
            "queued": state.queued,
            "running": state.running,
            "age": state.age,
            **line_protocol.capacity_fields(state),
            "capacity_age": state.capacity_age,
        }

    text = io.StringIO()
    writer = csv.DictWriter(text, cells(DestinationState(""), None), lineterminator="\n")
    writer.writeheader()
    writer.writerows(cells(state, row) for state, row in _rows(found))
    click.echo(text.getvalue().encode(), nl=False)  # UTF-8 in any locale


def _print_influx(found: Stats) -> None:
    click.echo(
        "".join(f"{line}\n" for line in line_protocol.statistics_lines(found)).encode(), nl=False
    )


def _rows(found: Stats) -> Iterator[tuple[DestinationState, StatsRow | None]]:
    """Yields each destination's tools, or else its total: never both, so columns can be summed."""
    by_destination: dict[str, list[StatsRow | None]] = {}
    for row in found.tools:
        by_destination.setdefault(row.destination, []).append(row)
    for state in found.destinations:
        for each in by_destination.get(state.destination) or [state.all_tools]:
            yield state, each


def _load_cells(state: DestinationState) -> list[object]:
    amounts: tuple[Amount, ...] = astuple(state.capacity) if state.capacity else ()
    free = [f"{each.free}/{each.total}" for each in amounts] or ["?"] * 3
    counts = ["?" if count is None else count for count in (state.queued, state.running)]
    ages = ["-" if age is None else format_duration(age) for age in (state.age, state.capacity_age)]
    return [state.destination, *counts, state.source or "-", ages[0], *free, ages[1]]


def _job_cells(row: StatsRow) -> list[object]:
    size = "-" if row.dataset_bytes is None else decimal(round(row.dataset_bytes))
    failed = row.failed if row.source == "reported" else "?"
    times = map(_spread_cell, (row.queue_time, row.run_time))
    return [row.destination, row.tool or "(all)", row.count, failed, *times, size, row.source]


def _spread_cell(spread: Spread | None) -> str:
    if spread is None:
        return "-"
    return " ".join(format_duration(each).replace(" ", "") for each in astuple(spread))


_PRINTERS = {
    "table": _print_table,
    "csv": _print_csv,
    "json": output.print_json,
    "influx": _print_influx,
}
