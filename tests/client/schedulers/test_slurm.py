"""The adapter on faults, captures and queues that the testbed cannot have."""

import os
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glideway.client.glidein_settings import GlideinSettings, Kind
from glideway.client.monitoring.metrics import summarize
from glideway.client.schedulers.slurm.amounts import count_gpus, parse_time_limit
from glideway.client.schedulers.slurm.controller import parse_controller
from glideway.client.schedulers.slurm.parse import parse_tasks
from glideway.client.snapshot import State
from glideway.common.errors import ConfigError, SchedulerError
from tests.client.schedulers.slurm_answers import CONFIG, NOW, Answers
from tests.support import shared_data


def total(jobs=(), **options):
    return summarize(Answers(jobs, **options).read())[0]


def counts(jobs):
    metrics = total(jobs).jobs
    return metrics.running, metrics.idle, metrics.held


def tasks(text, **fields):
    return {"ArrayJobID": 900, "ArrayTaskID": text, **fields}


def capture(name):
    return shared_data(f"captures/slurm/{name}").read_text().splitlines()


@pytest.mark.parametrize(
    ("fields", "state"),
    [
        ({"Reason": "Priority"}, State.IDLE),
        ({"Reason": "QOSMaxJobsPerUserLimit"}, State.IDLE),
        ({"Reason": "PartitionDown"}, State.IDLE),
        ({"Reason": "ReqNodeNotAvail, UnavailableNodes:a,b"}, State.IDLE),
        ({"Reason": "BeginTime"}, State.IDLE),  # which has passed
        ({"Reason": "PartitionDown", "EligibleTime": NOW + 60}, State.HELD),
        ({"Reason": "Dependency", "EligibleTime": "N/A"}, State.HELD),
        ({"Reason": "JobHeldUser"}, State.HELD),
        ({"Reason": "InvalidAccount"}, State.HELD),
        ({"Reason": "launch failed requeued held", "PriorityLong": 0}, State.HELD),
        ({"State": "EXPEDITING"}, State.IDLE),
        ({"State": "REQUEUE_HOLD"}, State.HELD),
        ({"State": "SUSPENDED"}, State.HELD),
        ({"State": "CONFIGURING"}, State.RUNNING),
        ({"State": "COMPLETING"}, State.RUNNING),
        ({"State": "CANCELLED", "Reason": "JobHeldUser"}, State.ENDED),
        ({"State": "HIBERNATING"}, State.UNKNOWN),
    ],
)
def test_states(fields, state):
    assert [job.state for job in Answers([fields]).read().jobs] == [state]


def test_idle_time_counts_from_eligibility_by_the_controllers_clock():
    assert total([{}]).jobs.max_idle_time == 300
    assert total([{"EligibleTime": "N/A"}]).jobs.max_idle_time == 0


@pytest.mark.parametrize("reason", ["JobArrayTaskLimit", "Resources"])
@pytest.mark.parametrize(
    ("running", "waiting", "expected"),
    [(2, "3-4%2", (2, 0, 2)), (1, "3-9%3", (1, 2, 5)), (1, "3-4%9", (1, 2, 0))],
)
def test_a_throttle_leaves_only_its_room_idle(reason, running, waiting, expected):
    started = [tasks(number, State="RUNNING") for number in range(running)]
    assert counts([*started, tasks(waiting, Reason=reason)]) == expected


@given(st.lists(st.tuples(st.integers(0, 999), st.integers(0, 99), st.integers(1, 9)), min_size=1))
def test_task_lists_count_as_ranges_do(parts):
    text = ",".join(f"{first}-{first + length}:{step}" for first, length, step in parts)
    count = sum(len(range(first, first + length + 1, step)) for first, length, step in parts)
    assert parse_tasks(text) == (count, None)
    assert parse_tasks(f"{text},5000%4") == (count + 1, 4)


def test_a_job_in_several_partitions_shows_in_each_and_counts_once():
    site, partitions = summarize(Answers([{"Partition": "short,long"}]).read())
    assert [part.jobs.idle for part in (site, partitions["short"], partitions["long"])] == [1, 1, 1]


