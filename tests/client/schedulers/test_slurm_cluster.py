"""Nodes, reservations and limits: faults, other releases, and what the testbed's Slurm lacks."""

import os
import pwd
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glideway.client.glidein_settings import GlideinSettings, Kind
from glideway.client.glideins.limits.fitting import fit_all
from glideway.client.monitoring.machine_report import measure
from glideway.client.monitoring.metrics import summarize
from glideway.client.schedulers.slurm.adapter import Slurm
from glideway.client.schedulers.slurm.amounts import busy_gpus
from glideway.client.schedulers.slurm.cluster.nodes import is_usable
from glideway.client.schedulers.slurm.options import Options, kind_options
from glideway.client.schedulers.slurm.records import hosts
from glideway.client.settings import ClientSettings
from glideway.client.snapshot import Limit, Limits
from glideway.common.errors import RejectedError, SchedulerError
from glideway.common.messages.report import Amount, Resources
from glideway.common.runner import CommandError
from tests.client.schedulers.launches import launch
from tests.client.schedulers.slurm_answers import CONFIG, NOW, Answers
from tests.support import shared_data

US = pwd.getpwuid(os.getuid()).pw_name
DATABASE = f"{CONFIG}ClusterName = east\nAccountingStorageType = accounting_storage/slurmdbd\n"


def capacity(**answers):
    return summarize(Answers(**answers).read())[0].capacity


def the_node(node=None, **answers):
    return Answers(nodes=[node or {}], **answers).read().nodes[0]


def adapter(answers):
    """The adapter after a reading, and that reading."""
    slurm = Slurm(ClientSettings(), answers)
    return slurm, slurm.read(None)


def limits_for(answers, queue, *arguments):
    slurm, snapshot = adapter(answers)
    return slurm.limits_for(Kind(submit_arguments=list(arguments)), queue, snapshot)


def failing(word, error=None):
    def tamper(command, text):
        if word in command:
            raise error or CommandError(command[0], "exited with code 1", 1)
        return text

    return tamper


def test_a_shared_node_counts_once():
    partitions = [{"PartitionName": "a"}, {"PartitionName": "b"}]
    assert capacity(nodes=[{"Partitions": "a,b"}], partitions=partitions).cpus == Amount(32, 24)


@pytest.mark.parametrize(
    "fields",
    [
        *({"State": state} for state in ("IDLE+DRAIN", "MIXED+RESERVED", "IDLE*", "MIXED$")),
        {"State": "IDLE+NOT_RESPONDING"},
        {"Owner": f"other({os.getuid() + 1})"},
    ],
)
def test_a_barred_node_has_nothing_free(fields):
    amounts = capacity(nodes=[{**fields, "Gres": "gpu:4", "GresUsed": "gpu:1"}])
    assert (amounts.cpus, amounts.gpus) == (Amount(32, 0), Amount(4, 0))


def test_a_sleeping_node_is_usable_but_not_while_it_falls_asleep():
    assert all(map(is_usable, ["idle~", "idle+cloud+powered_down", "mixed#", "allocated+"]))
    assert is_usable("mixed+cloud+not_responding+powering_up")
    assert not any(map(is_usable, ["idle%", "idle+powering_down", "idle!", "down~", ""]))


@pytest.mark.parametrize("set_aside", [{"CoreSpecCount": 2}, {"CPUSpecList": "0-1,30,31"}])
def test_old_releases_do_not_show_the_effective_cpus(set_aside):
    assert the_node({"CoresPerSocket": 16, **set_aside}).total.cpus == 28


@pytest.mark.parametrize(
    ("used", "busy"),
    [
        ("gpu:(null):0(IDX:N/A),shard:(null):8(4/4,4/4,0/4)", 2),
        ("gpu:a100:1(IDX:0),shard:a100:1(0/4,1/4,0/4)", 2),
        ("gpu:0,shard:2(IDX:0,2)", 2),
        ("gpu:0,shard:5", 2),
        ("gpu:1,shard:0", 1),
    ],
)
def test_a_gpu_that_is_shared_out_is_busy(used, busy):
    assert busy_gpus("gpu:3,shard:12", used) == busy


def test_the_captured_nodes():
    nodes = {}
    for line in shared_data("captures/slurm/sinfo-N-gres-25.05.txt").read_text().splitlines():
        name, used_memory, memory, cpus, state, _, gres, used_gres = line.split()
        nodes[name] = {
            "NodeName": name,
            "AllocMem": used_memory,
            "RealMemory": memory,
            "State": state,
            "CPUAlloc": cpus.split("/")[0],
            "CPUTot": cpus.split("/")[3],
            "Gres": gres,
            "GresUsed": used_gres,
        }
    amounts = capacity(nodes=nodes.values())
    assert (amounts.cpus, amounts.gpus) == (Amount(1632, 432), Amount(20, 6))


def test_a_draining_node_reserves_only_its_jobs_cpus_and_offers_none():
    snapshot = Answers(nodes=[{"State": "MIXED+DRAIN"}]).read()
    assert measure(snapshot)["main"].reserved.cpus == 8
    assert summarize(snapshot)[0].capacity.cpus == Amount(32, 0)


