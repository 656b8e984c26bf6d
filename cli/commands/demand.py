"""`glideway demand`."""

from collections.abc import Iterator
from pathlib import Path
from shlex import quote

import click
import msgspec
from rich.console import Group, RenderableType
from rich.text import Text

from glideway.cli import options, output, tables
from glideway.cli.remote import ask
from glideway.common.allocation.demand_file import read_needs, to_class_rows, to_rows
from glideway.common.allocation.wording import describe_shape
from glideway.common.config.loader import MAX_FILE_BYTES
from glideway.common.config.units import format_duration
from glideway.common.errors import GlidewayError
from glideway.common.messages.calls import DemandCall
from glideway.common.messages.glideins import Need
from glideway.common.messages.why import DemandByClass, DemandQuery, ServedClass
from glideway.common.text import some_of
from glideway.server.why.answers import describe_users, unserved_first

_HEADERS = ["Idle jobs", "Each needs", "Longest wait"]


@click.command()
@options.calls_server
@click.option(
    "--set",
    "file",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help="Replace the demand with this JSON file. Needs an admin's token.",
)
@click.option("--by-shape", is_flag=True, help="Add up the classes of each shape; name no sites.")
@options.as_json
def demand(
    config: Path | None, file: Path | None, by_shape: bool, as_json: bool, **flags: object
) -> None:
    """Show the idle jobs that glideins are started for, and who can serve them.

    The sites and users are shown only with a reader's or an admin's token.

    A server without a pool takes its demand from --set. --json prints the format that --set and
    a site's `demand_file` read, such as [{"cpus": 1, "memory": 2000, "count": 10}].
    """
    if file:
        ask(config, flags, "set_demand", DemandCall(read_needs(file)), object)
    known = ask(config, flags, "demand", DemandQuery(by_class=not by_shape), DemandByClass)
    if known.age is None and not known.notes:
        raise GlidewayError("the server knows no demand; start it with --collector, or use --set")
    if known.too_old:
        raise GlidewayError("; ".join(["the server's demand is too old to use", *known.notes]))
    if as_json and known.classes:
        _print_classes(known.classes)
    elif as_json:
        output.print_json(to_rows(known.needs))
    elif known.classes:
        tables.show(Group(*class_view(known.classes)))
    else:
        tables.show(tables.simple_table(_HEADERS, map(_cells, known.needs)))


def _print_classes(classes: list[ServedClass]) -> None:
    """Prints JSON with a line for each class. A line for each site's name would triple its size."""
    rows = (msgspec.json.encode(row) for row in to_class_rows(classes))
    text = b"[\n  " + b",\n  ".join(rows) + b"\n]"
    click.echo(text)
    if len(text) >= MAX_FILE_BYTES:
        click.echo("Note: the first release reads at most 1 MB; for it, add --by-shape", err=True)


def class_view(classes: list[ServedClass]) -> Iterator[RenderableType]:
    """The table of classes. Those that no site can serve come first, with whose they are."""
    ordered = sorted(classes, key=unserved_first)
    yield tables.simple_table(
        [*_HEADERS, "Sites"], [(*_cells(each.need), _sites(each)) for each in ordered]
    )
    if not (first := ordered[0]).sites and first.example:
        yield tables.plain(f"To see why no site serves a job: glideway why {quote(first.example)}")


def _cells(need: Need) -> tuple[object, ...]:
    return need.count, describe_shape(need.shape, whole=True), format_duration(need.age)


def _sites(jobs: ServedClass) -> Text:
    if jobs.sites:
        return tables.plain(some_of(jobs.sites))
    whose = f"; jobs of {describe_users(jobs)}, such as {jobs.example}" if jobs.example else ""
    state, colour = ("not known yet", "yellow") if jobs.undecided else ("none", "red")
    return tables.plain(state + whose, colour)
