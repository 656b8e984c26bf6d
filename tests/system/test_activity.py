"""What a glidein's log says of its jobs, against the real pool's own history."""

import shutil
import signal
from collections import Counter

import psutil
import pytest
from msgspec.structs import replace

from glideway.client.glideins.logs import read_log
from tests.support import eventually, is_gone
from tests.system.htcondor import USER, condor, condor_q, pool  # noqa: F401
from tests.system.loop import loop as loop
from tests.system.slurm import slurm_queue  # noqa: F401
from tests.system.worker import SHAPE
from tests.system.worker import site as site

POLITE = "trap 'exit 0' TERM; sleep 600 & wait"  # it exits with 0 when it is evicted


def totals(activity):
    """The jobs and the core-seconds of each fate and group."""
    jobs, seconds = Counter(), Counter()
    for work in activity.work:
        jobs[work.fate, work.group] += work.jobs
        seconds[work.fate, work.group] += work.cores * (work.end - work.start)
    return jobs, seconds


def test_fates_times_and_cores_are_those_of_the_pools_history(site):
    odd = 'a "b",é $(id) %41 [x]'
    outputs = [
        site.submit("sleep 4", "request_cpus = 2", "accounting_group = ice.cube"),
        site.submit("sleep 2; exit 3", '+AccountingGroup = "ice.cube.bob"'),
        site.submit("sleep 2; kill -9 $$", '+AcctGroup = "a \\"b\\",é $(DOLLAR)(id) %41 [x]"'),
        site.submit("true", "environment = BASH_ENV=/absent"),
    ]
    first = int(condor_q("ClusterId")[0])
    for group in ("removed", "held", "stopped"):
        site.submit(POLITE, f"accounting_group = {group}")
    site.pool.submit("executable = /absent", "request_memory = 128", "accounting_group = broken")
    shape = replace(SHAPE, cpus=10, memory_mb=2048)
    glidein = site.start(shape=shape, idle_exit=600, wrapper=["env"])
    for output in outputs:
        output()
    for cluster in range(first + 4, first + 7):
        site.pool.wait_until_running(cluster)
    condor("condor_rm", str(first + 4))
    condor("condor_hold", str(first + 5))
    eventually(lambda: glidein.log.count(" killed,") >= 3, timeout=60)
    ending = glidein.stop()

    jobs, seconds = totals(ending.activity)
    completed = {("completed", "ice.cube"): 2, ("completed", odd): 1, ("completed", ""): 1}
    killed = {("killed", group): 1 for group in ("removed", "held", "stopped", "broken")}
    assert jobs == completed | killed
    assert {work.user for work in ending.activity.work} == {USER}
    assert 0 < ending.activity.joined <= min(work.start for work in ending.activity.work)
    done = ("-constraint", f"ClusterId >= {first} && JobStatus == 4")
    history = condor("condor_history", *done, "-af", "CommittedTime * CpusProvisioned").split()
    assert len(history) == 4
    # Both count whole seconds, so each of the five cores may be off by one.
    assert sum(seconds[key] for key in completed) == pytest.approx(sum(map(int, history)), abs=5)
    assert "glideway-jobs" not in ending.log_tail and not ending.outlasted


def test_a_glidein_that_gets_sigkill_still_shows_its_jobs(site):
    site.submit("sleep 600", "request_cpus = 2")
    site.submit("sleep 1")
    glidein = site.start(shape=replace(SHAPE, cpus=3), idle_exit=2 * 60)
    eventually(lambda: " completed," in glidein.log and f",2,1,{USER}, " in glidein.log, timeout=90)
    script = psutil.Process(glidein.process.pid)
    family = [script, *script.children(recursive=True)]
    startd = next(each for each in family if "condor_startd" in each.name())
    for process in reversed(startd.parents()):
        if process in family:
            process.kill()
    glidein.process.wait()
    startd.send_signal(signal.SIGQUIT)  # it is spared, so that it takes its ads out of the pool
    eventually(lambda: is_gone(startd.pid), timeout=60)
    shutil.rmtree(site.scratch)

    ending = read_log(glidein.log_file)
    assert ending.outcome == "unknown"
    found = sorted((work.fate, work.cores, work.end > 3600) for work in ending.activity.work)
    assert found == [("completed", 1, False), ("killed", 2, True)]


def test_a_job_that_outlasts_every_glidein_is_a_problem_and_completes_nothing(loop):
    loop.add_site("local", "local", {"main": ""})
    config = loop.configs["local"]
    config.write_text(config.read_text().replace('walltime = "30m"', "walltime = 20"))
    loop.start_client("local")
    cluster = loop.pool.submit("+ForGlideins = true", "request_memory = 500")

    def outlasted():
        return [each for each in loop.status("local")["problems"] if each["code"] == "outlasted"]

    [problem] = eventually(outlasted, timeout=300, pause=2)
    assert f"job {cluster}.0" in problem["message"] and "`+MaxRuntime`" in problem["message"]
    assert USER not in problem["message"]
    logs = (loop.pool.folder / "local").glob("glidein-logs/ended/*.log")
    endings = list(filter(None, map(read_log, logs)))
    assert sum(ending.busy for ending in endings) > 0
    assert {work.fate for ending in endings for work in ending.activity.work} == {"outlasted"}
