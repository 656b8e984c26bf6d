"""The adapter against real Slurm."""

import json
import os
import sys
import time
from collections import Counter

import pytest

from glideway.client.schedulers.slurm.adapter import Slurm
from glideway.client.settings import ClientSettings
from glideway.client.snapshot import State
from glideway.common.messages.report import Resources
from glideway.common.runner import Runner
from tests.support import eventually, glideway_json
from tests.system.slurm import (
    AS_PILOT,
    reconfigured,
    run,
    sbatch,
    slurm_queue,  # noqa: F401
    squeue,
    wait_until_running,
)

pytestmark = pytest.mark.usefixtures("slurm_queue")

HABITS = {
    "SQUEUE_USERS": "root",
    "SQUEUE_PARTITION": "main",
    "SQUEUE_ARRAY": "1",
    "SINFO_PARTITION": "closed",
    "SLURM_TIME_FORMAT": "relative",
    "SLURM_CLUSTERS": "other",
    "SLURM_BITSTR_LEN": "2",
    "SLURM_JSON": "1",
    "TZ": "CST6",
}
GPU_CLUSTER = """\
PrivateData=jobs
GresTypes=gpu
NodeName=g[1-2] CPUs=8 RealMemory=8000 Gres=gpu:a100:4 State=CLOUD
PartitionName=gpu Nodes=g[1-2] DefMemPerCPU=100 State=DOWN Hidden=YES"""


def read():
    return Slurm(ClientSettings(), Runner(60)).read(None)


def states(job_id):
    counts = Counter()
    for job in read().jobs:
        if (job.array_id or job.id) == job_id:
            counts[job.state] += job.count
    return counts


def test_the_command_counts_as_squeue_does_whatever_the_environment():
    running = sbatch("-c2")
    sbatch("-pclosed", "--array=1-25", "-c2", "--job-name=x\n9|9|N/A|0|RUNNING|\n")
    for option in ("--hold", "--begin=now+1hour", f"--dependency=afterok:{running}"):
        sbatch(option)
    wait_until_running(1)
    assert len(squeue("--states=PENDING")) == 28
    total = glideway_json("snapshot", "--scheduler", "slurm", env=os.environ | HABITS)["total"]
    assert [total["jobs"][state] for state in ("running", "idle", "held")] == [1, 25, 3]
    assert total["jobs"]["requested"]["idle"] == {"cpus": 50, "memory_mb": 50000, "gpus": 0}
    assert total["capacity"]["cpus"] == {"total": 16, "free": 14}


def test_times_do_not_depend_on_the_zone(monkeypatch):
    monkeypatch.setenv("TZ", "CST6")
    before = int(time.time()) - 1
    job_id = sbatch("-pclosed")
    snapshot = read()
    (job,) = (job for job in snapshot.jobs if job.id == job_id)
    assert before <= job.submitted_at <= job.eligible_at <= snapshot.time <= time.time()


def test_arrays_count_by_task():
    assert states(sbatch("-pclosed", "--array=1-40:3")) == {State.IDLE: 14}
    squares = ",".join(str(n * n) for n in range(100))
    assert states(sbatch("-pclosed", f"--array={squares}")) == {State.IDLE: 100}
    assert states(sbatch("-pclosed", "--array=1-10%3")) == {State.IDLE: 3, State.HELD: 7}
    throttled = sbatch("--array=1-4%2")
    wait_until_running(2)
    assert states(throttled) == {State.RUNNING: 2, State.HELD: 2}


def test_single_tasks_on_hold_are_told_from_the_rest_of_their_array():
    array = sbatch("-pclosed", "--array=1-40:3")
    run("scontrol", "hold", f"{array}_4,{array}_7")
    assert states(array) == {State.IDLE: 12, State.HELD: 2}


def test_jobs_keep_their_identity_from_submission_to_end():
    def identities():
        return {job.array_id or job.id for job in read().jobs}

    earlier = identities()
    array, single = sbatch("--hold", "--array=1-3"), sbatch()
    sbatch("-pclosed", "-n1", ":", "-pclosed", "-n2")
    new = identities() - earlier
    assert len(new) == 4
    run("scontrol", "release", array)
    wait_until_running(4)
    assert identities() - earlier == new
    run("scontrol", "requeuehold", f"{single},{array}_1")
    eventually(lambda: states(single) == {State.HELD: 1})
    assert identities() - earlier == new
    run("scancel", "--user=pilot")
    eventually(lambda: states(single) == {State.ENDED: 1})
    assert identities() - earlier == new


