"""The problem of jobs that the end of a glidein's time kills again and again."""

import pytest

from glideway.client.glideins import stop
from glideway.client.glideins.activity.outlasting import JOBS_KEPT
from tests.client.glideins.world import SMALL, World

WALLTIME = 20 * 3600
LONG, SHORT = WALLTIME - 200, 600


@pytest.fixture
def world(tmp_path):
    world = World(tmp_path)
    world.needs = {SMALL: 50}
    world.cycle()
    return world


def kill(world, *jobs):
    """Ends a glidein that did good work and killed `jobs`. Returns the problem's message."""
    world.cluster.start(1)
    world.cycle()
    world.cycle(wait=WALLTIME - 100)
    words = [f"job,{job}.0.99,{ran},{starts},{stated}" for job, ran, starts, stated in jobs]
    says = f"glideway-jobs all joined=5 completed,5,70000,500000,90,alice, {' '.join(words)} end"
    world.cluster.end(1, "worked", says=says)
    world.cycle()
    return world.problems().get("outlasted")


def test_the_last_jobs_of_busy_glideins_are_no_problem(world):
    for job in range(5):
        assert not kill(world, (job, LONG, 1, 0), (job + 10, SHORT, 7, 0), (job + 11, SHORT, 8, 0))


@pytest.mark.parametrize(
    ("kills", "remedy"),
    [
        ([(7, LONG, 0, 0), (7, LONG, 1, 0)], "Raise `walltime`"),
        ([(7, LONG, 2, 0)], "Raise `walltime`"),  # it has been at other sites
        ([(7, SHORT, starts, 0) for starts in range(3)], "set or lower `accept_jobs_for`"),
        ([(7, LONG, 0, 1), (7, LONG, 1, 1)], "longer than its `+MaxRuntime`"),
    ],
)
def test_a_job_that_is_killed_again_is_a_problem_with_its_remedy(world, kills, remedy):
    for job in kills[:-1]:
        assert not kill(world, job)
        world.restart()
    message = kill(world, kills[-1])
    assert "job 7.0 again and again" in message and remedy in message and "alice" not in message


def test_the_problem_survives_a_restart_pauses_nothing_and_clears_by_itself(world):
    message, submitted = kill(world, (7, LONG, 2, 0)), world.cluster.submitted
    world.restart()
    assert kill(world) == message and world.cluster.submitted > submitted
    world.cycle(wait=WALLTIME + 3600)
    assert not world.problems()
    world.cycle(wait=3 * 86400)
    assert not world.factory.ledger.kills


def test_resume_clears_it(world):
    assert kill(world, (7, LONG, 2, 0))
    stop.set_resumed(world.cluster.settings.state_dir, True)
    world.cycle()
    assert not world.problems()


def test_a_crowd_of_other_kills_does_not_hide_it(world):
    kill(world, (7, LONG, 0, 0))
    for first in (1000, 2000, 3000):
        kill(world, *((job, SHORT, 0, 0) for job in range(first, first + 200)))
    assert len(world.factory.ledger.kills["main"]) == JOBS_KEPT
    assert kill(world, (7, LONG, 1, 0))
