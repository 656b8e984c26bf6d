"""What the adapters tell of ended glideins, and when they say that their history is partial."""

import sys
from itertools import chain

import pytest

from glideway.client.schedulers.base import PartialHistoryError
from glideway.client.schedulers.pbs.jobs import select_request, to_jobs
from glideway.client.schedulers.pbs.parse import queue_from_json
from glideway.client.schedulers.slurm.adapter import Slurm
from glideway.client.settings import ClientSettings
from glideway.client.snapshot import State
from glideway.common.errors import SchedulerError
from glideway.common.runner import CommandError, Runner
from tests.client.schedulers import standins
from tests.client.schedulers.launches import launch
from tests.client.schedulers.standins import Cluster, stand_in
from tests.client.schedulers.standins.slurm import CONFIG
from tests.fixtures.schedulers.recording import FOLDER

needs_bindings = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the bindings")
NAMES = [pytest.param(n, marks=[needs_bindings] * (n == "htcondor")) for n in standins.NAMES]
DAY = 86400

# As Slurm 24.11 printed them, but for the shorter times and the last four lines.
SACCT = """\
JobIDRaw|JobID|State|Partition|Submit|Start|End|Timelimit|NodeList|AllocTRES|JobName
3|3|CANCELLED by 0|main|53|None|53|Partition_Limit|None assigned||glideway.c
4|4|CANCELLED by 0|main|53|59|62|1-00:00:00|n1|billing=1,cpu=1,mem=1000M,node=1|glideway.d
5|1_0|COMPLETED|billed|53|56|58|UNLIMITED|n1|billing=13,cpu=4,mem=4000M,node=1|glideway.a
2|2_[0,2-5]|CANCELLED by 0|main|53|53|53|Partition_Limit|None assigned||glideway.b
6|6|TIMEOUT|gpu|53|54|114|00:01:00|n2|cpu=2,gres/gpu:t4=2,gres/gpu=2,mem=900M,node=1|glideway.e
7|7|FAILED|main|1|2|3|00:01:00|n1|cpu=1|glideway.earlier
8|8|COMPLETED|main|53|54|55|00:01:00|n1|cpu=1|a name|with
a line break
"""


class SlurmWithDatabase(Runner):
    def __init__(self, now=200, sacct=SACCT, purge="NONE"):
        super().__init__(10)
        self.answers = {
            "scontrol": CONFIG.format(now=now)
            + "AccountingStorageType = accounting_storage/slurmdbd\n",
            "sacct": sacct,
            "sacctmgr": purge and f"PurgeJobAfter          = {purge}\n",
        }

    def run(self, command, **_):
        if self.answers[command[0]] is None:
            raise CommandError(command[0], "exited with code 1", 1, "Access/permission denied")
        return self.answers[command[0]]

    def history(self):
        return Slurm(ClientSettings(), self).read_history(50)


def ended_glidein(system, adapter, folder, state="done"):
    adapter.submit(launch(folder))
    task = system.cluster.tasks[-1]
    system.cluster.start(task)
    task.state, task.ended_at = state, system.cluster.now
    return task


@pytest.mark.parametrize("name", NAMES)
def test_a_glidein_has_its_node_while_it_runs_and_afterwards(name, tmp_path, monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "n1")
    system = stand_in(name, cluster := Cluster())
    adapter = system.adapter(tmp_path)
    adapter.submit(launch(tmp_path))
    assert [job.node for job in adapter.read(None).jobs] == [""]
    cluster.start(task := cluster.tasks[0])
    assert [job.node for job in adapter.read(None).jobs] == ["n1"]
    task.state, task.ended_at = "done", cluster.now
    assert [(job.node, job.end_cause) for job in adapter.read(cluster.now - 9).jobs] == [("n1", "")]


@pytest.mark.parametrize("name", ["slurm", "lsf", "local"])
def test_a_cancelled_glidein_says_so(name, tmp_path):
    adapter = (system := stand_in(name, Cluster())).adapter(tmp_path)
    ended_glidein(system, adapter, tmp_path, "cancelled")
    assert [job.end_cause for job in adapter.read(system.cluster.now - 9).jobs] == ["cancelled"]


@pytest.mark.parametrize("name", ["slurm", "torque", "lsf", "kubernetes"])
def test_without_accounting_there_is_no_history(name, tmp_path):
    assert stand_in(name, Cluster()).adapter(tmp_path).read_history(0) is None


def test_sacct_gives_the_allocation_and_no_start_for_what_never_ran():
    assert [
        (j.id, j.count, j.started_at, j.ended_at, j.cpus, j.memory_mb, j.gpus, j.node, j.end_cause)
        for j in SlurmWithDatabase().history()
    ] == [
        ("3", 1, 0, 53, 0, 0, 0, "", "cancelled"),
        ("4", 1, 59, 62, 1, 1000, 0, "n1", "cancelled"),
        ("5", 1, 56, 58, 4, 4000, 0, "n1", ""),
        ("2", 5, 0, 53, 0, 0, 0, "", "cancelled"),
        ("6", 1, 54, 114, 2, 900, 2, "n2", "timed_out"),
    ]


