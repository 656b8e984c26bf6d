"""The job router, slots' policies and the schedd's refusals, with real HTCondor as the oracle."""

import asyncio
import os
import time

import pytest

from glideway.client.glideins.worker.profile import lifetime
from glideway.client.monitoring.metrics import summarize
from glideway.client.schedulers.kubernetes import manifests
from glideway.common.allocation.sizing import jobs_that_fit
from glideway.common.errors import RejectedError
from glideway.common.messages.glideins import Shape
from glideway.common.messages.report import Amount
from glideway.server.settings import ServerSettings
from glideway.server.sources.pool.demand import read_once
from glideway.server.sources.pool.job_search import JobId, find_job
from tests.client.schedulers.launches import launch, queued
from tests.support import eventually
from tests.system.htcondor import USER, as_user, condor, condor_q, configured, empty_queue
from tests.system.htcondor import pool as pool
from tests.system.pilot import AsPilot
from tests.system.worker import SHAPE, Glidein, advertised
from tests.system.worker import site as site

COLLECTOR = "127.0.0.1:9618"
ROUTER = """
JOB_ROUTER_POLLING_PERIOD = 1
JOB_ROUTER_ROUTE_NAMES = wider
JOB_ROUTER_ROUTE_wider @=end
    UNIVERSE vanilla
    REQUIREMENTS WantRoute
    SET RequestCpus 2
@end
DAEMON_LIST = $(DAEMON_LIST) JOB_ROUTER
"""


@pytest.fixture
def schedd(pool):
    with AsPilot("htcondor") as adapter:
        yield adapter


@pytest.fixture
def router(pool):
    with configured(ROUTER, "-master"):
        yield
        empty_queue()  # while the router can still let its jobs go


def demand():
    classes = read_once(ServerSettings(collector=COLLECTOR)).classes
    return [(each.need.shape.cpus, each.need.count) for each in classes]


@pytest.mark.usefixtures("router")
def test_routed_jobs_count_once_and_cancelling_a_routed_glidein_removes_both(schedd, pool):
    since = time.time()
    routed = pool.submit("+WantRoute = true", count=3)
    eventually(lambda: len(condor_q("ProcId", constraint="size(RoutedToJobId) > 0")) == 3, 60)
    assert condor_q("JobStatus") == ["1"] * 6
    jobs = summarize(schedd.read(None))[0].jobs
    assert (jobs.idle, jobs.held, jobs.requested.idle.cpus) == (3, 0, 6)
    assert demand() == [(2, 3)]
    settings = ServerSettings(collector=COLLECTOR)
    found, _ = asyncio.run(find_job(JobId.parse(f"{routed}.0"), read_once(settings), settings))
    [copy] = condor_q("RoutedToJobId", constraint=f"ClusterId == {routed} && ProcId == 0")
    assert found.not_demand.endswith(f"ask about its copy, {copy}")

    glidein = launch(pool.folder, directives=["+WantRoute = true"])
    cluster = schedd.submit(glidein)
    eventually(lambda: len(condor_q("ProcId", constraint="size(RoutedToJobId) > 0")) == 4, 60)
    [waiting] = queued(schedd, glidein)
    schedd.cancel_pending([waiting])
    eventually(lambda: len(condor_q("ProcId")) == 6, timeout=60)
    ended = [job for job in schedd.read(since).jobs if job.label == glidein.tag]
    assert [(job.array_id, job.state) for job in ended] == [(cluster, "ended")]


def test_a_parallel_job_asks_for_all_its_machines_and_is_no_demand(schedd, pool):
    pool.submit("universe = parallel", "machine_count = 4", "request_cpus = 2")
    pool.submit("WantParallelScheduling = true", "machine_count = 3")
    pool.submit("request_memory = 1024 TB", "hold = true")
    condor("condor_qedit", pool.submit("hold = true"), "RequestMemory", '"lots"')
    snapshot = schedd.read(None)
    jobs = sorted(snapshot.jobs, key=lambda job: float(job.id))
    assert [(job.cpus, job.count, job.user) for job in jobs[:2]] == [(8, 1, USER), (3, 1, USER)]
    assert [job.memory_mb for job in jobs[2:]] == [2**30, 0]
    assert snapshot.notes == ["jobs with a request that is not a valid amount: 1"]
    assert demand() == []


