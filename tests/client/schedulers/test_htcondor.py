import re
import subprocess
import sys
from unittest import mock

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from glideway.client.glidein_settings import Kind
from glideway.client.monitoring.metrics import summarize
from glideway.client.schedulers.htcondor import adapter
from glideway.client.schedulers.htcondor.adapter import HTCondor, with_ended
from glideway.client.schedulers.htcondor.messages import JobList, ReadRequest
from glideway.client.settings import ClientSettings
from glideway.client.snapshot import Job, Limits, Snapshot, State
from glideway.common.errors import SchedulerError
from glideway.common.messages.report import Amount, Capacity, Resources
from glideway.common.runner import Runner
from tests.client.schedulers.standins import Cluster, stand_in
from tests.support import shared_data, write_command

if sys.platform != "linux":
    pytest.skip("the bindings exist only for Linux", allow_module_level=True)

import classad2

from glideway.client.schedulers.htcondor.ads import (
    ENDED_ATTRIBUTES,
    JOB_ATTRIBUTES,
    add_ending,
    parse_job,
    parse_slots,
)
from glideway.client.schedulers.htcondor.policy import identity
from glideway.client.schedulers.htcondor.routing import Routes
from glideway.common.htcondor import queries

NOW = 1_800_000_000
NO_SLOTS = """echo '{"nodes": []}'"""
ODD_VALUES = st.one_of(
    st.sampled_from(
        [
            *("undefined", "error", "true", "{1}", "[a = 1]", "1 / 0", "TARGET.Cpus", "1e308"),
            *('real("NaN")', 'real("INF")', "absTime(0)", "absTime(1e17)", "relTime(9)"),
            *("RequestCpus + RequestMemory", '"\\351"', 'strcat("\\351")'),
        ]
    ),
    st.integers(-(2**63) + 1, 2**63 - 1).map(str),
    st.text(st.characters(min_codepoint=1, codec="utf-8"), max_size=200).map(classad2.quote),
)


def ad(**attributes):
    return classad2.ClassAd(f"[{'; '.join(f'{k} = {v}' for k, v in attributes.items())}]")


def job(**attributes):
    request = ReadRequest("queue", partition_attribute="Site", account="us")
    return parse_job(ad(**{"JobStatus": 1, **attributes}), "7.0", NOW, request)


def slot(state="Unclaimed", machine="a", **attributes):
    return ad(State=f'"{state}"', Machine=f'"{machine}"', **attributes)


def capacity(slots):
    return summarize(Snapshot(time=NOW, jobs=[], nodes=parse_slots(slots, None)))[0].capacity


@pytest.mark.parametrize(
    ("attributes", "state"),
    [
        ({"JobStatus": 1}, "idle"),
        ({"JobStatus": 2}, "running"),
        ({"JobStatus": 3}, "ended"),
        ({"JobStatus": 4}, "ended"),
        ({"JobStatus": 5, "HoldReasonCode": 1}, "held"),
        ({"JobStatus": 5, "HoldReasonCode": 16}, "idle"),
        ({"JobStatus": 6}, "running"),
        ({"JobStatus": 7, "HoldReasonCode": 16}, "running"),
        ({"JobStatus": 99}, "unknown"),
        ({"JobStatus": "error"}, "unknown"),
        ({"DeferralTime": NOW + 1}, "held"),
        ({"DeferralTime": NOW}, "idle"),
        ({"JobCoolDownExpiration": NOW + 1}, "held"),
        ({"Managed": '"External"'}, "held"),
        ({"Managed": '"External"', "RoutedToJobId": '"8.0"'}, "idle"),
        ({"Managed": '"External"', "JobUniverse": 9}, "idle"),
    ],
)
def test_states(attributes, state):
    assert job(**attributes).state == state


@pytest.mark.parametrize(
    ("attributes", "seconds"),
    [
        ({"EnteredCurrentStatus": NOW - 300}, 300),
        ({"EnteredCurrentStatus": NOW - 36000, "DeferralTime": NOW - 300}, 300),
        ({"EnteredCurrentStatus": NOW + 2}, 0),
    ],
)
def test_idle_time_runs_from_eligibility_not_submission(attributes, seconds):
    snapshot = Snapshot(time=NOW, jobs=[job(QDate=NOW - 36000, **attributes)], nodes=None)
    assert summarize(snapshot)[0].jobs.max_idle_time == seconds


