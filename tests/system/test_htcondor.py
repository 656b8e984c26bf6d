"""The adapter against a real schedd, collector and workers."""

import contextlib
import re
import select
import socket
import threading
import time
from collections import Counter
from pathlib import Path

import pytest

from glideway.client.monitoring.metrics import summarize
from glideway.client.schedulers.base import Account
from glideway.client.schedulers.htcondor import query as htcondor_query
from glideway.client.schedulers.htcondor.adapter import HTCondor, HTCondorSettings
from glideway.client.schedulers.htcondor.messages import ReadRequest
from glideway.client.settings import ClientSettings
from glideway.common.errors import SchedulerError
from glideway.common.htcondor import queries
from glideway.common.messages.report import Amount, Resources
from glideway.common.runner import Runner
from tests.support import eventually, glideway_json
from tests.system.htcondor import USER, condor, condor_q
from tests.system.htcondor import pool as pool


def read(since=None, timeout=60, **site):
    return HTCondor(
        ClientSettings(tables={"htcondor": HTCondorSettings(**site)}), Runner(timeout)
    ).read(since)


def states(jobs, cluster=None):
    counts = Counter()
    for job in jobs:
        counts[job.state] += job.count if cluster in (None, job.array_id) else 0
    return +counts


def next_second():
    start = int(time.time())
    return eventually(lambda: int(time.time()) > start and int(time.time()))


def test_counts_and_capacity_follow_real_workers_and_an_eviction_restarts_the_wait(pool):
    pool.start_worker(cpus=2, memory_mb=2000)
    pool.start_worker(cpus=3, memory_mb=1000, extra="START = False")
    running = pool.submit("request_memory = 512", "requirements = NumJobStarts =!= 1")
    pool.submit("request_cpus = 64", "request_memory = 100", "request_gpus = 1", count=25)
    pool.submit("hold = true", count=2)
    pool.wait_until_running(running)

    total = glideway_json("snapshot", "--scheduler", "htcondor")["total"]["jobs"]
    assert Counter(condor_q("JobStatus")) == {"2": 1, "1": 25, "5": 2}
    assert (total["running"], total["idle"], total["held"]) == (1, 25, 2)
    assert total["requested"]["idle"] == {"cpus": 1600, "memory_mb": 2500, "gpus": 25}
    eventually(lambda: summarize(read())[0].capacity.cpus == Amount(total=5, free=1))
    assert [node.total for node in read().nodes] == [Resources(5, 3000, 0)]

    condor("condor_qedit", running, "Requirements", "false")
    evicted_at = next_second()
    condor("condor_vacate_job", "-fast", running)
    eventually(lambda: states(read().jobs, running) == {"idle": 1})
    [job] = [job for job in read().jobs if job.array_id == running]
    assert job.submitted_at < evicted_at <= job.eligible_at


def test_an_empty_queue_has_the_schedds_time_and_reads_zero():
    before = int(time.time())
    snapshot = read()
    assert (snapshot.jobs, snapshot.nodes, snapshot.notes) == ([], [], [])
    assert before <= snapshot.time <= time.time()
    assert summarize(snapshot)[1]["default"].jobs.idle == 0


def test_a_release_restarts_the_wait(pool):
    cluster = pool.submit("hold = true")
    released_at = next_second()
    condor("condor_release", cluster)
    [job] = read().jobs
    assert job.state == "idle"
    assert job.submitted_at < released_at <= job.eligible_at


def test_deferred_local_and_unmaterialised_jobs(pool):
    since = read().time
    deferred = pool.submit("deferral_time = time() + 86400")
    local = pool.submit("universe = local", "requirements = false")
    scheduler = pool.submit("universe = scheduler")
    factory = pool.submit("max_materialize = 3", count=10)
    pool.wait_until_running(scheduler)
    eventually(lambda: states(read().jobs, factory) == {"idle": 3, "held": 7})
    jobs = read().jobs
    assert states(jobs, deferred) == {"held": 1}
    on_submit_host = [(job.state, job.cpus) for job in jobs if job.array_id in (local, scheduler)]
    assert sorted(on_submit_host) == [("idle", 0), ("running", 0)]

    condor("condor_rm", f"{factory}.0")
    eventually(lambda: states(read(since).jobs, factory) == {"idle": 3, "held": 6, "ended": 1})


