"""The problems that a site reports, `resume`, and which unclaimed glideins are failures."""

import base64
import json
import time

import pytest
from msgspec.structs import replace

from glideway.client.glidein_settings import Kind
from glideway.client.glideins import stop
from glideway.client.snapshot import State
from glideway.common.allocation.sizing import size_for
from glideway.common.messages.glideins import Allocation, Counted, Grant
from glideway.common.text import format_time
from tests.client.glideins.world import SMALL, World

HOUR, DAY = 3600, 86400
SHAPE = size_for(Kind().sizing, SMALL)


@pytest.fixture
def world(tmp_path):
    world = World(tmp_path)
    world.needs = {SMALL: 100}
    return world


def codes(world):
    return [(each.code, each.kind) for each in world.factory.problems()]


def fail(world, outcome):
    world.cycle()
    world.cluster.start()
    world.cycle()
    world.cluster.end(outcome=outcome)
    return world.cycle()


def test_a_cap_is_no_problem(world):
    assert (world.cycles(2)[0].limit, codes(world)) == ("max_idle", [])


def test_every_blocker_is_named(tmp_path):
    world = World(tmp_path, pool_token_file=tmp_path / "pool.token")
    (tmp_path / "start.sh").unlink()
    stop.set_stopped(tmp_path, True)
    world.factory.check()
    assert codes(world) == [("stopped", None), ("pool_token", None), ("missing_file", None)]


def test_a_back_off_names_its_cause_its_end_and_the_command(world):
    (decision,) = fail(world, "unjoined")
    (problem,) = world.factory.problems()
    assert (problem.code, problem.kind) == ("back_off", "main")
    assert (
        f"until {format_time(world.cluster.now + 300)}, because a glidein never" in problem.message
    )
    assert "`glideway resume`" in problem.message
    assert "`glideway resume`" in decision.limit


def test_held_glideins_are_a_problem_until_released(world):
    world.cycle()
    for state, expected in (State.HELD, [("on_hold", "main")]), (State.IDLE, []):
        world.cluster.jobs[0].state = state
        world.cycle()
        assert codes(world) == expected


def test_an_unconfirmed_submission_is_a_problem(world):
    world.cluster.faults = ["timeout after"]
    world.cycle()
    assert codes(world) == [("glidein_error", "main")]
    world.cycle()
    assert codes(world) == []


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("faults", [["rejected"], [None, "rejected"]], ids=["back-off", "quota"])
def test_resume_clears_refusals_once(tmp_path, faults, restart):
    world = World(tmp_path, {"main": Kind(max_idle=50, max_per_cycle=5)})
    world.needs, world.cluster.faults = {SMALL: 100}, list(faults)
    assert (world.cycles(3)[0].start, codes(world)) == (0, [("refused", "main")])
    stop.resume(tmp_path)
    if restart:
        world.restart()
    assert (world.cycle()[0].start, codes(world)) == (5, [])
    world.cluster.faults = ["rejected"]
    world.cycles(2)
    assert codes(world) == [("refused", "main")]


def issue_token(folder, seconds):
    claims = json.dumps({"iss": "pool", "sub": "cedar", "exp": time.time() + seconds})
    body = base64.urlsafe_b64encode(claims.encode()).decode().rstrip("=")
    (folder / "pool.token").write_text(f"eyJ.{body}.x")


@pytest.mark.parametrize(
    ("walltime", "left", "code"),
    [
        (HOUR, 8 * DAY, None),
        (HOUR, 6 * DAY, "pool_token_expires"),
        (10 * DAY, 8 * DAY, "pool_token_expires"),
        (HOUR, -1, "pool_token"),
        (HOUR, 1e30, None),
    ],
)
def test_a_token_that_expires_soon(tmp_path, walltime, left, code):
    issue_token(tmp_path, left)
    kinds = {"main": Kind(walltime=walltime)}
    world = World(tmp_path, kinds, pool_token_file=tmp_path / "pool.token")
    world.needs = {SMALL: 1}
    assert world.cycle()[0].start == (code != "pool_token")
    assert codes(world) == ([(code, None)] if code else [])


@pytest.mark.parametrize("shares_files", [True, False])
def test_a_site_that_renews_short_tokens_is_warned_when_it_stops(
    tmp_path, monkeypatch, shares_files
):
    world = World(tmp_path, pool_token_file=tmp_path / "pool.token")
    world.cluster.shares_files, start, warned = shares_files, time.time(), []
    for hour in range(20):
        monkeypatch.setattr(time, "time", lambda hour=hour: start + hour * HOUR)
        if hour in (0, 4, 8):
            issue_token(tmp_path, 12 * HOUR + 60)
        world.restart()
        world.cycle()
        warned += [hour] * bool(codes(world))
    # A glidein of 20 hours that keeps the token that it was sent with would always outlive it.
    assert warned == ([0, 1, 2, 3, 18, 19] if shares_files else list(range(20)))


def told(start=0, age=0, claimed=(), **counted):
    return lambda supply: Allocation(
        ledger=supply.ledger,
        serial=supply.serial,
        valid_for=60,
        grants=[Grant("main", SHAPE, start, 9, age)],
        claimed=[s.tag for c in supply.cohorts for s in c.starting if claimed],
        counted={"main": Counted(**counted)},
    )


@pytest.mark.parametrize("age_at_first", [0, 5000])
def test_the_servers_probe_is_no_failure_whatever_jobs_come(world, age_at_first):
    for _ in range(4):
        (decision,) = world.cycle(told(1, age_at_first, probe=True))
        assert decision.counted == Counted(probe=True)
        world.cluster.start()
        for _ in range(20):
            world.restart()
            world.cycle(told(age=5000))
        world.cluster.end(outcome="unclaimed")
    world.cycle(told(age=5000))
    assert (world.cluster.submitted, world.failures, world.factory.ledger.health) == (4, [], [])


def test_an_old_job_that_appears_as_glideins_leave_makes_no_failure(world):
    world.cycle(told(3, age=10))
    world.cluster.start()
    for age in [0] * 19 + [5000]:
        world.cycle(told(age=age))
    world.cluster.end(outcome="unclaimed")
    world.cycle(told(age=5000))
    assert world.failures == []


@pytest.mark.parametrize(("outcome", "probes"), [("unclaimed", 1), ("unhealthy", 0)])
def test_new_jobs_do_not_wait_for_a_pause_that_others_jobs_caused(world, outcome, probes):
    world.allocation = told(5, 5000, runnable=50)
    world.cycle()
    world.cluster.start()
    world.cluster.end(outcome=outcome)
    assert world.cycles(2)[0].start == 0
    world.allocation = told(5, 5000, runnable=51)
    assert world.cycle()[0].start == probes


def test_a_retry_that_is_claimed_late_still_ends_the_back_off(world):
    fail(world, "unclaimed")
    world.cycles(6)
    world.cluster.start()
    world.cycles(15)
    assert codes(world) == [("back_off", "main")]
    assert (world.cycle(told(5, 5000, claimed=True))[0].start, codes(world)) == (5, [])


def test_an_allocation_for_another_request_retires_nothing(world):
    world.cycle()
    world.cycle(lambda supply: replace(world.allocation(supply), serial=99, retire=True))
    assert len(world.cluster.jobs) == 5
