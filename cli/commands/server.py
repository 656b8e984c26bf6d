"""`glideway server`."""

from pathlib import Path

import click

from glideway.cli import options, output
from glideway.common.config.loader import load
from glideway.server import daemon
from glideway.server.settings import ServerSettings


@click.command()
@options.config
@options.listen
@options.state_dir
@options.database
@options.statsd
@options.carbon
@options.collector
@click.option("--tls-cert", metavar="FILE", help="The certificate chain, as PEM.")
@click.option(
    "--tls-key", metavar="FILE", help="The certificate's private key, if it is in a separate file."
)
@click.option(
    "--no-auth",
    is_flag=True,
    default=None,
    help="Require no tokens. Allowed only on a loopback address.",
)
def server(config: Path | None, **flags: object) -> None:
    """Run the server.

    It collects the sites' reports, forwards their metrics, and tells each site how many glideins
    to start.
    """
    settings = load(ServerSettings, config, flags)
    output.start_logging()
    daemon.run(settings)
