"""PBS's vnodes: hosts that are split, sharing modes, reservations and maintenance."""

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from glideway.client.monitoring.metrics import summarize
from glideway.client.schedulers.pbs.nodes import (
    charge_exclusive_vnodes,
    exclusive_queues,
    pbs_nodes,
)
from glideway.client.snapshot import Job, Outage, State
from glideway.common.messages.report import Resources
from tests.client.schedulers.standins import Cluster, stand_in
from tests.fixtures.schedulers.recording import replay

QUEUES = {"main": {"queue_type": "Execution"}}


def vnode(cpus=4, used=0, host="n", **more):
    sizes = {"resources_available": {"host": host, "ncpus": cpus}}
    return {"state": "free", "resources_assigned": {"ncpus": used}} | sizes | more


def test_a_host_of_two_vnodes_is_one_node():
    snapshot = replay("pbs-vnodes")
    assert [node.name for node in snapshot.nodes] == ["head", "n2", "n3"]
    assert summarize(snapshot)[0].largest_nodes == [Resources(8, 32768, 4)]


def test_vnodes_of_different_queues_are_not_combined():
    vnodes = {"n": vnode(0), "n[0]": vnode(queue="a"), "n[1]": vnode(queue="b")}
    nodes = pbs_nodes(vnodes, dict.fromkeys("ab", QUEUES["main"]), {})
    assert [(node.partitions, node.total.cpus) for node in nodes] == [(("a",), 4), (("b",), 4)]


def test_a_glidein_holds_all_the_vnodes_of_an_exclusive_host():
    job = Job(id="7.h-1.org", state=State.RUNNING, partitions=(), own=True, label="glideway.a.b.c")
    holders = {"a": ["7.h-1.org"], "b": ["7.h-1.org"], "c": ["17.h-1.org"]}
    vnodes = {name: vnode(state="job-exclusive", jobs=jobs) for name, jobs in holders.items()}
    charge_exclusive_vnodes([job], vnodes)
    assert job.cpus == 8


STATES = st.sampled_from(["free", "offline", "job-exclusive", "resv-exclusive", "sleep", ""])


@seed(1)
@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 4), STATES), min_size=1))
def test_joining_vnodes_keeps_what_is_free(drawn):
    vnodes = {f"v{n}": vnode(4, used, host, state=s) for n, (host, used, s) in enumerate(drawn)}
    nodes = list(pbs_nodes(vnodes, QUEUES, {}))
    assert len(nodes) == len({host for host, _, _ in drawn})
    assert sum(node.total.cpus for node in nodes) == 4 * len(drawn)
    free = sum(4 - used for _, used, state in drawn if state == "free")
    assert sum(node.unused.cpus for node in nodes if node.usable) == free


@pytest.mark.parametrize(
    ("sharing", "place", "whole"),
    [
        ("default_shared", "scatter", False),
        ("default_shared", "scatter:excl", True),
        ("ignore_excl", "excl", False),
        ("default_exclhost", "", True),
        ("default_excl", "shared", False),
        ("force_excl", "shared", True),
    ],
)
def test_sharing_modes(sharing, place, whole):
    vnodes = {"n": vnode(0), "n[0]": vnode(sharing=sharing)}
    server = {"resources_default": {"place": place}}
    assert exclusive_queues(vnodes, QUEUES, server) == ({"main"} if whole else set())


@pytest.mark.parametrize(
    ("name", "state", "nodes", "outage"),
    [
        ("M1.h", "CONFIRMED", "(a:ncpus=4)+(b:ncpus=4)", True),
        ("R1.h", "DEGRADED", "(a:ncpus=2)+(a:ncpus=2+b:ncpus=4)", True),
        ("R1.h", "CONFIRMED", "(a:ncpus=4+b:ncpus=3)", False),
        ("R1.h", "CONFIRMED", "(a:ncpus=4)", False),
        ("M1.h", "BEING_DELETED", "(a:ncpus=4)+(b:ncpus=4)", False),
        ("M2.h", "CONFIRMED", "(a:ncpus=4)+(b:ncpus=4)", False),  # deleted since it was read
    ],
)
def test_a_reservation_of_a_whole_host_is_an_outage(name, state, nodes, outage):
    vnodes = {"n": vnode(0)} | dict.fromkeys("ab", vnode(resv="R1.h, M1.h"))
    booked = {"reserve_state": f"RESV_{state}", "reserve_start": 5, "reserve_end": 9}
    (node,) = pbs_nodes(vnodes, QUEUES, {name: booked | {"resv_nodes": nodes}})
    assert node.outages == ((Outage(5, 9),) if outage else ())
    assert (node.usable, node.unused.cpus) == (True, 8)


def test_the_recorded_reservations():
    snapshot = replay("pbs-reservations")
    outages = {node.name: node.outages for node in snapshot.nodes if node.outages}
    assert outages == {"n3": (Outage(1798279829, 1798280429),)}
    assert {name for name, limits in snapshot.limits.items() if limits.denied} == {"R168", "R169"}


@pytest.mark.parametrize(
    ("printed", "calls", "noted"),
    [("Resv ID: M1.h\n\n", 1, False), ("", 2, True), ("Resv ID: M\nreserve_end = x\n\n", 2, True)],
)
def test_reservations_are_read_rarely_and_cost_only_a_note(tmp_path, printed, calls, noted):
    system = stand_in("pbs", Cluster())
    show, node = system.show, system.node
    system.show = lambda words, env: printed if words == ["pbs_rstat", "-f"] else show(words, env)
    system.node = lambda machine: node(machine) | {"resv": "M1.h"}
    adapter = system.adapter(tmp_path)
    adapter.read(None)
    snapshot = adapter.read(None)
    assert (len(snapshot.nodes), "maintenance" in "".join(snapshot.notes)) == (1, noted)
    assert system.calls.count(["pbs_rstat", "-f"]) == calls