def test_requests_are_evaluated_and_nonsense_takes_the_default():
    parsed = job(RequestCpus=1.5, RequestMemory="Size * 2", Size=512, RequestGPUs=2)
    assert (parsed.cpus, parsed.memory_mb, parsed.gpus) == (2, 1024, 2)
    parsed = job(RequestCpus=-3, RequestMemory="undefined", RequestGPUs="error")
    assert (parsed.cpus, parsed.memory_mb, parsed.gpus) == (1, 0, 0)


@pytest.mark.parametrize(
    ("attributes", "size"),
    [
        ({"RequestMemory": 2**30}, (2, 2**30, 1)),
        ({"JobUniverse": 11, "MaxHosts": 4}, (8, 400, 4)),
        ({"WantParallelScheduling": "true", "MaxHosts": 4}, (8, 400, 4)),
        ({"MaxHosts": 4}, (2, 100, 1)),
        ({"JobStatus": 2, "CpusProvisioned": 8, "MemoryProvisioned": 128}, (8, 128, 1)),
        ({"CpusProvisioned": 8}, (2, 100, 1)),  # left from before an eviction
        ({"JobUniverse": 9}, (0, 0, 0)),
        ({"JobUniverse": 9, "Owner": '"us"'}, (2, 100, 1)),
        ({"JobStatus": 2, "RemotePool": '"cm.example.org"'}, (0, 0, 0)),
        ({"JobStatus": 2, "RemotePool": '"cm.example.org"', "Owner": '"us"'}, (2, 100, 1)),
    ],
)
def test_a_job_counts_as_what_it_holds_in_this_pool(attributes, size):
    parsed = job(**{"RequestCpus": 2, "RequestMemory": 100, "RequestGpus": 1} | attributes)
    assert (parsed.cpus, parsed.memory_mb, parsed.gpus) == size


@pytest.mark.parametrize(("named", "kept"), [("8.0", ["7.0"]), ("9.0", ["7.0", "8.0"])])
def test_a_copy_is_dropped_only_if_its_original_is_in_this_schedd(named, kept):
    original, copy = job(), job(JobStatus=2, RequestCpus=4, EnteredCurrentStatus=NOW)
    copy.id, routes = "8.0", Routes()
    routes.add(original, ad(RoutedToJobId=f'"{named}"'))
    routes.add(copy, ad(RoutedFromJobId='"7.0"'))
    jobs = routes.without_copies([original, copy])
    assert [each.id for each in jobs] == kept
    assert (jobs[-1].state, jobs[-1].cpus, jobs[-1].started_at) == ("running", 4, NOW)


@pytest.mark.parametrize(
    ("start", "usable"),
    [
        ('TARGET.Owner == "us"', True),
        ('TARGET.Owner == "them"', False),
        ('Owner != "us" && TARGET.RequestCpus < 4', False),
        ("stringListMember(User, Members)", False),
        ("IsMember", False),
        ("KeyboardIdle > 900", False),
        ("KeyboardIdle > 9", True),
        ('Owner == "them" || TARGET.AcctGroup =?= "physics"', True),
        ("(TARGET.RequestGPUs ?: 0) > 0", True),
        ("WantsGpus", True),
        ("Start", True),
    ],
)
def test_start_closes_a_slot_only_if_it_refuses_every_job_of_ours(start, usable):
    policy = {"Members": '"them@here, us@there"', "IsMember": "stringListMember(User, Members)"}
    machine = slot(Start=start, KeyboardIdle=10, WantsGpus="RequestGPUs isnt undefined", **policy)
    assert parse_slots([machine], None, identity("us", "here"))[0].usable == usable


