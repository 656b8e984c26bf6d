import asyncio
import contextlib
import json
import sys
from unittest import mock

import htcondor2
import msgspec
import pytest
from classad2 import ClassAd
from hypothesis import given
from hypothesis import strategies as st

from glideway.common.errors import ConfigError, SchedulerError
from glideway.common.messages.glideins import FreeSlot, Need, Shape
from glideway.server.settings import ServerSettings
from glideway.server.sources.pool import ads, messages, query
from glideway.server.sources.pool import demand as pool
from glideway.server.sources.pool.demand import Pool
from glideway.server.sources.pool.messages import (
    PoolState,
    ScheddAddress,
    ScheddDemand,
    merge_needs,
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
                does = ScheddDemand([Need(Shape(), does, 100)] if does else [])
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
    return sum(need.count for need in demand.needs)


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
    assert demand.needs[0].age >= 300
    assert [note for note in demand.notes if note.startswith("schedd b") and cause in note]
    source._schedds["b"].answered_at -= 101
    assert source.read().needs == []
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


def test_the_rarest_shapes_are_left_out_with_a_note(monkeypatch):
    monkeypatch.setattr(messages, "MAX_SHAPES", 2)
    needs, [note] = merge_needs(
        [Need(Shape(1), 2, 9), Need(Shape(2), 3), Need(Shape(3), 5), Need(Shape(1), 2, 4)]
    )
    assert needs == [Need(Shape(3), 5), Need(Shape(1), 4, 9)]
    assert note.startswith("3 jobs")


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
    assert ads.job_shape(ClassAd(f"[{ad}]")) == shape


def test_a_number_too_large_for_a_time_does_not_hide_a_jobs_age():
    job = ClassAd({"EnteredCurrentStatus": 400, "DeferralTime": 5 * 10**11})
    assert ads.idle_time(job, now=1000) == 600


atoms = st.sampled_from(
    ["1", "-3", "1e300", 'real("nan")', "true", "error", '"x"', r'"\351"', "{1}", "[a = 1]",
     "Cpus", "TARGET.Memory", "absTime(0)", "relTime(5)", *ads.SHAPE_ATTRIBUTES]
)  # fmt: skip
expressions = atoms | st.tuples(atoms, st.sampled_from(["*", "-", "?:"]), atoms).map(" ".join)


@given(st.dictionaries(st.sampled_from(ads.SHAPE_ATTRIBUTES), expressions))
def test_any_job_has_a_valid_shape_or_none(attributes):
    ad = "; ".join(f"{name} = {expression}" for name, expression in attributes.items())
    shape = ads.job_shape(ClassAd(f"[{ad}]"))
    assert msgspec.json.decode(msgspec.json.encode(shape), type=Shape | None) == shape


def slot(**attributes):
    return ClassAd({"State": "Unclaimed", "Cpus": 2, "Memory": 100, "Disk": 2048, **attributes})


def test_free_slots_are_those_that_would_take_a_job():
    closed = [{"State": "Claimed"}, {"State": "Owner"}, {"Start": False}, {"Draining": True},
              {"Cpus": 0}, {"Memory": 0}, {"GlidewayRetireTime": 1000}]  # fmt: skip
    clocks = {"MyCurrentTime": 5000, "LastHeardFrom": 990}  # the worker's is far ahead
    glidein = slot(GlidewayTag="t", GlidewayRetireTime=5100, GlidewayOS="el9", GPUs=1, **clocks)
    slots = [slot(), slot(), glidein, *(slot(**each) for each in closed)]
    assert ads.parse_pool_state(slots, now=1000).free_slots == [
        FreeSlot(Shape(2, 100, 2), 2, glidein=False),
        FreeSlot(Shape(2, 100, 2, 1, 90, "el9")),
    ]


def test_a_glidein_joins_once_however_many_slots_it_has():
    slots = [
        *(slot(GlidewayTag="a", GlidewayId=name) for name in "112"),
        slot(GlidewayTag="b", GlidewayId="3", NumDynamicSlots=1),
        slot(GlidewayTag="c", GlidewayId="4", State="Claimed"),
        slot(State="Claimed"),
    ]
    state = ads.parse_pool_state(slots, now=0)
    assert (state.joined, state.claimed) == ({"a": 2, "b": 1, "c": 1}, {"b", "c"})
