"""Reading PBS Pro. The captures' values are those of their SOURCES.md."""

import calendar
import json
import re
from collections import Counter

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from glideway.client.glidein_settings import GlideinSettings, Kind
from glideway.client.monitoring.metrics import summarize
from glideway.client.schedulers.pbs import pro
from glideway.client.schedulers.pbs.jobs import select_request, to_jobs
from glideway.client.schedulers.pbs.nodes import pbs_nodes
from glideway.client.schedulers.pbs.parse import from_json, from_text, megabytes, queue_from_json
from glideway.common.errors import RejectedError, SchedulerError
from glideway.common.messages.report import Resources
from glideway.common.runner import CommandError
from tests.client.schedulers.launches import launch
from tests.client.schedulers.standins import Cluster, stand_in
from tests.client.schedulers.standins.pbs import document
from tests.fixtures.schedulers.recording import FOLDER, replay
from tests.support import shared_data

JOB = {"Job_Name": "a", "Job_Owner": "alice@login1", "job_state": "Q", "queue": "main"}
EXECUTION = {"queue_type": "Execution"}


@pytest.fixture
def system():
    return stand_in("pbs", Cluster())


def capture(name):
    return shared_data(f"captures/pbspro/{name}").read_text()


def parse(output, tool=None):
    return to_jobs(from_json(output).each_job(), select_request, "user1", tool, [])


def states(jobs):
    return Counter(job.state for job in jobs)


def test_captured_history():
    jobs = parse(capture("qstat-x-f.json"), "Resource_List.award_category")
    assert [job.state for job in jobs] == ["ended", "ended", "ended", "held"]
    assert [job.cpus for job in jobs] == [8320, 8320, 6240, 2080000]
    assert [job.succeeded for job in jobs] == [False, False, True, False]
    first, held = jobs[0], jobs[3]
    assert first.started_at == calendar.timegm((2025, 7, 23, 15, 35, 36))
    assert (first.ended_at - first.started_at, first.walltime) == (21743, 6 * 3600)
    assert (first.tool_text, held.tool_text, held.started_at) == ("INCITE", "", 0)


def test_idle_time_begins_when_the_captured_dependency_was_met():
    first, *_ = parse(capture("qstat-x-f.json").replace('"job_state":"F"', '"job_state":"Q"'))
    assert first.eligible_at == calendar.timegm((2025, 7, 22, 14, 48, 21))
    assert first.started_at == 0  # as after a requeue


def test_captured_queues(system, tmp_path):
    queues = capture("qstat-Q-f.json")
    system.edit_output = lambda output: queues if '"Queue"' in output else output
    snapshot = system.adapter(tmp_path).read(None)
    kinds = {name: queue["queue_type"] for name, queue in json.loads(queues)["Queue"].items()}
    closed = [name for name, starts in snapshot.partitions.items() if not starts]
    assert len(snapshot.partitions) == 34
    assert [kinds[name] for name in closed].count("Execution") == 3
    (node,) = snapshot.nodes
    assert {kinds[name] for name in node.partitions} == {"Execution"}
    assert not {"R5515331", "M5937698", "S5945379"} & set(node.partitions)


def test_captured_text_with_wrapped_values_and_a_blank_line():
    listed = from_text(capture("qstat-f.txt").rstrip() + "\n\n", "Job Id")
    for job in listed.values():
        wanted = [key for key in job if key.startswith("Resource_List.")]
        job["Resource_List"] = {key.partition(".")[2]: job.pop(key) for key in wanted}
    assert listed["68350.mycluster"]["Error_Path"].endswith("/PTOscaletest/testjob.err")
    jobs = parse(document(0, Jobs=listed))
    assert states(jobs) == {"idle": 2, "running": 2, "held": 2}
    cpus = {state: sum(job.cpus for job in jobs if job.state == state) for state in states(jobs)}
    assert cpus == {"idle": 480, "running": 96, "held": 96}
    assert max(job.walltime for job in jobs) > 24 * 3600


