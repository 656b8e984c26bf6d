"""`glideway snapshot`."""

from pathlib import Path

import click

from glideway.cli import options, output
from glideway.client.reader import Reader
from glideway.client.sites.split import load_sites


@click.command()
@options.config
@options.scheduler
@options.site
@options.state_dir
@options.as_json
def snapshot(config: Path | None, as_json: bool, **flags: object) -> None:
    """Read the local queue once and print its metrics.

    Needs no server, and changes nothing. --site can name a gateway site.
    """
    sites, chosen = load_sites(config, flags)
    if flags["site"] is None or sites.is_plain:
        report, _ = Reader(sites.client).look()
    else:
        from glideway.client.sites.queue import SharedQueue  # it imports the whole cycle

        report, _ = SharedQueue(sites).for_one(chosen[0], Reader.look)
    if as_json:
        output.print_json(report)
    else:
        from glideway.cli import tables  # rich is slow to import

        tables.show(tables.report_view(report))
