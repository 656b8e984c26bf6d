"""`glideway demo`: a server and several sites on this machine, live on screen."""

import math
import os
import shlex
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import click
import msgspec
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from glideway.cli.demo.pool import REAL_INTERVAL, DemoPool, choose_address, open_pool
from glideway.cli.demo.workload import SITES
from glideway.cli.tables import plain, status_view
from glideway.common.config.units import Address, parse_address, parse_duration
from glideway.common.errors import GlidewayError
from glideway.common.messages.status import Status
from glideway.common.text import printable

_START_SECONDS = 60
_PLAIN_SECONDS = 5  # between tables, where there is no terminal


@click.command()
@click.option(
    "--duration", type=parse_duration, metavar="TIME", help='Stop after this time, such as "30s".'
)
@click.option("--json", "as_json", is_flag=True, help="Print each status as one line of JSON.")
@click.option("--listen", type=parse_address, metavar="HOST:PORT", help="The server's address.")
@click.option("--statsd", type=parse_address, metavar="HOST:PORT", help="Send gauges to statsd.")
@click.option("--carbon", type=parse_address, metavar="HOST:PORT", help="Send points to Carbon.")
def demo(
    duration: float | None,
    as_json: bool,
    listen: Address | None,
    statsd: Address | None,
    carbon: Address | None,
) -> None:
    """Run a server and sample sites on this machine.

    The sites queue and run a sample workload of sleeping processes, and start sleeping glideins
    for a sample demand. On purpose, one site's glideins fail, one job fits nowhere, and one site
    has a budget. If this machine has a batch system, one more site reads its queue and changes
    nothing. Ctrl-C stops and removes everything.
    """
    sinks = [f"--{name}={at}" for name, at in (("statsd", statsd), ("carbon", carbon)) if at]
    stop = _StopSignals()
    with open_pool(choose_address(listen)) as pool:
        click.echo(_introduction(pool), err=as_json)
        pool.start_server(sinks)
        frames = _watch(pool, stop, math.inf if duration is None else duration)
        try:
            (_print_json if as_json else _print_tables)(frames)
        except BrokenPipeError:
            _discard_output()
        except (GlidewayError, OSError):
            if not stop.received:  # Ctrl-C and a hang-up reach our children and terminal too
                raise


class _Frame(NamedTuple):
    """What the demo shows for one second."""

    status: Status
    endings: list[str]  # a line for each client that has ended


class _StopSignals:
    """Records a stop signal. Raising at once could interrupt the start or the clean-up."""

    def __init__(self) -> None:
        self.received = False
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._note)

    def _note(self, *_: object) -> None:
        self.received = True
        if not sys.stdout.isatty():
            _discard_output()  # frees a write that waits on a full pipe

    def sleep(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self.received and time.monotonic() < deadline:
            time.sleep(0.05)


def _discard_output() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _watch(pool: DemoPool, stop: _StopSignals, duration: float) -> Iterator[_Frame]:
    """Runs the workload and yields a frame each second. `duration` starts once all report."""
    pool.feed(0)
    _wait_for_sites(pool, stop, set())  # clients that found no server would back off
    if not stop.received:
        pool.start_sites()
    _wait_for_sites(pool, stop, {site.name for site in SITES})
    start = time.monotonic()
    while not stop.received:
        pool.check_server()
        pool.set_demand(time.monotonic() - start)
        endings = [
            f"The client of {site} has ended ({cause}). The demo goes on without its reports."
            for site, cause in pool.ended_clients().items()
        ]
        yield _Frame(pool.status(), [] if stop.received else endings)  # Ctrl-C ends them too
        if (elapsed := time.monotonic() - start) >= duration:
            return
        pool.feed(elapsed)
        stop.sleep(min(1, duration - elapsed))


def _wait_for_sites(pool: DemoPool, stop: _StopSignals, names: set[str]) -> None:
    """Returns once the server answers, and each site has reported or its client has ended."""
    deadline = time.monotonic() + _START_SECONDS
    while not stop.received:
        pool.check_server()
        ended = pool.ended_clients()
        if names and names <= ended.keys():
            raise GlidewayError(f"every sample site's client stopped: {ended[min(names)]}")
        try:
            reported = {site.site for site in pool.status().sites if site.time}
            if not (missing := names - reported - ended.keys()):
                return
            problem = f"no report from {', '.join(sorted(missing))}"
        except GlidewayError as error:
            problem = str(error)
        if time.monotonic() > deadline:
            raise GlidewayError(f"the demo did not start within {_START_SECONDS} s: {problem}")
        stop.sleep(0.2)


def _introduction(pool: DemoPool) -> str:
    lines = ["Starting a server and sample sites. Ctrl-C stops and removes them."]
    if name := pool.real_scheduler:
        lines.append(
            f"real-{name} is this machine's own queue, only read, every {REAL_INTERVAL} s."
        )
    lines.append(f"The dashboard is at {pool.pages}")
    lines.append(f"Try in another terminal: {_program()} status --server {pool.url}\n")
    return "\n".join(lines)


def _program() -> str:
    """Returns what to type to run `glideway`, whose virtual environment may not be active."""
    beside_python = Path(sys.executable).with_name("glideway")
    if shutil.which("glideway") or not beside_python.exists():
        return "glideway"
    return shlex.quote(str(beside_python))


def _print_json(frames: Iterator[_Frame]) -> None:
    told: set[str] = set()
    for status, endings in frames:
        for line in sorted(set(endings) - told):
            click.echo(printable(line), err=True)
        told.update(endings)
        click.echo(msgspec.json.encode(status))


def _print_tables(frames: Iterator[_Frame]) -> None:
    console = Console()
    label = Text(
        "Sample workload: the sample-* sites, their troubles and the demand are made up.\n"
        "Their jobs and glideins are real processes, which only sleep."
    )
    views = (
        Group(label, *(plain(line, "red") for line in endings), status_view(status))
        for status, endings in frames
    )
    if console.is_terminal and not console.is_dumb_terminal:
        with Live(console=console, auto_refresh=False) as live:
            for view in views:
                live.update(view, refresh=True)
        return
    for second, view in enumerate(views):
        if second % _PLAIN_SECONDS == 0:
            with console.capture() as table:
                console.print(view)
            click.echo(table.get())
