"""No glidein is submitted that a limit, the nodes' sizes or maintenance would keep waiting."""

import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glideway.client import doctor
from glideway.client.glidein_settings import Kind
from glideway.client.glideins import stop
from glideway.client.glideins.limits.fitting import fit
from glideway.client.glideins.limits.maintenance import SHORTEST, shortened
from glideway.client.snapshot import Limit, Limits, Outage, State
from glideway.common.allocation.sizing import size_for
from glideway.common.errors import RejectedError, SchedulerError
from glideway.common.messages.glideins import Allocation, Grant, Shape
from glideway.server.matching.kind_ads import learnt_ad
from tests.builders import NOW, node, snapshot
from tests.client.glideins.world import SMALL, World

HOUR = 3600
FIXED = Kind(cpus=8, memory=16000)


def limited(**amounts):
    return {"limits": {"main": Limits(**{k: Limit(n, f"its {k}") for k, n in amounts.items()})}}


def site(folder, kind=None, needs=None, **facts):
    world = World(folder, {"main": kind or Kind()})
    world.needs, world.cluster.facts = needs or {SMALL: 100}, facts
    return world


def down(start, end=NOW + 100 * HOUR, **fields):
    found = node(**fields)
    found.outages = (Outage(start, end),)
    return found


@pytest.mark.parametrize(
    ("kind", "facts", "words"),
    [
        (Kind(), limited(max_walltime=12 * HOUR), "its max_walltime is 12h.*lower `walltime`"),
        (FIXED, limited(max_cpus=4), "its max_cpus allows 4 CPUs, and they need 8; lower `cpus`"),
        (FIXED, limited(max_memory_mb=99), "its max_memory_mb allows 99 MB.*lower `memory`"),
        (FIXED, limited(min_cpus=9), "its min_cpus demands 9 CPUs.*raise `cpus`"),
        (Kind(min_cpus=5), limited(max_cpus=4), "lower `min_cpus`"),
        (Kind(gpu_only=True), limited(max_gpus=0), "its max_gpus allows 0 GPUs"),
        (Kind(), limited(min_gpus=1), "its min_gpus demands 1 GPUs.*raise `max_gpus`"),
        (Kind(), {"limits": {"main": Limits(denied="AllowGroups omits us")}}, "AllowGroups"),
        (Kind(), {"partitions": {"main": False}}, "`main` is closed or disabled"),
        (Kind(), {"partitions": {"x": True}, "lists_all_partitions": True}, "no partition `main`"),
        (Kind(queue=""), {"default_partition": "main", **limited(max_walltime=9)}, "check_limits"),
        (FIXED, {"nodes": [node((4, 64000, 0))]}, "the largest node allows 4 CPUs"),
        (FIXED, {"nodes": [node((4, 64000, 0)), node((16, 8000, 0))]}, "no node .* has 8 CPUs"),
    ],
)
def test_a_kind_that_can_never_start_takes_no_share_and_says_why(tmp_path, kind, facts, words):
    world = site(tmp_path, kind, {SMALL: 9, Shape(6, 1024): 9, Shape(1, 512, gpus=1): 9}, **facts)
    grants = [Grant("main", kind.sizing.largest, 5, 5)]
    world.cycle(lambda s: Allocation(ledger=s.ledger, serial=s.serial, valid_for=9, grants=grants))
    (decision,) = world.cycle()
    assert (world.cluster.submitted, world.factory.supply().offers) == (0, [])
    assert world.problems() == {"never_starts": decision.limit}
    assert re.search(words, decision.limit)
    world.cluster.facts = {}
    assert (sum(each.start for each in world.cycle()) > 0, world.problems()) == (True, {})


@pytest.mark.parametrize(
    "kind",
    [
        Kind(queue="closed,batch"),
        Kind(queue="batch@server"),
        Kind(queue="ba*"),
        Kind(queue="closed|batch"),
        Kind(queue="!closed"),
        Kind(queue=""),
        Kind(submit_arguments=["-p", "batch"]),
        Kind(queue="closed", directives=["#SBATCH --partition=batch"]),
        Kind(queue="closed", check_limits=False),
    ],
)
def test_other_ways_to_name_a_partition(tmp_path, kind):
    partitions = {"closed": False, "batch": True}
    world = site(tmp_path, kind, partitions=partitions, lists_all_partitions=True)
    assert (world.cycle()[0].start, world.problems()) == (10, {})


