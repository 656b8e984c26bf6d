"""`glideway forget`."""

from pathlib import Path

import click

from glideway.cli import options
from glideway.cli.remote import ask
from glideway.common.messages.calls import SiteCall


@click.command()
@options.site_argument
@options.calls_server
def forget(site: str, config: Path | None, **flags: object) -> None:
    """Remove a retired site from the server's list.

    This does not revoke the site's token; do that with `glideway token revoke`.
    """
    ask(config, flags, "forget", SiteCall(site), object)
    click.echo(f"{site} is forgotten, unless it still has a token or reports again.")
