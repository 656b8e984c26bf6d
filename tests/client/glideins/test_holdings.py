"""The caps bound what glideins hold, and not only what they ask for."""

import math
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from glideway.client.glidein_settings import Kind
from glideway.client.glideins import stop
from glideway.client.snapshot import Limits
from glideway.common.messages.glideins import Shape
from tests.builders import node
from tests.client.glideins.world import SMALL, World


def site(folder, limits=None, nodes=(), **caps):
    world = World(folder, {"main": Kind(max_gpus=2)}, **caps)
    world.cluster.facts = {"limits": {"main": limits or Limits()}, "nodes": list(nodes)}
    world.needs = {SMALL: 20}
    return world


def start(world, count=None, **given):
    for each in world.cluster.having("idle")[:count]:
        for name, amount in given.items():
            setattr(each, name, amount)
    world.cluster.start(count)


@pytest.mark.parametrize(
    ("limits", "caps", "count"),
    [
        (Limits(cpu_step=2), {"max_total_cpus": 4}, 2),
        (Limits(memory_per_cpu_mb=512), {"max_total_cpus": 6}, 2),  # the margin takes a third CPU
        (Limits(cpu_step=2, cpu_factor=2, memory_per_cpu_mb=512), {"max_total_cpus": 12}, 2),
        (Limits(whole_nodes=True), {"max_total_cpus": 40}, 2),
        (Limits(whole_nodes=True), {"max_total_cpus": 15}, 0),
        (Limits(whole_nodes=True), {"max_total_gpus": 5}, 1),
    ],
)
def test_the_limits_foretell_what_a_glidein_holds(tmp_path, limits, caps, count):
    world = site(tmp_path, limits, [node((16, 32000, 4))], **caps)
    for _ in range(3):  # waiting and running, though this queue shows only what they asked for
        assert (world.cycle()[0].limit, world.cluster.submitted) == (*caps, count)
        world.cluster.start(1)
    assert world.factory.supply().offers[0].room == 0  # so the site takes no share


@pytest.mark.parametrize("kind", [Kind(check_limits=False), Kind(queue="")])
def test_whole_nodes_count_also_where_the_partition_is_in_doubt(tmp_path, kind):
    world = World(tmp_path, {"main": kind}, max_total_cpus=40)
    limits = dict.fromkeys(["main", ""], Limits(whole_nodes=True))
    world.cluster.facts = {"limits": limits, "nodes": [node((16, 32000, 0))]}
    world.needs = {SMALL: 20}
    assert world.cycle()[0].start == 2


def test_a_glidein_on_a_small_node_leaves_room_for_more(tmp_path):
    nodes = [node((16, 32000, 0)), node((4, 32000, 0))]
    world = site(tmp_path, Limits(whole_nodes=True), nodes, max_total_cpus=20)
    for cpus, submitted in (4, 1), (16, 2), (0, 2):
        world.cycle()
        assert world.cluster.submitted == submitted
        start(world, cpus=cpus)


def test_a_surprise_cancels_the_excess_and_is_remembered(tmp_path):
    world = site(tmp_path, max_total_cpus=8)
    world.cycle()
    start(world, 1, cpus=4)
    assert [(each.cancel, each.limit) for each in world.cycle()] == [(6, "max_total_cpus")]
    start(world, cpus=4)
    world.cycles(20)
    world.cluster.end(outcome="worked")
    world.needs = {Shape(3, 2048): 20}
    stop.resume(tmp_path)
    world.restart()
    assert sum(each.start for each in world.cycle()) == 2


def test_a_size_that_got_what_it_asked_for_is_trusted_again(tmp_path):
    world = site(tmp_path, max_total_cpus=8)
    world.needs = {Shape(1, 8192): 1}
    world.cycle()
    start(world, cpus=4)
    world.needs = {SMALL: 20}
    assert sum(each.start for each in world.cycle()) == 1
    start(world)
    assert sum(each.start for each in world.cycle()) == 3


def test_resume_forgets_an_amount_that_no_glidein_could_correct(tmp_path):
    world = site(tmp_path, max_total_cpus=8)
    world.cycle()
    start(world, 1, cpus=16)
    world.cycles(10)
    world.cluster.end(outcome="worked")
    assert world.cycles(2)[0].start == 0
    stop.resume(tmp_path)
    assert world.cycle()[0].start == 8


@settings(max_examples=60)
@given(
    limits=st.builds(
        Limits,
        cpu_step=st.sampled_from([1, 2, 4]),
        memory_per_cpu_mb=st.sampled_from([0, 1000, 3000]),
        whole_nodes=st.booleans(),
    ),
    cap=st.integers(1, 60),
    steps=st.lists(
        st.tuples(
            st.lists(st.builds(Shape, st.integers(1, 7), st.integers(1, 7000)), max_size=3),
            st.integers(0, 4),
            st.sampled_from([8, 16]),
        ),
        max_size=8,
    ),
)
def test_running_glideins_never_hold_more_than_the_cap(limits, cap, steps):
    with tempfile.TemporaryDirectory() as folder:
        nodes = [node((8, 64000, 0)), node((16, 64000, 0))]
        world = site(Path(folder), limits, nodes, max_total_cpus=cap)
        for shapes, starts, node_cpus in steps:
            world.needs = dict.fromkeys(shapes, 9)
            world.cycle()
            for each in world.cluster.having("idle")[:starts]:
                by_memory = math.ceil(each.memory_mb / (limits.memory_per_cpu_mb or math.inf))
                cpus = max(each.cpus, by_memory)
                each.cpus = node_cpus if limits.whole_nodes else cpus + -cpus % limits.cpu_step
            world.cluster.start(starts)
            assert sum(each.cpus for each in world.cluster.having("running")) <= cap
