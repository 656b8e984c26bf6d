"""LSF: the captures, and what the contract does not reach. No real LSF runs in these tests."""

import contextlib
import re
import subprocess
from collections import Counter
from datetime import UTC, datetime

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from glideway.client.glideins.worker import job_script
from glideway.client.schedulers.base import Account
from glideway.client.schedulers.launch import Launch
from glideway.client.schedulers.lsf import submit
from glideway.client.schedulers.lsf.parse import (
    BhostsRecord,
    BjobsRecord,
    Reservations,
    parse_date,
    parse_records,
    served_hosts,
    to_jobs,
    to_nodes,
)
from glideway.common.errors import RejectedError, SchedulerError
from glideway.common.messages.report import Resources
from glideway.common.runner import CommandError
from tests.client.schedulers.launches import launch, queued
from tests.client.schedulers.standins import Cluster
from tests.client.schedulers.standins.lsf import ME, Commands
from tests.client.test_migrate import loaded, real
from tests.support import shared_data

DOWN = "LSF is down. Please wait ...\n"


def at(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


NOW = at("2027-01-01 00:10")


def capture(name):
    return shared_data(f"captures/lsf/{name}").read_text()


def job(stat="PEND", rules=Reservations(), **fields):  # noqa: B008
    return to_jobs([BjobsRecord("7", stat, **fields)], NOW, "me", rules, [])[0]


@pytest.fixture
def system():
    return Commands(Cluster())


def failing(program, stderr):
    def fail(command):
        if command[0] == program:
            raise CommandError(program, "exited with code 255", 255, stderr)

    return fail


def test_the_bjobs_capture():
    jobs = to_jobs(parse_records(capture("bjobs.json"), BjobsRecord), NOW, "me", Reservations(), [])
    assert Counter(j.state for j in jobs) == {"running": 4, "idle": 3}
    assert sum(j.cpus for j in jobs if j.state == "running") == 4
    assert [(j.cpus, j.memory_mb) for j in jobs if j.state == "idle"] == [(1, 512)] * 2 + [(2, 512)]


def test_the_bhosts_capture_has_a_full_but_healthy_host():
    hosts = parse_records(capture("bhosts.json"), BhostsRecord)
    (node,) = to_nodes(hosts, {"main": ["all"]}, {}, {}, {}, Counter(), [])
    assert (node.total.cpus, node.unused.cpus, node.usable) == (4, 0, True)


def test_the_values_of_the_delimited_capture():
    names = "jobid stat _ exec_host user slots _ _ queue finish_time start_time _ submit_time _"
    lines = capture("bjobs-delimited.txt").split("\n")
    records = [dict(zip(names.split(), line.split("|"), strict=True)) for line in lines]
    rows = [BjobsRecord(**{k: v for k, v in record.items() if k != "_"}) for record in records]
    jobs = to_jobs(rows, at("2027-02-02 15:00"), "user1", Reservations(), [])
    assert Counter(j.state for j in jobs) == {"running": 3, "idle": 2, "ended": 2}
    assert [j.id for j in jobs if j.succeeded] == ["764399747"]
    assert (jobs[5].started_at, jobs[5].ended_at) == (at("2026-12-31 23:48"), 0)


def test_the_dates_of_the_wide_capture():
    dates = re.findall(r"\d\d/\d\d-\S+", capture("bjobs-w-W.txt"))
    submitted, started, ended = (parse_date(date, NOW) for date in dates)
    assert (started - submitted, ended - started) == (2, 30)


@pytest.mark.parametrize(
    ("text", "moment"),
    [
        ("Dec 31 23:50", "2026-12-31 23:50"),
        ("Feb 29 08:00", "2024-02-29 08:00"),
        ("Jan  1 00:11 E", "2027-01-01 00:11"),
        ("Mar  3 04:05 2021", "2021-03-03 04:05"),
        ("Mar  3 04:05:06 2021 L", "2021-03-03 04:05:06"),
    ],
)
def test_dates(text, moment):
    assert parse_date(text, NOW) == at(moment)


@seed(1)
@given(st.integers(10**9, 3 * 10**9), st.integers(0, 360 * 86400))
def test_a_date_without_a_year_comes_back(now, age):
    text = datetime.fromtimestamp(now - age, UTC).strftime("%b %e %H:%M:%S")
    assert parse_date(text, now) == now - age


@seed(1)
@given(st.lists(st.sampled_from(["rusage[", "mem=", "ptile=", "9" * 400, "0", "/task", "]", "G"])))
def test_no_requirement_spoils_a_reading(parts):
    found = job(combined_resreq="".join(parts), job_name="".join(parts))
    assert (found.state, found.count) == ("idle", 1)
    assert found.memory_mb >= 0


@pytest.mark.parametrize(
    ("stat", "reason", "state", "started"),
    [
        ("PEND", "Job slot limit reached;", "idle", False),
        ("PEND", "Dependency condition invalid or never satisfied;", "held", False),
        ("PEND", "The job has a specified start time;", "held", False),
        ("PEND", "The job array has reached its running element limit;", "held", False),
        ("PSUSP", "", "held", False),
        ("USUSP", "", "held", True),
        ("SSUSP", "", "held", True),
        ("UNKWN", "", "unknown", True),
    ],
)
def test_states(stat, reason, state, started):
    found = job(stat, pend_reason=reason, start_time="Jan  1 00:05")
    assert (found.state, found.started_at > 0) == (state, started)


@pytest.mark.parametrize("late", [{"ipendtime": "35700"}, {"specified_start_time": "Jan  1 00:05"}])
def test_idle_time_counts_from_eligibility(late):
    assert NOW - job(submit_time="Dec 31 14:10", **late).eligible_at == 300


@pytest.mark.parametrize(
    ("requirement", "rules", "size"),
    [
        ("select[mem>9] rusage[gmem=5:mem=100.00]", Reservations(), (100, 0)),
        ("rusage[mem=2.00]", Reservations("G", per_task=True), (8192, 0)),
        ("rusage[mem=1GB/job]", Reservations("K", per_task=True), (1024, 0)),
        ("rusage[mem=100.00:ngpus_physical=1.00] span[ptile=2]", Reservations(), (200, 2)),
        ("rusage[ngpus_physical=1.00/task]", Reservations(), (3072, 4)),
    ],
)
def test_memory_and_gpus(requirement, rules, size):
    found = job(rules=rules, nreq_slot="4", combined_resreq=requirement, memlimit="3 G")
    assert (found.memory_mb, found.gpus) == size


@pytest.mark.parametrize("text", ["90.0", "90.0/n1", "01:30:00"])
def test_walltime(text):
    assert job(runtimelimit=text).walltime == 5400


def test_the_clusters_settings_decide_what_memory_means(system, adapter):
    system.unit, system.parameters["RESOURCE_RESERVE_PER_TASK"] = "GB", "Y"
    system.cluster.add("idle", cpus=3, memory_mb=2048)
    assert adapter.read(None).jobs[0].memory_mb == 6144


def test_which_hosts_serve_a_queue():
    groups, everyone = {"big": ["a", "b", "(", "-", ")"]}, set("abcd")
    assert served_hosts(["big/+2", "c+1", "~b"], groups, everyone) & everyone == {"a", "c"}
    assert served_hosts(["all", "~big/"], groups, everyone) == {"c", "d"}


@pytest.mark.parametrize("field", ["SLOTS", "SUBMIT_TIME"])
@pytest.mark.parametrize("value", ["secret", "9" * 400, "-3"], ids=["word", "huge", "negative"])
def test_a_job_that_cannot_be_read_spoils_only_itself(system, adapter, field, value):
    system.cluster.add("running", own=True, name="glideway.a.b.c")
    system.cluster.add("idle", cpus=3)
    usual = system.record
    system.record = lambda task: usual(task) | ({field: value} if task.own else {})
    snapshot = adapter.read(None)
    glidein, other = snapshot.jobs
    assert (glidein.state, glidein.label, glidein.user) == ("running", "glideway.a.b.c", ME)
    assert (glidein.started_at > 0, other.cpus, other.user) == (True, 3, "someone")
    assert snapshot.notes == ["bjobs shows a size or a time that cannot be read, for 1 job(s)"]


def test_a_host_that_cannot_be_read_spoils_only_itself():
    hosts, notes = [BhostsRecord("a", "ok", "?", "0"), BhostsRecord("b", "ok", "4", "0")], []
    assert [node.name for node in to_nodes(hosts, {}, {}, {}, {}, Counter(), notes)] == ["b"]
    assert "1 host" in notes[0]


@pytest.mark.parametrize(
    ("user", "reason", "never"),
    [
        ("me", "Job no longer satisfies queue TASKLIMIT configuration", True),
        ("me", "Dependency condition invalid or never satisfied", True),
        ("me", "Job dependency condition not satisfied", False),
        ("me", "There are no suitable hosts for the job", False),
        ("other", "Job no longer satisfies queue TASKLIMIT configuration", False),
    ],
)
def test_reasons_that_mean_never(user, reason, never):
    assert job(user=user, pend_reason=f"{reason};").never_starts == (reason if never else "")


def test_a_host_without_a_slot_limit_and_with_memory_that_nobody_reserved():
    hardware, load = {"a": ["X86_64", "Xeon", "1.0", "8", "16G"]}, {"a": ["ok", "2G"]}
    (node,) = to_nodes(
        [BhostsRecord("a", "ok", "-", "3")], {}, {}, hardware, load, Counter(a=1024), []
    )
    assert (node.total, node.unused) == (Resources(8, 16384), Resources(5, 2048))


def test_no_job_found_is_an_empty_queue_but_a_dead_lsf_is_not(system, adapter):
    system.before_call = failing("bjobs", "No unfinished job found\n")
    assert adapter.read(None).jobs == []
    system.before_call = failing("bjobs", DOWN * 2 + "No unfinished job found\n")
    with pytest.raises(SchedulerError, match="LSF is down"):
        adapter.read(None)


def test_waiting_messages_may_come_before_the_answer(system, adapter):
    system.cluster.add("idle")
    system.edit_output = lambda output: DOWN + output
    snapshot = adapter.read(None)
    assert (len(snapshot.jobs), len(snapshot.nodes), snapshot.notes) == (1, 1, [])


@pytest.mark.parametrize(("level", "all_users"), [(1, True), (2, False), (4, False), (5, True)])
def test_security_levels(system, adapter, level, all_users):
    adapter.account, system.parameters["SECURE_JOB_INFO_LEVEL"] = Account(1000, ME), level
    snapshot = adapter.read(None)
    assert snapshot.all_users == all_users
    assert "SECURE_JOB_INFO_LEVEL" in snapshot.notes[0]


@pytest.mark.parametrize(("attribute", "text"), [("proj_name", "default"), ("x", ""), (None, "")])
def test_tool_attributes(system, tmp_path, attribute, text):
    system.cluster.add("done")
    snapshot = system.adapter(tmp_path, tool_attribute=attribute).read(system.cluster.now - 60)
    assert (snapshot.jobs[0].tool_text, bool(snapshot.notes)) == (text, attribute == "x")


@pytest.mark.parametrize("broken", ["bjobs", "bresume"])
def test_a_glidein_that_bstop_caught_running_is_resumed_despite_a_fault(
    system, adapter, tmp_path, broken
):
    adapter.submit(glidein := launch(tmp_path))
    (task,) = system.cluster.tasks

    def start_then_break(command):
        if command[0] == "bstop":
            system.cluster.start(task)
            system.before_call = failing(broken, DOWN)

    system.before_call = start_then_break
    with contextlib.suppress(SchedulerError):
        adapter.cancel_pending(queued(adapter, glidein))
    assert task.state == {"bjobs": "running", "bresume": "suspended"}[broken]
    system.before_call = lambda command: None
    adapter.tidy_up(adapter.read(None), tmp_path)
    assert task.state == "running"


def test_a_bkill_that_hangs_after_a_harmless_complaint_has_failed(system, adapter, tmp_path):
    def hang(command):
        if command[0] == "bkill":
            raise CommandError("bkill", "gave no answer", None, "Job <7>: Job has already finished")

    adapter.submit(glidein := launch(tmp_path))
    system.before_call = hang
    with pytest.raises(SchedulerError, match="no answer"):
        adapter.remove(queued(adapter, glidein))


@pytest.mark.parametrize(
    ("stderr", "sure"),
    [
        ("nope: No such queue. Job not submitted.", True),
        ("Request aborted by esub. Job not submitted.", True),
        ("Failed in an LSF library call: Communication time out. Job not submitted.", False),
    ],
)
def test_refusals(system, adapter, tmp_path, stderr, sure):
    system.before_submission = failing("bsub", stderr)
    with pytest.raises(SchedulerError) as caught:
        adapter.submit(launch(tmp_path))
    assert isinstance(caught.value, RejectedError) == sure


def test_our_name_and_logs_win_and_the_sites_size_wins(tmp_path):
    arguments = ["-J", "x[1-9]", "-r", "-oo", "out", "-q", "long"]
    glidein = launch(tmp_path, count=3, submit_arguments=arguments, directives=["#BSUB -W 5"])
    log = f"{tmp_path}/{glidein.tag}.%J.%I.log"
    ours = ["-rn", "-J", f"{glidein.tag}[1-3]", "-o", log, "-e", log]
    assert submit.command(glidein) == ["bsub", "-q", "long", *ours]
    assert re.findall("-W .*", submit.script(glidein)) == ["-W 5"]


@pytest.mark.parametrize(
    "kind",
    [{"submit_arguments": ["-K"]}, {"submit_arguments": ["ls"]}, {"directives": ["#BSUB -Q 1"]}],
)
def test_options_that_break_counting_are_refused(adapter, tmp_path, kind):
    with pytest.raises(RejectedError, match=next(iter(kind))):
        adapter.submit(launch(tmp_path, **kind))


@pytest.mark.parametrize("site", ["aachen", "aachen.gpu", "mainz_gpu"])
def test_migrated_files_render_valid_scripts(site, tmp_path):
    settings, tag = loaded(real(site), tmp_path), "glideway.a.b.c"
    kind = settings.glideins.partitions["main"]
    shape = kind.sizing.largest
    body, _ = job_script.render(settings, "main", shape, tag, shares_files=True)
    glidein = Launch(tag, kind, kind.queue, shape, 1, body, tmp_path)
    script = submit.script(glidein)
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    head = re.match(r"(#.*\n)+", script)[0].splitlines()
    assert kind.directives
    assert {*kind.directives, f"#BSUB -n {shape.cpus}"} <= set(head)
    assert submit.command(glidein)[:4] == ["bsub", "-rn", "-J", tag]