@pytest.mark.parametrize(
    ("gres", "gpus"),
    [
        ("gpu:2", 2),
        ("gpu:a100:4(S:0-1)", 4),
        ("gpu:t4:1,gpu:l4:2", 3),
        ("gpu:1g.5gb:2(IDX:0,3),shard:8", 2),
        ("gres:gpu:2", 2),
        ("gres/gpu:a100", 1),
        ("cpu=3,gres/gpu=2,gres/gpumem=9", 2),
        ("(null)", 0),
    ],
)
def test_gres(gres, gpus):
    assert count_gpus(gres) == gpus


@pytest.mark.parametrize("per_node", ["N/A", "gres/gpu:a100:2"])
def test_gpus_in_tres_count_once(per_node):
    tres = "cpu=1,mem=1.50G,gres/gpu=2,gres/gpu:a100=2"
    (job,) = Answers([{"tres-alloc": tres, "tres-per-node": per_node}]).read().jobs
    assert (job.gpus, job.memory_mb) == (2, 1536)


def test_the_captured_queue():
    columns = ("Partition", "State", "NumCPUs", "Reason")
    lines = capture("squeue-all-states-25.11.txt")
    jobs = (
        Answers(dict(zip(columns, line.split("|")[:4], strict=True)) for line in lines).read().jobs
    )
    assert Counter(job.state for job in jobs) == {"running": 15, "idle": 8, "held": 3, "ended": 29}
    cpus = {state: sum(job.cpus for job in jobs if job.state is state) for state in State}
    assert (cpus[State.RUNNING], cpus[State.IDLE]) == (78, 42 - 2 * 2)


@given(st.text("\n\r|;, 12N/A"), st.text())
def test_no_text_changes_a_count_or_another_label(odd, any_text):
    own = {"UserID": os.getuid()}
    names = [odd, "glideway.ab.main", any_text]
    jobs = Answers([{**own, "Name": name, "Reason": odd} for name in names]).read().jobs
    assert [(job.state, job.label) for job in jobs] == [(State.IDLE, name) for name in names]


def test_an_own_job_never_shows_without_its_label():
    def drop_names(command, text):
        return text.splitlines(keepends=True)[0] if ",Name:" in command[-1] else text

    with pytest.raises(SchedulerError, match="no name"):
        Answers([{"UserID": os.getuid()}], tamper=drop_names).read()


@pytest.mark.parametrize("program", ["squeue", "scontrol"])
@pytest.mark.parametrize("spoil", [lambda _: "", lambda text: text[:-9], lambda _: "secret\n"])
def test_spoilt_output_is_an_error(program, spoil):
    slurm = Answers([{}], tamper=lambda call, text: spoil(text) if call[0] == program else text)
    with pytest.raises(SchedulerError, match=f"^{program} printed"):
        slurm.read()


BAD_ROWS = [{"JobID": "secret"}, {"SubmitTime": "secret"}, tasks("1,3,5..."), tasks("9-1")]


@pytest.mark.parametrize("fields", BAD_ROWS)
@pytest.mark.parametrize("name", ["glideway.ab.cd.ef", "pilot-7"])
def test_a_bad_row_that_may_be_a_glidein_is_an_error_that_does_not_quote_it(fields, name):
    glideins = GlideinSettings({"main": Kind()}, collector="pool", other_pilots=["pilot-*"])
    with pytest.raises(SchedulerError) as error:
        Answers([fields | {"UserID": os.getuid(), "Name": name}]).read(glideins=glideins)
    assert "secret" not in str(error.value)


@pytest.mark.parametrize("fields", BAD_ROWS)
@pytest.mark.parametrize("whose", [{}, {"UserID": os.getuid(), "Name": "analysis"}])
def test_any_other_bad_row_spoils_only_itself(fields, whose):
    snapshot = Answers([fields | whose, {}]).read()
    assert [job.id for job in snapshot.jobs] == ["2"]
    assert snapshot.notes == ["left out 1 job that squeue showed in an unknown form"]


