"""`glideway move-database`."""

from pathlib import Path

import click

from glideway.cli import options
from glideway.common.config.loader import load
from glideway.server.settings import ServerSettings
from glideway.server.storage.moving import move_to_postgres


@click.command("move-database")
@click.option(
    "--from",
    "backup",
    type=click.Path(path_type=Path, exists=True, dir_okay=False),
    metavar="FILE",
    help="A backup to restore.  [default: server.db in the state folder]",
)
@options.config
@options.state_dir
@options.database
def move_database(backup: Path | None, config: Path | None, **flags: object) -> None:
    """Copy a server's SQLite state into an empty PostgreSQL database.

    Stop the server first. It copies everything or nothing, and leaves the SQLite file as it is.
    """
    settings = load(ServerSettings, config, flags)
    content = move_to_postgres(settings, backup)
    click.echo(f"Copied to {settings.database}: {content}.")
