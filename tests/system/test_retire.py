"""Real glideins that are asked to retire: through a shared file, and through HTCondor's job ad."""

import pytest

from tests.support import eventually, glideway
from tests.system.htcondor import condor, condor_q, pool  # noqa: F401
from tests.system.loop import loop as loop
from tests.system.slurm import slurm_queue  # noqa: F401

TWO_CPUS = 'cpus = 2\nmemory = "1500 MB"\ndisk = "1 GB"\nmax_per_cycle = 1\n'
OUTER_WORKER = 'directives = ["requirements = TARGET.GlidewayTag is undefined"]'


@pytest.mark.parametrize("scheduler", ["slurm", "htcondor"])
def test_a_retiring_glidein_finishes_its_job_takes_no_other_and_leaves(loop, scheduler):
    if scheduler == "htcondor":
        loop.pool.start_worker(cpus=2, extra="START = TARGET.GlidewayTag isnt undefined")
    loop.start_site(scheduler, TWO_CPUS + OUTER_WORKER * (scheduler == "htcondor"))
    release, script = loop.pool.folder / "release", loop.pool.folder / "job.sh"
    script.write_text(f"#!/bin/sh\nuntil [ -e {release} ]; do sleep 0.2; done\n")
    script.chmod(0o755)
    job = (
        f"executable = {script}",
        "request_memory = 500",
        "requirements = GlidewayTag isnt undefined",
    )
    first = loop.submit(*job, count=1)
    loop.pool.wait_until_running(first)

    said = glideway("retire", "--config", loop.configs[scheduler], **loop.as_site()).stdout
    assert "Asked 1 running glidein to" in said
    retiring = "condor_status", "-constraint", "GlidewayRetiring", "-af", "Name"
    eventually(lambda: condor(*retiring), timeout=60)
    second = loop.submit(*job, count=1)  # it fits the glidein's other CPU
    refused = f"ClusterId == {second} && LastRejMatchTime > 0"
    eventually(lambda: condor_q("ProcId", constraint=refused), timeout=90)

    release.touch()
    eventually(lambda: loop.glideins_left() == 0, timeout=90, pause=1)
    assert eventually(lambda: loop.finished(first, "NumJobStarts")) == ["1"]
    assert condor_q("JobStatus", "NumJobStarts", constraint=f"ClusterId == {second}") == ["1", "0"]
    status = loop.status(scheduler)
    assert ([each["code"] for each in status["problems"]], status["failures"]) == (["retiring"], [])
