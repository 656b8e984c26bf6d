"""Glideins through the grid universe and a real ARC into Slurm."""

import json
from datetime import datetime

import pytest

from glideway.client.schedulers.htcondor.gateways.arc_probe import ask_arc
from glideway.client.schedulers.htcondor.messages import ProbeRequest
from glideway.common.allocation.tags import tag_prefix
from glideway.common.errors import SchedulerError
from tests.support import eventually, glideway
from tests.system.arc import GATEWAY, PORT, slurm_jobs, token
from tests.system.arc import arc as arc
from tests.system.htcondor import condor_q
from tests.system.htcondor import pool as pool
from tests.system.loop import loop as loop
from tests.system.slurm import slurm_queue as slurm_queue

KIND = f'gateway = "{GATEWAY}"\ngateway_token_file = "bearer.token"\nmax_total = 1'
SIZE = 'cpus = 2\nmemory = "3000 MB"\nwalltime = "29m"'
KINDS = {
    "works": f'{SIZE}\ndirectives = ["arc_resources = <NodeAccess>outbound</NodeAccess>"]',
    "sleeps": SIZE,
    "waits": f'{SIZE}\nqueue = "closed"',
    "huge": "cpus = 64\nmemory = 640",  # Slurm refuses it
}
PATIENCE = {"timeout": 240, "pause": 1}


def start_site(loop):
    """Returns, for each kind, the cluster of the one job that it can run."""
    kinds = {name: f"{own}\nstart = 'TARGET.For =?= \"{name}\"'" for name, own in KINDS.items()}
    setup = [f"case $GLIDEWAY_TAG in {tag_prefix('arc', 'sleeps', '*')}*) sleep 3000;; esac"]
    loop.add_site("arc", "htcondor", kinds, usual=KIND, setup=setup, idle_exit=12)
    loop.start_client("arc")
    return {
        name: loop.submit(f'+For = "{name}"', "request_memory = 100", count=1) for name in KINDS
    }


def command(loop, *arguments):
    flags = "--config", loop.configs["arc"]
    return glideway(*arguments, *flags, check=False, **loop.as_site()).stdout


def problems(loop):
    return {
        each["code"]: each["message"] for each in (loop.status("arc") or {}).get("problems", [])
    }


def queued(state="true"):
    return condor_q("ClusterId", constraint=f"isString(GlidewayTag) && {state}")


def records(loop, kind):
    found = json.loads(command(loop, "usage", "--local", "--format", "auditor"))
    return [record for record in found if record["meta"]["kind"] == [kind]]


def seconds_between(*times):
    start, end = map(datetime.fromisoformat, times)
    return (end - start).total_seconds()


@pytest.mark.usefixtures("arc")
def test_the_probe_tells_what_arc_would_not_take(tmp_path, monkeypatch):
    (file := tmp_path / "token").write_text(token())

    def ask(gateway=GATEWAY, queue="main", walltime=86400):
        return ask_arc(ProbeRequest(gateway, str(file), 60, queue, walltime)).refusal

    eventually(
        lambda: "no queue 'x'; set `queue` to closed, main" in (ask(queue="x") or ""), 120, 1
    )
    assert ask() is None
    assert ask(f"arc testbed:{PORT}") is None
    assert f"usually at {GATEWAY[4:]}" in ask(f"arc https://testbed:{PORT}/arex")
    assert "in 'main'; shorten `walltime`" in ask(walltime=86401)
    file.write_text(token(seconds=-3600))
    assert "refuses the token" in ask()
    monkeypatch.setenv("X509_CERT_DIR", str(tmp_path))
    with pytest.raises(SchedulerError, match=f"verify failed.*its CA in {tmp_path}"):
        ask()


def test_glideins_behind_arc(loop, arc):
    """One story, as each step waits for ARC and HTCondor, and the kinds can wait together."""
    loop.write("bearer.token", token("stranger"))
    clusters = start_site(loop)
    assert "refuses the token" in command(loop, "doctor")
    eventually(lambda: f"testbed:{PORT}" in problems(loop).get("gateway_down", ""), **PATIENCE)

    loop.write("bearer.token", token())
    [failure, *_] = eventually(lambda: loop.status("arc")["failures"], **PATIENCE)
    assert "Job submission to LRMS failed" in failure["cause"]
    loop.pool.remove(clusters["huge"])
    check_the_work(loop, clusters["works"])
    assert {each["kind"] for each in loop.status("arc")["failures"]} == {"huge"}

    for state in "RUNNING", "QUEUING":
        eventually(lambda state=state: queued(f'GridJobStatus == "{state}"'), **PATIENCE)
    arc.stop()
    eventually(lambda: "gateway_down" in problems(loop), **PATIENCE)
    assert "has not confirmed the end of" in command(loop, "stop")
    assert sorted(slurm_jobs("PENDING,RUNNING", "%P")) == [["closed"], ["main"]]
    arc.start()
    eventually(lambda: not queued() and not slurm_jobs("PENDING,RUNNING"), **PATIENCE)


def check_the_work(loop, cluster):
    ran_at = eventually(lambda: loop.finished(cluster, "MachineAttrGlidewaySite0"), **PATIENCE)
    assert ran_at == ["arc"]
    [job] = eventually(lambda: slurm_jobs("COMPLETED", "%S %e %P %D %C %m %l"), **PATIENCE)
    assert job[2:] == ["main", "1", "2", "1500M", "29:00"]  # the memory is for each CPU

    [record] = eventually(lambda: records(loop, "works"), **PATIENCE)
    billed = seconds_between(record["start_time"], record["stop_time"])
    assert billed == pytest.approx(seconds_between(*job[:2]), abs=2)
    ended = loop.pool.folder / "arc" / "glidein-logs" / "ended"
    [log] = eventually(lambda: list(ended.glob(f"{tag_prefix('arc', 'works', '*')}*.log")), 120)
    assert "glideway-ending outcome=worked code=0" in log.read_text()
