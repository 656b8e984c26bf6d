"""What is free, what a job holds and what never starts, on real Slurm and as an ordinary user."""

import time

import pytest

from glideway.client.glidein_settings import Kind
from glideway.client.monitoring.metrics import summarize
from glideway.client.schedulers.slurm.adapter import Slurm
from glideway.client.settings import ClientSettings
from glideway.client.snapshot import Limit, State
from glideway.common.errors import RejectedError
from glideway.common.messages.glideins import Shape
from glideway.common.messages.report import Amount, Resources
from glideway.common.runner import Runner
from tests.client.schedulers.launches import launch
from tests.support import eventually
from tests.system.pilot import AsPilot
from tests.system.pilot import folder as folder
from tests.system.slurm import SELECT, allocate, reserve, restored, run, sbatch, squeue

RULES = """\
PartitionName=DEFAULT Nodes=testbed DefMemPerCPU=100
PartitionName=half-day MaxTime=12:00:00
PartitionName=wide MinNodes=2
PartitionName=small MaxMemPerNode=500
PartitionName=theirs AllowGroups=root
PartitionName=drained State=DRAIN
PartitionName=booked ReqResv=YES"""
CLOUD = """\
SuspendProgram=/bin/true
ResumeProgram=/bin/true
SuspendTime=600
ResumeTimeout=600
SuspendExcNodes=testbed
NodeName=cloud CPUs=4 RealMemory=4000 State=CLOUD
NodeName=bare CPUs=128 State=CLOUD
PartitionName=cloud Nodes=cloud DefMemPerCPU=100
PartitionName=theirs Nodes=bare AllowGroups=root"""


@pytest.fixture(scope="module")
def configure():
    with restored() as configure:
        yield configure


@pytest.fixture
def slurm():
    with AsPilot("slurm") as adapter:
        yield adapter


def node(slurm, name="testbed"):
    return next(node for node in slurm.read(None).nodes if node.name == name)


def limits_for(queue, **kind):
    adapter = Slurm(ClientSettings(), Runner(60))
    return adapter.limits_for(Kind(**kind), queue, adapter.read(None))


def cpus_of(job):
    return int(run("squeue", "--noheader", f"--jobs={job}", "--format=%C"))


def test_what_the_system_keeps_and_what_shards_take_is_not_free(configure, slurm):
    configure(
        "GresTypes=gpu,shard",
        node="CPUs=16 RealMemory=32000 CoreSpecCount=2 MemSpecLimit=4000 Gres=gpu:2,shard:8",
        gres="Name=gpu File=/run/gpu[0-1]\nName=shard Count=8\n",
    )
    assert allocate("-c10", "--mem=20000", "--gres=shard:4")
    assert (node(slurm).total, node(slurm).unused) == (
        Resources(14, 28000, 2),
        Resources(4, 8000, 1),
    )
    assert allocate("-c4", "--mem=1000", "--gres=shard:4")
    assert node(slurm).unused == Resources(0, 7000, 0)


def test_mps_takes_a_gpu_and_threads_come_by_the_core(configure, slurm):
    configure(
        "GresTypes=gpu,mps\nPartitionName=whole Nodes=testbed OverSubscribe=EXCLUSIVE",
        node="CoresPerSocket=8 ThreadsPerCore=2 RealMemory=32000 Gres=gpu:2,mps:200",
        gres="Name=gpu File=/run/gpu[0-1]\nName=mps Count=200\n",
    )
    assert cpus_of(allocate("-c1", "--gres=mps:10")) == limits_for("").cpu_step == 2
    assert node(slurm).unused == Resources(14, 30000, 1)
    assert limits_for("whole").whole_nodes
    assert limits_for("main", directives=["#SBATCH --exclusive"]).whole_nodes
    assert not limits_for("main", directives=["#SBATCH --exclusive=user"]).whole_nodes


def test_a_waking_node_is_free_and_one_that_is_not_ours_is_not(configure, slurm):
    configure(CLOUD)
    sbatch("-pcloud", "-c2")
    eventually(lambda: "POWERING_UP" in run("scontrol", "show", "node", "cloud"), timeout=60)
    snapshot = slurm.read(None)
    partitions = summarize(snapshot)[1]
    assert partitions["cloud"].capacity.cpus == Amount(4, 2)
    assert partitions["theirs"].capacity.cpus == Amount(128, 0)
    assert node(slurm, "bare").total.memory_mb == 0
    run("scontrol", "update", "node=cloud", "state=down", "reason=test")  # which ends its job