def test_a_glidein_for_another_system_meets_no_limit_of_this_pools_slots(tmp_path):
    snapshot = Snapshot(time=NOW, jobs=[], nodes=[], default_partition="default")
    snapshot.limits["default"] = Limits(cpu_step=8)
    scheduler = stand_in("htcondor", Cluster()).adapter(tmp_path)
    kinds = Kind(), Kind(directives=["Universe = grid"])
    assert [scheduler.limits_for(kind, "any", snapshot).cpu_step for kind in kinds] == [8, 1]


@given(st.dictionaries(st.sampled_from([*JOB_ATTRIBUTES, "Site"]), ODD_VALUES))
def test_any_ad_is_one_job_that_can_be_sent(attributes):
    parsed = job(**attributes)
    assert msgspec.json.decode(msgspec.json.encode(parsed), type=Job) == parsed
    assert parsed.count == 1
    assert 0 <= parsed.eligible_at <= NOW
    assert all(0 <= amount <= 10**18 for amount in (parsed.cpus, parsed.memory_mb, parsed.gpus))
    assert 0 < len(parsed.partitions[0]) <= 128


def test_only_our_jobs_have_a_label():
    ours, theirs = (job(Owner=owner, GlidewayTag='"t"') for owner in ('"us"', '"US"'))
    assert (ours.own, ours.label, theirs.own, theirs.label) == (True, "t", False, "")


def test_the_captured_partitionable_machine():
    text = shared_data("captures/htcondor/condor_status-long-partitionable.txt").read_text()
    slots = list(classad2.parseAds(text))
    assert (len(slots), len(parse_slots(slots, None))) == (5, 1)
    assert capacity(slots) == Capacity(Amount(8, 4), Amount(15940, 15428), Amount(0, 0))


@pytest.mark.parametrize(
    ("attributes", "free"),
    [
        ({}, 3),
        ({"state": "Backfill"}, 3),
        ({"Start": "TARGET.Project is 1"}, 3),
        ({"state": "Drained"}, 0),
        ({"Draining": "true"}, 0),
        ({"state": "Owner"}, 0),
        ({"state": "Claimed"}, 0),
        ({"Offline": "true"}, 0),
        ({"SlotBrokenReason": '"no disk"'}, 0),
        ({"Start": "false"}, 0),
    ],
)
def test_gpus_are_free_only_where_a_job_would_start(attributes, free):
    sizes = {"TotalSlotCpus": 8, "Cpus": 7, "TotalSlotGPUs": 4, "GPUs": 3, "Memory": 1}
    parent = slot(PartitionableSlot="true", TotalSlotMemory=2, **sizes, **attributes)
    child = slot("Claimed", DynamicSlot="true", GPUs=1)
    shadow = slot(PartitionableSlot="true", BackfillSlot="true", **sizes)
    assert capacity([parent, child, shadow]).gpus == Amount(4, free)


def test_a_start_that_is_not_utf8_does_not_hide_the_pools_capacity():
    assert capacity([slot(Cpus=2, Start='"\\351"'), slot(machine="b", Cpus=1)]).cpus.total == 3


def test_static_slots_add_up_by_machine():
    slots = [slot(state, Cpus=2) for state in ("Unclaimed", "Claimed", "Matched", "Owner")]
    slots.append(slot(machine="b", Cpus=1))
    assert [node.name for node in parse_slots(slots, None)] == ["a", "b"]
    assert capacity(slots).cpus == Amount(9, 3)


def test_a_machine_in_two_partitions_counts_once():
    nodes = parse_slots([slot("Claimed", Cpus=8, Site='"x"'), slot(Cpus=24)], "Site")
    assert [(node.partitions, node.total) for node in nodes] == [
        (("x",), Resources(cpus=8)),
        (("default",), Resources(cpus=24)),
    ]
    assert summarize(Snapshot(time=NOW, jobs=[], nodes=nodes))[0].capacity.cpus == Amount(32, 24)


