"""Faults of the adapter, of the cluster and of the way in which the client is started."""

import asyncio
import os
import time

import pytest

from glideway.client import schedulers
from glideway.client.glidein_settings import Kind
from glideway.client.glideins import stop
from glideway.client.glideins.cycle import GlideinCycle
from glideway.client.settings import ClientSettings
from glideway.client.snapshot import State
from glideway.common.allocation.allocator import allocate
from glideway.common.allocation.tags import new_tag
from glideway.common.config.loader import load
from glideway.common.errors import ConfigError, StateError
from glideway.common.messages.glideins import Demand, Need, Shape
from glideway.common.messages.report import Report
from tests.builders import job
from tests.client.glideins.world import SMALL, World
from tests.support import glideway, shared_data


@pytest.fixture
def world(tmp_path):
    world = World(tmp_path)
    world.needs = {SMALL: 100}
    return world


def report_of(cycle, cluster):
    cluster.wait(60)
    report = Report(id="r", time=cluster.now)
    asyncio.run(cycle.cycle(cluster.read(None), report, may_call=False))
    return report


def fed_by_file(folder, count):
    world = World(folder, demand_file=folder / "demand.json")
    (folder / "demand.json").write_text(f'[{{"memory": 500, "count": {count}}}]')
    return world.cluster, GlideinCycle(world.cluster, None, lambda: None)


@pytest.mark.parametrize("fault", ["rejected", "timeout before", ValueError("no")])
def test_a_kind_that_cannot_be_submitted_lets_the_others_go_on(tmp_path, fault):
    world = World(tmp_path, {name: Kind(max_idle=2, arrays=False) for name in "ab"})
    world.needs, world.cluster.faults = {SMALL: 100}, [fault]
    world.cycle()
    assert [each.partitions for each in world.cluster.jobs] == [("b",)] * 2


def test_a_second_unconfirmed_kind_ends_the_cycle_and_both_then_come_last(tmp_path):
    world = World(tmp_path, {name: Kind(max_per_cycle=1) for name in "abc"})
    world.needs, world.cluster.faults = {SMALL: 100}, ["timeout before"] * 2
    world.cycle()
    assert world.cluster.jobs == []
    world.cycle()
    assert [each.queue for each in world.cluster.launches] == ["c", "a", "b"]


def test_a_submit_that_raises_has_an_unknown_fate(world):
    world.cluster.faults = [ValueError("alice")]
    world.cycle()
    assert "ValueError" in world.problems()["glidein_error"]
    assert "alice" not in world.problems()["glidein_error"]
    world.cycles(5)
    assert (world.cluster.submitted, list(world.problems())) == (0, ["not_in_queue"])


@pytest.mark.parametrize(
    "hook", ["submit", "cancel_pending", "remove", "ask_to_retire", "retire_test", "limits_for"]
)
def test_no_hook_ends_the_client(tmp_path, hook):
    def broken(*_):
        raise ValueError("a bug")

    cluster, cycle = fed_by_file(tmp_path, 5)
    cluster.tidy_up = broken
    setattr(cluster, hook, broken)
    reports = [report_of(cycle, cluster)]
    cluster.start(1)
    stop.set_retiring(tmp_path, True)
    reports.append(report_of(cycle, cluster))
    stop.set_stopped(tmp_path, True)
    reports.append(report_of(cycle, cluster))
    messages = [each.message for report in reports for each in report.problems]
    assert any(f"`{hook}` failed with ValueError" in each for each in messages)
    assert all(report.supply for report in reports)


def test_an_id_that_never_shows_is_named_and_covers_no_jobs(tmp_path):
    world = World(tmp_path, {"main": Kind(max_idle=50)})
    world.needs, world.cluster.faults = {SMALL: 1}, ["dropped"] * 99
    world.cycles(2)
    assert world.problems() == {}
    decisions = world.cycles(10)
    assert f"the job {world.cluster.launches[0].tag} of main" in world.problems()["not_in_queue"]
    assert decisions[0].limit == "the latest glideins of this kind do not show in the queue"
    supply = world.factory.supply()
    assert (world.cluster.submitted, supply.offers[0].room, supply.cohorts[0].waiting) == (2, 0, ())
    world.cycles(60)
    assert {each.cause for each in world.failures} == {
        "a glidein was submitted, but never showed in the queue"
    }
    assert world.cluster.submitted < 10


@pytest.mark.parametrize(
    ("sign", "cause"),
    [
        ("record", "was cancelled from outside, and never started"),
        (None, "with no sign of a start: it was cancelled from outside, or"),
        ("record of a start", "died early"),
        ("log", "died early"),
    ],
)
def test_waiting_glideins_that_leave_the_queue(world, tmp_path, sign, cause):
    world.cycles(2)
    gone = world.cluster.jobs.pop()
    if sign == "log":
        (tmp_path / "glidein-logs" / f"{gone.label}.1.log").write_text("glideway-began job=1\n")
    elif sign:
        gone.state, gone.ended_at = State.ENDED, world.cluster.now + 9
        gone.started_at = world.cluster.now * (sign != "record")
        world.cluster.jobs.append(gone)
    world.cycle()
    assert [cause in each.cause for each in world.failures] == [True]


