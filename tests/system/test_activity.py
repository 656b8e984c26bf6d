"""What a glidein's log says of its jobs, against the real pool's own history."""

from collections import Counter

import pytest
from msgspec.structs import replace

from tests.support import eventually
from tests.system.htcondor import USER, condor, condor_q, pool  # noqa: F401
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
