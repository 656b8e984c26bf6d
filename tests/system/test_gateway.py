"""Glideins through the grid universe, a second schedd, its job router and blahp into Slurm."""

import contextlib
import json
import socket
import threading
from datetime import datetime

import pytest

from glideway.client.glideins import ledger
from tests.support import eventually, glideway, glideway_json
from tests.system.gateway import ACCOUNT, GATEWAY, PORT, UNROUTED
from tests.system.gateway import gateway as gateway
from tests.system.htcondor import condor, condor_q
from tests.system.htcondor import pool as pool
from tests.system.loop import loop as loop
from tests.system.slurm import run, squeue
from tests.system.slurm import slurm_queue as slurm_queue

NAME = "testbed-ce@testbed"
KIND = f'gateway = "{GATEWAY}"\nwalltime = "29m"'
GLIDEINS = "isString(GlidewayTag)"
BAD = 'BatchQueue == "nowhere"'
PATIENCE = {"timeout": 180, "pause": 1}


@pytest.fixture
def site(loop, gateway):
    """The loop with a site called "grid". The gateway closes first, and takes its glideins."""
    loop.write("ce.token", gateway.token())
    yield loop
    for client in loop.clients.values():
        client.stop()
    run("scancel", f"--user={ACCOUNT}")


def add_site(loop, kinds, *settings):
    loop.add_site("grid", "htcondor", kinds, *settings, usual=KIND)
    loop.pool.folder.chmod(0o755)  # the gateway's account runs the site's set-up lines
    (loop.pool.folder / "grid.started").chmod(0o666)


def command(loop, *arguments):
    flags = "--config", loop.configs["grid"]
    return glideway(*arguments, *flags, check=False, **loop.as_site()).stdout


def problems(loop):
    status = loop.status("grid") or {"problems": []}
    return {each["code"]: each["message"] for each in status["problems"]}


def saved_ledger(loop):
    return ledger.load(loop.pool.folder / "grid")


def in_ledger(loop):
    return sum(entry.size for entry in saved_ledger(loop).entries.values())


def queued():
    return condor_q("GlobalJobId", constraint=GLIDEINS)


@contextlib.contextmanager
def traffic_to_gateway():
    """Collects the packets to the gateway's port. The testbed has a loopback of its own."""
    packets, done = bytearray(), threading.Event()

    def collect():
        while not done.is_set():
            with contextlib.suppress(TimeoutError):
                packet = tap.recv(1 << 17)
                if packet[22:24] == PORT.to_bytes(2):
                    packets.extend(packet)

    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as tap:
        tap.bind(("lo", 0x0800))
        tap.settimeout(0.2)
        (thread := threading.Thread(target=collect)).start()
        try:
            yield packets
        finally:
            done.set()
            thread.join()


def test_a_pool_job_runs_behind_the_gateway_and_holds_are_reported(site, gateway):
    """The kind `bad` has the wrong token and queue. It shares the test, to share the waiting."""
    good = 'gateway_token_file = "ce.token"\nqueue = "main"\ncpus = 2\nmemory = "1500 MB"'
    bad = 'gateway_token_file = "bad.token"\nqueue = "nowhere"\ncpus = 1\nmemory = "3 GB"'
    site.write("bad.token", gateway.token("stranger"))
    add_site(site, {"main": f"{good}\nmax_total = 1", "bad": f"{bad}\nmax_total = 1"})
    said = " ".join(command(site, "doctor").split())
    assert f"lets us submit as {ACCOUNT}@users.testbed, by SCITOKENS" in said
    assert f"kind bad failed the gateway {NAME} " in said
    cluster = site.submit("request_cpus = 2", "request_memory = 1000", count=1)
    site.submit("request_memory = 2500", count=1)
    with traffic_to_gateway() as traffic:
        site.start_client("grid")
        [job] = eventually(lambda: squeue(f"--user={ACCOUNT}"), **PATIENCE)
    granted = run("scontrol", "show", "job", job)
    assert "ReqTRES=cpu=2,mem=1500M,node=1" in granted
    assert "TimeLimit=00:29:00" in granted

    secrets = [(site.pool.folder / f"{name}.token").read_text().strip() for name in ("pool", "ce")]
    assert b"SCITOKENS" in traffic  # the handshake is plain
    assert not any(secret[-20:].encode() in traffic for secret in secrets)
    logs = site.pool.folder / "grid" / "glidein-logs"
    shown = [condor("condor_q", "-allusers", "-long"), run("ps", "axeww"), site.clients["grid"].log]
    for file in [*logs.glob("*.sh"), *gateway.folder.glob("spool/*/*/*/*")]:
        with contextlib.suppress(OSError):  # a folder, or a file that has just gone
            shown.append(file.read_text(errors="replace"))
    assert any("gw_main" in text for text in shown)
    assert not any(secrets[1][-20:] in text for text in shown)

    eventually(lambda: "DENIED" in problems(site).get("on_hold", ""), **PATIENCE)
    [held] = condor_q("GlobalJobId", constraint=BAD)
    site.write("bad.token", gateway.token())
    condor(
        "condor_qedit", "-constraint", BAD, "EnteredCurrentStatus", "QDate - 60"
    )  # spares a wait

    ran_at = eventually(lambda: site.finished(cluster, "MachineAttrGlidewaySite0"), **PATIENCE)
    assert ran_at == ["grid"]

    def records():
        found = json.loads(command(site, "usage", "--local", "--format", "auditor"))
        return [each for each in found if each["meta"]["outcome"] == ["worked"]]

    [record] = eventually(records, **PATIENCE)
    assert [each["amount"] for each in record["components"]] == [2, 1500, 0]
    assert record["meta"]["estimate"] == ["false"]
    start, end = (datetime.fromisoformat(record[f"{each}_time"]) for each in ("start", "stop"))
    assert start < end
    counted = "condor_history", "-constraint", "JobUniverse == 9", "-af", "RemoteWallClockTime"
    seconds = str((end - start).total_seconds())
    eventually(lambda: seconds in condor(*counted, env=gateway.env).split(), **PATIENCE)

    def causes():
        return [each["cause"] for each in site.status("grid")["failures"] if each["kind"] == "bad"]

    assert "invalid partition specified: nowhere" in eventually(causes, **PATIENCE)[0]
    assert held not in queued()


