"""The hooks in deploy/slurm on real Slurm, with a real client, server and Graphite."""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from glideway.server.jobwatch.watched_jobs import RETENTION, WatchedJobs
from glideway.server.storage.store import Store
from tests.hooks import EPILOG, install_prolog
from tests.support import eventually
from tests.system import slurm
from tests.system.graphite import points

# It spends much of its CPU time in children that live for a moment, and logs its own use.
LOAD = """
import json, os, sys, time, psutil
ballast = b"x" * (int(sys.argv[1]) << 20)
count = ["sh", "-c", "i=0; while [ $i -lt 10000 ]; do i=$((i + 1)); done"]
while True:
    sum(range(1_000_000))
    os.waitpid(os.posix_spawn("/bin/sh", count, {}), 0)
    resident = psutil.Process().memory_info().rss / 2**20
    with open(sys.argv[2], "a") as log:
        print(json.dumps([time.time(), sum(os.times()[:4]), resident]), file=log)
"""


@pytest.fixture(scope="module")
def shared():
    """A folder that `pilot` can use, and a Slurm with both hooks."""
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o777)
        (folder / "samples").mkdir()
        (folder / "samples").chmod(0o1733)
        (folder / "load.py").write_text(LOAD)
        prolog = install_prolog(folder, drop_dir=folder / "samples", interval=1, nice=7)
        (epilog := folder / "epilog").symlink_to(EPILOG)
        with slurm.reconfigured(f"TaskProlog={prolog}\nEpilog={epilog}"):
            yield folder


@pytest.fixture
def server(shared, start_server, start_daemon, tmp_path):
    server = start_server("--no-auth", "--carbon", "127.0.0.1:2003")
    (config := tmp_path / "site.toml").write_text(f'jobwatch_dir = "{shared}/samples"')
    flags = ["--site", "watch", "--scheduler", "slurm", "--interval", 1, "--config", config]
    start_daemon("client", "--server", server.url, *flags)
    yield server
    slurm.empty_queue()
    eventually(lambda: not samplers())
    for file in (shared / "samples").iterdir():
        file.unlink(missing_ok=True)


def watched(server):
    """{id: (job, samples)}"""
    jobs = WatchedJobs(RETENTION)
    with contextlib.closing(Store(server.state_dir)) as store:
        return {
            job.id: jobs.load(store, "watch", job.cluster, job.id)
            for job in jobs.recent(store, "watch", 10)
        }


def samples_of(server, job):
    return watched(server).get(job, (None, []))[1]


def samplers():
    return [
        process
        for process in psutil.process_iter(["cmdline"])
        if (process.info["cmdline"] or [])[1:5] == ["-I", "-m", "glideway.cli", "jobwatch"]
    ]


def own_log(file):
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]]


def test_of_two_jobs_only_the_marked_one_is_sampled(shared, server):
    load = f"{sys.executable} {shared}/load.py"
    name = f"[GM] $(touch {shared}/ran); `touch {shared}/ran`"
    script = f"srun true; srun {load} 300 {shared}/marked"
    marked = slurm.sbatch(f"--job-name={name}", "-c2", "--mem=1000", script=script)
    slurm.sbatch("--job-name=GM", script=f"{load} 150 {shared}/plain")
    eventually(lambda: (shared / "marked").exists() and (shared / "plain").exists(), 60)
    began = eventually(lambda: own_log(shared / "marked"))

    def steady():
        return [each for each in samples_of(server, marked) if each.time > began[0][0] + 2]

    eventually(lambda: sum(each.seconds for each in steady()) > 12, 60, pause=1)
    assert [each.username() for each in samplers()] == ["pilot"]
    samples = steady()
    slurm.run("scancel", marked)
    eventually(lambda: not samplers())

    seconds = sum(each.seconds for each in samples)
    log = own_log(shared / "marked")
    first, last = (
        min(log, key=lambda row: abs(row[0] - moment))
        for moment in (samples[-1].time - seconds, samples[-1].time)
    )
    cpus = sum(each.cpus * each.seconds for each in samples) / seconds
    assert cpus == pytest.approx((last[1] - first[1]) / (last[0] - first[0]), rel=0.15)
    eventually(lambda: watched(server)[marked][0].ended)
    ((job, _),) = watched(server).values()
    assert job.efficiency.peak_memory_mb == pytest.approx(last[2], rel=0.15)
    assert (job.cluster, job.requested.cpus, job.requested.memory_mb) == ("testbed", 2, 1000)
    assert not (shared / "ran").exists()
    series = f"stats.gauges.glideway.watch.jobs.testbed.{marked}.testbed.cpus_used"
    eventually(lambda: {(each.time, each.cpus) for each in samples} <= set(points(series)))


def test_jobs_run_as_usual_while_the_server_is_down(shared, server):
    server.stop()
    script = f"echo $SLURM_JOB_NAME; until [ -e {shared}/go ]; do sleep 0.2; done; exit 3"
    jobs = {
        name: slurm.sbatch(f"--job-name={name}", f"--output={shared}/%j.out", script=script)
        for name in ("[GM]", "plain")
    }
    eventually(lambda: any((shared / "samples").glob("*")), 60, pause=0.01)
    (shared / "go").touch()
    eventually(lambda: not slurm.squeue() and not samplers(), 60)

    for name, job in jobs.items():
        assert "ExitCode=3:0" in slurm.run("scontrol", "show", "job", job)
        assert (shared / f"{job}.out").read_text() == f"{name}\n"
    assert slurm.run("sinfo", "-h", "-p", "main", "-o", "%T") == "idle\n"
    server.start()
    eventually(lambda: list(watched(server)) == [jobs["[GM]"]], 60)


def test_a_nice_srun_is_sampled_and_its_sampler_needs_no_epilog(shared, server):
    (shared / "epilog").unlink()
    (shared / "epilog").symlink_to("/bin/true")
    lower = str(7 - psutil.Process().nice())
    srun = [*slurm.AS_PILOT, "nice", "-n", lower, "srun", "--chdir=/tmp", "-n2", "sleep", "600"]
    with psutil.Popen(srun):
        try:
            ((job, _),) = eventually(lambda: watched(server), 60).values()
            assert len(samplers()) == 1
        finally:
            slurm.empty_queue()
    eventually(lambda: not samplers())
    assert (job.requested.cpus, job.requested.memory_mb) == (2, 2000)
    assert not Path(f"/tmp/.glideway-job.{job.id}").exists()