def test_reservations(configure, slurm):
    configure()
    reserve("part", "corecnt=4")
    assert allocate("-c2", "-t5")
    assert (node(slurm).usable, node(slurm).unused.cpus) == (True, 10)
    assert allocate("-c3", "-t5", "--reservation=part", as_pilot=False)
    assert (node(slurm).unused.cpus, node(slurm).outages) == (10, ())

    reserve("repairs", "flags=maint,daily", start="now+30minutes")
    first, second, *_ = node(slurm).outages
    assert first.start == pytest.approx(time.time() + 1800, abs=120)
    assert (first.end - first.start, second.start - first.start) == (36000, 86400)
    assert allocate("-t10")
    assert not allocate("-t120")

    assert "does not exist" in limits_for("main", submit_arguments=["--reservation=gone"]).denied
    run("scontrol", "delete", "reservation=repairs")
    assert allocate("-t20:00:00", "--reservation=part", as_pilot=False)  # twice the reservation
    most = limits_for("main", directives=["#SBATCH --reservation part"]).max_walltime
    assert most == Limit(86400, "the partition's MaxTime")


def test_a_reservation_that_includes_us_is_free_only_if_it_attracts_our_jobs(configure, slurm):
    configure()
    reserve("ours", users="pilot")
    assert (node(slurm).usable, allocate("-t5")) == (False, None)
    run("scontrol", "update", "reservation=ours", "flags+=magnetic")
    assert (node(slurm).usable, node(slurm).outages) == (True, ())
    sbatch("-t5")
    eventually(lambda: squeue("--states=RUNNING"), timeout=60)


def test_a_node_that_is_kept_for_one_job_or_label(configure, slurm):
    configure("MCSPlugin=mcs/user\nMCSParameters=ondemand,ondemandselect")
    assert allocate("--exclusive=mcs", as_pilot=False)
    assert (node(slurm).usable, allocate()) == (False, None)


def test_limits_are_named_and_jobs_beyond_them_never_start(configure, slurm, folder):
    configure(RULES)
    expected = {
        sbatch("-phalf-day", "-t20:00:00"): "PartitionTimeLimit",
        sbatch("-pwide", "-N1"): "PartitionNodeLimit",
        sbatch("-psmall", "--mem=600"): "MaxMemPerLimit",
        sbatch("-ptheirs"): "group not permitted in the partition",
        sbatch("-pclosed"): "",
    }
    huge = sbatch("--hold")
    run("scontrol", "update", f"job={huge}", "MinMemoryNode=1073741824")

    def reasons():
        return {job.id: job.never_starts for job in slurm.read(None).jobs if job.id in expected}

    eventually(lambda: reasons() == expected, timeout=90)
    snapshot = slurm.read(None)
    (job,) = (job for job in snapshot.jobs if job.id == huge)
    assert (job.state, job.memory_mb, job.user) == (State.HELD, 2**30, "pilot")
    assert (snapshot.default_partition, snapshot.lists_all_partitions) == ("main", True)
    assert snapshot.limits["half-day"].max_walltime == Limit(43200, "the partition's MaxTime")
    assert snapshot.limits["small"].max_memory_mb == Limit(500, "the partition's MaxMemPerNode")
    denied = {name for name, limits in snapshot.limits.items() if limits.denied}
    assert denied == {"theirs", "drained", "booked"}
    assert "MinNodes" in limits_for("main", submit_arguments=["-p", "wide"]).denied

    queued = squeue()
    assert "accepts" in slurm.test_submit(launch(folder, count=2))
    assert "accepts" in slurm.test_submit(launch(folder, queue="half-day"))
    for refused in ({"queue": "absent"}, {"queue": "drained"}, {"shape": Shape(17, 100)}):
        with pytest.raises(RejectedError):
            slurm.test_submit(launch(folder, **refused))
    assert squeue() == queued


def test_without_consumable_resources_a_job_holds_its_node(configure, slurm):
    configure(select=SELECT.replace("cons_tres", "linear").replace("CR_Core_", "CR_"))
    assert limits_for("main").whole_nodes
    assert allocate("-c1")
    assert node(slurm).unused.cpus == 0