@given(st.sets(st.integers(0, 5)), st.sets(st.integers(0, 5)))
def test_a_cluster_counts_once_however_queue_and_history_overlap(queued, ended):
    def listing(state, groups):
        jobs = [
            Job(id=f"7.{min(procs)}", array_id="7", count=len(procs), state=state, partitions=())
            for procs in groups
            if procs
        ]
        return JobList(jobs, {"7": 6} if jobs else {})

    queue = listing(State.IDLE, [queued])
    jobs = with_ended(queue, listing(State.ENDED, [{proc} for proc in ended]))
    assert sum(job.count for job in jobs) == (6 if queued or ended else 0)
    assert len({job.id for job in jobs}) == len(jobs)
    assert [job for job in jobs if job.state is not State.ENDED] == queue.jobs


@pytest.mark.parametrize("can_group", [True, False])
def test_queries_do_not_grow_with_the_queue_and_no_groups_is_not_no_jobs(tmp_path, can_group):
    calls = []
    for length in (2, 2000):
        system = stand_in("htcondor", Cluster())
        system.cluster.add("idle", tasks=length)
        system.schedd.can_group = can_group
        system.schedd.query = mock.Mock(wraps=system.schedd.query)
        assert sum(job.count for job in system.adapter(tmp_path).read(None).jobs) == length
        calls.append(system.schedd.query.call_count)
    assert calls[0] == calls[1]


@pytest.mark.parametrize("fails_for_own", [True, False])
def test_jobs_are_counted_when_only_one_grouped_query_comes_back_empty(tmp_path, fails_for_own):
    system = stand_in("htcondor", Cluster())
    system.cluster.add("idle", tasks=3)
    system.cluster.add("idle", tasks=2, own=True)
    query = system.schedd.query

    def unreliable(constraint="true", *arguments, **options):
        system.schedd.can_group = fails_for_own == ("!(Owner" in constraint)
        return query(constraint, *arguments, **options)

    system.schedd.query = unreliable
    jobs = system.adapter(tmp_path).read(None).jobs
    assert (sum(job.count for job in jobs), sum(job.count for job in jobs if job.own)) == (5, 2)


def test_our_glideins_are_read_in_pages(tmp_path, monkeypatch):
    monkeypatch.setattr(queries, "PAGE_ADS", 4)
    system = stand_in("htcondor", Cluster())
    system.schedd.tags[system.cluster.add("idle", tasks=12, own=True)[0].number] = "tag"
    query, lengths = system.schedd.query, []

    def measured(*arguments, **options):
        found = query(*arguments, **options)
        lengths.append(len(found))
        return found

    system.schedd.query = measured
    jobs = system.adapter(tmp_path).read(None).jobs
    assert sorted(job.id for job in jobs) == sorted(f"101.{number}" for number in range(12))
    assert max(lengths) == 4


@pytest.mark.parametrize("keeps_ended", [True, False])
def test_each_finished_job_is_told_and_older_ones_only_counted(tmp_path, keeps_ended):
    system = stand_in("htcondor", Cluster(NOW))
    system.schedd.keeps_ended = keeps_ended
    old, _, _, running = system.cluster.add("done", tasks=4)
    old.ended_at, running.state, running.ended_at = NOW - 250, "running", 0
    jobs = system.adapter(tmp_path).read(NOW - 120).jobs
    assert {job.id: (job.count, job.started_at, job.ended_at) for job in jobs} == {
        "101.1": (1, NOW - 300, NOW - 10),
        "101.2": (1, NOW - 300, NOW - 10),
        "101.3": (1, NOW - 300, 0),
        "101.ended": (1, 0, 0),
    }


def ended(tool_attribute=None, **attributes):
    usual = {"JobStatus": 4, "QDate": 10, "JobCurrentStartDate": 50, "ExitCode": 0}
    parsed = job(**usual | attributes)
    add_ending(parsed, ad(**usual | attributes), tool_attribute)
    return parsed


@pytest.mark.parametrize(
    ("attributes", "started_at", "succeeded"),
    [
        ({}, 50, True),
        ({"ExitCode": 1}, 50, False),
        ({"ExitBySignal": "true"}, 50, False),
        ({"JobStatus": 3, "LastJobStatus": 2}, 50, False),
        ({"JobStatus": 3, "LastJobStatus": 4}, 50, True),
        ({"JobStatus": 3, "LastJobStatus": 5}, 0, False),
    ],
)
def test_endings(attributes, started_at, succeeded):
    parsed = ended(**attributes)
    assert (parsed.started_at, parsed.succeeded) == (started_at, succeeded)


