"""What is Grid Engine's own. test_contract.py has the rest, and tests/system the real thing."""

import subprocess
import time
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from glideway.client.glidein_settings import GlideinSettings, Kind
from glideway.client.glideins.worker import job_script
from glideway.client.monitoring.machine_report import measure
from glideway.client.monitoring.metrics import summarize
from glideway.client.schedulers.base import PartialHistoryError
from glideway.client.schedulers.gridengine import submit
from glideway.client.schedulers.gridengine.accounting import parse_finished
from glideway.client.schedulers.gridengine.adapter import GridEngine, GridEngineSettings
from glideway.client.schedulers.gridengine.jobs import to_jobs, with_details
from glideway.client.schedulers.gridengine.nodes import open_queues, to_nodes
from glideway.client.schedulers.gridengine.parse import (
    JobDetails,
    QstatListing,
    QueueInstance,
    parse_amount,
    parse_details,
    parse_listing,
    parse_tasks,
)
from glideway.client.schedulers.launch import Launch
from glideway.client.snapshot import Job, Snapshot, State
from glideway.common.checks import examine
from glideway.common.errors import RejectedError, SchedulerError
from glideway.common.messages.glideins import Shape
from glideway.common.messages.report import Amount
from glideway.common.runner import CommandError
from tests.client.schedulers.launches import launch
from tests.client.schedulers.standins import Cluster, stand_in
from tests.client.schedulers.standins.gridengine import COMPLEXES
from tests.client.test_migrate import loaded, real
from tests.support import shared_data, write_command

USUAL = GridEngineSettings().complexes()


@pytest.fixture
def system():
    return stand_in("gridengine", Cluster())


def total(listing):
    jobs, nodes = to_jobs(listing, USUAL, "user1"), to_nodes(listing, USUAL)
    queues = open_queues(listing.instances)
    return summarize(Snapshot(time=0, jobs=jobs, nodes=nodes, partitions=queues))[0]


def failing(system, program, code, said="", when=lambda _: True):
    def fail(command):
        if command[0] == program and when(command):
            raise CommandError(program, "failed", code, said)

    system.before_call = fail


@pytest.mark.parametrize(
    ("name", "counts", "running_slots", "cpus", "sizes"),
    [
        ("qstat-r", (1, 6, 1), 1, Amount(1, 0), {"1046.1-10:2": (5, 1, 360)}),
        ("qstat-f-g-dt", (2, 3, 1), 3, Amount(16, 1), {"89": (1, 2, 0), "72": (1, 8, 0)}),
    ],
)
def test_captures(name, counts, running_slots, cpus, sizes):
    listing = parse_listing(shared_data(f"captures/gridengine/{name}.xml").read_text())
    section = total(listing)
    assert (section.jobs.running, section.jobs.idle, section.jobs.held) == counts
    assert (section.jobs.requested.running.cpus, section.capacity.cpus) == (running_slots, cpus)
    found = {job.id: (job.count, job.cpus, job.walltime) for job in to_jobs(listing, USUAL, "")}
    assert sizes.items() <= found.items()


@pytest.mark.parametrize(
    ("letters", "state"),
    [
        *((each, "idle") for each in ("qw", "Rq")),
        *((each, "held") for each in ("hqw", "hRwq", "Eqw", "Ehqw", "s", "S", "T", "Rts")),
        *((each, "running") for each in ("r", "t", "Rr", "hr", "dr", "dt")),
        ("z", "unknown"),
    ],
)
def test_states(system, adapter, letters, state):
    system.cluster.add("idle")
    system.edit_output = lambda output: output.replace(">qw<", f">{letters}<")
    assert [job.state for job in adapter.read(None).jobs] == [state]


