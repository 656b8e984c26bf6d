"""Reading, submitting and cancelling on real Grid Engine, as an ordinary user."""

import re
import time

import pytest
from msgspec.structs import replace

from glideway.client.monitoring.machine_report import measure
from glideway.client.snapshot import State
from glideway.common.errors import RejectedError
from glideway.common.messages.glideins import Shape
from glideway.common.messages.report import Amount, Resources
from tests.client.schedulers.launches import launch, logs, queued
from tests.support import eventually, glideway_json, write_command
from tests.system.gridengine import cluster, qconf, qstat, qsub, sections  # noqa: F401
from tests.system.gridengine import engine as engine
from tests.system.htcondor import as_user, pool, slots  # noqa: F401
from tests.system.htcondor import condor as run
from tests.system.loop import loop as loop
from tests.system.pilot import folder as folder
from tests.system.slurm import slurm_queue  # noqa: F401

ROOMY = Shape(1, 500, 10, 0, 600)


@pytest.mark.parametrize(("name", "result"), [("smp", "ok"), ("absent", "failed")])
def test_doctor_checks_the_parallel_environment(tmp_path, name, result):
    (tmp_path / "site.toml").write_text(f"""
        scheduler = "gridengine"
        transport = "none"
        gridengine.parallel_environment = "{name}"
        glideins = {{ start_script = "start.sh", partitions.main.max_cpus = 4 }}
    """)
    findings = glideway_json("doctor", "--config", tmp_path / "site.toml", check=False)
    [finding] = [each for each in findings if each["check"] == "scheduler settings"]
    assert finding["result"] == result
    assert f"parallel environment {name}" in finding["detail"]


def test_counts_equal_those_of_qstat(engine):
    began = int(time.time())
    parallel = qsub("-pe", "smp", "4", "-l", "h_vmem=1G,gpu=0.5,h_rt=1:0:0")
    qsub("-t", "1-10:3", "-q", "main")
    waiting = qsub("-t", "1-20:3", "-q", "side")
    run("qhold", f"{waiting}.7", **as_user())
    qsub("-pe", "smp", "2-8", "-q", "side@*", "-N", '"<a>&|')
    qsub("-h", "-l", "arch=a\x01b")
    qsub("-h", "-pe", "s*", "1")
    qsub("-hold_jid", parallel, "-t", "1-3")
    qsub("-wd", "/missing")
    eventually(lambda: qstat() == {"r": 5, "qw": 7, "hqw": 6, "Eqw": 1}, timeout=60)

    total, queues = sections(engine)
    assert (total.jobs.running, total.jobs.idle, total.jobs.held) == (5, 7, 7)
    assert (queues["main"].jobs.idle, queues["side"].jobs.idle) == (0, 7)
    assert total.jobs.requested.running == Resources(8, 4096 + 2000, 2)
    assert total.jobs.requested.idle == Resources(8, 4000, 0)
    assert 0 <= total.jobs.max_idle_time <= time.time() - began
    assert (total.capacity.cpus, total.capacity.gpus) == (Amount(18, 8), Amount(4, 2))
    assert total.capacity.memory_mb.total == pytest.approx(32768, abs=1)
    assert total.capacity.memory_mb.free == pytest.approx(32768 - 6096, abs=1)
    assert queues["side"].capacity.cpus.free == 0
    (job,) = (job for job in engine.read(began - 1).jobs if job.id == parallel)
    assert began <= job.submitted_at <= job.started_at <= time.time()
    assert job.walltime == 3600


def test_throttles_and_begin_times_hold_jobs_that_qstat_calls_waiting(engine):
    qsub("-t", "1-9", "-tc", "2", "-q", "main")
    qsub("-t", "1-9", "-tc", "3", "-q", "side")
    qsub("-a", time.strftime("%Y%m%d%H%M", time.localtime(time.time() + 3 * 86400)))
    eventually(lambda: qstat() == {"r": 2, "qw": 17}, timeout=60)
    jobs = sections(engine)[0].jobs
    assert (jobs.running, jobs.idle, jobs.held) == (2, 3, 14)


def test_a_parallel_job_in_two_queues_counts_once(engine):
    run("qmod", "-e", "side")
    qsub("-pe", "smp", "17")
    eventually(lambda: qstat() == {"r": 1}, timeout=60)
    total, queues = sections(engine)
    assert (total.jobs.running, total.jobs.requested.running.cpus) == (1, 17)
    assert [queue.jobs.running for queue in queues.values()] == [1, 1]
    assert total.capacity.cpus == Amount(18, 1)