@pytest.mark.parametrize(
    ("total", "gains_nodes"), [((0, 0, 0), False), ((8, 0, 0), False), ((1, 100, 0), True)]
)
def test_an_unknown_size_is_no_limit(tmp_path, total, gains_nodes):
    world = site(tmp_path, Kind(cpus=8, memory=9000, gpus=1), nodes=[node(total), node((2, 9, 0))])
    world.cluster.gains_nodes = gains_nodes
    assert world.cycle()[0].start == 10


def test_a_walltime_that_the_script_does_not_ask_for_meets_no_limit():
    kind, limits = Kind(size_directives=["-n {cpus}"]), Limits(max_walltime=Limit(HOUR, "its"))
    assert fit("main", kind, "main", limits, snapshot(), 60).offered


def test_memory_that_the_scheduler_does_not_check_stops_no_fixed_kind():
    reading = snapshot(nodes=[node((8, 15600, 0))])
    reading.nodes[0].checks_memory = False
    assert fit("main", FIXED, "main", Limits(), reading, 60).offered
    sized = fit("main", Kind(max_memory=64000), "main", Limits(), reading, 60)
    assert sized.kind.sizing.largest.memory_mb <= 15600


def test_a_size_that_the_scheduler_is_not_asked_for_is_no_limit(tmp_path):
    kind = Kind(cpus=8, memory=16000, size_directives=["#SBATCH -c {cpus} --mem=0"])
    facts = limited(max_memory_mb=99)
    world = site(tmp_path, kind, nodes=[node((8, 15000, 0))], **facts)
    assert (world.cycle()[0].start, world.problems()) == (10, {})
    world.cluster.facts = {"nodes": [node((4, 15000, 0))]}
    assert "the largest node allows 4 CPUs" in world.cycle()[-1].limit


def test_a_sized_kind_serves_the_jobs_within_the_limits(tmp_path):
    needs = {Shape(8, 1024): 1, Shape(1, 8192): 1, Shape(4, 4096): 1}
    world = site(tmp_path, needs=needs, **limited(max_cpus=4, max_memory_mb=4096))
    world.cycles(3)
    assert [(each.cpus, each.memory_mb) for each in world.cluster.jobs] == [(4, 4096)]
    (offer,) = world.factory.supply().offers
    assert offer.cut_by == {"max_cpus": "its max_cpus", "max_memory": "its max_memory_mb"}
    assert world.problems() == {}


def test_a_shape_that_no_single_node_has_is_left_to_other_sites(tmp_path):
    nodes = [node((8, 2000, 0)), node((2, 16000, 0))]
    world = site(tmp_path, needs={Shape(8, 8192): 5, Shape(8, 512): 1}, nodes=nodes)
    world.cycles(3)
    assert {each.memory_mb < 2000 for each in world.cluster.jobs} == {True}
    assert "no node of the partition has 8 CPUs, 8192 MB" in world.problems()["never_starts"]
    assert not any(each.start for each in world.allocation(world.factory.supply()).grants)


def limit(most):
    return st.none() | st.builds(Limit, st.integers(0, most), st.just("a limit"))


