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
from glideway.client.schedulers.base import Scheduler
from glideway.client.settings import ClientSettings
from glideway.client.sites.queue import SharedQueue, raise_failures
from glideway.client.sites.split import Sites, load_sites
from glideway.common.errors import GlidewayError, SchedulerError, StateError
from glideway.common.text import counted, printable

Say = Callable[[str], None]
_RECORD_THE_ENDS = (
    "If no client runs, run `glideway client --once` when they have left the queue. Until their "
    "ends are recorded, `glideway usage` counts them as running."
)


def _state_dirs(sites: Sites, chosen: list[ClientSettings]) -> tuple[list[Path], str]:
    """The folders that an order is for, and who will follow it.

    An order for all sites also goes to the client's own folder, from which added sites take it.
    """
    for site in chosen:
        pool.check_state_dir(site)
    folders, top = [site.state_dir for site in chosen], sites.client.state_dir
    if len(chosen) < len(sites.named(None)):
        return folders, f"The site {chosen[0].site}"
    return list(dict.fromkeys([top, *folders])), f"The client of {top}"


@contextlib.contextmanager
def _ordering(order: Callable[[Path, bool], None], folders: list[Path], who: str) -> Iterator[None]:
    """Leaves an order for the client. If that fails, the block still runs, and then this raises."""
    unwritten = None
    for folder in folders:
        try:
            order(folder, True)
        except StateError as error:
            unwritten = (
                f"the order could not be written, so the client may start glideins again: {error}. "
                "Run this again once that is fixed, or end the client"
            )
    if not unwritten:
        click.echo(f"{who} starts no glidein until `glideway resume`.")
        yield
        return
    try:
        yield
    except GlidewayError as error:
        raise StateError(f"{error}. Also, {unwritten}") from None
    raise StateError(unwritten)


def _carry_out(
    order: Callable[[Path, bool], None],
    work: Callable[[Scheduler, Say], None],
    config: Path | None,
    flags: dict[str, object],
) -> None:
    """Leaves an order for the chosen sites, does the work for each, and prints what it says."""
    sites, chosen = load_sites(config, flags)
    said: dict[str, list[str]] = {site.required_site(): [] for site in chosen}

    def for_one(reader: Reader) -> None:
        work(reader.scheduler, said[reader.settings.required_site()].append)

    with _ordering(order, *_state_dirs(sites, chosen)):
        at_once = len(chosen)  # they mostly wait
        results = SharedQueue(sites).for_each(chosen, for_one, at_once)
        lines = [line for lines in said.values() for line in lines]
        if _RECORD_THE_ENDS in lines:  # once is enough
            lines = [*(line for line in lines if line != _RECORD_THE_ENDS), _RECORD_THE_ENDS]
        for line in lines:
            click.echo(printable(line))
        raise_failures(results)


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
    reporting. Pass the same --config as the client uses. It covers all gateway sites, unless --site
    names one.
    """

    def work(scheduler: Scheduler, say: Say) -> None:
        try:
            with orders.reaching_all(scheduler) as ended:
                done = orders.remove_all(scheduler, ended, doubtful_too=unknown_pool)
                say(f"Removed {counted(done.removed, 'glidein')} of {scheduler.settings.site}.")
                if done.doubtful:
                    say(f"But {orders.describe_doubtful(done.doubtful)}.")
                left = orders.unconfirmed(scheduler, ended) if done.through_gateways else []
                for text in describe_unconfirmed(left):
                    say(f"But {text}.")
                if done.removed:
                    say(_RECORD_THE_ENDS)
        except SchedulerError as error:
            raise SchedulerError(f"glideins may be left: {error}; run this again") from None

    _carry_out(orders.set_stopped, work, config, flags)


@click.command()
@options.config
@options.site
@options.scheduler
@options.state_dir
def retire(config: Path | None, **flags: object) -> None:
    """Let this site's glideins finish their jobs and leave, and start no more.

    Needs no server. Waiting glideins are cancelled, and running ones take no more jobs. The client
    keeps reporting. Pass the same --config as the client uses. It covers all gateway sites, unless
    --site names one.
    """

    def work(scheduler: Scheduler, say: Say) -> None:
        try:
            with orders.reaching_all(scheduler) as ended:
                done = orders.retire_all(scheduler, ended)
        except SchedulerError as error:
            raise SchedulerError(
                f"glideins may go on taking jobs: {error}; run this again"
            ) from None
        site = scheduler.settings.site
        say(f"Cancelled {counted(done.cancelled, 'waiting glidein')} of {site}.")
        say(f"Asked {counted(done.asked, 'running glidein')} to take no more jobs.")
        if done.unreachable:
            say(f"But {orders.describe_unreachable(done.unreachable)}.")
        if done.doubtful:
            say(f"But {orders.describe_doubtful(done.doubtful)}.")

    _carry_out(orders.set_retiring, work, config, flags)


@click.command()
@options.config
@options.site
@options.state_dir
def resume(config: Path | None, **flags: object) -> None:
    """Let this site start glideins again, after `stop`, `retire` or a back-off.

    Needs no server. Glideins that were asked to retire still do so. It covers all gateway sites,
    unless --site names one.
    """
    sites, chosen = load_sites(config, flags)
    folders, who = _state_dirs(sites, chosen)
    where = {site.state_dir: f" at {site.site}" for site in chosen if not sites.is_plain}
    cleared = [(where.get(folder, ""), each) for folder in folders for each in _resume(folder)]
    for place, each in cleared:
        click.echo(printable(f"Cleared{place}: {each}"))
    if not cleared:
        click.echo("There was no stop, retirement or back-off to clear.")
    click.echo(f"{who} may start glideins again.")


def _resume(state_dir: Path) -> list[str]:
    """Resumes one site, and returns what that clears."""
    cleared = ["the stop"] * orders.is_stopped(state_dir)
    cleared += ["the retirement"] * orders.is_retiring(state_dir)
    if not orders.is_resumed(state_dir):
        with contextlib.suppress(StateError):  # the client reports a damaged ledger itself
            cleared += [text for _, _, text in problems.pauses(ledger.load(state_dir))]
    orders.resume(state_dir)
    return cleared
