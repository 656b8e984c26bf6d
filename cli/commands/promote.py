"""`glideway promote`."""

from pathlib import Path

import click

from glideway.cli import options
from glideway.cli.remote import ask
from glideway.client.settings import ClientSettings
from glideway.common.config.loader import load
from glideway.common.errors import ConfigError
from glideway.common.messages.calls import NoParameters


@click.command()
@options.calls_server
def promote(config: Path | None, **flags: object) -> None:
    """Make a standby server the active one.

    It stays active until it restarts or the other server is back. First make sure that the other
    server is stopped, and not just unreachable.
    """
    server, *others = load(ClientSettings, config, flags).servers
    if others:
        raise ConfigError("several servers are named; name the standby alone with --server")
    ask(config, flags, "promote", NoParameters(), object)
    click.echo(f"{server} is active.")
