"""`glideway client`."""

import logging
from functools import partial
from pathlib import Path

import click

from glideway.cli import options, output
from glideway.client import daemon
from glideway.client.glideins.cycle import dry_run_plan
from glideway.client.glideins.factory import Factory
from glideway.client.glideins.hooks import calling
from glideway.client.reader import Reader
from glideway.client.settings import ClientSettings
from glideway.client.sites import log_names
from glideway.client.sites.queue import SharedQueue, raise_failures
from glideway.client.sites.rounds import Step, current_turn
from glideway.client.sites.split import Sites, load_sites
from glideway.common.allocation.wording import describe_decision
from glideway.common.config.loader import load
from glideway.common.errors import ConfigError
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
    it reads its settings again. It runs all of its gateway sites; a dry run shows one by --site.
    """
    output.start_logging(quiet=once)  # cron mails whatever is printed
    for handler in logging.getLogger().handlers:
        handler.addFilter(log_names.add_site)
    if dry_run:
        _dry_run(*load_sites(config, flags))
    else:
        load_settings = partial(_load, config, flags)
        daemon.run(load_settings(), load_settings, once=once)


def _load(config: Path | None, flags: dict[str, object]) -> ClientSettings:
    """Refuses a --site that would give a client of gateway sites a new site of its own."""
    settings = load(ClientSettings, config, flags)
    has_gateway_sites = settings.glideins and settings.glideins.gateway_sites
    if has_gateway_sites and flags["site"] and flags["site"] != _site_in(config, flags):
        raise ConfigError(
            "with gateway sites, `glideway client` runs them all and takes no --site; name the "
            "client's own site in the settings file"
        )
    return settings


def _site_in(config: Path | None, flags: dict[str, object]) -> str | None:
    return load(ClientSettings, config, {**flags, "site": None}).site


def _dry_run(sites: Sites, chosen: list[ClientSettings]) -> None:
    if not sites.client.glideins:
        output.print_json(Reader(sites.client).look()[0])
        return
    names = {site.required_site() for site in chosen if site.glideins}
    if not names:
        raise ConfigError(f"{chosen[0].site} has no kinds, so there is no plan to show")

    def plan(reader: Reader) -> list[str]:
        scheduler = reader.scheduler
        _, snapshot = reader.look()
        factory = Factory(scheduler, lambda: None, sites.shared)
        factory.observe(snapshot, dry_run=True)
        current_turn.get().wait_at(Step.OBSERVED)  # the caps of the client count every site
        if reader.settings.site not in names:
            return []
        decisions, launches = dry_run_plan(scheduler, factory)
        lines = [printable(describe_decision(decision)) for decision in decisions]
        for launch in launches:
            lines.append(f"\n# ---- {launch.count} of this would be submitted as {launch.tag}")
            with calling("render"):
                lines.append(scheduler.render(launch))
        return lines

    plans = SharedQueue(sites).for_each((site for site in sites.all if site.glideins), plan)
    plans = {name: lines for name, lines in plans.items() if name in names}
    for name, lines in plans.items():
        if isinstance(lines, list):
            click.echo("\n".join([f"# ======== {name}"] * bool(sites.gateways) + lines))
    raise_failures(plans)
