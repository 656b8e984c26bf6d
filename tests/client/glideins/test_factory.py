"""Faults that other pilot systems have had, and the rules that keep us from them."""

import shutil
from dataclasses import replace

import pytest

from glideway.client.glidein_settings import Kind
from glideway.client.glideins import ledger, stop
from glideway.client.snapshot import State
from glideway.common.allocation.sizing import size_for
from glideway.common.errors import StateError
from glideway.common.messages.glideins import Allocation, Grant, Shape
from tests.builders import job
from tests.client.glideins.world import SMALL, World


@pytest.fixture
def world(tmp_path):
    world = World(tmp_path)
    world.needs = {SMALL: 100}
    return world


def summary(decisions):
    return [(decision.start, decision.cancel, decision.limit) for decision in decisions]


@pytest.mark.parametrize("change", ["restart", "lost ledger", "new name"])
def test_pilots_in_the_queue_count_whatever_the_client_forgot(world, tmp_path, change):
    assert summary(world.cycle()) == [(5, 0, "max_idle")]
    if change == "lost ledger":
        (tmp_path / ledger.FILE_NAME).unlink()
    world.restart(site="renamed" if change == "new name" else "cedar")
    world.cycles(3)
    assert (world.cluster.submitted, len(world.cluster.jobs)) == (5, 5)


@pytest.mark.parametrize("fault", ["timeout after", "late", "crash after"])
def test_a_submission_of_unknown_fate_is_not_repeated(world, fault):
    world.needs, world.cluster.faults = {SMALL: 1}, [fault]
    world.cycles(30)
    assert (world.cluster.submitted, len(world.cluster.jobs)) == (1, 1)


@pytest.mark.parametrize("fault", ["timeout before", "crash before"])
def test_a_submission_that_was_lost_is_repeated_in_the_end(world, fault):
    world.needs, world.cluster.faults = {SMALL: 1}, [fault]
    world.cycles(10)
    assert world.cluster.submitted == 0
    world.cycles(10)
    assert world.cluster.submitted == 1


def test_a_struggling_scheduler_gets_no_more_submissions_in_that_cycle(tmp_path):
    world = World(tmp_path, {"main": Kind(arrays=False)})
    world.needs, world.cluster.faults = {SMALL: 100}, [None, "timeout after"]
    (decision,) = world.cycle()
    assert (world.cluster.submitted, decision.start) == (2, 2)
    assert "did not confirm a submission" in decision.limit


def test_a_refusal_pauses_that_shape_and_is_reported(world):
    world.cluster.faults = ["rejected"]
    assert summary(world.cycle()) == [(0, 0, "the scheduler refused: invalid account")]
    assert summary(world.cycle())[0][2].startswith("back-off, paused: the scheduler refused")
    assert "invalid account" in world.failures[0].cause


def test_a_refused_retry_names_the_refusal_and_not_the_back_off(world):
    world.cluster.faults = ["rejected", "rejected"]
    decisions = [world.cycle()[0] for _ in range(8)]
    refused = [each.limit.startswith("the scheduler refused") for each in decisions]
    assert refused.count(True) == 2
    assert [not each.backing_off for each in decisions] == refused


def test_surplus_is_cancelled_only_while_pending_and_is_no_failure(world):
    stranger = job(label="glideway.not.ours", own=True)
    world.cycle()
    world.cluster.jobs.append(stranger)
    world.needs, world.cluster.before_cancel = {}, lambda: world.cluster.start(1)
    assert summary(world.cycle()) == [(0, 5, "demand")]
    world.cycle()
    assert [each.state for each in world.cluster.jobs] == ["running", "idle"]
    assert (stranger in world.cluster.jobs, world.failures) == (True, [])


@pytest.mark.parametrize("outcome", [None, "unknown", "unhealthy", "unjoined", "unclaimed"])
def test_failing_glideins_back_off_and_a_good_retry_resumes(world, outcome):
    for _ in range(20):
        decisions = world.cycle()
        world.cluster.start()
        world.cycle() if outcome == "unclaimed" else world.cluster.wait(3)
        world.cluster.end(outcome=outcome, code=1, says="no such file")
    assert 5 <= world.cluster.submitted <= 15
    assert decisions[0].limit.startswith("back-off")
    assert decisions[0].backing_off
    assert ("no such file" in world.failures[0].log_tail) == bool(outcome)

    before = world.cluster.submitted
    while not world.cycle()[0].start:
        pass
    world.cluster.start()
    world.cycles(3)
    assert world.cluster.submitted == before + 1
    world.cycles(50)
    assert len(world.cluster.having("idle")) == 5


def test_a_claimed_retry_resumes_at_once(world):
    world.cluster.faults = ["rejected"]
    world.cycles(7)
    world.cluster.start()
    world.claimed = [world.cluster.jobs[0].label]
    world.cycles(2)
    assert len(world.cluster.having("idle")) == 5


