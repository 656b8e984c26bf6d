"""Real glideins that are asked to retire: through a shared file, and through HTCondor's job ad."""

from pathlib import Path

import pytest

from tests.support import eventually, glideway
from tests.system.htcondor import condor, condor_q, pool  # noqa: F401
from tests.system.loop import loop as loop
from tests.system.slurm import slurm_queue  # noqa: F401

TWO_CPUS = 'cpus = 2\nmemory = "1500 MB"\ndisk = "1 GB"\nmax_per_cycle = 1\n'
OUTER_WORKER = 'directives = ["requirements = TARGET.GlidewayTag is undefined"]'

# A pool job tries the Chirp cookie of each batch job that it runs within.
LOWER_THE_CHARGE = r"""
export PATH=/usr/bin:/bin:/usr/libexec/condor
command -v condor_chirp || exit 1
pid=$$
while pid=$(awk '/^PPid/ {print $2}' /proc/$pid/status) && [ "$pid" -gt 1 ]; do
    config=$(tr '\0' '\n' </proc/$pid/environ | grep ^_CONDOR_CHIRP_CONFIG=) &&
        env "$config" condor_chirp set_job_attr CpusProvisioned 1
done"""


@pytest.mark.parametrize("scheduler", ["slurm", "htcondor"])
def test_a_retiring_glidein_finishes_its_job_takes_no_other_and_leaves(loop, scheduler):
    if scheduler == "htcondor":
        loop.pool.start_worker(cpus=2, extra="START = TARGET.GlidewayTag isnt undefined")
    loop.start_site(scheduler, TWO_CPUS + OUTER_WORKER * (scheduler == "htcondor"))
    release, script = loop.pool.folder / "release", loop.pool.folder / "job.sh"
    wait = f"until [ -e {release} ]; do sleep 0.2; done"
    script.write_text(f"#!/bin/sh\n{LOWER_THE_CHARGE}\n{wait}\n")
    script.chmod(0o755)
    job = (
        f"executable = {script}",
        "request_memory = 500",
        "requirements = GlidewayTag isnt undefined",
    )
    first = loop.submit(*job, count=1)
    loop.pool.wait_until_running(first)
    if scheduler == "htcondor":  # Linux gives root the memory of a process that it protects
        watcher = condor("pgrep", "--oldest", "--full", "^[^ ]*/glideway-watcher ").strip()
        assert Path(f"/proc/{watcher}/mem").owner() == "root"

    said = glideway("retire", "--config", loop.configs[scheduler], **loop.as_site()).stdout
    assert "Asked 1 running glidein to" in said
    retiring = "condor_status", "-constraint", "GlidewayRetiring", "-af", "Name"
    eventually(lambda: condor(*retiring), timeout=60)
    second = loop.submit(*job, count=1)  # it fits the glidein's other CPU
    refused = f"ClusterId == {second} && LastRejMatchTime > 0"
    eventually(lambda: condor_q("ProcId", constraint=refused), timeout=90)
    if scheduler == "htcondor":
        assert condor_q("CpusProvisioned", constraint="isString(GlidewayTag)") == ["2"]

    release.touch()
    eventually(lambda: loop.glideins_left() == 0, timeout=90, pause=1)
    assert eventually(lambda: loop.finished(first, "NumJobStarts")) == ["1"]
    assert condor_q("JobStatus", "NumJobStarts", constraint=f"ClusterId == {second}") == ["1", "0"]
    status = loop.status(scheduler)
    assert ([each["code"] for each in status["problems"]], status["failures"]) == (["retiring"], [])