def test_finished_jobs_tell_their_times_outcome_and_tool():
    def finished(attribute):
        jobs = Slurm(ClientSettings(tool_attribute=attribute), Runner(60)).read(since).jobs
        return sorted((job for job in jobs if job.origin in ids), key=lambda job: int(job.origin))

    since, odd = int(time.time()) - 1, "bwa|mem;\n7"
    ids = [
        sbatch("--time=2:03:00", f"--job-name={odd}", "--comment=x", script="sleep 2"),
        sbatch("--time=5", script="exit 3"),
        sbatch("--array=1-2", script="true"),
        stopped := sbatch(),
        waiting := sbatch("--hold", "--time=90"),
    ]
    eventually(lambda: squeue("--states=RUNNING,COMPLETING") == [stopped], timeout=60)
    run("scancel", stopped, waiting)
    eventually(lambda: not squeue(), timeout=60)
    jobs = finished("name")
    assert [job.succeeded for job in jobs] == [True, False, True, True, False, False]
    assert [job.walltime for job in jobs] == [7380, 300, *[86400] * 3, 5400]
    assert all(since <= job.eligible_at <= job.started_at <= job.ended_at for job in jobs[:5])
    assert jobs[0].ended_at - jobs[0].started_at >= 2
    assert jobs[5].started_at == 0
    assert [job.tool_text for job in jobs] == [odd, *["wrap"] * 4, ""]
    assert [job.tool_text for job in finished("Comment")] == ["x", *[""] * 5]
    for unset in (None, "wckey", "account"):
        assert {job.tool_text for job in finished(unset)} == {""}


def test_a_name_labels_its_own_job_only():
    glidein = sbatch("--hold", "--job-name=glideway.ab12.main", as_pilot=False)
    odd_name = f"\n{glidein}|forged;\n{glidein} forged"
    odd = sbatch("--hold", f"--job-name={odd_name}", as_pilot=False)
    other = sbatch("--hold", "--job-name=glideway.ab12.main")
    assert {job.id: (job.own, job.label) for job in read().jobs if job.state is State.HELD} == {
        glidein: (True, "glideway.ab12.main"),
        odd: (True, odd_name),
        other: (False, ""),
    }


def test_a_draining_node_is_not_usable():
    sbatch()
    wait_until_running(1)
    snapshot = read()
    assert snapshot.partitions == {"main": True, "closed": False}
    assert [(node.usable, node.unused) for node in snapshot.nodes] == [(True, Resources(15, 31000))]
    run("scontrol", "update", "node=testbed", "state=drain", "reason=test")
    try:
        assert not read().nodes[0].usable
    finally:
        run("scontrol", "update", "node=testbed", "state=resume")


def test_a_reserved_node_is_not_usable():
    when = ["starttime=now", "duration=5"]
    run("scontrol", "create", "reservation=test", *when, "nodes=testbed", "user=root")
    try:
        eventually(lambda: not read().nodes[0].usable)
    finally:
        run("scontrol", "delete", "reservation=test")
    eventually(lambda: read().nodes[0].usable)


def test_requests_hidden_partitions_and_private_jobs():
    requests = {
        "-pclosed -c3 --mem-per-cpu=1500": (3, 4500, 0),
        "-pclosed --mem=0": (1, 32000, 0),
        "-pgpu --gpus=2 --mem=10": (1, 10, 2),
        "-pgpu -N2 --gres=gpu:a100:2 --mem=1G": (2, 2048, 4),
        "-pgpu -n3 --gpus-per-task=1 --mem-per-gpu=200": (3, 600, 3),
        "-pgpu --sockets-per-node=2 --gpus-per-socket=1 -n2 --mem=10": (2, 10, 2),
    }
    with reconfigured(GPU_CLUSTER):
        expected = {sbatch(*options.split()): size for options, size in requests.items()}
        sbatch("-pclosed", as_pilot=False)
        snapshot = read()
        sizes = {job.id: (job.cpus, job.memory_mb, job.gpus) for job in snapshot.jobs}
        assert {job_id: sizes[job_id] for job_id in expected} == expected
        assert snapshot.all_users
        assert sum(node.total.gpus for node in snapshot.nodes) == 8

        command = [sys.executable, "-m", "glideway.cli", "snapshot", "--scheduler=slurm", "--json"]
        unprivileged = json.loads(run(*AS_PILOT, *command))
        assert unprivileged["total"].get("jobs") is None
        assert unprivileged["partitions"]["gpu"]["capacity"]["gpus"]["total"] == 8