def test_a_stopped_gateway_passes_no_cap_and_loses_no_glidein(site, gateway):
    # These glideins stay in the gateway's schedd, where the server would take them for demand.
    own = f'queue = "{UNROUTED}"\ndirectives = ["+ForGlideins = true"]\nmax_total = 4\nmax_idle = 3'
    add_site(site, {"main": f'gateway_token_file = "ce.token"\ncpus = 1\nmemory = "500 MB"\n{own}'})
    site.submit("request_memory = 100", count=2)
    site.start_client("grid")
    eventually(lambda: gateway.queue("JobStatus") == ["1", "1"], **PATIENCE)
    first = queued()

    def cycles(count):
        readings = set()
        while len(readings) <= count:
            readings.update(eventually(lambda: {saved_ledger(site).time} - readings, 90, 0.3))
            assert len(queued()) <= 3
            assert in_ledger(site) <= 3

    def whole_demand():
        demand = site.server.status("--token-file", site.pool.folder / "grid.token")["demand"]
        return not demand["notes"] and demand

    eventually(lambda: NAME in condor("condor_status", "-schedd", "-af", "Name"), **PATIENCE)
    cycles(2)
    demand = eventually(whole_demand, **PATIENCE)
    assert sum(need["count"] for need in demand["needs"]) == 2
    assert queued() == first

    gateway.stop()
    site.submit("request_memory = 100", count=20)
    eventually(lambda: NAME in problems(site).get("gateway_down", ""), **PATIENCE)
    cycles(10)
    assert set(first) <= set(queued())
    assert in_ledger(site) == len(queued())

    gateway.start()
    eventually(lambda: len(gateway.queue("ProcId")) == 3 and not problems(site), **PATIENCE)
    assert sorted(gateway.queue("SubmitterGlobalJobId")) == sorted(queued())
    assert set(first) < set(queued())
    assert not site.status("grid")["failures"]

    gateway.stop()
    said = command(site, "stop")
    assert f"the gateway {NAME} has not confirmed the end of 3 glideins" in said
    cycles(1)
    assert in_ledger(site) == 3
    gateway.start()
    eventually(lambda: not queued() and not in_ledger(site), **PATIENCE)
    assert not gateway.queue("ProcId")


def test_the_gateway_sites_of_one_client_are_sites_of_their_own(site):
    own = 'gateway_token_file = "ce.token"\ncpus = 1\nmemory = "500 MB"\nmax_total = 1'
    queues = {"north": "main", "south": UNROUTED}
    add_site(site, {name: f'{own}\nsite = "{name}"\nqueue = "{queues[name]}"' for name in queues})
    site.write("grid.toml", 'token_dir = "."\n' + site.configs["grid"].read_text())
    for name in queues:
        site.add_token(name)
    lines = "request_memory = 100", "job_machine_attrs = GLIDEIN_Site"
    jobs = {name: site.submit(*lines, f'+DESIRED_Sites = "{name}"', count=1) for name in queues}
    site.start_client("grid")

    def held_by(name):
        total = site.status(name)["total"]
        return total and total["glideins"]["running"] + total["glideins"]["idle"]

    eventually(lambda: held_by("north") == held_by("south") == 1, **PATIENCE)
    eventually(lambda: held_by("grid") == 0, **PATIENCE)
    assert site.status("south")["total"]["jobs"] is None
    add = "token", "add", "reader", "--role", "reader", "--state-dir", site.server.state_dir
    ask = "--server", site.server.url, "--token-file", site.write("reader", glideway(*add).stdout)
    job = f"testbed#{jobs['south']}.0"  # the gateway's schedd can have the same number
    assert "DESIRED_Sites" in glideway("why", job, *ask).stdout

    command(site, "stop", "--site", "south")
    eventually(lambda: held_by("south") == 0, **PATIENCE)
    ran_at = eventually(
        lambda: site.finished(jobs["north"], "MachineAttrGLIDEIN_Site0"), **PATIENCE
    )
    assert ran_at == ["north"]

    def charged():
        rows = glideway_json("usage", *ask)["rows"]
        return {row["site"] for row in rows if row["charged_core_hours"]}

    assert eventually(charged, **PATIENCE) == {"north"}