@given(st.text("\n =aState", max_size=30))
def test_an_admins_comment_changes_nothing(text):
    assert the_node({"Comment": f"{text} CPUAlloc=0 State=DOWN"}) == the_node()


@given(st.sets(st.integers(0, 120), min_size=1), st.integers(1, 4))
def test_host_lists(numbers, width):
    ranges = ",".join(f"{n:0{width}}-{n + 1:0{width}}" for n in numbers)
    expected = [f"r{r}n{n + i:0{width}}-ib" for r in (1, 2) for n in numbers for i in (0, 1)]
    assert hosts(f"head,r[1-2]n[{ranges}]-ib,tail") == ["head", *expected, "tail"]


@pytest.mark.parametrize("entity", ["node", "partition"])
def test_the_queue_is_still_read_without(entity):
    for answers in (Answers([{}], tamper=failing(entity)), Answers([{}], **{f"{entity}s": []})):
        snapshot = answers.read()
        assert (len(snapshot.jobs), snapshot.nodes) == (1, None)
        assert "scontrol" in snapshot.notes[0]


@pytest.mark.parametrize("entity", ["node", "partition"])
def test_a_failed_reading_does_not_make_glideins_seem_smaller(entity):
    answers = Answers(nodes=[{"CoresPerSocket": 16}])
    slurm, _ = adapter(answers)
    answers.tamper = failing(entity)
    assert slurm.limits_for(Kind(), "main", slurm.read(None)).cpu_step == 2


def test_a_record_that_cannot_be_read_spoils_only_itself():
    snapshot = Answers(
        nodes=[{}, {"NodeName": "n2", "CPUTot": "secret"}],
        partitions=[{}, {"PartitionName": "odd", "MaxMemPerNode": "secret"}],
        reservations=[{"StartTime": "secret"}],
    ).read()
    assert ([node.name for node in snapshot.nodes], list(snapshot.limits)) == (["n1"], ["main"])
    assert not snapshot.lists_all_partitions
    assert [note.split()[3] for note in snapshot.notes] == ["node", "partition", "reservation"]
    assert "secret" not in str(snapshot.notes)


def test_without_reservations_a_reserved_node_has_nothing_free():
    snapshot = Answers(nodes=[{"State": "MIXED+RESERVED"}], tamper=failing("reservation")).read()
    assert not snapshot.nodes[0].usable
    assert snapshot.notes[0].startswith("coming maintenance is unknown")


def test_overlapping_reservations_and_their_gpus():
    part = {"Flags": "OVERLAP", "NodeName": "n1", "CoreIDs": "0-2,7", "TRES": "cpu=4,gres/gpu=1"}
    other = part | {"ReservationName": "other", "CoreIDs": "7-8", "TRES": "cpu=2"}
    node = the_node({"Gres": "gpu:4", "State": "MIXED+RESERVED"}, reservations=[part, other])
    assert (node.usable, node.unused) == (True, Resources(19, 1000, 3))
    assert not the_node(reservations=[part, {"ReservationName": "all", "Flags": "MAINT"}]).usable


@pytest.mark.parametrize(("flag", "days"), [("WEEKDAY", [0, 3, 4, 5]), ("WEEKLY", [0, 7, 14, 21])])
def test_a_reservation_recurs(flag, days, monkeypatch):
    monkeypatch.setattr("time.localtime", time.gmtime)
    outages = the_node(reservations=[{"Flags": flag}]).outages
    assert [round((outage.start - NOW) / 86400) for outage in outages] == days


@pytest.mark.parametrize(
    ("access", "usable"),
    [
        ({"Users": f"other,{US}"}, True),
        ({"Users": "-other"}, True),
        ({"Users": f"-{US}"}, False),
        ({"Users": US, "Accounts": "physics"}, False),
        ({"Groups": "staff"}, True),
        ({"Groups": "other"}, False),
    ],
)
def test_whom_a_magnetic_reservation_attracts(access, usable):
    texts = {"id": "uid=5(a) gid=6(b) groups=6(b),7,8(staff)\n"}
    assert the_node(reservations=[{"Flags": "MAGNETIC", **access}], texts=texts).usable is usable


def test_a_reservation_that_a_kind_names_is_ours():
    kinds = {"main": Kind(directives=["#SBATCH --reservation=r"])}
    glideins = GlideinSettings(partitions=kinds, collector="pool")
    (node,) = Answers(reservations=[{}]).read(glideins=glideins).nodes
    assert (node.usable, node.outages) == (True, ())


@pytest.mark.parametrize("fields", [{"OverSubscribe": "EXCLUSIVE"}, {"Exclusive": "NODE"}])
def test_a_partition_of_whole_nodes_cannot_use_the_rest_of_a_busy_one(fields):
    assert Answers(partitions=[fields]).read().limits["main"].whole_nodes
    assert capacity(partitions=[fields]).cpus == Amount(32, 0)