def test_jobs_that_came_and_went_are_listed_once_and_old_ones_are_not(pool):
    pool.remove(pool.submit())
    since = next_second()
    gone, partly = pool.submit(count=3), pool.submit(count=4)
    pool.remove(gone)
    condor("condor_rm", f"{partly}.1")
    eventually(lambda: len(condor_q("ProcId")) == 3)
    snapshot = read(since)
    ended = sorted(job.id for job in snapshot.jobs if job.state == "ended")
    assert ended == sorted([f"{gone}.0", f"{gone}.1", f"{gone}.2", f"{partly}.1"])
    assert (states(snapshot.jobs), snapshot.notes) == ({"idle": 3, "ended": 4}, [])


def test_finished_jobs_tell_their_times_outcome_and_tool(pool):
    def finished(attribute):
        jobs = HTCondor(ClientSettings(tool_attribute=attribute), Runner(60)).read(since).jobs
        return sorted((job for job in jobs if job.ended_at), key=lambda job: float(job.id))

    since = next_second()
    pool.start_worker(cpus=6)
    small = "request_memory = 100"
    pool.submit(small, "batch_name = bwa mem", "+MaxRuntime = 90", '+Tool = "x"', seconds=2)
    pool.submit(small, seconds="never")
    pool.submit(small, "leave_in_queue = true", seconds=0, count=2)
    stopped, waiting = pool.submit(small), pool.submit("hold = true", "+MaxRuntime = 60 * 60")
    pool.wait_until_running(stopped)
    assert [job.walltime for job in read().jobs if job.array_id == waiting] == [3600]
    pool.remove(stopped)
    pool.remove(waiting)
    try:
        eventually(lambda: len(finished(None)) == 6, timeout=90)
        jobs = finished("name")
        assert [job.tool_text for job in finished("Tool")] == ["x", *[""] * 5]
    finally:
        condor("condor_qedit", "-constraint", "true", "LeaveJobInQueue", "false")
    assert [job.succeeded for job in jobs] == [True, False, True, True, False, False]
    assert [job.tool_text for job in jobs] == ["bwa mem", *["sleep"] * 5]
    for job in jobs[:5]:
        assert since <= job.eligible_at <= job.started_at <= job.ended_at, job
    assert (jobs[0].walltime, jobs[5].started_at) == (90, 0)
    assert jobs[0].ended_at - jobs[0].started_at >= 2


def test_the_history_scan_is_bounded_and_says_so(pool, monkeypatch):
    since = read().time
    pool.remove(pool.submit(count=5))
    monkeypatch.setattr(htcondor_query, "HISTORY_ADS", 3)
    history = htcondor_query.read_history(ReadRequest("history", since=since))
    assert len(history.jobs) == 3
    assert "only the last 3" in history.notes[0]


ODD_JOBS = [
    ["+RequestCpus = undefined", "+RequestMemory = error", '+RequestGpus = "many"'],
    ["+RequestCpus = -4", "+RequestMemory = 1e300", "+RequestGpus = {1, 2}"],
    ["+RequestMemory = RequestMemory + 1", '+DeferralTime = "soon"', "+ServerTime = 5"],
    ["+JobCount = 999", '+JobIds = "7.7"', "+RequestMemory = JobCount + size(JobIds)"],
    ["+JobCount = 1", "+RequestMemory = JobCount"],
    ['+GlidewayTag = "a\\nJobCount = 9"', '+Site = "caf\udce9"'],
    ["+JobMaterializeNextProcId = 0", "+HoldReasonCode = 3"],
    ["+TotalSubmitProcs = 1000"],
    ["+RequestMemory = 100 * ProcId"],
]


@pytest.mark.parametrize("lines", ODD_JOBS)
def test_no_attribute_of_a_job_changes_a_count(pool, lines):
    since = int(time.time())
    cluster = pool.submit(*lines, count=2)
    snapshot = read(since, partition_attribute="Site")
    assert states(snapshot.jobs, cluster) == {"idle": 2}
    assert summarize(snapshot)[0].jobs.requested.idle.cpus == 2
    assert snapshot.time >= since