@pytest.mark.parametrize("fields", [{"NumCPUs": "many"}, {"tres-alloc": "mem=1e999Q"}])
def test_a_job_of_an_unreadable_size_still_counts(fields):
    snapshot = Answers([fields | {"UserID": os.getuid()}, {"NumCPUs": 4}]).read()
    assert [(job.state, job.cpus) for job in snapshot.jobs] == [(State.IDLE, 1), (State.IDLE, 4)]
    assert snapshot.notes == ["took 1 job of an unreadable size to ask for one CPU"]


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        *((reason, reason) for reason in ("PartitionConfig", "MaxMemPerLimit", "QOSMinGRES")),
        *((reason, reason) for reason in ("QOSMaxWallDurationPerJobLimit", "AssocMaxMemPerNode")),
        *((reason, "") for reason in ("QOSMaxNodePerUserLimit", "PartitionDown", "AssocGrpGRES")),
        (
            "Job's account not permitted to use this partition (main allows a not secret)",
            "account not permitted in the partition",
        ),
    ],
)
def test_only_our_own_jobs_are_said_to_wait_for_ever(reason, expected):
    own = {"UserID": os.getuid(), "Reason": reason}
    jobs = Answers([own, {"Reason": reason}, own | {"Partition": "a,b"}]).read().jobs
    assert [job.never_starts for job in jobs] == [expected, "", ""]


@pytest.mark.parametrize(("uid", "hidden"), [(0, False), (64030, False), (1000, True)])
def test_private_jobs_are_hidden_from_ordinary_accounts(uid, hidden):
    assert parse_controller(CONFIG.replace("none", "accounts,jobs"), uid).hides("jobs") is hidden


def test_a_gap_longer_than_slurms_memory_is_noted():
    assert Answers().read(NOW - 300).notes == []
    assert "MinJobAge" in Answers().read(NOW - 301).notes[0]


@pytest.mark.parametrize("age", ["30<", "1.5", "-1", ""])
def test_an_unreadable_memory_of_ended_jobs_is_a_clear_error(age):
    slurm = Answers(tamper=lambda _, text: text.replace("300 sec", f"{age} sec"))
    with pytest.raises(SchedulerError, match="scontrol"):
        slurm.read(NOW - 60)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("5:00", 300), ("2:03:04", 7384), ("12-02:03:00", 1044180), ("UNLIMITED", 0), ("NOT_SET", 0)],
)
def test_time_limits(text, seconds):
    assert parse_time_limit(text) == seconds


FINISHED = {"State": "TIMEOUT", "BatchHost": "n1", "StartTime": NOW - 60, "EndTime": NOW - 9}


def test_only_what_has_happened_has_a_time():
    changes = [{}, {"State": "RUNNING"}, {"State": "PENDING"}, {"BatchHost": "n/a"}]
    jobs = Answers([FINISHED | change for change in changes]).read().jobs
    assert [job.started_at for job in jobs] == [NOW - 60, NOW - 60, 0, 0]
    assert [job.ended_at for job in jobs] == [NOW - 9, 0, 0, NOW - 9]


@given(st.text("\n\r|;, 12N/A") | st.text())
def test_a_comment_names_its_own_jobs_tool_only(text):
    slurm = Answers([{**FINISHED, "Comment": comment} for comment in (text, "bwa", "(null)")])
    assert [job.tool_text for job in slurm.read(tool_attribute="comment").jobs] == [text, "bwa", ""]


def test_the_queue_is_still_read_without_tools():
    slurm = Answers([FINISHED], tamper=lambda call, text: "" if "WCKey" in call[-1] else text)
    snapshot = slurm.read(tool_attribute="wckey")
    assert len(snapshot.jobs) == 1
    assert "tools" in snapshot.notes[0]


def test_an_unknown_tool_attribute_is_refused():
    with pytest.raises(ConfigError, match="did you mean `comment`"):
        Answers().read(tool_attribute="coment")
