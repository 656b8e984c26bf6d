"""Flags that several commands share. Each flag is named after its setting."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import click

from glideway.common.config.postgres_url import PostgresUrl
from glideway.common.messages.names import check_name

Command = TypeVar("Command", bound=Callable[..., None])


def _url_without_password(_: click.Context, __: click.Parameter, text: str | None) -> object:
    """Reads a database's URL from the command line, which every user of the machine can see."""
    try:
        url = None if text is None else PostgresUrl(text)
    except ValueError as error:  # which click would answer by printing the text
        raise click.BadParameter(str(error)) from None
    if url and url.has_password:
        raise click.BadParameter("other users can see a password here; put it in ~/.pgpass")
    return url


config = click.option(
    "--config",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="A TOML file of settings; flags override it.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
state_dir = click.option(
    "--state-dir", metavar="DIR", help="The state folder.  [default: in ~/.local/state/glideway]"
)
database = click.option(
    "--database",
    callback=_url_without_password,
    metavar="URL",
    help="A postgresql:// URL without a password.  [default: SQLite in the state folder]",
)
server_url = click.option(
    "--server",
    metavar="URL",
    multiple=True,
    callback=lambda _context, _option, urls: urls or None,
    help="The server's URL; repeat the flag for a standby.  [default: ws://127.0.0.1:11001/jsonrpc]",
)
token_file = click.option("--token-file", metavar="FILE", help="A file that holds the token.")
ca_file = click.option(
    "--ca-file", metavar="FILE", help="The CA that signed the server's certificate, as PEM."
)
site = click.option("--site", metavar="NAME", help="This site's name.")
site_argument = click.argument("site", type=check_name, metavar="SITE")
pulsar_config = click.option(
    "--pulsar-config", metavar="FILE", help="Pulsar's app.yml, to report through its broker."
)
scheduler = click.option(
    "--scheduler",
    metavar="NAME",
    help="slurm, htcondor, gridengine, pbs, torque, lsf, kubernetes, local or auto (the default).",
)
listen = click.option(
    "--listen", metavar="HOST:PORT", help="The address to listen on.  [default: 127.0.0.1:11001]"
)
statsd = click.option("--statsd", metavar="HOST:PORT", help="Send current metrics to this statsd.")
carbon = click.option(
    "--carbon", metavar="HOST:PORT", help="Send delayed metrics to this Carbon plaintext port."
)
collector = click.option(
    "--collector", metavar="HOST", help="The HTCondor pool's collector, to read demand from."
)


def calls_server(command: Command) -> Command:
    """Adds the flags that a command needs to reach a server."""
    return config(server_url(token_file(ca_file(command))))