def test_as_many_jobs_start_as_static_slots_are_free_for_us(schedd, pool):
    static = """
        NUM_SLOTS_TYPE_1 = 3
        SLOT_TYPE_1 = cpus=2
        SLOT_TYPE_1_PARTITIONABLE = False
        Members = "somebody"
        STARTD_ATTRS = Members
        START = (SlotID != 1 || stringListMember(Owner, Members))
        START = $(START) && (SlotID != 2 || TARGET.User != "{user}")
        START = $(START) && (TARGET.RequestMemory ?: 0) > 0
    """
    user = f"{USER}@{condor('condor_config_val', 'UID_DOMAIN').strip()}"
    pool.start_worker(cpus=6, memory_mb=3000, extra=static.format(user=user))
    eventually(lambda: summarize(schedd.read(None))[0].capacity.cpus.total == 6, timeout=60)
    snapshot = schedd.read(None)
    assert summarize(snapshot)[0].capacity.cpus == Amount(6, 2)
    limits = snapshot.limits[snapshot.default_partition]
    assert (limits.max_cpus.amount, limits.max_memory_mb.amount, limits.cpu_step) == (2, 1000, 2)

    pool.submit("request_cpus = 3", "request_memory = 100")
    small = pool.submit("request_memory = 100", count=3)
    pool.wait_until_running(small)
    eventually(
        lambda: condor_q("ProcId", constraint="LastRejMatchTime > 0 && RequestCpus == 1"), 60
    )
    [slot] = condor_q("RemoteHost", constraint="JobStatus == 2")
    assert slot.startswith("slot3@")
    running = summarize(schedd.read(None))[0].jobs.requested.running
    assert (running.cpus, running.memory_mb) == (2, 1000)


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        ("SUBMIT_REQUIREMENT_NAMES = Small", "name a project"),
        ("SUBMIT_REQUIREMENT_NAMES = Silent", "Silent"),
        ("MAX_JOBS_PER_OWNER = 1", "MAX_JOBS_PER_OWNER"),
    ],
)
def test_what_the_schedds_policy_forbids_is_a_refusal(schedd, pool, policy, cause):
    rules = """
        SUBMIT_REQUIREMENT_Small = Project isnt undefined
        SUBMIT_REQUIREMENT_Small_REASON = "name a project"
        SUBMIT_REQUIREMENT_Silent = false
    """
    with configured(f"{rules}\n{policy}\n", "-schedd"), pytest.raises(RejectedError, match=cause):
        schedd.submit(launch(pool.folder, count=2))
    assert not condor_q("ProcId")


def test_a_fixed_glidein_runs_as_many_jobs_as_we_count(site):
    glidein, job = Shape(8, 16000, 8192, walltime=3600), Shape(1, 2000, 1000)
    cluster = site.pool.submit("request_memory = 2000", "request_disk = 1000M", count=9)
    site.start(shape=glidein, idle_exit=600)
    assert jobs_that_fit(glidein, job) == 8
    site.pool.wait_until_running(cluster, count=8)


def test_a_pods_worker_counts_its_walltime_from_before_the_image_was_pulled(site):
    script = site.script(idle_exit=600)
    script.write_text(manifests.script(launch(site.folder, script.read_text())))
    os.utime(script, (written := int(time.time()) - 300, written))
    site.glideins.append(Glidein(["bash", script], site.folder / "pod.log", **as_user()))
    [[retires]] = eventually(lambda: advertised("GlidewayRetireTime"), timeout=60)
    assert int(retires) == written + lifetime(SHAPE.walltime)
