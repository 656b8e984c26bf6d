"""`glideway snapshot`."""

from pathlib import Path

import click

from glideway.cli import options, output
from glideway.client.reader import Reader
from glideway.client.settings import ClientSettings
from glideway.common.config.loader import load


@click.command()
@options.config
@options.scheduler
@options.site
@options.state_dir
@options.as_json
def snapshot(config: Path | None, as_json: bool, **flags: object) -> None:
    """Read the local queue once and print its metrics.

    Needs no server, and changes nothing.
    """
    report, _ = Reader(load(ClientSettings, config, flags)).look()
    if as_json:
        output.print_json(report)
    else:
        from glideway.cli import tables  # rich is slow to import

        tables.show(tables.report_view(report))
