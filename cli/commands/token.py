"""`glideway token`."""

from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import get_args

import click

from glideway.cli import options, output, tables
from glideway.common.config.loader import load
from glideway.server.auth import tokens
from glideway.server.settings import ServerSettings
from glideway.server.storage.store import Store


@click.group()
def token() -> None:
    """Add, list and revoke the tokens of a server.

    Run it on the server's machine, as its user. Changes apply at once to a running server.
    """


@token.command()
@click.argument("name")
@click.option(
    "--role",
    type=click.Choice(get_args(tokens.Role), case_sensitive=False),
    default="site",
    show_default=True,
    help="A site reports as NAME; a reader sees all sites; an admin also manages them.",
)
@options.config
@options.state_dir
@options.database
def add(name: str, role: tokens.Role, config: Path | None, **flags: object) -> None:
    """Create a token and print it.

    The server keeps only its hash, so it cannot be shown again.
    """
    with closing(Store.open(load(ServerSettings, config, flags), migrate=False)) as store:
        click.echo(tokens.add(store, name, role))


@token.command("list")
@options.config
@options.state_dir
@options.database
@options.as_json
def list_tokens(config: Path | None, as_json: bool, **flags: object) -> None:
    """List the names and roles of the tokens."""
    with _existing_store(config, flags) as store:
        known = list(tokens.by_digest(store).values())
    if as_json:
        output.print_json(known)
        return
    rows = [(t.name, t.role, f"{datetime.fromtimestamp(t.created, UTC):%F %R}") for t in known]
    tables.show(tables.simple_table(["Name", "Role", "Created (UTC)"], rows))


@token.command()
@click.argument("name")
@options.config
@options.state_dir
@options.database
def revoke(name: str, config: Path | None, **flags: object) -> None:
    """Revoke a token, and close its connections."""
    with _existing_store(config, flags) as store:
        tokens.revoke(store, name)


def _existing_store(config: Path | None, flags: dict[str, object]) -> closing[Store]:
    return closing(Store.existing(load(ServerSettings, config, flags)))
