"""`scripts/faults`. docs/reference/performance.md gives the method."""

import contextlib
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import click

from tests.faults import failover, liars
from tests.faults.evidence import await_reports, count, settle
from tests.faults.strikes import FAULTS
from tests.faults.world import World, wait_for


def run_round(world, chance):
    for fault in chance.sample(FAULTS, len(FAULTS)):
        world.set_demand(0)  # waiting glideins are cancelled, so the fault meets new submissions
        await_reports(*world.sites)
        world.set_demand(100)
        time.sleep(chance.uniform(0, 0.5))
        sign = fault(world, chance.choice(world.sites), chance)
        click.echo(f"{fault.__name__.replace('_', ' '):<20}struck: {sign}")
        await_reports(*world.sites)


def run(world, chance, rounds):
    await_reports(*world.sites)
    world.set_demand(100)
    wait_for("glideins", lambda: all(site.queue.is_active() for site in world.sites))
    for _ in range(rounds):
        run_round(world, chance)
    settle(world)
    return count(world)


# Each has what makes its world from a folder and an ExitStack, and what runs and counts it.
SCENARIOS = {
    "one-server": (World, run),
    "failover": (failover.Pair, failover.run),
    "liars": (liars.make_world, liars.run),
}


def play(name, seed, rounds):
    make_world, run_in = SCENARIOS[name]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        world = make_world(Path(folder), stack)
        try:
            seen, harm = run_in(world, random.Random(seed), rounds)
            click.echo("".join(f"\n{n:>6} {what}" for what, n in [*seen.items(), *harm.items()]))
            assert not harm.total(), "harm was done"
        except AssertionError as error:
            for part in world.parts:
                click.echo(f"--- {part.folder.name}\n{''.join(part.log[-100:])}", err=True)
            raise click.ClickException(str(error)) from None


@click.command()
@click.argument("scenarios", nargs=-1, type=click.Choice(list(SCENARIOS)))
@click.option("--seed", default=1, help="Sets the faults' order, victims and moments.")
@click.option("--rounds", default=3, type=click.IntRange(1, 20), help="Each has every fault once.")
def main(scenarios, seed, rounds):
    """Run a real server and clients through faults, and count the harm. Exits with 1 on any.

    Without a name, it runs every scenario.
    """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    for name in scenarios or SCENARIOS:
        click.echo(f"=== {name}")
        play(name, seed, rounds)


if __name__ == "__main__":
    main(prog_name="scripts/faults")