@pytest.mark.parametrize("output", ["", SACCT[:30], SACCT[:200], "no jobs\n"])
def test_cut_off_sacct_output_is_no_short_history(output):
    with pytest.raises(SchedulerError, match="cut off"):
        SlurmWithDatabase(sacct=output).history()


@pytest.mark.parametrize("purge", ["NONE", "2 months", "41 days*"])
def test_a_database_that_keeps_jobs_long_enough_is_whole(purge):
    assert len(SlurmWithDatabase(now=40 * DAY, purge=purge).history()) == 5


@pytest.mark.parametrize("purge", ["1 month", "39 days", "12 hours", None])
def test_a_database_that_may_have_purged_jobs_is_partial(purge):
    with pytest.raises(PartialHistoryError, match="PurgeJobAfter") as caught:
        SlurmWithDatabase(now=40 * DAY, purge=purge).history()
    assert len(caught.value.jobs) == 5


@pytest.mark.parametrize("name", [pytest.param("htcondor", marks=needs_bindings), "gridengine"])
def test_a_rotated_history_is_whole_only_back_to_its_oldest_job(name, tmp_path, monkeypatch):
    monkeypatch.setenv("SGE_ROOT", str(tmp_path))
    monkeypatch.delenv("SGE_CELL", raising=False)
    (tmp_path / "default/common").mkdir(parents=True)
    (tmp_path / "default/common/accounting.0.gz").touch()
    adapter = (system := stand_in(name, cluster := Cluster())).adapter(tmp_path)
    cluster.add("done", age=4 * DAY, ended_at=cluster.now - DAY)
    ended_glidein(system, adapter, tmp_path)
    (job,) = adapter.read_history(cluster.now - 3600)
    with pytest.raises(PartialHistoryError) as caught:
        adapter.read_history(cluster.now - 5 * DAY)
    assert caught.value.jobs == [job]


@needs_bindings
def test_a_schedd_that_still_has_its_first_job_has_lost_none(tmp_path):
    adapter = (system := stand_in("htcondor", Cluster(numbers=iter([1])))).adapter(tmp_path)
    assert adapter.read_history(0) == []
    ended_glidein(system, adapter, tmp_path)
    assert len(adapter.read_history(0)) == 1


def test_pbs_is_partial_beyond_its_history_duration_and_has_none_if_disabled(tmp_path):
    adapter = (system := stand_in("pbs", cluster := Cluster())).adapter(tmp_path)
    ended_glidein(system, adapter, tmp_path)
    with pytest.raises(PartialHistoryError, match="job_history_duration"):
        adapter.read_history(cluster.now - 15 * DAY)
    system.server["job_history_duration"] = "720:00:00"
    assert len(adapter.read_history(cluster.now - 15 * DAY)) == 1
    system.keeps_history = False
    assert adapter.read_history(cluster.now) is None


def test_the_causes_in_a_recording_of_pbs():
    listing = queue_from_json((FOLDER / "pbs-history/qstat-x-t-E.json").read_text())
    jobs = [
        to_jobs(listing.each_job(), select_request, user, None, []) for user in ("alice", "bob")
    ]
    ended = [job for job in chain(*jobs) if job.own]
    assert {job.id: (job.node, job.end_cause) for job in ended if not job.array_id} == {
        "25.head": ("head", ""),
        "26.head": ("head", ""),
        "27.head": ("", "cancelled"),
        "28.head": ("head", "cancelled"),
        "29.head": ("head", "timed_out"),
    }


@needs_bindings
@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"LastJobStatus": 2, "RemoveReason": "via condor_rm"}, "cancelled"),
        ({"LastJobStatus": 2, "RemoveReason": "time() - JobCurrentStartDate > 60"}, "timed_out"),
        ({"LastJobStatus": 2, "RemoveReason": "time() - JobCurrentStartDate > 99"}, "cancelled"),
        ({"LastJobStatus": 1}, "preempted"),
        ({"LastJobStatus": 5, "LastHoldReasonCode": 34}, "out_of_memory"),
    ],
)
def test_a_removed_htcondor_glidein_is_charged_for_its_slot(attributes, cause):
    from classad2 import ClassAd

    from glideway.client.schedulers.htcondor.ads import add_ending, parse_job
    from glideway.client.schedulers.htcondor.messages import ReadRequest

    removed = {"JobStatus": 3, "EnteredCurrentStatus": 1200, "Owner": "us", "GlidewayTag": "t"}
    slot = {"RequestCpus": 1, "CpusProvisioned": 4, "JobCurrentStartDate": 1000}
    ran = {"RemoteWallClockTime": 70.0, "LastRemoteHost": "slot1@n7"}
    request = ReadRequest("history", account="us")
    leaving = parse_job(ClassAd(removed | slot | {"RemoteHost": "slot1@n7"}), "1.0", 2000, request)
    assert (leaving.state, leaving.node) == (State.RUNNING, "n7")
    job = parse_job(ad := ClassAd(removed | slot | ran | attributes), "1.0", 2000, request)
    add_ending(job, ad, None)
    found = job.started_at, job.ended_at, job.cpus, job.node, job.end_cause
    assert found == (1000, 1070, 4, "n7", cause)
