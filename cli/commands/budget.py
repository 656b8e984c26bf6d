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
from glideway.common.config.loader import between, load, suggest
from glideway.common.errors import ConfigError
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
    Pass the same --config as the client uses.
    """
    settings = load(ClientSettings, config, flags)
    if not settings.glideins or not budgets_of(settings.glideins):
        raise ConfigError("the settings have no [glideins.budget]; add one, or give --config FILE")
    given: dict[Unit, float | None] = {"core_hours": spent_core_hours, "gpu_hours": spent_gpu_hours}
    notes = [
        copies.SpentNote(_find(settings.glideins, kind, unit), hours)
        for unit, hours in given.items()
        if hours is not None
    ]
    if kind is not None and not notes:
        raise click.UsageError("--kind needs --spent-core-hours or --spent-gpu-hours")
    scheduler = Reader(settings).scheduler
    if notes:
        copies.write_notes(settings, notes)
    ledger = copies.load_ledger(settings)
    enforcer = BudgetEnforcer(scheduler, ledger)
    enforcer.take_notes()
    if as_json:
        print_json({"budgets": enforcer.statuses(), "problems": enforcer.problems()})
        return
    click.echo("\n".join(enforcer.describe()))
    if ledger.time:
        for problem in enforcer.problems():
            click.echo(f"{problem.message} [{problem.code}]")
        click.echo(f"The client last read the queue at {format_time(ledger.time)}.")


def _find(settings: GlideinSettings, kind: str | None, unit: Unit) -> Budget:
    if kind is not None and kind not in settings.partitions:
        raise ConfigError(f"no kind is named {kind!r}; {suggest(kind, settings.partitions)}")
    for each in budgets_of(settings):
        if (each.kind, each.unit) == (kind, unit):
            return each
    table = f"glideins.partitions.{kind}" if kind else "glideins"
    raise ConfigError(
        f"[{table}.budget] sets no `{unit}`, so nothing was entered; set it first, "
        "or choose the budget with --kind"
    )
