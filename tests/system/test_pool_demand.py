"""The server's reading of a real pool."""

import contextlib
import os
import signal
import time
from collections import Counter

import psutil
import pytest

from glideway.common.errors import SchedulerError
from glideway.common.htcondor import queries
from glideway.common.messages.glideins import Shape
from glideway.server.settings import ServerSettings
from glideway.server.sources.pool import query
from glideway.server.sources.pool.demand import Interest, Pool, constraint, read_once
from glideway.server.sources.pool.messages import PoolRequest
from tests.support import eventually, free_port
from tests.system.htcondor import USER, condor, condor_q
from tests.system.htcondor import pool as pool

COLLECTOR = "127.0.0.1:9618"
SMALL = ("request_memory = 100", "request_disk = 1024")


def read(**settings):
    return read_once(ServerSettings(collector=COLLECTOR, **settings))


def counts(answer):
    found = Counter()
    for each in answer.classes:
        found[each.need.shape] += each.need.count
    return found


def free_slots(reading):
    return [slot for group in reading.state.free for slot in group.slots]


def read_queue():
    [address] = query.read_pool_state(PoolRequest(COLLECTOR)).schedds
    return query.read_queue(address, constraint(ServerSettings()), set())


def test_idle_jobs_are_grouped_by_shape_and_an_emptied_queue_is_no_demand(pool):
    large = ("request_cpus = 4", "request_memory = 8 GB", "request_disk = 2 GB", "request_gpus = 1")
    pool.submit(*large, "+MaxRuntime = 3600", '+RequestOS = "EL9"', count=3)
    pool.submit(*SMALL, count=5)
    pool.submit(*SMALL, "requirements = false", count=2)
    pool.submit("hold = true")
    pool.submit("deferral_time = time() + 86400")
    pool.submit("universe = local", "requirements = false")
    pool.submit("universe = scheduler", "requirements = false")
    demand = read()
    assert counts(demand) == {Shape(4, 8192, 2048, 1, 3600, "el9"): 3, Shape(1, 100, 1): 7}
    assert demand.notes == []

    condor("condor_rm", "-all")
    assert read().classes == []


@pytest.mark.parametrize("grouped", [True, False])
def test_requests_may_be_expressions_and_a_bad_job_spoils_nothing(pool, monkeypatch, grouped):
    if grouped:
        monkeypatch.delattr(query, "single_jobs")
    else:
        monkeypatch.setattr(queries, "PAGE_ADS", 2)
    disk = "request_disk = 1024"
    pool.submit(disk, "+Base = 100 * ($(Process) + 1)", "+Twice = MY.Base * 2",
                "request_memory = Twice", count=2)  # fmt: skip
    pool.submit(disk, "request_cpus = max({3, TARGET.Cpus})", "request_memory = TARGET.Cpus * 500")
    pool.submit(*SMALL, '+RequestOS = "caf\udce9"')
    bad = pool.submit(*SMALL, count=2)
    condor("condor_qedit", bad, "RequestMemory", '"lots"')
    queue = read_queue()
    shapes = [Shape(1, 200, 1), Shape(1, 400, 1), Shape(3, 1500, 1), Shape(1, 100, 1)]
    assert counts(queue) == dict.fromkeys(shapes, 1)
    [note] = queue.notes
    assert f"left out: 2, such as {bad}." in note


@pytest.mark.parametrize("page", [1000, 3])
def test_the_age_is_that_of_the_oldest_job_also_where_each_has_its_own(pool, monkeypatch, page):
    monkeypatch.setattr(queries, "PAGE_ADS", page)
    monkeypatch.delattr(query, "single_jobs")
    cluster, start = pool.submit(*SMALL, count=4), int(time.time())
    for number in range(4):
        since = start - 5000 + 1000 * number
        condor("condor_qedit", f"{cluster}.{number}", "EnteredCurrentStatus", str(since))
    [need] = [each.need for each in read_queue().classes]
    assert need.count == 4
    assert 5000 <= need.age <= 5000 + time.time() - start


def test_jobs_are_one_class_unless_matching_reads_what_sets_them_apart(pool):
    for site in "oak", "oak", "elm":
        pool.submit(*SMALL, f'+DESIRED_Sites = "{site}"', "+Unread = $(Cluster)")
    pool.submit(*SMALL, 'requirements = MY.MyType == "Job"')
    with contextlib.closing(Pool(ServerSettings(collector=COLLECTOR))) as source:
        assert [each.need.count for each in source.read().classes] == [3, 1]
        classes = source.read(interest=Interest(frozenset({"desired_sites"}))).classes
    assert [each.users for each in classes] == [{USER: 2}, {USER: 1}, {USER: 1}]
    assert classes[0].ad["desired_sites"] == '"oak"'


def test_the_constraint_and_the_user_both_apply(pool):
    pool.submit(*SMALL, '+Project = "ice"', count=2)
    pool.submit(*SMALL, count=3)
    pool.submit(*SMALL, "hold = true")
    for settings, expected in [
        ({"job_constraint": 'Project == "ice" || JobStatus == 5', "job_user": USER}, 2),
        ({"job_user": f"{USER}@testbed"}, 5),
        ({"job_user": 'o"brien'}, 0),
    ]:
        assert sum(counts(read(**settings)).values()) == expected


def test_a_glidein_joins_is_claimed_and_offers_what_is_left(pool):
    retires = int(time.time()) + 3600
    attributes = (
        f'GlidewayTag = "tag"\nGlidewayId = "one"\nGlidewayOS = "el9"\n'
        f"GlidewayRetireTime = {retires}\n"
        "STARTD_ATTRS = GlidewayTag GlidewayId GlidewayOS GlidewayRetireTime"
    )
    pool.start_worker(cpus=3, memory_mb=2000, extra=attributes)
    pool.start_worker(extra="START = False")
    demand = read()
    [slot] = free_slots(demand)
    assert (demand.state.joined, demand.state.claimed) == ({"tag": 1}, set())
    assert (slot.shape.cpus, slot.shape.memory_mb, slot.shape.os) == (3, 2000, "el9")
    assert slot.glidein
    assert slot.shape.disk_mb > 0
    assert retires - time.time() - 5 <= slot.shape.walltime <= 3600

    pool.wait_until_running(pool.submit("request_memory = 512"))
    demand = eventually(lambda: (demand := read()).state.claimed and demand)
    assert (demand.state.joined, demand.state.claimed, demand.classes) == ({"tag": 1}, {"tag"}, [])
    assert [(s.shape.cpus, s.shape.memory_mb) for s in free_slots(demand)] == [(2, 1488)]

    pool.wait_until_running(pool.submit("request_memory = 512"))
    eventually(lambda: read().state.slots == {"tag": 2})


def test_a_frozen_schedds_last_answer_counts_until_it_is_back(pool):
    pool.submit(*SMALL, count=2)
    schedd = next(p.pid for p in psutil.process_iter() if p.name() == "condor_schedd")
    with contextlib.closing(Pool(ServerSettings(collector=COLLECTOR))) as source:
        assert source.read().notes == []
        os.kill(schedd, signal.SIGSTOP)
        try:
            demand = source.read(patience=0.5)
        finally:
            os.kill(schedd, signal.SIGCONT)
        assert counts(demand) == {Shape(1, 100, 1): 2}
        assert "still counts" in demand.notes[0]
        eventually(lambda: not source.read().notes)
    assert len(condor_q("ProcId")) == 2


def test_an_absent_collector_is_an_error_and_not_an_empty_pool():
    with pytest.raises(SchedulerError, match="condor_status -pool"):
        read_once(ServerSettings(collector=f"127.0.0.1:{free_port()}"))
