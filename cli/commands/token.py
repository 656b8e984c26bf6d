"""`glideway token`."""

import time
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import get_args

import click

from glideway.cli import options, output, tables
from glideway.common.config.loader import load
from glideway.common.config.units import parse_duration
from glideway.server.auth import tokens
from glideway.server.settings import ServerSettings
from glideway.server.storage.store import Store

_MAX_OVERLAP = 365 * 86400


@click.group()
def token() -> None:
    """Add, list, replace and revoke the tokens of a server.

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


@token.command()
@click.argument("name")
@click.option(
    "--overlap",
    type=parse_duration,
    default="7d",
    show_default=True,
    metavar="DURATION",
    help="For how long the old token goes on working.",
)
@options.config
@options.state_dir
@options.database
def replace(name: str, overlap: float, config: Path | None, **flags: object) -> None:
    """Create a token's successor and print it.

    Both work until the overlap is over, or until `glideway token revoke NAME --old`.
    """
    if not 0 <= overlap <= _MAX_OVERLAP:
        raise click.BadParameter("it must be from 0 to 365 days", param_hint="--overlap")
    with _existing_store(config, flags) as store:
        click.echo(tokens.replace(store, name, overlap))
    click.echo(f"The old token works until {_minute(time.time() + overlap)} UTC.", err=True)


@token.command("list")
@options.config
@options.state_dir
@options.database
@options.as_json
def list_tokens(config: Path | None, as_json: bool, **flags: object) -> None:
    """List the names and roles of the tokens, and when the replaced ones end."""
    with _existing_store(config, flags) as store:
        known = tokens.valid(store)
    if as_json:
        output.print_json(known)
        return
    rows = [(t.name, t.role, _minute(t.created), _minute(t.ends) if t.ends else "") for t in known]
    tables.show(tables.simple_table(["Name", "Role", "Created (UTC)", "Ends (UTC)"], rows))


@token.command()
@click.argument("name")
@click.option("--old", is_flag=True, help="Only the replaced token; its successor stays.")
@options.config
@options.state_dir
@options.database
def revoke(name: str, old: bool, config: Path | None, **flags: object) -> None:
    """Revoke a token, and close its connections."""
    with _existing_store(config, flags) as store:
        tokens.revoke(store, name, only_replaced=old)


def _minute(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%F %R}"


def _existing_store(config: Path | None, flags: dict[str, object]) -> closing[Store]:
    return closing(Store.existing(load(ServerSettings, config, flags)))
