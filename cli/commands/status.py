"""`glideway status`."""

from pathlib import Path

import click

from glideway.cli import options, output, tables
from glideway.cli.remote import ask
from glideway.common.errors import ConfigError
from glideway.common.messages.calls import StatusQuery
from glideway.common.messages.names import check_name
from glideway.common.messages.status import Status
from glideway.server.sinks.influxdb.site_lines import status_lines


@click.command()
@options.calls_server
@click.option(
    "--site",
    "only",
    type=check_name,
    metavar="NAME",
    help="Show only this site, with more detail.",
)
@click.option(
    "--format",
    "form",
    type=click.Choice(["table", "json", "influx"], case_sensitive=False),
    default="table",
    show_default=True,
    help="The output format.",
)
@options.as_json
def status(
    config: Path | None, only: str | None, form: str, as_json: bool, **flags: object
) -> None:
    """Show each site's state, metrics and age.

    A reader's token sees all sites; a site's token sees that site.
    """
    answer = ask(config, flags, "status", StatusQuery(only), Status)
    if only and not answer.sites:
        raise ConfigError(f"the server shows no site named {only!r}; leave out --site to list them")
    if as_json or form == "json":
        output.print_json(answer)
    elif form == "influx":  # as bytes, so UTF-8 in any locale
        click.echo("".join(f"{line}\n" for line in status_lines(answer)).encode(), nl=False)
    else:
        tables.show(tables.status_view(answer, detail=bool(only)))
