"""`glideway forget`."""

import time
from pathlib import Path

import click

from glideway.cli import options
from glideway.cli.remote import ask
from glideway.common.config.times import time_flag
from glideway.common.messages.calls import PurgeCall, SiteCall


@click.command()
@options.site_argument
@click.option(
    "--usage-from",
    "since",
    type=time_flag,
    metavar="DAY",
    help="Keep the site, and delete for good its usage from this UTC day on. 0 means all.",
)
@options.calls_server
def forget(site: str, since: float | None, config: Path | None, **flags: object) -> None:
    """Remove a retired site, with its statistics and all that was learnt of it.

    Its hours in `glideway usage` stay. This does not revoke the site's token; do that with
    `glideway token revoke`.
    """
    if since is None:
        ask(config, flags, "forget", SiteCall(site), object)
        click.echo(f"{site} is forgotten, unless it still has a token or reports again.")
    else:
        ask(config, flags, "purge_usage", PurgeCall(site, since), object)
        day = time.strftime("%F", time.gmtime(since))
        click.echo(f"The usage of {site} from {day} on is deleted.")
