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
@options.statsd
@options.carbon
@options.collector
@click.option("--tls-cert", metavar="FILE", help="The certificate chain, as PEM.")
@click.option("--tls-key", metavar="FILE", help="Its private key, if in a file of its own.")
@click.option("--no-auth", is_flag=True, default=None, help="Ask for no token; loopback only.")
def server(config: Path | None, **flags: object) -> None:
    """Collect the reports of sites, forward them, and share out demand."""
    settings = load(ServerSettings, config, flags)
    output.start_logging()
    daemon.run(settings)