@given(st.text(), st.text())
@example("007", r"\d")
@example("inf", 'f() {\n echo "a"\n}')
@example("1e999", "\\")
@example('a","job_state":"R', '"},"job_state":"R","x":{"y":"')
@example(r"\ud800", "\x1b\r")
def test_no_text_of_a_user_changes_a_job(name, value):
    odd = JOB | {"comment": name, "Variable_List": {'A"\\': value}, "Submit_arguments": value}
    jobs = parse(document(0, Jobs={"1.h": JOB, "2.h": odd | {"Job_Name": name}, "3.h": JOB}))
    assert [(job.id, job.state) for job in jobs] == [(f"{n}.h", "idle") for n in (1, 2, 3)]


def test_raw_line_breaks_in_variables():
    output = document(0, Jobs={"1.h": JOB | {"Variable_List": {"F": "() {\n a\n}\n"}}})
    assert states(parse(output.replace("\\n", "\n"))) == {"idle": 1}


@pytest.mark.parametrize("style", [{}, {"indent": "\t", "separators": (",", ":\t")}])
def test_valid_json_keeps_its_text(style):
    job = JOB | {"job_state": "F", "Job_Name": 'a "b" \\ é', "Variable_List": {}, "x": [1, "a"]}
    output = json.dumps({"timestamp": 1, "Jobs": {"1.h": job}}, **style)
    assert [job.tool_text for job in parse(output, "name")] == ['a "b" \\ é']


@pytest.mark.parametrize(
    ("letters", "state"),
    [("RE", "running"), ("QT", "idle"), ("HWSU", "held"), ("FXM", "ended"), ("Z", "unknown")],
)
def test_states(letters, state):
    listed = {f"{n}.h": JOB | {"job_state": letter} for n, letter in enumerate(letters)}
    assert states(parse(document(0, Jobs=listed))) == {state: len(letters)}


@pytest.mark.parametrize(
    ("array", "waiting"),
    [
        ({"job_state": "B"}, {"idle": 3}),
        ({"job_state": "H"}, {"held": 3}),
        ({"job_state": "B", "max_run_subjobs": 2}, {"held": 3}),
        ({"job_state": "B", "max_run_subjobs": 3}, {"idle": 1, "held": 2}),
    ],
)
def test_an_array_holds_back_its_tasks_and_is_no_job_itself(array, waiting):
    tasks = {f"9[{n}].h": JOB | {"job_state": letter} for n, letter in enumerate("XQRRQQ")}
    jobs = parse(document(0, Jobs={"9[].h": JOB | array, **tasks}))
    assert states(jobs) == {"ended": 1, "running": 2, **waiting}
    assert {job.origin for job in jobs} == {"9[].h"}


def test_select_statements():
    select = {"select": "2:ncpus=4:mem=1gb:ngpus=2+mem=512mb:host=a"}
    assert select_request(select) == Resources(9, 2560, 4)
    assert select_request({"select": 40, "ncpus": 8320}) == Resources(8320, 0, 0)
    sizes = ["1048576", "1025kb", "2GB", "1mw", "1tb", "@n1[0]"]
    assert list(map(megabytes, sizes)) == [1, 2, 2048, 8, 2**20, 0]


def test_which_queues_a_node_serves():
    queues = {"all": EXECUTION, "own": EXECUTION | {"hasnodes": "True"}}
    queues |= {"gpu": EXECUTION | {"default_chunk": {"Qlist": "g"}}, "in": {"queue_type": "Route"}}
    vnodes = {"a": {}, "b": {"queue": "own"}, "c": {"resources_available": {"Qlist": "f,g"}}}
    nodes = pbs_nodes({name: v | {"state": "free"} for name, v in vnodes.items()}, queues, {})
    assert [node.partitions for node in nodes] == [("all",), ("own",), ("all", "gpu")]


@pytest.mark.parametrize("state", ["job-exclusive", "resv-exclusive", "job-busy,offline", "Stale"])
def test_nodes_with_nothing_free(system, tmp_path, state):
    system.cluster.add("running", gpus=1)
    system.edit_output = lambda output: output.replace('"free"', f'"{state}"')
    gpus = summarize(system.adapter(tmp_path).read(None))[0].capacity.gpus
    assert (gpus.total, gpus.free) == (4, 0)


