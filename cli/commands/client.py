"""`glideway client`."""

from pathlib import Path

import click

from glideway.cli import options, output
from glideway.client import daemon
from glideway.client.glideins.cycle import dry_run_cycle
from glideway.client.glideins.hooks import calling
from glideway.client.reader import Reader
from glideway.client.settings import ClientSettings
from glideway.common.allocation.wording import describe_decision
from glideway.common.config.loader import load
from glideway.common.text import printable


@click.command()
@options.config
@options.server_url
@options.site
@options.scheduler
@options.state_dir
@options.token_file
@options.ca_file
@options.pulsar_config
@click.option("--interval", metavar="S", help="Seconds between reports.  [default: 60]")
@click.option("--once", is_flag=True, help="Report once and exit, for cron.")
@click.option(
    "--dry-run",
    is_flag=True,
    help="Change nothing. Print the report or, if [glideins] is set, what would be submitted.",
)
def client(config: Path | None, once: bool, dry_run: bool, **flags: object) -> None:
    """Report this site's queue to a server, and run its glideins.

    Run it on a submit host. Reports that the server does not acknowledge wait on disk. On SIGHUP
    it reads its settings again.
    """
    settings = load(ClientSettings, config, flags)
    output.start_logging(quiet=once)  # cron mails whatever is printed
    if not dry_run:
        daemon.run(settings, lambda: load(ClientSettings, config, flags), once=once)
        return
    reader = Reader(settings)
    report, snapshot = reader.look()
    if not settings.glideins:
        output.print_json(report)
        return
    decisions, launches = dry_run_cycle(reader.scheduler, snapshot)
    for decision in decisions:
        click.echo(printable(describe_decision(decision)))
    for launch in launches:
        click.echo(f"\n# ---- {launch.count} of this would be submitted as {launch.tag}")
        with calling("render"):
            script = reader.scheduler.render(launch)
        click.echo(script)