@given(
    kind=st.builds(Kind, max_cpus=st.integers(4, 32), max_gpus=st.integers(0, 4))
    | st.builds(Kind, min_cpus=st.integers(0, 8), gpu_only=st.booleans())
    | st.builds(Kind, memory_per_core=st.integers(500, 4000))
    | st.builds(Kind, cpus=st.integers(1, 16), memory=st.integers(1, 20000)),
    limits=st.builds(
        Limits,
        max_walltime=limit(200 * HOUR),
        max_cpus=limit(32),
        max_memory_mb=limit(32000),
        max_gpus=limit(4),
        min_cpus=limit(4),
        min_gpus=limit(1),
        cpu_step=st.sampled_from([1, 2, 4]),
        memory_per_cpu_mb=st.sampled_from([0, 1000, 4000]),
    ),
    job=st.builds(Shape, st.integers(1, 8), st.integers(0, 9000), gpus=st.integers(0, 2)),
)
def test_every_size_on_offer_is_within_the_limits(kind, limits, job):
    def within(kind, shape):
        memory = kind.memory_for(shape)
        cpus = max(shape.cpus, math.ceil(memory / (limits.memory_per_cpu_mb or math.inf)))
        most = {
            "max_cpus": cpus + -cpus % limits.cpu_step,
            "max_memory_mb": memory,
            "max_gpus": shape.gpus,
            "max_walltime": shape.walltime,
        }
        least = {"min_cpus": shape.cpus, "min_gpus": shape.gpus}
        bounds = {name: each.amount for name in most | least if (each := getattr(limits, name))}
        return all(n <= bounds.get(name, n) for name, n in most.items()) and all(
            n >= bounds.get(name, n) for name, n in least.items()
        )

    found = fit("main", kind, "main", limits, snapshot(), 60)
    offered = size_for(found.kind.sizing, job) if found.offered else None
    if offered:
        assert within(found.kind, offered)
        assert size_for(kind.sizing, job)
    elif (usual := size_for(kind.sizing, job)) and usual.cpus == job.cpus:
        assert not within(kind, usual)


@given(st.integers(10, 10**6), st.floats(-HOUR, 10**7), st.floats(0.1, 600))
def test_a_shortened_glidein_ends_in_time_and_wastes_little(walltime, left, interval):
    result = shortened(walltime, left, interval)
    room = min(0.9 * left, left - 2 * interval)
    if walltime <= room:
        assert result == walltime
    elif result:
        assert max(SHORTEST, 0.75 * room - 60) <= result <= room
    else:
        assert room < (SHORTEST + 60) / 0.75


def test_glideins_shrink_before_maintenance_and_come_back_after_it(tmp_path):
    begins, ends = NOW + 10 * HOUR, NOW + 11 * HOUR
    world = site(tmp_path, Kind(max_idle=1), nodes=[down(begins, ends)])
    cluster, said = world.cluster, set()
    while cluster.now < ends - 300:
        world.cycle(wait=300)
        said.add(world.problems()["maintenance"].split(", so ")[1][:20])
        walltimes = {each.tag: each.shape.walltime for each in cluster.launches}
        assert all(cluster.now + walltimes[each.label] <= begins for each in cluster.jobs)
    assert said == {"its glideins are sho", "it starts no glidein"}
    assert 5 < cluster.submitted < 15  # none starts here, and each step replaces the one that waits
    world.cycle(wait=600)
    assert cluster.launches[-1].shape.walltime == 20 * HOUR
    assert (world.problems(), world.failures) == ({}, [])


def test_the_worker_and_the_server_know_the_shortened_walltime(tmp_path):
    usual = site(tmp_path).factory.supply().offers[0].worker
    world = site(tmp_path, needs={SMALL: 1, Shape(2, walltime=2 * HOUR): 5})
    world.cluster.facts = {"nodes": [down(NOW + 2 * HOUR)]}
    world.cycle()
    (launch,), (offer,) = world.cluster.launches, world.factory.supply().offers
    walltime = launch.shape.walltime
    assert (launch.count, offer.sizing.largest.walltime) == (1, walltime)
    assert offer.cut_by["walltime"] == "coming maintenance"
    assert HOUR < offer.worker.lifetime < walltime < 2 * HOUR
    assert offer.worker.attributes["GLIDEIN_Max_Walltime"] == walltime - 300
    assert f"gw_walltime={walltime}\n" in launch.body
    assert f"gw_profile={usual.id}\n" in launch.body
    assert offer.worker.id == usual.id
    learnt = learnt_ad("cedar", offer, {"glidein_max_walltime": "71700"})
    assert learnt["glidein_max_walltime"] == str(walltime - 300)


@pytest.mark.parametrize(
    ("kind", "other", "full"),
    [
        (Kind(), node(), True),
        (Kind(), down(NOW - 2 * HOUR, NOW), True),
        (Kind(directives=["#SBATCH --reservation=ours"]), down(NOW), True),
        (Kind(submit_arguments=["-U", "ours"]), down(NOW), True),
        (Kind(), node(usable=False), False),
        (Kind(), node(partitions=["gpu"]), False),
        (FIXED, node((2, 4000, 0)), False),
    ],
)
def test_only_a_node_that_could_run_them_spares_glideins(tmp_path, kind, other, full):
    world = site(tmp_path, kind, nodes=[down(NOW + 2 * HOUR), other])
    world.cycle()
    assert (world.cluster.launches[0].shape.walltime == 20 * HOUR) == full


