"""What a site tells the server of its kinds, and of the glideins that ended."""

import msgspec
import pytest

from glideway.client.glidein_settings import Kind
from glideway.client.glideins.worker.profile import profile
from glideway.common.allocation.wording import describe_failure
from glideway.common.errors import ConfigError
from glideway.common.messages.calls import MAX_MESSAGE_BYTES
from glideway.common.messages.glideins import MAX_KINDS, Supply
from tests.client.glideins.world import SMALL, World


@pytest.fixture
def world(tmp_path):
    """A site with five running glideins of one submission."""
    world = World(tmp_path, {"main": Kind(max_total=5)})
    world.needs = {SMALL: 100}
    world.cycle()
    world.cluster.start()
    world.cycle()
    world.needs = {}
    (tmp_path / "glidein-logs").mkdir(exist_ok=True)
    return world


def test_an_offer_has_its_worker_and_its_tightest_cap(world):
    (offer,) = world.factory.supply().offers
    assert offer.worker == profile(world.cluster.settings.glideins, "cedar", "main")
    assert (offer.room, offer.cap) == (0, "max_total")


def test_ended_glideins_are_told_for_twenty_minutes_across_restarts(world):
    tag = world.cluster.jobs[0].label
    assert world.factory.supply().ended == {}
    for count, left in (2, 3), (3, 0):
        world.cluster.end(count)
        world.cycle()
        world.restart()
        assert world.factory.supply().ended == {tag: left}
    world.cycles(19)
    assert (world.factory.ledger.entries, world.factory.supply().ended) == ({}, {tag: 0})
    world.cycle()
    assert world.factory.supply().ended == {}


def test_cancelled_glideins_have_no_ad_to_tell_of(tmp_path):
    world = World(tmp_path)
    for needs in {SMALL: 3}, {}, {}:
        world.needs = needs
        world.cycle()
    assert (world.cluster.submitted, world.factory.supply().ended) == (3, {})


def test_the_most_kinds_fit_in_a_message_or_are_refused(tmp_path):
    def kinds(size):
        attributes = {f"A{n}": "x" * size for n in range(20)}
        return {f"k{n}": Kind(attributes=attributes) for n in range(MAX_KINDS)}

    encoded = msgspec.json.encode(World(tmp_path, kinds(50)).factory.supply())
    assert len(msgspec.json.decode(encoded, type=Supply).offers) == MAX_KINDS
    assert len(encoded) < MAX_MESSAGE_BYTES / 3
    with pytest.raises(ConfigError, match="shorten them, or use fewer kinds"):
        World(tmp_path, kinds(900))


@pytest.mark.parametrize(
    ("node", "shown"),
    [("n7.example.org", "n7.example.org"), ("<b>", ""), ("n\x1b[2J", ""), ("n" * 200, "")],
)
def test_a_failure_names_the_queues_job_and_a_plain_node(world, node, shown):
    job = world.cluster.jobs[0].id
    world.cluster.end(1, "unhealthy", node=node)
    world.cycle()
    (failure,) = world.failures
    assert (failure.node, failure.job) == (shown, job)
    assert describe_failure(failure).endswith(f"job {job}" + (shown and f" on node {shown}"))


def test_a_killed_glidein_is_told_from_its_running_siblings(world, tmp_path):
    for each in world.cluster.jobs:
        log = tmp_path / "glidein-logs" / f"{each.label}.{each.id}.log"
        log.write_text(f"banner\nglideway-began node=n{each.id} job={each.id}\n" + "noise\n" * 5000)
    killed = world.cluster.jobs.pop(3).id
    world.cycle()
    assert [(each.node, each.job) for each in world.failures] == [(f"n{killed}", killed)]


def test_glideins_without_logs_are_named_by_the_queue(world):
    ids = [each.id for each in world.cluster.jobs[:2]]
    world.cluster.end(2)
    world.cycle()
    (failure,) = world.failures
    assert (failure.count, failure.node, failure.job in ids) == (2, "", True)
