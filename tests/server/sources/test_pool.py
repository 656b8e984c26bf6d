import asyncio
import contextlib
import json
import sys
from unittest import mock

import htcondor2
import msgspec
import pytest
from classad2 import ClassAd, ExprTree
from hypothesis import given
from hypothesis import strategies as st

from glideway.common.errors import ConfigError, SchedulerError
from glideway.common.messages.glideins import FreeSlot, Need, Shape
from glideway.server.settings import ServerSettings
from glideway.server.sources.pool import classes, query, slots
from glideway.server.sources.pool import demand as pool
from glideway.server.sources.pool import jobs as job_ads
from glideway.server.sources.pool.demand import Pool
from glideway.server.sources.pool.messages import (
    JobClass,
    PoolState,
    ScheddAddress,
    ScheddDemand,
)
from tests.support import eventually, is_gone, write_command

# Runs the script named like the schedd that the request is for, or else `collector`.
STAND_IN = r"""name=$(sed -n 's/.*"name":"\([^"]*\)".*/\1/p'); exec "${0%/*}/${name:-collector}" """


@pytest.fixture
def daemons_of(tmp_path, monkeypatch):
    """Says what each daemon does from now on: a script, a count of jobs or a list of schedds."""
    write_command(tmp_path, "query", STAND_IN)
    monkeypatch.setattr(pool, "QUERY_COMMAND", [str(tmp_path / "query")])

    def behave(**daemons):
        for name, does in daemons.items():
            if isinstance(does, list):
                does = PoolState([ScheddAddress(each, "", "") for each in does])
            elif isinstance(does, int):
                does = ScheddDemand([JobClass(Need(Shape(), does, 100), {})] if does else [])
            if not isinstance(does, str):
                does = f"echo '{json.dumps(msgspec.to_builtins(does))}'"
            write_command(tmp_path / "new", name, does)
            (tmp_path / "new" / name).replace(tmp_path / name)

    return behave


@pytest.fixture
def source():
    with contextlib.closing(Pool(ServerSettings(collector="cm"))) as source:
        yield source


def jobs(demand):
    return sum(each.need.count for each in demand.classes)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [({"b": "echo refused >&2; exit 1"}, "refused"), ({"b": "echo '{'"}, "garbled"),
     ({"collector": ["a"]}, "no longer lists")],
)  # fmt: skip
def test_a_lost_schedds_answer_counts_until_it_is_too_old(daemons_of, source, fault, cause):
    daemons_of(collector=["a", "b"], a=3, b=4)
    assert jobs(source.read()) == 7
    daemons_of(a=0, **fault)
    source._schedds["b"].answered_at -= 200
    demand = source.read()
    assert jobs(demand) == 4
    assert demand.classes[0].need.age >= 300
    assert [note for note in demand.notes if note.startswith("schedd b") and cause in note]
    source._schedds["b"].answered_at -= 101
    assert source.read().classes == []
    daemons_of(collector=["a", "b"], b=1)
    demand = source.read()
    assert (jobs(demand), demand.notes) == (1, [])


def test_hung_schedds_hold_up_no_other_and_are_asked_once(daemons_of, source, tmp_path):
    hung = {f"h{n}": f"echo $$ >>{tmp_path}/pids; exec sleep 600" for n in range(3)}
    daemons_of(collector=[*hung, "a"], a=3, **hung)
    eventually(lambda: jobs(source.read(patience=0.1)) == 3)
    daemons_of(a=5)
    eventually(lambda: jobs(source.read(patience=0.1)) == 5)
    assert "schedd h0: its jobs are not counted: it is slow to answer" in source.read().notes
    assert source.unread_schedds() == list(hung)
    pids = eventually(lambda: len(found := (tmp_path / "pids").read_text().split()) == 3 and found)
    source.close()
    eventually(lambda: all(is_gone(int(pid)) for pid in pids))


def test_a_slow_first_answer_is_not_read_as_no_demand(daemons_of, source, tmp_path):
    daemons_of(collector=["a"], a=f"sleep 0.3; {tmp_path}/late", late=2)
    assert jobs(source.read(patience=0)) == 2


def test_a_hung_collector_is_ended_at_the_timeout(daemons_of, monkeypatch):
    monkeypatch.setattr(pool, "TIMEOUT_SECONDS", 0.1)
    daemons_of(collector="exec sleep 600")
    with pytest.raises(SchedulerError, match=r"collector gave no answer within 0\.1 s$"):
        pool.read_once(ServerSettings(collector="cm"))


