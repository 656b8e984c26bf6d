"""`glideway budget`."""

from pathlib import Path

import click

from glideway.cli import options
from glideway.cli.output import print_json
from glideway.client.glidein_settings import GlideinSettings
from glideway.client.glideins.budgets import copies
from glideway.client.glideins.budgets.enforcer import BudgetEnforcer
from glideway.client.glideins.budgets.spending import Budget, budgets_of
from glideway.client.reader import Reader
from glideway.client.settings import ClientSettings
from glideway.client.sites.queue import raise_failures
from glideway.client.sites.split import Sites, load_sites
from glideway.common.config.loader import between, suggest
from glideway.common.errors import ConfigError, GlidewayError
from glideway.common.messages.budgets import Unit
from glideway.common.text import format_time

_hours = between(0, 1e12)


@click.command()
@click.option(
    "--spent-core-hours", type=_hours, metavar="HOURS", help="Enter the core-hours spent so far."
)
@click.option(
    "--spent-gpu-hours", type=_hours, metavar="HOURS", help="Enter the GPU-hours spent so far."
)
@click.option("--kind", metavar="NAME", help="Enter them for this kind's budget, not the site's.")
@options.config
@options.site
@options.scheduler
@options.state_dir
@options.as_json
def budget(
    spent_core_hours: float | None,
    spent_gpu_hours: float | None,
    kind: str | None,
    config: Path | None,
    as_json: bool,
    **flags: object,
) -> None:
    """Show this site's budgets, or enter what has been spent.

    Needs no server, and works whether or not the client runs. HOURS is all that the budget has been
    charged until now, by glideins and by anything else, and it replaces the client's own count.
    Pass the same --config as the client uses. With gateway sites, --site names one.
    """
    sites, chosen = load_sites(config, flags)
    given: dict[Unit, float | None] = {"core_hours": spent_core_hours, "gpu_hours": spent_gpu_hours}
    spent = {unit: hours for unit, hours in given.items() if hours is not None}
    with_kind = [site for site in chosen if site.glideins and kind in site.glideins.partitions]
    chosen = [site for site in with_kind or chosen if site.glideins and budgets_of(site.glideins)]
    if not chosen:
        table = "glideins.sites.NAME" if sites.gateways else "glideins"
        raise ConfigError(f"the settings have no [{table}.budget]; add one, or give --config FILE")
    if kind is not None and not spent:
        raise click.UsageError("--kind needs --spent-core-hours or --spent-gpu-hours")
    if spent and sites.gateways and not with_kind and flags["site"] is None:
        raise click.UsageError(
            "the client has gateway sites; say with --site whose hours these are"
        )
    by_site, errors = {}, {}
    for site in chosen:
        try:
            by_site[site.required_site()] = _enter(sites, site, kind, spent)
        except GlidewayError as error:
            if len(chosen) == 1:
                raise
            errors[site.required_site()] = error
    if as_json:
        found = [
            {"site": name, "budgets": enforcer.statuses(), "problems": enforcer.problems()}
            for name, (enforcer, _) in by_site.items()
        ]
        one = not sites.gateways or flags["site"] is not None
        print_json({k: v for k, v in found[0].items() if k != "site"} if one else {"sites": found})
    else:
        for name, (enforcer, read_at) in by_site.items():
            _print([f"{name}:"] * bool(sites.gateways), enforcer, read_at)
    raise_failures({**by_site, **errors})


def _print(heading: list[str], enforcer: BudgetEnforcer, read_at: float) -> None:
    click.echo("\n".join(heading + enforcer.describe()))
    if read_at:
        for problem in enforcer.problems():
            click.echo(f"{problem.message} [{problem.code}]")
        click.echo(f"The client last read the queue at {format_time(read_at)}.")


def _enter(
    sites: Sites, site: ClientSettings, kind: str | None, spent: dict[Unit, float]
) -> tuple[BudgetEnforcer, float]:
    """Enters any hours. Returns the site's budgets, and when its client last read the queue."""
    assert site.glideins
    table = f"glideins.sites.{site.site}" if site.site in sites.gateways else "glideins"
    notes = [copies.SpentNote(_find(site.glideins, table, kind, u), n) for u, n in spent.items()]
    scheduler = Reader(site).scheduler
    if notes:
        copies.write_notes(site, notes)
    ledger = copies.load_ledger(site)
    enforcer = BudgetEnforcer(scheduler, ledger)
    if sites.shared:
        enforcer.note_moves(sites.shared.moved.charged_elsewhere(site.required_site()))
    enforcer.take_notes()
    return enforcer, ledger.time


def _find(settings: GlideinSettings, site_table: str, kind: str | None, unit: Unit) -> Budget:
    if kind is not None and kind not in settings.partitions:
        raise ConfigError(f"no kind is named {kind!r}; {suggest(kind, settings.partitions)}")
    for each in budgets_of(settings):
        if (each.kind, each.unit) == (kind, unit):
            return each
    table = f"glideins.partitions.{kind}" if kind else site_table
    raise ConfigError(
        f"[{table}.budget] sets no `{unit}`, so nothing was entered; set it first, "
        "or choose the budget with --kind"
    )