def test_a_queue_too_varied_to_group_is_read_in_pages(pool, monkeypatch):
    pool.submit("request_memory = 1$(Process)", count=9)
    pool.submit("hold = true", count=5)
    grouped = read().jobs
    monkeypatch.setattr(queries, "PAGE_ADS", 4)
    paged = htcondor_query.read_queue(ReadRequest("queue")).jobs
    assert (len(grouped), len({job.id for job in paged})) == (10, 14)
    assert states(paged) == states(grouped) == {"idle": 9, "held": 5}


def test_the_environment_changes_no_count(pool, monkeypatch):
    pool.submit(count=3)
    expected = read().jobs
    monkeypatch.setenv("_CONDOR_CONDOR_Q_ONLY_MY_JOBS", "true")
    monkeypatch.setenv("_condor_LOCAL_CONFIG_FILE", "/nowhere")
    monkeypatch.setenv("TZ", "America/Chicago")
    monkeypatch.setenv("USER", USER)
    assert read().jobs == expected
    assert [(job.count, job.own) for job in expected] == [(3, False)]


def test_partitions_labels_and_a_named_schedd(pool, monkeypatch):
    pool.submit('+Site = "gpu big"', '+GlidewayTag = "ours"', count=2)
    pool.submit()
    monkeypatch.setattr(HTCondor, "account", Account(0, USER))
    [name] = condor("condor_status", "-schedd", "-af", "Name").split()
    jobs = read(schedd=name, collector="127.0.0.1", partition_attribute="site").jobs
    found = sorted((job.partitions, job.count, job.own, job.label) for job in jobs)
    assert found == [(("default",), 1, True, "sleep"), *[(("gpu big",), 1, True, "ours")] * 2]


def test_wrong_settings_are_named():
    with pytest.raises(SchedulerError, match=r"knows no schedd.*htcondor\.schedd"):
        read(schedd='x" || true || "')
    with pytest.raises(SchedulerError, match="partition_attribute"):
        read(partition_attribute="a b")


def test_a_dead_collector_leaves_the_queue_known(pool, monkeypatch):
    pool.submit()
    with socket.socket() as closed, monkeypatch.context() as patch:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        patch.setenv("_CONDOR_COLLECTOR_HOST", address)
        snapshot = read(collector=address)
    assert (states(snapshot.jobs), snapshot.nodes) == ({"idle": 1}, None)
    assert "condor_status" in snapshot.notes[0]


@contextlib.contextmanager
def relay(port, most_bytes):
    """A port that leads to `port`, but hangs up after so many bytes of any one answer."""

    def serve():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as near, socket.create_connection(target) as far:
                    passed = 0
                    while passed < most_bytes:
                        source = select.select([near, far], [], [])[0][0]
                        if not (data := source.recv(1024)):
                            break
                        (far if source is near else near).sendall(data)
                        passed += len(data)

    target = ("127.0.0.1", port)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)


def test_an_answer_that_is_cut_off_is_an_error_not_a_shorter_queue(pool, tmp_path, monkeypatch):
    pool.submit("request_memory = 1$(Process)", count=500)
    address = Path(condor("condor_config_val", "SCHEDD_ADDRESS_FILE").strip()).read_text()
    for setting in ("SCHEDD_ADDRESS_FILE", "SCHEDD_SUPER_ADDRESS_FILE"):  # root reads the second
        monkeypatch.setenv(f"_CONDOR_{setting}", str(tmp_path / "address"))
    real_port = re.search(r":(\d+)", address)[1]

    def read_through(most_bytes):
        with relay(int(real_port), most_bytes) as port:
            (tmp_path / "address").write_text(
                re.sub(rf"(?<=[:-]){real_port}\b", str(port), address)
            )
            return read()

    try:
        assert states(read_through(10**9).jobs) == {"idle": 500}
        with pytest.raises(SchedulerError, match="the schedd gave no full answer"):
            read_through(50_000)
    finally:
        monkeypatch.undo()
