"""Retiring: by the site's command, and by the server's allocation."""

import subprocess

import pytest

from glideway.client.glidein_settings import Kind
from glideway.client.glideins import ledger, stop
from glideway.client.snapshot import State
from glideway.common.errors import SchedulerError
from glideway.common.messages.glideins import Allocation, Downtime
from glideway.server.allocation.downtimes import retires
from tests.client.glideins.world import SMALL, World

WORKER = {
    "start_script": None,
    "collector": "pool",
    "condor_config": {"SEC_CLIENT_AUTHENTICATION_METHODS": "FS"},
}


def site(folder, shares_files=True, **glideins):
    """Has two running glideins, two idle ones and one on hold."""
    world = World(folder / "it's $odd", **(WORKER | glideins))
    world.cluster.shares_files, world.needs = shares_files, {SMALL: 100}
    world.cycle()
    world.cluster.start(2)
    world.cluster.jobs[-1].state = State.HELD
    return world


def hears(world, job):
    test = world.cluster.retire_test(job.label, Kind(), world.factory.logs.folder)
    return subprocess.run(["bash", "-c", test]).returncode == 0


def retire(supply):
    return Allocation(
        ledger=supply.ledger, serial=supply.serial, valid_for=60, pause="drained", retire=True
    )


@pytest.mark.parametrize("by", ["command", "command without a scheduler", "server"])
def test_running_glideins_are_asked_and_the_rest_cancelled(tmp_path, by):
    world = site(tmp_path)
    folder, old = world.cluster.settings.state_dir, world.cluster.jobs[0]
    assert not hears(world, old)
    stop.set_retiring(folder, by != "server")
    if by == "command":
        assert stop.retire_all(world.cluster) == (3, 2, [], [])
    for _ in range(2):
        world.cycle(retire if by == "server" else None)
    assert [each.state for each in world.cluster.jobs] == ["running"] * 2
    assert len(world.factory.problems()) == (by != "server")

    stop.resume(folder)
    world.cycles(2)
    assert [hears(world, each) for each in world.cluster.jobs] == [True] * 2 + [False] * 5
    world.cluster.end(1, "retired")
    world.cluster.end(1, "unclaimed")
    world.cycle()
    assert (world.failures, hears(world, old)) == ([], False)


def test_a_request_that_fails_is_repeated_until_it_works(tmp_path):
    world, calls = site(tmp_path), []

    def ask(jobs, _):
        calls.append(len(jobs))
        if len(calls) == 1:
            raise SchedulerError("no answer")

    world.cluster.ask_to_retire = ask
    for _ in range(4):
        world.cycle(retire)
        world.restart()
    assert calls == [5, 2]


@pytest.mark.parametrize("why", ["start script", "no shared files", "lost ledger"])
def test_glideins_that_cannot_be_asked_are_named(tmp_path, why):
    script = {"start_script": tmp_path / "it's $odd" / "start.sh"} if why == "start script" else {}
    world = site(tmp_path, shares_files=why != "no shared files", **script)
    if why == "lost ledger":
        (world.cluster.settings.state_dir / ledger.FILE_NAME).unlink()
        world.restart()
    running = world.cluster.having("running")
    assert stop.retire_all(world.cluster) == (3, 0, running, [])
    world.cycle(retire)
    (problem,) = world.factory.problems()
    assert ", ".join(each.id for each in running) in problem.message


def test_a_downtime_retires_only_while_it_lasts():
    plans = [Downtime(), Downtime(10, 20, retire=True)]
    assert [retires(plans, now) for now in (9, 10, 19, 20)] == [False, True, True, False]
