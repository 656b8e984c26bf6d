"""Whatever goes wrong, glideins are charged at least what they held, and each has one record."""

import random

import pytest

from glideway.client.glideins import stop
from glideway.common.errors import SchedulerError
from tests.client.glideins.metered import no_fsync  # noqa: F401
from tests.client.glideins.truth import TrueWorld
from tests.client.glideins.world import SMALL

FAULTS = "rejected", "late", "timeout before", "timeout after", "crash before", "crash after"
LOGS = None, "killed", "glideway-ending outcome=worked code=0 seconds=1 busy=1"
SCHEDULERS = {  # how long each lists ended jobs, and by how much its history lags
    "lists for ever": (1e9, None),
    "has a history": (0, 0),
    "has a slow history": (100, 400),
    "lists for a while": (300, None),
    "forgets at once": (0, None),
}


def live(world, rng):
    """Lets some time pass, in which the client does not read the queue."""
    cluster = world.cluster
    for _ in range(rng.choice([1, 1, 2, 4])):
        cluster.wait(rng.choice([15, 15, 30, 30, 30, 200, 200, 5000, 90_000]))
        cluster.start(rng.randrange(3))
        for job in cluster.having("running"):
            if rng.random() < 0.2 and job.started_at < cluster.now:
                cluster.finish(job, log=rng.choice(LOGS))
        if rng.random() < 0.1 and (waiting := cluster.having("idle")):
            cluster.finish(waiting[0], "cancelled")


def step(world, rng):
    cluster, folder = world.cluster, world.cluster.settings.state_dir
    if cluster.late:  # it must arrive while the client still expects it
        cluster.wait(600)
    live(world, rng)
    world.needs = {SMALL: rng.choice([0, 3, 20])}
    cluster.faults, chance = [], rng.random()
    if chance < 0.1:  # a crash after logs were moved, and before the ledger was saved
        world.factory.observe(cluster.read(None))
        world.restart()
    elif chance < 0.15:
        stop.remove_all(cluster)
        live(world, rng)
    elif chance < 0.2:
        stop.retire_all(cluster)
        live(world, rng)
    stop.resume(folder)
    cluster.faults = [rng.choice(FAULTS)] if rng.random() < 0.25 else []
    cluster.history_fault = SchedulerError("no answer") if rng.random() < 0.1 else None
    world.cycle(wait=15)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("seed", range(4))
def test_charges_cover_the_truth(tmp_path, scheduler, seed):
    rng, (keeps, lag) = random.Random(seed), SCHEDULERS[scheduler]
    world = TrueWorld(tmp_path, keeps, lag, arrays=seed % 2 == 0)
    cluster = world.cluster
    for _ in range(40):
        step(world, rng)
        assert world.charged() >= cluster.ran(world.saved().time) - 1e-3
    world.needs, cluster.faults, cluster.history_fault = {}, [], None
    for _ in range(8):
        world.cycle(wait=2000)
    assert world.saved().bills == {} and cluster.submitted > 10
    world.check_records_add_up()
    records = list(world.records.values())
    named = [record.job for record in records if record.job]
    assert len(named) == len(set(named)) and all(record.ended for record in records)
    never_queued = [record for record in records if record.outcome == "lost" and not record.job]
    assert len(records) - len(never_queued) <= len(cluster.past) <= len(records)
    if lag is not None or keeps > 1e6:
        told = {(r.job, r.started, r.ended) for r in records if r.started and not r.estimate}
        assert told == {(j.id, j.started_at, j.ended_at) for j in cluster.past if j.started_at}
        assert all(record in never_queued for record in records if record.estimate)
    if lag is not None:
        assert world.charged() == pytest.approx(cluster.ran(cluster.now))