def test_one_bad_shape_stops_no_other(tmp_path):
    world = World(tmp_path, {"main": Kind(max_per_cycle=5)})
    world.needs, world.cluster.faults = {Shape(4, 8192): 2, SMALL: 3}, ["rejected"]
    world.cycles(2)
    assert [each.cpus for each in world.cluster.jobs] == [1, 1, 1]


def test_reaching_the_walltime_is_a_normal_end(tmp_path):
    world = World(tmp_path, {"main": Kind(max_total=10, walltime=3600)})
    world.needs = {SMALL: 100}
    world.cycle()
    world.cluster.start()
    world.cycles(60)
    world.cluster.end()
    assert (world.cycle()[0].start, world.failures) == (10, [])


def test_glideins_whose_jobs_went_elsewhere_did_not_fail(world):
    world.cycle()
    world.cluster.start()
    world.needs = {}
    world.cycles(20)
    world.cluster.end(outcome="unclaimed")
    world.needs = {SMALL: 100}
    assert (world.cycle()[0].start, world.failures) == (5, [])


def test_useful_time_is_counted(world):
    world.cycle()
    world.cluster.start()
    world.cluster.wait(1000)
    world.cluster.end(outcome="worked", busy=800)
    world.cycle()
    assert (world.factory.ledger.busy_seconds, world.factory.ledger.spent_seconds) == (4000, 5000)


def test_stuck_glideins_count_against_the_caps_until_they_are_cleaned_up(tmp_path):
    world = World(tmp_path, {"main": Kind(max_total=3, walltime=600)})
    world.needs = {SMALL: 100}
    world.cycle()
    world.cluster.start(1)
    for each in world.cluster.having("idle"):
        each.state = State.HELD
    first = list(world.cluster.jobs)
    world.cycles(25)
    assert world.cluster.jobs == first
    assert world.factory.supply().cohorts[0].waiting == ()
    world.cycles(20)
    assert not {each.id for each in first} & {each.id for each in world.cluster.jobs}
    assert "stuck" in world.failures[0].cause


def test_pyglideins_pilots_count_and_are_never_touched(tmp_path):
    world = World(tmp_path, other_pilots=["glidein*"])
    old = [job(own=True, label="glidein", count=3), job(label="glidein"), job(own=True, label="x")]
    world.cluster.jobs, world.needs = list(old), {SMALL: 100}
    assert summary(world.cycle()) == [(2, 0, "max_idle")]
    world.needs = {}
    world.cycle()
    assert world.cluster.jobs == old


@pytest.mark.parametrize(
    ("caps", "expected"),
    [
        ({"max_total": 3}, (3, 0, "the site's max_total")),
        ({"max_idle": 2}, (2, 0, "the site's max_idle")),
        ({"max_total_cpus": 9}, (2, 0, "max_total_cpus")),
        ({"max_total_gpus": 3}, (1, 0, "max_total_gpus")),
        ({}, (7, 0, "demand")),
    ],
)
def test_each_decision_names_its_limit(tmp_path, caps, expected):
    world = World(tmp_path, {"main": Kind(max_gpus=2)}, **caps)
    world.needs = {Shape(4, 1024, gpus=2): 7}
    assert summary(world.cycle()) == [expected]


def test_a_lowered_cap_withdraws_waiting_glideins(world):
    world.cycle()
    glideins = replace(world.cluster.settings.glideins, partitions={"main": Kind(max_idle=2)})
    world.restart(glideins=glideins)
    assert summary(world.cycle()) == [(0, 3, "max_idle")]


def granting(*grants, serial=None):
    return lambda supply: Allocation(
        ledger=supply.ledger,
        serial=supply.serial if serial is None else serial,
        valid_for=60,
        grants=list(grants),
    )


def test_the_sites_limits_win_over_the_server(world):
    fits = size_for(Kind().sizing, SMALL)
    too_big = [Shape(999, 1024, 1024, 0, fits.walltime), Shape(1, 1024, 1024, 0, 10**7)]
    grants = [Grant("main", shape, 10**6, 10**6) for shape in (*too_big, fits)]
    decisions = world.cycle(granting(*grants, Grant("other", fits, 5, 5)))
    wrong_size = "the kind's settings do not allow a glidein of this size"
    assert sorted(summary(decisions)) == [(0, 0, wrong_size)] * 2 + [(5, 0, "max_idle")]


def test_an_allocation_is_used_once(world):
    replayed = granting(Grant("main", size_for(Kind().sizing, SMALL), 1, 9), serial=0)
    world.cycle(replayed)
    world.restart()
    world.cycle(replayed)
    assert world.cluster.submitted == 1