def test_a_walltime_that_the_site_spells_out_cannot_be_shortened(tmp_path):
    kind = Kind(size_directives=["#SBATCH -c {cpus} -t 20:00:00"])
    world = site(tmp_path, kind, nodes=[down(NOW + 2 * HOUR)])
    assert (world.cycle()[0].start, list(world.problems())) == (0, ["maintenance"])


def test_maintenance_is_remembered_while_the_nodes_cannot_be_read(tmp_path):
    world = site(tmp_path, nodes=[down(NOW + 600)])
    world.cycle()
    world.cluster.facts = {"nodes": None}
    assert world.cycle()[0].start == 0


@pytest.mark.parametrize("facts", [{"nodes": [down(NOW + HOUR)]}, limited(max_walltime=HOUR)])
def test_stranded_glideins_are_cancelled_without_the_server(tmp_path, facts):
    world = site(tmp_path)
    world.cycle()
    world.cluster.start(2)
    world.cluster.facts = facts
    world.cycle(lambda s: Allocation(ledger=s.ledger, serial=s.serial, valid_for=0, pause="away"))
    assert [each.state for each in world.cluster.jobs] == ["running"] * 2


@pytest.mark.parametrize("state", [State.IDLE, State.HELD])
def test_a_glidein_that_would_wait_for_ever_is_removed_and_seldom_tried_again(tmp_path, state):
    world = site(tmp_path, needs={Shape(8, 1024): 5, Shape(1, 8192): 1})
    for _ in range(24 * 6):
        world.cycle(wait=600)
        assert not any(each.never_starts for each in world.cluster.jobs)
        for each in world.cluster.jobs:
            if each.cpus == 8:
                each.state, each.never_starts = state, "QOSMaxCpuPerJobLimit"
    assert [each.count for each in world.cluster.launches if each.shape.cpus == 8] == [5] + [1] * 4
    assert [each.cpus for each in world.cluster.jobs] == [1]
    assert list(world.problems()) == ["never_starts"]
    assert "QOSMaxCpuPerJobLimit" in world.problems()["never_starts"]
    assert all("for ever" in each.cause for each in world.failures)
    stop.resume(tmp_path)
    assert sum(each.start for each in world.cycle()) > 1


@pytest.mark.parametrize(
    ("facts", "answer", "result", "words"),
    [
        ({}, "it would start now", "ok", "1 CPU, 256 MB, 20h.*: it would start now"),
        ({}, None, "ok", "cannot be asked"),
        (limited(max_cpus=2), None, "ok", "largest is 2 CPUs"),
        ({}, RejectedError("invalid account"), "failed", "would refuse .*invalid account"),
        ({}, SchedulerError("no answer"), "warning", "did not say .*no answer"),
        ({}, ValueError("alice"), "warning", "`test_submit` failed with ValueError; see"),
        (limited(max_walltime=HOUR), "fine", "failed", "its max_walltime"),
        ({"nodes": [down(NOW + 2 * HOUR)]}, "fine", "warning", "shortened to 1h.*fine"),
        ({"nodes": [down(NOW)]}, "fine", "warning", "starts no glideins"),
        (
            {"nodes": [node((64, 9000, 0))], "limits": {"main": Limits(whole_nodes=True)}},
            "fine",
            "warning",
            "may hold 64 CPUs here, and `max_total_cpus` is 32",
        ),
    ],
)
def test_doctor_checks_each_kind(tmp_path, monkeypatch, facts, answer, result, words):
    def test_submit(launch):
        if isinstance(answer, Exception):
            raise answer
        return answer

    world = World(tmp_path, {"main": Kind()}, max_total_cpus=32)
    world.cluster.facts = facts
    world.restart(scheduler="local", transport="none")
    world.cluster.test_submit = test_submit
    monkeypatch.setattr("glideway.client.schedulers.create", lambda *_: world.cluster)
    (found,) = [f for f in doctor.findings(world.cluster.settings) if f.check == "kind main"]
    assert (found.result, world.cluster.submitted) == (result, 0)
    assert re.search(words, found.detail), found.detail