@pytest.mark.parametrize("lines", [30, 2000])
def test_the_tail_ends_at_our_line(world, tmp_path, lines):
    world.cycle()
    world.cluster.start()
    world.cluster.end(1, "unhealthy", says="glideway: cvmfs is not mounted")
    (log,) = (tmp_path / "glidein-logs").iterdir()
    ours = log.read_text()
    log.write_text(ours + "Resource usage summary: CPU time 0.1 sec.\n" * lines)
    world.cycle()
    assert [each.log_tail for each in world.failures] == [ours]


def test_a_dry_run_deletes_no_expired_log(world, tmp_path):
    old = tmp_path / "glidein-logs" / "ended" / f"{new_tag('cedar', 'main')}.1.log"
    old.parent.mkdir(parents=True)
    old.touch()
    os.utime(old, (0, time.time() - 9 * 86400))
    for dry_run in True, False:
        world.factory.observe(world.cluster.read(None), dry_run=dry_run)
        assert old.exists() == dry_run


def test_a_site_with_a_demand_file_takes_no_share(tmp_path):
    cluster, cycle = fed_by_file(tmp_path / "file", 0)
    other = World(tmp_path / "other", {"main": Kind()}).factory.supply()
    supplies = {"a": report_of(cycle, cluster).supply, "b": other}
    grants = allocate(Demand(0, [Need(SMALL, 10)]), supplies).grants
    assert (grants["a"], [each.start for each in grants["b"]]) == ([], [10])


@pytest.mark.parametrize(
    ("pilot", "full"),
    [
        ({"cpus": 1}, {"single"}),
        ({"cpus": 2}, {"half"}),
        ({"cpus": 2, "gpus": 1}, {"gpu"}),
        ({"cpus": 3}, {"single", "half"}),
        ({"cpus": 1, "partitions": ["long"]}, {"single"}),
    ],
)
def test_old_pilots_count_against_the_kinds_that_they_belong_to(tmp_path, pilot, full):
    kinds = {
        "single": Kind(queue="", cpus=1, memory=3800),
        "half": Kind(queue="", cpus=2, memory=7600),
        "gpu": Kind(queue="", cpus=2, memory=7600, gpus=1, gpu_only=True),
        "big": Kind(min_cpus=16, max_cpus=32),
    }
    world = World(tmp_path, kinds, other_pilots=["glidein*"])
    world.cluster.jobs = [job(own=True, label="glidein", count=400, **pilot)]
    world.cycle()
    assert {each.kind for each in world.factory.supply().offers if not each.room} == full


def test_cedars_one_core_pilots_leave_room_for_gpu_glideins(tmp_path):
    migrated = glideway("migrate", shared_data("pyglidein-configs/cedar.config")).stdout
    (tmp_path / "site.toml").write_text(migrated)
    cedar = load(ClientSettings, tmp_path / "site.toml").glideins
    world = World(tmp_path, cedar.partitions, other_pilots=cedar.other_pilots)
    world.cluster.jobs = [job(own=True, label="glidein", count=400, memory_mb=3800)]
    world.needs = {Shape(1, 3000, gpus=1): 500}
    assert {each.kind: each.start for each in world.cycle() if each.start} == {"singleGPU": 100}
    assert world.factory.supply().offers[0].room == 100


def test_auto_never_moves_glideins_to_another_scheduler(tmp_path, monkeypatch):
    def install(*names):
        for name in schedulers.SCHEDULERS.built_in:
            found = name in (*names, "local")
            monkeypatch.setattr(schedulers.SCHEDULERS.load(name), "installed", lambda f=found: f)

    install("slurm", "htcondor")
    world = World(tmp_path)
    world.cycle()
    install("htcondor")
    with pytest.raises(ConfigError, match="went to slurm, but this time only htcondor"):
        world.restart()
    install()
    with pytest.raises(ConfigError, match="glideins would run on this machine"):
        schedulers.create(world.cluster.settings, world.cluster.runner)
    world.restart(scheduler="htcondor")
    assert world.factory.ledger.scheduler == "htcondor"


def stop_all(world):
    with stop.reaching_all(world.cluster):
        return stop.remove_all(world.cluster).removed


@pytest.mark.parametrize("cycles", [1, 2])
def test_stop_fails_if_the_queue_hides_the_ledgers_glideins(world, cycles):
    world.cycles(cycles)
    hidden, world.cluster.jobs = world.cluster.jobs, []
    with pytest.raises(StateError, match=r"the ledger has 5 glideins that the queue .* not show"):
        stop_all(world)
    world.cluster.jobs = hidden
    assert [stop_all(world), stop_all(world)] == [5, 0]


@pytest.mark.parametrize("how", ["log", "record", "cancelled"])
def test_stop_knows_of_glideins_that_ended_since_the_last_cycle(world, how):
    world.cycle()
    if how == "cancelled":
        world.needs = {Shape(99): 1}
        world.cycle()
    world.cluster.start()
    if how == "log":
        world.cluster.end(outcome="worked")
    for each in world.cluster.jobs:
        each.state = State.ENDED
    assert stop_all(world) == 0
