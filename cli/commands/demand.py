"""`glideway demand`."""

from pathlib import Path

import click

from glideway.cli import options, output, tables
from glideway.cli.remote import ask
from glideway.common.allocation.demand_file import read_needs, to_rows
from glideway.common.allocation.wording import describe_shape
from glideway.common.config.units import format_duration
from glideway.common.errors import GlidewayError
from glideway.common.messages.calls import DemandCall
from glideway.common.messages.status import DemandStatus


@click.command()
@options.calls_server
@click.option(
    "--set",
    "file",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help="Replace the demand with this JSON file. Needs an admin's token.",
)
@options.as_json
def demand(config: Path | None, file: Path | None, as_json: bool, **flags: object) -> None:
    """Show the idle jobs that glideins are started for.

    A server without a pool takes its demand from --set. --json prints the format that --set and
    a site's `demand_file` read, such as [{"cpus": 1, "memory": 2000, "count": 10}].
    """
    if file:
        ask(config, flags, "set_demand", DemandCall(read_needs(file)), object)
    known = ask(config, flags, "demand", {}, DemandStatus)
    if known.age is None and not known.notes:
        raise GlidewayError("the server knows no demand; start it with --collector, or use --set")
    if known.too_old:
        raise GlidewayError("; ".join(["the server's demand is too old to use", *known.notes]))
    if as_json:
        output.print_json(to_rows(known.needs))
    else:
        rows = [
            (n.count, describe_shape(n.shape, whole=True), format_duration(n.age))
            for n in known.needs
        ]
        tables.show(tables.simple_table(["Idle jobs", "Each needs", "Longest wait"], rows))
