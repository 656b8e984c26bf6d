"""What a saved bug report keeps of a scheduler's output."""

import re
import shlex

import pytest
from msgspec.structs import asdict

from glideway.client.bug_report import bug_report
from glideway.client.reader import Reader
from glideway.client.settings import ClientSettings
from glideway.common.runner import Exchange
from tests.client.schedulers.standins import Cluster, Machine, stand_in


def saved(scheduler, output):
    reader = Reader(ClientSettings(scheduler=scheduler))
    reader.runner.transcript = [Exchange(["1"], output=output)]
    return bug_report(reader, None).splitlines()[-1]


@pytest.mark.parametrize("address", ["2001:620:0:1::5", "2001:db8:0:0:0:0:0:1", "2001:620::"])
def test_ipv6_addresses_are_replaced(address):
    assert saved("kubernetes", f'"{address}" 10:00:00') == '"name1" 10:00:00'


def test_words_outside_the_vocabulary_are_replaced():
    assert saved("pbs", "max harm Job_Owner") == "name1 name2 Job_Owner"


def test_a_name_is_not_taken_for_a_column_or_a_month():
    assert saved("lsf", "MAX max Max Jan jan") == "MAX name1 name2 Jan name3"


@pytest.mark.parametrize(
    ("scheduler", "output"),
    [
        ("kubernetes", '{"creationTimestamp":"2027-01-01T10:00:00Z","phase":"Pending"}'),
        ("lsf", '{"JOBID":"7","STAT":"PSUSP","EXEC_HOST":""}'),
    ],
)
def test_the_fields_that_an_adapter_reads_stay(scheduler, output):
    assert saved(scheduler, output) == output


NAMES = {"name": "thesis", "queue": "atlas"}


def facts(snapshot):
    """All that a snapshot holds, apart from names and from what depends on the clock."""
    named = {"id", "array_id", "partitions", "label", "user", "name", "eligible_at", "offers"}
    records = [asdict(each) for each in [*snapshot.jobs, *snapshot.nodes]]
    kept = [{key: record[key] for key in record.keys() - named} for record in records]
    return kept, list(snapshot.partitions.values()), snapshot.all_users, snapshot.notes


def replay(report):
    """Returns what answers each command with the next output of a saved report."""
    exchanges = iter(report.split("\n\n$ ")[1:])

    def answer(command, env, stdin):
        line, _, output = next(exchanges).partition("\n")
        saved_command = shlex.split(line)
        assert saved_command[0] == command[0]
        if command[-1].startswith("--Format="):  # Slurm's columns have a new token each time
            old, new = (words[-1].rpartition(";")[2] for words in (saved_command, command))
            return re.sub(f"(?<=[|;]){re.escape(old)}(?=[|\n])", new, output)
        return output

    return answer


@pytest.mark.parametrize("scheduler", ["slurm", "gridengine", "lsf", "pbs", "torque"])
def test_a_saved_report_has_no_names_and_the_adapter_reads_the_same_from_it(scheduler, tmp_path):
    cluster = Cluster(machines=[Machine("zeus", gpus=2), Machine("hera", closed=True)])
    system = stand_in(scheduler, cluster)
    for state in sorted({"idle", "running", "held", "dependent", "done", "failed"} - system.lacks):
        cluster.add(state, cpus=2, gpus=1, **NAMES)
    cluster.start(cluster.add("idle", tasks=4, **NAMES)[0])
    reader = Reader(ClientSettings(scheduler=scheduler))
    reader.scheduler, reader.runner.transcript = system.adapter(tmp_path), []
    live = system.answer

    def record(command, env, stdin):
        reader.runner.transcript.append(Exchange(command, output=live(command, env, stdin)))
        return reader.runner.transcript[-1].output

    system.answer = record
    original = reader.scheduler.read(cluster.now - 60)
    report = bug_report(reader, None)
    assert not re.findall("thesis|atlas|zeus|hera|alice|somebody|someone|main|head", report)
    system.answer = replay(report[:-1])
    assert facts(system.adapter(tmp_path).read(cluster.now - 60)) == facts(original)
