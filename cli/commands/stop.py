"""`glideway stop` and `glideway resume`."""

from pathlib import Path

import click

from glideway.cli import options
from glideway.client.glideins.stop import remove_all, set_stopped
from glideway.client.reader import Reader
from glideway.client.settings import ClientSettings
from glideway.common.config.loader import load
from glideway.common.errors import SchedulerError
from glideway.common.text import counted


@click.command()
@options.config
@options.site
@options.scheduler
@options.state_dir
def stop(config: Path | None, **flags: object) -> None:
    """End all of this site's glideins, and start no more.

    Needs no server. Running glideins end too, and their jobs return to the pool. The client keeps
    reporting. Pass the same --config as the client uses.
    """
    settings = load(ClientSettings, config, flags)
    site = settings.required_site()
    set_stopped(settings.state_dir, True)
    click.echo(f"The client of {settings.state_dir} starts no glidein until `glideway resume`.")
    try:
        count = remove_all(Reader(settings).scheduler)
    except SchedulerError as error:
        raise SchedulerError(f"glideins may be left: {error}; run this again") from None
    click.echo(f"Removed {counted(count, 'glidein')} of {site}.")


@click.command()
@options.config
@options.state_dir
def resume(config: Path | None, **flags: object) -> None:
    """Let this site start glideins again after `glideway stop`."""
    state_dir = load(ClientSettings, config, flags).state_dir
    set_stopped(state_dir, False)
    click.echo(f"The client of {state_dir} may start glideins again.")