def test_history_is_bounded_by_time_and_number(system, tmp_path, monkeypatch):
    cluster, adapter = system.cluster, system.adapter(tmp_path)
    cluster.add("done", ended_at=cluster.now - 5000)
    for _ in range(3):
        cluster.add("done")
    snapshot = adapter.read(cluster.now - 60)
    assert (len(snapshot.jobs), snapshot.notes) == (3, [])
    monkeypatch.setattr(pro, "MAX_HISTORY", 2)
    snapshot = adapter.read(cluster.now - 60)
    assert len(snapshot.jobs) == 2
    assert "3 ended" in snapshot.notes[0]


def test_a_job_that_ends_during_a_reading_counts_once(system, tmp_path):
    (task,) = system.cluster.add("running")

    def end(command):
        if command[0] == "qselect":
            task.state, task.ended_at = "done", system.cluster.now

    system.before_call = end
    assert states(system.adapter(tmp_path).read(system.cluster.now - 60).jobs) == {"ended": 1}


def test_a_job_without_an_owner_is_an_error_that_quotes_nobody(system, tmp_path):
    system.cluster.add("idle")
    system.edit_output = lambda output: output.replace("Job_Owner", "secret")
    with pytest.raises(SchedulerError, match="qstat printed") as caught:
        system.adapter(tmp_path).read(None)
    assert "secret" not in str(caught.value)


def with_imitation(output, *, job_id, section=""):
    """As if the last job but one had a variable whose name closes its record and opens another."""
    record = "".join(f'\n            "{k}":"{v}",' for k, v in (JOB | {"job_state": "F"}).items())
    name = (
        f'A":"a"\n            }}\n        }}{section or ","}\n        "{job_id}":{{{record}'
        '\n            "Variable_List":{\n                "PBS_O_HOME'
    )
    parts = output.split("PBS_O_HOME")
    return "PBS_O_HOME".join(parts[:-2]) + name + "PBS_O_HOME".join(parts[-2:])


@pytest.mark.parametrize(
    ("spelling", "section"),
    [
        ("{}.head", ""),
        ("0{}.HEAD.example.org", ""),
        ("{}", ""),
        ("{}.\\u0068ead", ""),
        ("99{}.head", '\n    },\n    "Other":{'),
        ("99{}.head", '\n    },\n    "Jobs":{'),
    ],
)
def test_variables_cannot_replace_or_hide_a_job(system, tmp_path, spelling, section):
    first, *_ = [system.cluster.add("idle")[0] for _ in range(3)]
    odd = {"job_id": spelling.format(first.number), "section": section}
    system.edit_output = lambda out: with_imitation(out, **odd) if '"Jobs"' in out else out
    with pytest.raises(SchedulerError, match="imitate job records"):
        system.adapter(tmp_path).read(None)


def test_an_imitation_with_another_indent_replaces_no_job(system, tmp_path):
    first, *_ = [system.cluster.add("idle")[0] for _ in range(3)]
    heading = f'"{first.number}.head"'

    def edit(output):
        before, _, after = with_imitation(output, job_id=heading[1:-1]).rpartition(heading)
        return f"{before} {heading}{after}"

    system.edit_output = lambda out: edit(out) if '"Jobs"' in out else out
    with pytest.raises(SchedulerError, match="imitate job records"):
        system.adapter(tmp_path).read(None)


def test_the_captured_listing_passes_for_real():
    assert len(queue_from_json(capture("qstat-x-f.json")).jobs) == 4


def test_variables_of_a_finished_job_cannot_end_a_live_one(system, tmp_path):
    live, *_ = [system.cluster.add(state)[0] for state in ("running", "done", "done")]
    odd = {"job_id": f"{live.number}.head"}
    system.edit_output = lambda out: with_imitation(out, **odd) if "-x" in system.calls[-1] else out
    snapshot = system.adapter(tmp_path).read(system.cluster.now - 60)
    assert states(snapshot.jobs) == {"running": 1, "ended": 2}


