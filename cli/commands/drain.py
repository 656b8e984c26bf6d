"""`glideway drain` and `glideway undrain`."""

from pathlib import Path

import click

from glideway.cli import options
from glideway.cli.remote import ask
from glideway.common.allocation.wording import describe_downtime
from glideway.common.config.times import time_flag
from glideway.common.messages.calls import DrainCall, SiteCall
from glideway.common.messages.glideins import Downtime
from glideway.common.text import printable


@click.command()
@options.site_argument
@click.option(
    "--from",
    "start",
    type=time_flag,
    metavar="TIME",
    help="When the drain starts.  [default: now]",
)
@click.option(
    "--until",
    "end",
    type=time_flag,
    metavar="TIME",
    help="When it ends.  [default: at `glideway undrain`]",
)
@click.option("--reason", default="", help="Shown in `status`, and in the site's log.")
@click.option(
    "--retire", is_flag=True, help="Running glideins finish their jobs, take no more, and leave."
)
@options.calls_server
def drain(
    site: str,
    start: float | None,
    end: float | None,
    reason: str,
    retire: bool,
    config: Path | None,
    **flags: object,
) -> None:
    """Give a site no more glideins, now or for a planned downtime.

    Waiting glideins are cancelled, and without --retire running ones go on taking jobs. Before a
    downtime, no glidein starts that would run into it.

    A TIME is "2027-01-31 08:00" (UTC unless it has an offset), or "+2h".
    """
    call = DrainCall(site, start or 0, end, printable(reason), retire)
    plans = ask(config, flags, "drain", call, list[Downtime])
    for plan in plans:
        click.echo(printable(f"{site}: {describe_downtime(plan)}"))
    if retire and not any(plan.retire for plan in plans):
        raise click.ClickException(
            "the site is drained, but this server is too old to retire glideins, so running ones "
            "go on taking jobs; upgrade the server, or have the site run `glideway retire`"
        )


@click.command()
@options.site_argument
@options.calls_server
def undrain(site: str, config: Path | None, **flags: object) -> None:
    """End a site's drain, and cancel its planned downtimes."""
    ask(config, flags, "undrain", SiteCall(site), object)
    click.echo(f"{site} takes glideins again.")
