"""`glideway stop`, `glideway retire` and `glideway resume`."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import click

from glideway.cli import options
from glideway.client.glideins import ledger, pool, problems
from glideway.client.glideins import stop as orders
from glideway.client.glideins.gateways.problems import describe_unconfirmed
from glideway.client.reader import Reader
from glideway.client.settings import ClientSettings
from glideway.common.config.loader import load
from glideway.common.errors import SchedulerError, StateError
from glideway.common.text import counted, printable

_RECORD_THE_ENDS = (
    "If no client runs, run `glideway client --once` when they have left the queue. Until their "
    "ends are recorded, `glideway usage` counts them as running."
)


@contextlib.contextmanager
def _ordering(order: Callable[[Path, bool], None], state_dir: Path) -> Iterator[None]:
    """Leaves an order for the client. If that fails, the block still runs, and then this raises."""
    try:
        order(state_dir, True)
    except StateError as error:
        unwritten = (
            f"the order could not be written, so the client may start glideins again: {error}. "
            "Run this again once that is fixed, or end the client"
        )
    else:
        click.echo(f"The client of {state_dir} starts no glidein until `glideway resume`.")
        yield
        return
    try:
        yield
    except (SchedulerError, StateError) as error:
        raise StateError(f"{error}. Also, {unwritten}") from None
    raise StateError(unwritten)


@click.command()
@options.config
@options.site
@options.scheduler
@options.state_dir
@click.option(
    "--unknown-pool",
    is_flag=True,
    help="Also end the glideins that may be this pool's or another's.",
)
def stop(config: Path | None, unknown_pool: bool, **flags: object) -> None:
    """End all of this site's glideins, and start no more.

    Needs no server. Running glideins end too, and their jobs return to the pool. The client keeps
    reporting. Pass the same --config as the client uses.
    """
    settings = load(ClientSettings, config, flags)
    site = settings.required_site()
    pool.check_state_dir(settings)
    with _ordering(orders.set_stopped, settings.state_dir):
        try:
            with orders.reaching_all(scheduler := Reader(settings).scheduler) as ended:
                done = orders.remove_all(scheduler, ended, doubtful_too=unknown_pool)
                click.echo(f"Removed {counted(done.removed, 'glidein')} of {site}.")
                if done.doubtful:
                    click.echo(printable(f"But {orders.describe_doubtful(done.doubtful)}."))
                for text in describe_unconfirmed(orders.unconfirmed(scheduler, ended)):
                    click.echo(printable(f"But {text}."))
                if done.removed:
                    click.echo(_RECORD_THE_ENDS)
        except SchedulerError as error:
            raise SchedulerError(f"glideins may be left: {error}; run this again") from None


@click.command()
@options.config
@options.site
@options.scheduler
@options.state_dir
def retire(config: Path | None, **flags: object) -> None:
    """Let this site's glideins finish their jobs and leave, and start no more.

    Needs no server. Waiting glideins are cancelled, and running ones take no more jobs. The client
    keeps reporting. Pass the same --config as the client uses.
    """
    settings = load(ClientSettings, config, flags)
    site = settings.required_site()
    pool.check_state_dir(settings)
    with _ordering(orders.set_retiring, settings.state_dir):
        try:
            with orders.reaching_all(scheduler := Reader(settings).scheduler) as ended:
                done = orders.retire_all(scheduler, ended)
        except SchedulerError as error:
            raise SchedulerError(
                f"glideins may go on taking jobs: {error}; run this again"
            ) from None
        click.echo(f"Cancelled {counted(done.cancelled, 'waiting glidein')} of {site}.")
        click.echo(f"Asked {counted(done.asked, 'running glidein')} to take no more jobs.")
        if done.unreachable:
            click.echo(printable(f"But {orders.describe_unreachable(done.unreachable)}."))
        if done.doubtful:
            click.echo(printable(f"But {orders.describe_doubtful(done.doubtful)}."))


@click.command()
@options.config
@options.state_dir
def resume(config: Path | None, **flags: object) -> None:
    """Let this site start glideins again, after `stop`, `retire` or a back-off.

    Needs no server. Glideins that were asked to retire still do so.
    """
    pool.check_state_dir(settings := load(ClientSettings, config, flags))
    state_dir = settings.state_dir
    cleared = ["the stop"] * orders.is_stopped(state_dir)
    cleared += ["the retirement"] * orders.is_retiring(state_dir)
    if not orders.is_resumed(state_dir):
        with contextlib.suppress(StateError):  # the client reports a damaged ledger itself
            cleared += [text for _, _, text in problems.pauses(ledger.load(state_dir))]
    orders.resume(state_dir)
    for each in cleared:
        click.echo(printable(f"Cleared: {each}"))
    if not cleared:
        click.echo("There was no stop, retirement or back-off to clear.")
    click.echo(f"The client of {state_dir} may start glideins again.")