@pytest.mark.parametrize(
    ("name", "started", "unstarted"),
    [
        ("pbs-deleted-array", "152[1] 153", 3),
        ("pbs-deleted-array-v23", "152[1] 153", 3),
        # PBS has dropped the records of 21[1] and 21[2], which ran too.
        ("pbs-partly-run-arrays", "15[2] 15[6] 21[3] 21[4]", 10),
    ],
)
def test_a_deleted_arrays_waiting_tasks_never_started(name, started, unstarted):
    ended = [job for job in replay(name).jobs if job.state == "ended"]
    assert [job.id.removesuffix(".head") for job in ended if job.started_at] == started.split()
    assert sum(not job.started_at and not job.succeeded for job in ended) == unstarted


def test_time_on_hold_or_behind_a_dependency_is_no_wait():
    jobs = {job.id: job for job in replay("pbs-deleted-array").jobs}
    for job in jobs["153.head"], jobs["154.head"]:
        assert job.started_at == job.eligible_at >= job.submitted_at + 13


@pytest.mark.parametrize(
    ("owner", "letter", "comment", "never"),
    [
        ("user1", "Q", "Can Never Run: Insufficient amount of resource: ncpus (R: 9 T: 8)", True),
        ("user1", "Q", "Not Running: Insufficient amount of resource: ncpus", False),
        ("user1", "R", "Can Never Run: can't fit in the largest placement set", False),
        ("alice", "Q", "Can Never Run: Not enough total nodes available", False),
    ],
)
def test_the_scheduler_says_which_of_our_jobs_never_start(owner, letter, comment, never):
    job = JOB | {"Job_Owner": f"{owner}@h", "job_state": letter, "comment": comment}
    (found,) = parse(document(0, Jobs={"1.h": job}))
    assert (found.user, found.never_starts) == (owner, comment if never else "")


@pytest.mark.parametrize("check_limits", [True, False])
def test_a_glidein_may_wait_for_a_larger_node_from_a_cloud(system, tmp_path, check_limits):
    comment = "Can Never Run: Insufficient amount of resource: ncpus (R: 9 A: 8 T: 8)"
    job = JOB | {"Job_Owner": "pilot@h", "job_state": "Q", "comment": comment}
    system.edit_output = lambda output: (
        document(0, Jobs={"1.h": job}) if '"Jobs"' in output else output
    )
    system.cluster.add("idle")
    kinds = {"main": Kind(check_limits=check_limits)}
    adapter = system.adapter(tmp_path, glideins=GlideinSettings(kinds, collector="pool"))
    assert [bool(job.never_starts) for job in adapter.read(None).jobs] == [check_limits]


def submit_with_answer(system, folder, code, stderr, stdout=""):
    def answer(command):
        raise CommandError("qsub", f"exited with code {code}", code, stderr, stdout)

    system.before_submission = answer
    with pytest.raises(SchedulerError) as caught:
        system.adapter(folder).submit(launch(folder))
    return caught.value


def test_the_recorded_refusal_of_a_hook(system, tmp_path):
    said = dict(re.findall(r"(?m)^(\w+): (.*)", (FOLDER / "pbs-hook/qsub.txt").read_text()))
    error = submit_with_answer(system, tmp_path, int(said["exit"]), said["stderr"])
    assert isinstance(error, RejectedError)
    assert "Please give a project with -A" in str(error)


@pytest.mark.parametrize(
    ("code", "stderr", "stdout", "refused"),
    [
        (32, "qsub: warning: connect to the portal, your grant timed out", "", True),
        (15175 % 256, "qsub: jobscript size exceeded the jobscript_max_size", "", True),
        (32, "wrapper: broken pipe", "", False),
        (32, "qsub: could not log the job", "7.head\n", False),
        (15031 % 256, "qsub: Protocol error", "", False),
        (15010 % 256, "qsub: System error: ", "", False),
        (None, "qsub: Please give a project with -A", "", False),
    ],
)
def test_which_exit_codes_prove_a_refusal(system, tmp_path, code, stderr, stdout, refused):
    error = submit_with_answer(system, tmp_path, code, stderr, stdout)
    assert isinstance(error, RejectedError) == refused