def test_priorities_decide_who_gets_the_room(tmp_path):
    world = World(tmp_path, {"main": Kind(max_idle=1, priorities=["-cpus"])})
    shapes = [size_for(Kind().sizing, Shape(cpus, 1024)) for cpus in (4, 2, 8)]
    world.cycle(granting(*(Grant("main", shape, 1, 1) for shape in shapes)))
    assert [each.cpus for each in world.cluster.jobs] == [2]


def test_a_stopped_site_removes_even_what_it_was_just_submitting(world, tmp_path):
    world.cluster.after_change = lambda: world.cluster.jobs and stop.set_stopped(tmp_path, True)
    world.cycle()
    assert summary(world.cycle()) == [(0, 0, stop.STOPPED)]
    assert (world.cluster.submitted, world.cluster.jobs, world.failures) == (5, [], [])


def test_a_missing_file_stops_submission_with_its_name(world, tmp_path):
    (tmp_path / "start.sh").unlink()
    assert "start.sh" in world.cycle()[0].limit
    assert world.cluster.submitted == 0


@pytest.mark.parametrize("demand", [2, 2000])
def test_a_cycle_makes_few_calls_however_many_glideins(tmp_path, demand):
    world = World(tmp_path, {"main": Kind(max_total=2000, max_idle=2000, max_per_cycle=2000)})
    for needs in ({SMALL: demand}, {}):
        world.needs, world.cluster.calls = needs, 0
        world.cycle()
        assert world.cluster.calls == 2


@pytest.mark.parametrize(("text", "cause"), [("{", "damaged"), ('{"format": 3}', "upgrade")])
def test_a_ledger_that_cannot_be_read_is_reported_and_kept(tmp_path, text, cause):
    (tmp_path / ledger.FILE_NAME).write_text(text)
    with pytest.raises(StateError, match=cause):
        World(tmp_path)
    assert (tmp_path / ledger.FILE_NAME).read_text() == text


def test_meeting_a_quota_cancels_nothing(tmp_path):
    world = World(tmp_path, {"main": Kind(max_idle=50, max_per_cycle=5)})
    world.needs, world.cluster.faults = {SMALL: 100}, [None] + ["rejected"] * 20
    world.cycles(20)
    assert (len(world.cluster.jobs), len(world.cluster.faults)) == (5, 16)


def test_a_glidein_that_cannot_be_cancelled_holds_up_no_other(tmp_path):
    world = World(tmp_path)
    world.needs = {Shape(4, 8192): 2}
    world.cycle()
    world.needs, world.cluster.faults = {Shape(8, 8192): 1}, ["timeout before"]
    world.cycle()
    assert [each.cpus for each in world.cluster.jobs] == [4, 4, 8]


@pytest.mark.parametrize("state", [State.HELD, State.UNKNOWN])
def test_a_kind_stops_once_a_new_glidein_is_held_too(world, state):
    world.needs = {SMALL: 1}
    for _ in range(25):
        decisions = world.cycle()
        for each in world.cluster.jobs:
            each.state = state
    assert world.cluster.submitted == 2
    assert decisions[0].limit == "the latest glideins of this kind are on hold"
    world.cycles(20)
    assert [each.state for each in world.cluster.jobs] == ["idle"]


@pytest.mark.parametrize("arrays", [True, False])
def test_one_held_glidein_never_stops_its_kind(tmp_path, arrays):
    world = World(tmp_path, {"main": Kind(max_idle=5, arrays=arrays)})
    world.needs = {SMALL: 1}
    world.cycle()
    world.cluster.jobs[0].state, world.needs = State.HELD, {SMALL: 100}
    assert summary(world.cycle()) == [(4, 0, "max_idle")]
    waiting = world.cluster.having("idle")
    world.cycles(35)
    assert (world.cluster.jobs[:4], len(world.cluster.having("idle"))) == (waiting, 5)
    assert (["stuck" in each.cause for each in world.failures], world.problems()) == ([True], {})


def test_a_node_that_eats_glideins_pauses_them_though_a_few_work(world):
    for _ in range(20):
        world.cycle()
        world.cluster.start()
        world.cluster.end(1, outcome="worked")
        world.cluster.end(outcome="unhealthy")
    assert world.cluster.submitted <= 25


def test_stop_and_resume_between_two_cycles_is_no_failure(world):
    world.cycle()
    assert stop.remove_all(world.cluster) == (5, [], False)
    assert (world.cycle()[0].start, world.failures) == (5, [])


def test_a_copied_state_folder_is_another_client(tmp_path):
    original = World(tmp_path / "a")
    original.cycle()
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    ids = [World(tmp_path / name).factory.ledger.id for name in "ab"]
    assert ids[0] == original.factory.ledger.id != ids[1]
