"""The limits of associations and QOS.

sacctmgr's output here was recorded from Slurm 24.11, and that Slurm started a job at each of these
limits, and none beyond.
"""

import pytest

from glideway.client.glidein_settings import Kind
from glideway.client.schedulers.slurm.adapter import Slurm
from glideway.client.settings import ClientSettings
from glideway.common.runner import CommandError
from tests.client.schedulers.slurm_answers import CONFIG, Answers

ENFORCING = f"{CONFIG}ClusterName = testbed\nAccountingStorageEnforce = associations,limits,qos\n"
USER = """\
physics|biology||normal|||mem=2G|||/biology/0-pilot/
physics|physics||long,normal|normal|10:00:00||||/science/physics/0-pilot/
physics|physics|own|normal||00:30:00||||/science/physics/0-pilot/own/
"""
QOS = """\
normal||||||cpu=12||
long|OverPartQOS,PartitionTimeLimit|7-00:00:00||cpu=4||||
part|||cpu=2|cpu=8,mem=10G||||
secret||||||||
"""
PARTITIONS = {
    "main": {},
    "science": {"AllowAccounts": "science"},
    "biology": {"AllowAccounts": "biology"},
    "barred": {"DenyAccounts": "science,biology"},
    "secret": {"AllowQos": "secret"},
    "notlong": {"DenyQos": "long"},
    "bounded": {"QoS": "part"},
    "own": {},
}


def answers(user=USER, config=ENFORCING, **options):
    partitions = [
        {"PartitionName": name, "MaxTime": "1-00:00:00", **fields}
        for name, fields in PARTITIONS.items()
    ]
    texts = {"user": user, "qos": QOS}
    return Answers(partitions=partitions, config=config, texts=texts, **options)


def limits_for(queue, arguments="", **options):
    slurm = Slurm(ClientSettings(), answers(**options))
    return slurm.limits_for(Kind(submit_arguments=arguments.split()), queue, slurm.read(None))


def amounts(limits):
    """The most minutes, CPUs and memory, and the fewest CPUs."""
    bounds = (limits.max_cpus, limits.max_memory_mb, limits.min_cpus)
    return limits.max_walltime.amount // 60, *(each and each.amount for each in bounds)


@pytest.mark.parametrize(
    ("queue", "arguments", "expected"),
    [
        ("main", "", (600, 12, None, None)),
        ("science", "", (600, 12, None, None)),
        ("main", "-Abiology", (1440, 12, 2048, None)),
        ("main", "--qos=long", (10080, 4, None, None)),
        ("bounded", "", (600, 8, 10240, 2)),
        ("bounded", "-Abiology", (1440, 8, 10240, 2)),
        ("bounded", "--qos=long", (10080, 4, 10240, 2)),
        ("own", "", (30, 12, None, None)),
    ],
)
def test_a_kind_meets_the_limits_of_its_account_and_qos(queue, arguments, expected):
    limits = limits_for(queue, arguments)
    assert (limits.denied, amounts(limits)) == ("", expected)


@pytest.mark.parametrize(
    ("queue", "arguments", "cause"),
    [
        ("biology", "", "AllowAccounts"),
        ("barred", "", "DenyAccounts"),
        ("secret", "", "AllowQos"),
        ("notlong", "--qos=long", "DenyQos"),
        ("secret", "--qos=secret", "may not use that QOS"),
        ("main", "-Aother", "no association"),
    ],
)
def test_a_kind_is_denied(queue, arguments, cause):
    assert cause in limits_for(queue, arguments).denied


def test_a_routed_job_may_have_any_of_our_accounts_and_qos():
    limits = answers().read().limits
    assert {name for name, each in limits.items() if each.denied} == {"barred", "secret"}
    assert amounts(limits["main"]) == (10080, 12, None, None)


def test_limits_that_slurm_does_not_enforce_do_not_count():
    config = ENFORCING.replace(",limits,qos", "")
    assert amounts(limits_for("bounded", config=config)) == (1440, None, None, None)


def test_the_database_is_asked_rarely():
    commands = answers()
    slurm = Slurm(ClientSettings(), commands)
    for _ in range(3):
        slurm.read(None)
    assert [command[0] for command in commands.calls].count("sacctmgr") == 2


def database_is_down(command, text):
    if command[0] == "sacctmgr":
        raise CommandError("sacctmgr", "exited with code 1", 1)
    return text


@pytest.mark.parametrize("fault", [{"tamper": database_is_down}, {"user": ""}, {"user": USER[:-9]}])
def test_without_the_database_the_partitions_own_limits_remain(fault):
    snapshot = answers(**fault).read()
    assert amounts(snapshot.limits["barred"]) == (1440, None, None, None)
    assert snapshot.nodes[0].usable
    assert [note.partition(":")[0] for note in snapshot.notes] == [
        "the limits of accounts and QOS are unknown"
    ]