@pytest.mark.gen_test(timeout=60)
async def test_watching_outlasts_a_failed_collector_and_ends_its_children(daemons_of, tmp_path):
    daemons_of(collector="echo down >&2; exit 1", a=2)
    source, demands = Pool(ServerSettings(collector="cm", demand_interval=0.1)), []
    watching, pid = asyncio.create_task(source.watch(demands.append)), tmp_path / "pid"
    try:
        await asyncio.to_thread(eventually, lambda: "down" in (source.problem or ""))
        assert demands == []
        daemons_of(collector=["a"])
        await asyncio.to_thread(eventually, lambda: demands)
        assert (jobs(demands[0]), source.problem) == (2, None)
        daemons_of(collector=f"echo $$ >{pid}; exec sleep 600")
        await asyncio.to_thread(eventually, lambda: pid.exists() and pid.read_text())
    finally:
        watching.cancel()
    await asyncio.to_thread(eventually, lambda: is_gone(int(pid.read_text())))


def test_the_operators_overrides_are_passed_on(daemons_of, source, monkeypatch):
    monkeypatch.setenv("_CONDOR_SEC_TOKEN_DIRECTORY", "kept")
    monkeypatch.setenv("_condor_LOCAL_CONFIG_FILE", "too")
    daemons_of(collector="echo $_CONDOR_SEC_TOKEN_DIRECTORY $_condor_LOCAL_CONFIG_FILE >&2; exit 1")
    with pytest.raises(SchedulerError, match=r": kept too$"):
        source.read()


def test_a_refused_login_is_not_tried_again_without_channel_binding(monkeypatch):
    collector = mock.Mock()
    collector.query.side_effect = htcondor2.HTCondorException("AUTHENTICATE:1003")
    collector.locate.return_value = {"CondorVersion": "$CondorVersion: 23.9.6 $"}
    monkeypatch.setattr(htcondor2, "Collector", lambda _=None: collector)
    monkeypatch.setattr(sys, "argv", ["query", '{"collector": "cm"}'])
    with pytest.raises(SystemExit, match="READ token"):
        query.main()
    assert collector.query.call_count == 1
    assert "SEC_FS_ENFORCE_CHANNEL_BINDING" not in htcondor2.param


@pytest.mark.parametrize("text", ["Owner ==", "true) || (true", "a b", "a\0"])
def test_a_constraint_that_does_not_parse_is_refused(text):
    with pytest.raises(ConfigError, match="job_constraint"):
        Pool(ServerSettings(collector="cm", job_constraint=text))


def a_class(cpus, count, age=0, user="ann", **ad):
    return JobClass(
        Need(Shape(cpus), count, age), {"requirements": "true"} | ad, {user: count}, user
    )


def test_the_rarest_classes_are_left_out_with_a_note(monkeypatch):
    monkeypatch.setattr(classes, "MAX_CLASSES", 2)
    given = [a_class(1, 2, 4), a_class(2, 3), a_class(3, 5), a_class(1, 2, 9, "bob")]
    kept, [note] = classes.merge_classes(given)
    assert [each.need for each in kept] == [Need(Shape(3), 5), Need(Shape(1), 4, 9)]
    assert (kept[1].users, kept[1].example) == ({"ann": 2, "bob": 2}, "bob")
    assert note.startswith("3 jobs")


def test_a_policy_on_what_differs_for_every_job_loses_no_demand(monkeypatch):
    monkeypatch.setattr(classes, "MAX_CLASSES", 200)
    given = [a_class(1, 1, procid=str(n), acctgroup=str(n % 2)) for n in range(300)]
    own = a_class(1, 1, procid="7", requirements="ProcId > 5")
    kept, [note] = classes.merge_classes([*given, own])
    assert [(each.need.count, each.ad.get("procid")) for each in kept] == [
        (150, None),
        (150, None),
        (1, "7"),
    ]
    assert "procid" in note


def test_a_jobs_ad_has_only_what_sets_it_apart_in_matching():
    job = ClassAd(
        """[Requirements = (Site == Wanted) && (TARGET.Disk >= RequestDisk); Wanted = "oak";
        RequestDisk = DiskUsage; DiskUsage = 7; RequestMemory = 2 * Half; Half = 50; Group = "g"]"""
    )
    ad = job_ads.job_ad(job, job_ads.job_shape(job), {"requestmemory", "group", "absent"})
    assert ad == {
        "requirements": "(Site == Wanted)",
        "wanted": '"oak"',
        "requestmemory": "100",
        "group": '"g"',
    }
    job["Wanted"] = "x" * job_ads.MAX_AD_SIZE
    assert job_ads.job_ad(job, Shape(), set()) is None


