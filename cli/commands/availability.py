"""`glideway backup` and `glideway promote`."""

from pathlib import Path

import click

from glideway.cli import options
from glideway.cli.remote import ask
from glideway.client.settings import ClientSettings
from glideway.common.config.loader import load
from glideway.common.errors import ConfigError
from glideway.common.messages.calls import NoParameters
from glideway.server.settings import ServerSettings
from glideway.server.storage.backup import back_up


@click.command()
@click.argument("file", type=click.Path(path_type=Path, readable=False))
@options.config
@options.state_dir
def backup(file: Path, config: Path | None, **flags: object) -> None:
    """Copy the server's database to FILE, also while the server runs.

    Run it on the server's machine, as its user. An existing FILE is replaced only after the new
    copy has been checked.
    """
    content = back_up(load(ServerSettings, config, flags).state_dir, file)
    click.echo(f"Saved {click.format_filename(file)}: {content}.")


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