def test_max_cpus_per_node_bounds_all_jobs_together():
    partitions = [{"MaxCPUsPerNode": 10}, {"PartitionName": "gpu"}]
    site, each = summarize(
        Answers(nodes=[{"Partitions": "main,gpu"}], partitions=partitions).read()
    )
    assert [part.capacity.cpus.free for part in (site, each["main"], each["gpu"])] == [24, 2, 24]


def test_a_partition_has_the_clusters_limit_on_memory_unless_it_has_its_own():
    partitions = [{}, {"PartitionName": "own", "MaxMemPerCPU": 900}]
    limits = Answers(partitions=partitions, config=f"{CONFIG}MaxMemPerNode = 500\n").read().limits
    assert limits["main"].max_memory_mb == Limit(500, "the cluster's MaxMemPerNode")
    assert (limits["own"].max_memory_mb, limits["own"].memory_per_cpu_mb) == (None, 900)


@pytest.mark.parametrize(
    ("directives", "arguments", "expected"),
    [
        (["#SBATCH -p other -A Physics"], [], Options("main", "physics")),
        (["#SBATCH --qos long # --exclusive"], ["-pgpu"], Options("gpu", qos="long")),
        (["#SBATCH --exclusive", "module load -q x"], [], Options("main", exclusive=True)),
        (["#SBATCH --exclusive"], ["--exclusive=mcs", "--exclude=n1"], Options("main")),
        (["#SBATCH --hint=multithread", "#SBATCH --threads-per-core=2"], [], Options("main")),
        (["#SBATCH --hint=compute_bound"], [], Options("main", one_thread=True)),
        ([], ["--threads-per-core", "1"], Options("main", one_thread=True)),
        ([], ["-B", "1:1:1"], Options("main", one_thread=True)),
        (["#SBATCH --reserv='r'", '#SBATCH -J "open'], [], Options("main", reservation="r")),
    ],
)
def test_a_kinds_options(directives, arguments, expected):
    kind = Kind(directives=directives, submit_arguments=arguments)
    assert kind_options(kind, "main") == expected


def test_a_kind_meets_the_limits_of_where_its_glideins_may_go():
    answers = Answers(
        partitions=[
            {"MaxTime": "01:00:00"},
            {"PartitionName": "long", "Default": "NO", "MaxTime": "2-00:00:00"},
            {"PartitionName": "old", "Default": "NO", "State": "DRAIN", "Alternate": "long"},
        ]
    )
    walltimes = [
        limits_for(answers, queue).max_walltime.amount for queue in ("", "main,long", "old")
    ]
    assert walltimes == [3600, 172800, 172800]
    assert limits_for(answers, "main", "--time-min=10").max_walltime is None


@pytest.mark.parametrize(("last", "offered"), [("main", True), ("old", False), ("gone", False)])
def test_a_kind_follows_a_chain_of_alternates(last, offered):
    old = {"PartitionName": "old", "Default": "NO", "State": "DRAIN", "Alternate": "older"}
    answers = Answers(partitions=[{}, old, old | {"PartitionName": "older", "Alternate": last}])
    glideins = GlideinSettings({"old": Kind()}, collector="pool")
    slurm = Slurm(ClientSettings(glideins=glideins), answers)
    assert fit_all(slurm, slurm.read(None))["old"].offered is offered


@pytest.mark.parametrize("plugins", ["JobSubmitPlugins", "CliFilterPlugins"])
def test_a_submit_plugin_may_send_a_job_anywhere(plugins):
    config, short = f"{CONFIG}{plugins} = lua\n", {"MaxTime": "01:00:00"}
    answers = Answers(nodes=[{"CoresPerSocket": 16}], partitions=[short], config=config)
    snapshot = answers.read()
    assert (snapshot.default_partition, snapshot.lists_all_partitions) == ("", False)
    assert limits_for(answers, "") == Limits(cpu_step=2)


@pytest.mark.parametrize(
    ("answers", "pinned"),
    [
        ({"texts": {"federation": "Federation: all\nSelf:       east:10.0.0.1:6817 ID:1\n"}}, True),
        ({"texts": {"federation": ""}, "tamper": failing("federation")}, True),
        ({"texts": {"federation": ""}}, False),
    ],
)
def test_glideins_stay_on_the_local_cluster_of_a_federation(answers, pinned, tmp_path):
    slurm, _ = adapter(Answers(config=DATABASE, **answers))
    assert ("--clusters=east" in slurm.submit_command(launch(tmp_path))) is pinned


@pytest.mark.parametrize(
    ("stderr", "refused"),
    [("error: Ask the help desk", True), ("Unable to contact slurm controller (connect)", False)],
)
def test_a_test_submission_tells_a_refusal_from_a_fault(stderr, refused, tmp_path):
    tamper = failing("--test-only", CommandError("sbatch", "exited with code 1", 1, stderr))
    slurm, _ = adapter(Answers(texts={"sbatch": ""}, tamper=tamper))
    with pytest.raises(SchedulerError, match=stderr[:12]) as caught:
        slurm.test_submit(launch(tmp_path))
    assert isinstance(caught.value, RejectedError) is refused