@pytest.mark.parametrize(
    ("ad", "shape"),
    [
        ("", Shape()),
        ("requestcpus = 1.5; RequestDisk = DiskUsage; DiskUsage = 1025", Shape(2, 0, 2)),
        ("RequestCpus = max({4, TARGET.Cpus}); RequestMemory = Cpus * 1000", Shape(4, 4000)),
        ("RequestMemory = memory; memory = 7; RequestGpus = TARGET.Rare", Shape(1, 7)),
        ("RequestCpus = TARGET.TotalCpus; RequestMemory = TARGET.Memory", Shape(1, 2048)),
        ('MaxRuntime = 2 * 60; RequestOS = " EL9"', Shape(walltime=120, os="el9")),
        (r'MaxRuntime = "long"; RequestOS = "\351"', Shape()),
        ("RequestMemory = 1 / 0", None),
        (r'RequestMemory = Memory; Memory = "\351"', None),
        ("RequestMemory = -1", None),
        ('RequestCpus = "two"', None),
    ],
)
def test_a_jobs_shape(ad, shape):
    assert job_ads.job_shape(ClassAd(f"[{ad}]")) == shape


def test_a_number_too_large_for_a_time_does_not_hide_a_jobs_age():
    job = ClassAd({"EnteredCurrentStatus": 400, "DeferralTime": 5 * 10**11})
    assert job_ads.idle_time(job, now=1000) == 600


atoms = st.sampled_from(
    ["1", "-3", "1e300", 'real("nan")', "true", "error", '"x"', r'"\351"', "{1}", "[a = 1]",
     "Cpus", "TARGET.Memory", "absTime(0)", "relTime(5)", *job_ads.SHAPE_ATTRIBUTES]
)  # fmt: skip
expressions = atoms | st.tuples(atoms, st.sampled_from(["*", "-", "?:"]), atoms).map(" ".join)


@given(st.dictionaries(st.sampled_from(job_ads.SHAPE_ATTRIBUTES), expressions))
def test_any_job_has_a_valid_shape_or_none(attributes):
    ad = "; ".join(f"{name} = {expression}" for name, expression in attributes.items())
    shape = job_ads.job_shape(ClassAd(f"[{ad}]"))
    assert msgspec.json.decode(msgspec.json.encode(shape), type=Shape | None) == shape


def slot(**attributes):
    return ClassAd({"State": "Unclaimed", "Cpus": 2, "Memory": 100, "Disk": 2048, **attributes})


def free_slots(ads, asked=frozenset(), ended=None):
    workers = slots.still_running(map(slots.Worker.of, ads), ended or {})
    return slots.group_free_slots(ads, workers, asked, now=1000)


def test_free_slots_are_those_that_would_take_a_job():
    closed = [{"Start": False}, {"Cpus": 0}, {"Memory": 0}, {"GlidewayRetireTime": 1000}]
    clocks = {"MyCurrentTime": 5000, "LastHeardFrom": 990}  # the worker's is far ahead
    glidein = slot(GlidewayTag="t", GlidewayRetireTime=5100, GlidewayOS="el9", GPUs=1, **clocks)
    [group] = free_slots([slot(), slot(), glidein, *(slot(**each) for each in closed)])
    assert group.slots == [
        FreeSlot(Shape(2, 100, 2), 2, glidein=False),
        FreeSlot(Shape(2, 100, 2, 1, 90, "el9")),
    ]


@pytest.mark.parametrize(
    ("start", "is_free"),
    [
        ("(TARGET.RequestGPUs ?: 0) > 0", True),
        ('MY.Cpus > 1 && AcctGroup =?= "ligo"', True),
        ("MY.IsGpuJob", True),
        ("(TARGET.RequestGPUs ?: 0) > 0 && time() < MY.GLIDEIN_ToRetire", False),
        ("TARGET.RequestGPUs > 0 && MY.Cpus > 2", False),
    ],
)
def test_a_start_that_is_false_only_without_a_job_leaves_the_slot_free(start, is_free):
    ad = slot(Start=ExprTree(start), IsGpuJob=ExprTree("RequestGPUs =?= 1"), GLIDEIN_ToRetire=1)
    assert bool(free_slots([ad])) == is_free


def test_slots_differ_only_in_what_jobs_ask_for_and_too_many_are_not_matched(monkeypatch):
    ads = [slot(Site=site, Name=str(n)) for n, site in enumerate("aab")]
    assert [group.slots[0].count for group in free_slots(ads)] == [3]
    assert [group.slots[0].count for group in free_slots(ads, {"site"})] == [2, 1]
    monkeypatch.setattr(slots, "MAX_GROUPS", 1)
    found = free_slots(ads, {"name"})
    assert [(bool(group.ad), group.slots[0].count) for group in found] == [(True, 1), (False, 2)]


def test_the_slots_of_ended_glideins_are_those_longest_silent():
    ads = [
        slot(GlidewayTag=tag, Name=f"{tag}{heard}", LastHeardFrom=heard, Cpus=heard)
        for tag, heard in [("a", 1), ("a", 3), ("a", 2), ("b", 4), ("c", 5)]
    ]
    [group] = free_slots(ads, ended={"a": 2, "b": 0})
    assert [each.shape.cpus for each in group.slots] == [2, 3, 5]
