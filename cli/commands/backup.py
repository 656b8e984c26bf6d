"""`glideway backup`."""

from pathlib import Path

import click

from glideway.cli import options
from glideway.common.config.loader import load
from glideway.server.settings import ServerSettings
from glideway.server.storage.backup import back_up


@click.command()
@click.argument("file", type=click.Path(path_type=Path, readable=False))
@options.config
@options.state_dir
@options.database
def backup(file: Path, config: Path | None, **flags: object) -> None:
    """Copy the server's database to FILE, also while the server runs.

    Run it on the server's machine, as its user. An existing FILE is replaced only after the new
    copy has been checked. It is an SQLite file, also if the server uses PostgreSQL.
    """
    content = back_up(load(ServerSettings, config, flags), file)
    click.echo(f"Saved {click.format_filename(file)}: {content}.")
