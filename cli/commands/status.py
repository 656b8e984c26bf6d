"""`glideway status`."""

from pathlib import Path

import click

from glideway.cli import options, output, tables
from glideway.cli.remote import ask
from glideway.common.errors import ConfigError, LinkError
from glideway.common.messages.calls import StatusQuery
from glideway.common.messages.names import check_name
from glideway.common.messages.problems import problem
from glideway.common.messages.status import Status
from glideway.server.problems import rules
from glideway.server.problems.codes import OF_WAITING_SERVER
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
    """Show each site's state, problems, metrics and age.

    A reader's token sees all sites; a site's token sees that site.
    """
    answer = ask(config, flags, "status", StatusQuery(only), Status)
    if waits := [each for each in answer.problems if each.code in OF_WAITING_SERVER]:
        if as_json or form == "json":
            output.print_json(answer)
        raise LinkError(f"{waits[0].code}: {waits[0].message}")  # it knows no site
    if only and not answer.sites:
        raise ConfigError(f"the server shows no site named {only!r}; leave out --site to list them")
    _add_missing_problems(answer)
    if as_json or form == "json":
        output.print_json(answer)
    elif form == "influx":  # as bytes, so UTF-8 in any locale
        click.echo("".join(f"{line}\n" for line in status_lines(answer)).encode(), nl=False)
    else:
        tables.show(tables.status_view(answer, detail=bool(only)))


def _add_missing_problems(answer: Status) -> None:
    """Fills in the problems that a server of the last release gives only as a cause or an error."""
    for site in answer.sites:
        if site.cause and not site.problems:
            site.problems = [problem(site.state, site.cause)]
    answer.problems = answer.problems or rules.of_sinks(answer.sinks)