def test_a_hosts_total_stays_as_it_fills_and_a_draining_one_reserves_only_its_jobs(engine):
    assert sections(engine)[0].capacity.cpus == Amount(18, 16)
    run("qmod", "-e", "side")
    qsub("-pe", "smp", "3", "-q", "side")
    eventually(lambda: qstat() == {"r": 1}, timeout=60)
    assert sections(engine)[0].capacity.cpus == Amount(18, 15)
    run("qmod", "-d", "main", "side")
    try:
        assert sections(engine)[0].capacity.cpus == Amount(18, 0)
        group = measure(engine.read(None))["main"]
    finally:
        run("qmod", "-e", "main")
    assert (group.claimed, group.available.cpus, group.reserved.cpus) == (1, 18, 3)


def test_finished_jobs(engine):
    began = int(time.time())
    good, bad = qsub("-l", "h_rt=99", script="sleep 1"), qsub("-t", "1-2", script="exit 3")

    def ended():
        jobs = [job for job in engine.read(began).jobs if job.origin in (good, bad)]
        assert [job.state for job in jobs] == [State.ENDED] * 3
        return {job.id: job for job in jobs}

    jobs = eventually(ended, timeout=90, pause=0.5)
    assert [name for name, job in jobs.items() if job.succeeded] == [good]
    job = jobs[good]
    assert began <= job.submitted_at <= job.started_at < job.ended_at <= time.time()
    assert (job.walltime, job.partitions) == (99, ("main",))


@pytest.mark.parametrize("count", [1, 2])
def test_tag_size_and_logs_win_over_the_site(engine, folder, count):
    glideins = launch(
        folder / "a b 100% 'c'",
        'echo "$PWD $SECRET${BASH_VERSION:+bash}"; echo err >&2; sleep 600',
        count,
        shape=Shape(3, 3000, 10, 1, 600),
        directives=["#$ -N x -r y -o /dev/null -S /bin/sh -A kept"],
        submit_arguments=["-N", "y", "-r", "y", "-w", "e"],
    )
    engine.read(None)  # learns that GPUs go by the slot here
    number = engine.submit(glideins)
    eventually(lambda: logs(glideins) == ["/tmp bash\nerr\n"] * count, timeout=60)
    sizes = [(job.cpus, job.gpus, job.walltime) for job in queued(engine, glideins)]
    assert sizes == [(3, 1, 600)] * count
    details = run("qstat", "-j", number)
    assert re.search(r"account: +kept", details)
    assert re.search(r"restart: +n", details)


@pytest.mark.parametrize("wrong", [{"queue": "none"}, {"directives": ["#$ -l missing=1"]}])
def test_refusals(engine, folder, wrong):
    with pytest.raises(RejectedError):
        engine.submit(launch(folder, **wrong))
    assert not qstat()


def test_a_part_is_cancelled(engine, folder):
    glideins = launch(folder, count=5, queue="side")
    number = engine.submit(glideins)
    (job,) = queued(engine, glideins)
    engine.cancel_pending([replace(job, count=2)])
    assert [job.id for job in queued(engine, glideins, State.IDLE)] == [f"{number}.1-3:1"]
    assert qstat() == {"qw": 3}


def test_one_that_starts_just_before_the_hold_survives_until_removed(engine, folder):
    body = "trap 'echo warned; exit' USR2; echo up; sleep 600 & wait"
    glideins = launch(folder, body, count=3, shape=ROOMY, submit_arguments=["-h"])
    number = engine.submit(glideins)
    start = f"qrls {number}.2; until qstat -xml -s r | grep -q glideway; do sleep 0.2; done"
    write_command(folder / "bin", "qhold", f'{start}\nexec /usr/bin/qhold "$@"')
    engine.cancel_pending(queued(engine, glideins))
    eventually(lambda: qstat() == {"r": 1} and logs(glideins) == ["up\n"], timeout=60)
    (survivor,) = queued(engine, glideins)
    assert survivor.id == f"{number}.2"
    for _ in range(2):
        engine.remove([survivor])
        eventually(lambda: not qstat(), timeout=90)
    (log,) = logs(glideins)
    assert log.startswith("up\nwarned\n")  # the warning may come twice


def test_a_glidein_runs_a_job_of_the_pool(loop):
    loop.start_site("gridengine")
    jobs = loop.submit("request_cpus = 2", "request_memory = 1500", count=1)
    loop.wait_until_done()
    assert loop.finished(jobs, "MachineAttrGlidewaySite0") == ["gridengine"]
    eventually(lambda: not slots() and not qstat(), timeout=60)
    assert eventually(lambda: loop.status("gridengine")["total"]["glideins"].get("useful_share"))
