"""Reading Torque. The captures' values are those of their SOURCES.md."""

import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glideway.client.monitoring.metrics import summarize
from glideway.client.schedulers.pbs.jobs import nodes_request
from glideway.common.errors import SchedulerError
from glideway.common.messages.report import Amount, Resources
from tests.client.schedulers.standins import Cluster, stand_in
from tests.client.schedulers.standins.torque import document
from tests.support import shared_data

# -L tasks=2:lprocs=4:memory=2gb:gpus=1 -L tasks=1
TASKS = {"task_count.0": "2", "lprocs.0": "4", "memory.0": "2097152kb", "gpus.0": "1"}
TASKS |= {"task_count.1": "1"}


@pytest.fixture
def system():
    return stand_in("torque", Cluster())


def capture(name):
    return shared_data(f"captures/torque/{name}").read_text()


def read(system, folder, last_option, printed):
    system.edit_output = lambda out: printed if system.calls[-1][-2:] == last_option else out
    return system.adapter(folder).read(None)


def capacity(system, folder, printed):
    return summarize(read(system, folder, ["pbsnodes", "-x"], printed))[0].capacity


def test_captured_jobs(system, tmp_path):
    jobs = read(system, tmp_path, ["-t", "-x"], capture("qstat-t-x.xml")).jobs
    assert [job.state for job in jobs] == ["running"] * 3 + ["idle"] * 4
    assert [job.cpus for job in jobs] == [2, 2, 2, 8, 12, 12, 12]
    assert len({job.origin for job in jobs}) == 5
    assert (jobs[0].started_at, jobs[0].walltime) == (1562156185, 3600)
    assert jobs[-1].eligible_at == 1562164937


def test_captured_nodes(system, tmp_path):
    found = capacity(system, tmp_path, capture("pbsnodes-x.xml"))
    assert (found.cpus, found.gpus) == (Amount(1008, 4), Amount(0, 0))
    assert found.memory_mb == Amount(2 * 7632, 7632)


def test_one_captured_job_is_on_two_cores(system, tmp_path):
    wider = capture("pbsnodes-x.xml").replace("job-exclusive", "free").replace(">4<", ">6<")
    assert capacity(system, tmp_path, wider).cpus.free == 6 + 2


def test_captured_nodes_in_text(system, tmp_path):
    nodes = [
        {"name": record.split()[0], **dict(re.findall(r"(?m)^ +(\w+) = (.*)", record))}
        for record in capture("pbsnodes-a.txt").strip().split("\n\n")
    ]
    found = capacity(system, tmp_path, document("Node", nodes))
    assert (len(nodes), found.cpus, found.gpus) == (174, Amount(1660, 27), Amount(0, 0))


@pytest.mark.parametrize(
    ("wanted", "size"),
    [
        ({}, (1, 0, 0)),
        ({"nodes": "2:ppn=4:gpus=2:shared#excl", "pmem": "1gb"}, (8, 8192, 4)),
        ({"nodes": "n01:ppn=3+n02", "mem": "2gb", "pmem": "1gb"}, (4, 2048, 0)),
        ({"procs": "12", "vmem": "100mb"}, (12, 100, 0)),
        (TASKS, (9, 4096, 2)),
        (TASKS | {"nodes": "1:ppn=3"}, (3, 0, 0)),
    ],
)
def test_requests(wanted, size):
    assert nodes_request(wanted) == Resources(*size)


@given(st.lists(st.tuples(st.sampled_from(["idle", "running", "held"]), st.text()), max_size=5))
def test_no_text_of_a_user_changes_a_count(tmp_path_factory, jobs):
    system = stand_in("torque", Cluster())
    for state, name in jobs:
        system.cluster.add(state, name=name)
    found = system.adapter(tmp_path_factory.getbasetemp()).read(None).jobs
    assert Counter(job.state for job in found) == Counter(state for state, _ in jobs)


def test_silence_is_an_empty_queue_only_if_the_server_agrees(system, tmp_path):
    assert read(system, tmp_path, ["-t", "-x"], "").jobs == []
    system.cluster.add("idle")
    with pytest.raises(SchedulerError, match="cut off"):
        read(system, tmp_path, ["-t", "-x"], "")


def test_a_node_that_moab_keeps_for_one_job_has_nothing_free(system, tmp_path):
    system.cluster.add("running", own=True, name="glideway_a_b_c")
    policy = "<Resource_List><naccesspolicy>SINGLEJOB</naccesspolicy>"
    system.edit_output = lambda output: output.replace("<Resource_List>", policy)
    snapshot = system.adapter(tmp_path).read(None)
    assert (snapshot.jobs[0].cpus, snapshot.nodes[0].unused) == (64, Resources())


def test_a_hidden_job_takes_its_share_of_the_node(system, tmp_path):
    system.shows_others = False
    system.cluster.add("running", cpus=16)
    (node,) = system.adapter(tmp_path).read(None).nodes
    assert node.unused == Resources(48, 196608, 3)