@given(st.lists(st.tuples(st.integers(1, 999), st.integers(0, 99), st.integers(1, 9)), min_size=1))
def test_task_lists(parts):
    text = ",".join(f"{first}-{first + more}:{step}" for first, more, step in parts)
    assert sum(map(len, parse_tasks(text))) == sum(more // step + 1 for _, more, step in parts)


@given(st.integers(0, 9), st.lists(st.integers(1, 9), max_size=3), st.integers(1, 20))
def test_a_throttle_loses_no_task(running, waiting, throttle):
    array = Job(id="", array_id="7", state=State.IDLE, partitions=())
    jobs = [replace(array, id=f"7.{i}", count=count) for i, count in enumerate(waiting)]
    jobs += [replace(array, state=State.RUNNING, started_at=1)] * running
    jobs = list(with_details(jobs, {"7": JobDetails(1, throttle)}))
    idle = sum(job.count for job in jobs if job.state is State.IDLE)
    assert idle == min(sum(waiting), max(0, throttle - running))
    assert sum(job.count for job in jobs) == running + sum(waiting)


@given(st.text())
def test_no_request_breaks_the_list(text):
    system = stand_in("gridengine", Cluster())
    system.cluster.add(
        "idle", name=text, walltime=text.replace("&", "").replace("<", "").replace(">", "")
    )
    assert total(parse_listing(system.listing(system.live()))).jobs.idle == 1


@pytest.mark.parametrize(
    ("text", "amount"),
    [
        *[("2G", 2**31), ("2g", 2e9), ("1.5K", 1536), ("2(0 1)", 2), ("1024T", 2**50)],
        *[("0x10K", 16384), ("010M", 2**23), ("1e3", 1000), ("1::", 3600), ("2:01:00:09", 176409)],
        *[("INFINITY", 0), ("1e999", 0), ("9" * 400, 0), ("-1", 0), ("nan", 0)],
    ],
)
def test_amounts(text, amount):
    assert parse_amount(text) == amount


@pytest.mark.parametrize(("kind", "gpus"), [("YES", 16), ("HOST", 4), ("JOB", 2), ("NO", 2)])
def test_a_request_counts_as_the_site_defined_it(kind, gpus):
    complexes = USUAL.as_defined(COMPLEXES.replace("JOB", kind))
    assert complexes.size({"gpu": "2"}, slots=8, hosts=2).gpus == gpus


@pytest.mark.parametrize(
    ("states", "free", "is_open"),
    [(("", ""), 24, True), (("d", "a"), 0, True), (("au", "E"), 0, False)],
)
def test_a_host_in_two_queues_counts_once(states, free, is_open):
    values = {"num_proc": ("hl", 32)}
    instances = [
        QueueInstance(q, "n1", s, 32, 4, 0, values) for q, s in zip("ab", states, strict=True)
    ]
    assert total(QstatListing([], instances)).capacity.cpus == Amount(32, free)
    assert open_queues(instances)["b"] is is_open


@pytest.mark.parametrize("used", [0, 3])
def test_a_disabled_host_has_only_its_jobs_slots_reserved(used):
    nodes = to_nodes(QstatListing([], [QueueInstance("a", "n1", "d", 16, used, 0, {})]), USUAL)
    (group,) = measure(Snapshot(time=0, jobs=[], nodes=nodes)).values()
    assert (group.reserved.cpus, group.closed) == (used, 0 if used else 1)


def test_qhost_tells_the_slot_limit_that_qstat_hides(system, adapter):
    system.cluster.machines[1:] = []
    (machine,) = system.cluster.machines
    assert adapter.read(None).nodes[0].total.cpus == machine.cpus  # one queue needs no qhost
    answer, instances = system.answer, system.instances
    system.instances = lambda running: (
        part.replace("main@", queue) for queue in ("main@", "side@") for part in instances(running)
    )
    qhost = (
        f"<qhost><host name='global'/><host name='{machine.name}'>"
        f"<resourcevalue name='slots' dominance='hc'>{machine.cpus + 2}.000000</resourcevalue>"
        "</host></qhost>"
    )
    system.answer = lambda c, *rest: qhost if c[0] == "qhost" else answer(c, *rest)
    assert adapter.read(None).nodes[0].total.cpus == machine.cpus + 2
    qhost = qhost[:-9]
    snapshot = adapter.read(None)
    assert snapshot.nodes[0].total.cpus == machine.cpus
    assert "miscounted: qhost printed output that is cut off" in snapshot.notes[0]


def test_time_on_hold_is_not_idle_time(system, adapter):
    (task,) = system.cluster.add("dependent", age=36000)
    seen_held = adapter.read(None).time
    task.state = "idle"
    assert [adapter.read(None).jobs[0].eligible_at for _ in range(2)] == [seen_held] * 2


def test_the_forms_of_univa():
    numbers = (
        "<JB_job_number>7</JB_job_number><JB_submission_time>1591881748652</JB_submission_time>"
    )
    assert parse_details(f"{numbers}<></detailed_job_info>") == {"7": JobDetails(1591881748)}
    record = (
        f"{'=' * 62}\nqname  a\nowner  b\njobname  c\njobnumber  7\ntaskid  undefined\n"
        "pe_taskid  NONE\nproject  bio\nqsub_time  06/11/2020 13:22:28.652\n"
        "start_time  06/11/2020 13:22:37.680\nend_time  06/11/2020 13:27:51.500\n"
        "slots  2\nfailed  0\nexit_status  0\n"
    )
    part = record.replace("NONE", "1.node").replace("exit_status  0", "exit_status  1")
    (job,) = parse_finished(record + part, USUAL, "b", "project", [])
    assert job.ended_at == datetime(2020, 6, 11, 13, 27, 51, 500000, UTC).timestamp()
    assert (job.succeeded, job.tool_text, job.cpus) == (True, "bio", 2)


def test_a_qacct_that_cannot_select_by_end(system, adapter):
    system.cluster.add("done")
    system.cluster.add("done")[0].ended_at -= 200
    answer = system.answer
    system.answer = lambda c, *rest: answer([*c, "-E", "-m"] if c[0] == "qacct" else c, *rest)
    failing(system, "qacct", 1, "usage: qacct [options]", when=lambda command: "-E" in command)
    assert [job.id for job in adapter.read(time.time() - 120).jobs] == ["101"]


def test_without_an_accounting_file_the_history_is_partial(system, adapter):
    missing = "/var/lib/gridengine/default/common/accounting: No such file or directory"
    failing(system, "qacct", 1, missing)
    with pytest.raises(PartialHistoryError, match="no accounting file"):
        adapter.read_history(1)


def test_a_slow_qacct_is_left_alone_for_a_while(system, adapter):
    failing(system, "qacct", None)
    assert "finished jobs are unknown" in adapter.read(1).notes[0]
    system.before_call = lambda _: None
    assert "too slow" in adapter.read(1).notes[0]
    assert "qacct" not in [command[0] for command in system.calls]


def test_a_default_filter_makes_the_queue_unknown(adapter, tmp_path, monkeypatch):
    monkeypatch.setenv("SGE_ROOT", str(tmp_path))
    monkeypatch.setenv("SGE_CELL", ".")
    (tmp_path / "common").mkdir()
    (tmp_path / "common/sge_qstat").write_text("# -q main\n-u $user -s r\n")
    assert adapter.read(None).jobs == []
    (tmp_path / "common/sge_qstat").write_text("-u $user -q main\n")
    with pytest.raises(SchedulerError, match=r"-q in .*sge_qstat"):
        adapter.read(None)


@pytest.mark.parametrize("program", ["qhold", "qdel"])
def test_a_failed_cancellation_is_told(system, adapter, tmp_path, program):
    adapter.submit(launch(tmp_path, count=2))
    jobs = adapter.read(None).jobs
    failing(system, program, 1)
    with pytest.raises(SchedulerError, match=program):
        adapter.cancel_pending(jobs)
    assert len(system.live()) == 2


def test_a_job_under_another_name_is_never_deleted(system, adapter, tmp_path):
    adapter.submit(launch(tmp_path))
    jobs = adapter.read(None).jobs
    system.cluster.tasks[0].name = "mine"
    adapter.remove(jobs)
    assert len(system.live()) == 1


@pytest.mark.parametrize(
    "wrong",
    [
        {"directives": ["#$ -A x -t 1-9"]},
        {"body": "true\n#$ -t 1-9"},
        {"submit_arguments": ["-w", "v"]},
        {"submit_arguments": ["-cwd", "job.sh"]},
    ],
)
def test_options_that_would_spoil_the_count_are_refused(system, adapter, tmp_path, wrong):
    with pytest.raises(RejectedError):
        adapter.submit(launch(tmp_path, **wrong))
    assert system.calls == []


def test_a_lost_reply_is_no_refusal():
    said = "Unable to run job: failed receiving gdi request response for mid=1"
    assert not submit.is_refusal(CommandError("qsub", "failed", 1, said))


def test_the_sites_names_are_used(system, tmp_path):
    adapter = system.adapter(tmp_path, gridengine=GridEngineSettings("openmp", "h_rss", "ngpus"))
    script = adapter.render(launch(tmp_path, shape=Shape(4, 4000, 10, 2, 60), memory_margin=1))
    assert "#$ -pe openmp 4\n#$ -l h_rss=1000M\n#$ -l ngpus=2\n#$ -l h_rt=00:01:00\n" in script


def test_the_qstat_of_pbs_is_not_ours(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    write_command(tmp_path, "qstat", "exit 1")
    assert not GridEngine.installed()
    write_command(tmp_path, "qconf", "exit 1")
    assert GridEngine.installed()


def test_the_migrated_site_renders_valid_scripts(adapter, tmp_path):
    settings = loaded(real("zeuthen"), tmp_path)
    assert len(settings.glideins.partitions) == 6
    for name, kind in settings.glideins.partitions.items():
        shape = kind.sizing.largest
        body, _ = job_script.render(settings, name, shape, "the.tag", shares_files=True)
        glideins = Launch("the.tag", kind, "", shape, 1, body, tmp_path)
        command, script = adapter.render(glideins).split("\n", 1)
        subprocess.run(["bash", "-n"], input=script, text=True, check=True)
        head = script.partition("unset LC_ALL")[0].splitlines()
        assert head == ["#!/bin/bash", "#$ -wd /tmp", "#$ -notify", *glideins.directives([])]
        assert "#$ -l h_rt=24:00:00" in head
        assert command.startswith(f"# qsub {' '.join(kind.submit_arguments)} ")
        assert command.rpartition(" -N ")[2].startswith("the.tag ")


def doctor_finding(system, tmp_path, kind, environments="make\nsmp\n", **options):
    def answer(command, env, stdin):
        if command == ["qconf", "-spl"] and not environments:
            raise CommandError("qconf", "failed", 1, "no parallel environment defined\n")
        return environments if command == ["qconf", "-spl"] else usual(command, env, stdin)

    usual, system.answer = system.answer, answer
    glideins = kind and GlideinSettings({"main": kind}, max_total=1, collector="localhost")
    adapter = system.adapter(tmp_path, glideins=glideins, gridengine=GridEngineSettings(**options))
    return examine("", adapter.doctor_check)


@pytest.mark.parametrize(
    ("kind", "options", "result", "words"),
    [
        (Kind(max_gpus=1), {}, "ok", "resource gpu and the parallel environment smp"),
        (Kind(), {"parallel_environment": "s*", "gpu_resource": "x"}, "ok", "environment s*"),
        (Kind(max_cpus=1), {"parallel_environment": "x"}, "ok", "resource h_vmem"),
        (Kind(), {"parallel_environment": "x"}, "failed", "gridengine.parallel_environment"),
        (Kind(), {"environments": ""}, "failed", "gridengine.parallel_environment"),
        (Kind(max_gpus=1), {"gpu_resource": "x"}, "failed", "gridengine.gpu_resource"),
        (Kind(), {"memory_resource": "x"}, "failed", "gridengine.memory_resource"),
        (None, {"memory_resource": "x"}, "warning", "gridengine.memory_resource"),
    ],
)
def test_doctor_checks_the_names_that_the_site_needs(
    system, tmp_path, kind, options, result, words
):
    finding = doctor_finding(system, tmp_path, kind, **options)
    assert finding.result == result
    assert words in finding.detail


def test_doctor_only_warns_if_qconf_is_refused(system, tmp_path):
    def refuse(command, env, stdin):
        raise CommandError("qconf", "failed", 1, "denied")

    system.answer = refuse
    assert doctor_finding(system, tmp_path, Kind()).result == "warning"