def test_a_finished_jobs_wait_began_at_the_last_eviction_before_its_start():
    assert [ended(LastVacateTime=at).eligible_at for at in (0, 30, 70)] == [10, 30, 10]
    assert ended(QDate=50).eligible_at == 50


@given(st.dictionaries(st.sampled_from([*ENDED_ATTRIBUTES, "Cmd"]), ODD_VALUES))
def test_any_ending_can_be_sent(attributes):
    parsed = ended("name", **attributes)
    assert msgspec.json.decode(msgspec.json.encode(parsed), type=Job) == parsed


@pytest.fixture
def read_with(tmp_path, monkeypatch):
    """Reads with shell lines in place of the child's answers."""

    def read(timeout=30, **answers):
        empty = """echo '{"jobs": [], "time": 5}'"""
        answers = {"queue": empty, "history": empty, "slots": NO_SLOTS, **answers}
        cases = "".join(f"""*'"{topic}"'*) {line};; """ for topic, line in answers.items())
        write_command(tmp_path, "query", f'case "$1" in {cases} esac')
        monkeypatch.setattr(adapter, "QUERY_COMMAND", [str(tmp_path / "query")])
        return HTCondor(ClientSettings(), Runner(timeout)).read(1)

    return read


@pytest.mark.parametrize(
    ("answer", "cause"),
    [("exit 1", "code 1"), ("true", "cut-off"), ("""echo '{"jobs": ['""", "cut-off")],
)
def test_a_failed_queue_query_is_never_an_empty_queue(read_with, answer, cause):
    with pytest.raises(SchedulerError, match=f"queue query .*{cause}"):
        read_with(queue=answer)


def test_a_hung_queue_query_ends_at_the_timeout(read_with):
    with pytest.raises(SchedulerError, match="command_timeout"):
        read_with(timeout=0.3, queue="sleep 3600 & sleep 3600")


def test_failed_history_and_slots_are_notes(read_with):
    snapshot = read_with(history="echo no file >&2; exit 1", slots="exit 1")
    assert (snapshot.time, snapshot.nodes) == (5, None)
    assert "capacity is unknown" in snapshot.notes[0]
    assert "no file" in snapshot.notes[1]


def test_only_overrides_that_lead_to_the_schedd_are_passed_on(read_with, monkeypatch, tmp_path):
    kept = {"CONDOR_CONFIG", "_CONDOR_SEC_TOKEN_DIRECTORY", "_condor_SCHEDD_HOST"}
    dropped = {"_CONDOR_CONDOR_Q_ONLY_MY_JOBS", "_condor_HISTORY"}
    for name in kept | dropped:
        monkeypatch.setenv(name, "x")
    read_with(slots=f"env >{tmp_path}/env; {NO_SLOTS}")
    passed = {line.partition("=")[0] for line in (tmp_path / "env").read_text().splitlines()}
    assert passed & (kept | dropped) == kept


def test_a_bug_report_may_keep_every_key_of_requests_and_answers(tmp_path):
    system = stand_in("htcondor", Cluster(NOW))
    system.cluster.add("running", tasks=2)
    texts, answer = [], system.answer

    def record(command, env, stdin):
        texts.extend([command[-1], answer(command, env, stdin)])
        return texts[-1]

    system.answer = record
    system.adapter(tmp_path).read(NOW - 120)
    system.adapter(tmp_path).read_in_detail()
    keys = set(re.findall(r'"([a-z_]+)":', " ".join(texts)))
    assert {"topic", "array_id", "reserved"} <= keys <= set(HTCondor.vocabulary.split())


def test_the_bindings_alone_are_no_installation(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CONDOR_CONFIG", "/dev/null")
    assert not HTCondor.installed()
    write_command(tmp_path, "condor_q", "")
    assert HTCondor.installed()


def test_the_parent_does_not_load_the_bindings():
    code = "import sys, glideway.client.schedulers.htcondor.adapter; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"htcondor2", "classad2"} & set(loaded)
