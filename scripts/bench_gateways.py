"""Times a cycle for 200 gateway sites and 20,000 glideins, and counts its calls to the schedd.

The schedd and the server are real. A gridmanager that does nothing keeps the glideins from
leaving, and this script changes their ads in its place. Run it in a testbed of its own:

    scripts/bench gateways
"""

import argparse
import asyncio
import contextlib
import json
import os
import pwd
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchtools import glideway_server

from glideway.client.daemon import Client
from glideway.client.glideins.pool import mark_of
from glideway.client.schedulers.htcondor import ads
from glideway.client.settings import ClientSettings
from glideway.client.sites.queue import SharedQueue
from glideway.client.sites.split import split
from glideway.common.allocation.tags import new_tag
from glideway.common.config.loader import load
from glideway.common.storage.lock import FolderLock

GLIDEINS_PER_SITE = 100
CLUSTER_SIZE = 10  # nine run, and one waits
MAX_RATIO = 3
CONDOR_Q = ["condor_q", "-af", "ProcId"]
YARDSTICKS = {
    "same attributes": [*ads.JOB_ATTRIBUTES, *ads.OWN_ATTRIBUTES, *ads.GLIDEIN_ATTRIBUTES],
    "3 attributes": ["ClusterId", "JobStatus"],
}
CALL = re.compile(r"Calling HandleReq .* for command \d+ \((\w+)\) from (?:pilot|unauth)")


class Cost(NamedTuple):
    seconds: float
    cpu: float  # of this process and its children; not of the schedd or the server


class Round(NamedTuple):
    cycle: Cost
    calls: list[str]
    yardsticks: dict[str, Cost]


def command(*words: object, input: str = "") -> str:
    options = {"input": input, "stdout": subprocess.PIPE, "text": True}
    return subprocess.run(list(map(str, words)), check=True, **options).stdout


def set_up_schedd(folder: Path) -> None:
    (gridmanager := folder / "gridmanager").write_text("#!/bin/sh\ntrap '' USR1\nexec sleep 9999\n")
    gridmanager.chmod(0o755)
    Path("/etc/condor/config.d/99-zz-bench").write_text(
        f"GRIDMANAGER = {gridmanager}\nSCHEDD_DEBUG = D_COMMAND\nMAX_SCHEDD_LOG = 0\n"
        "SCHEDD_INTERVAL = 300\nNEGOTIATOR_INTERVAL = 60\n"  # HTCondor's defaults
    )
    command("condor_reconfig", "-schedd")


def become_pilot(folder: Path) -> None:
    user = pwd.getpwnam("pilot")
    os.chown(folder, user.pw_uid, user.pw_gid)
    os.setgid(user.pw_gid)
    os.setuid(user.pw_uid)
    os.environ.update(HOME=user.pw_dir, USER="pilot", LOGNAME="pilot")
    os.chdir(folder)
    # An installed package has its bytecode, so the children must not compile themselves each time.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")


def write_settings(folder: Path, url: str, count: int) -> ClientSettings:
    """No kind may submit, since submissions are not what is measured."""
    kinds = "".join(
        f"""[glideins.partitions.kind{n}]
        site = "site{n}"
        gateway = "condor ce{n}.invalid ce{n}.invalid:9619"
        cpus = 1
        memory = 2000
        max_per_cycle = 0
        """
        for n in range(count)
    )
    (folder / "start.sh").touch()
    (file := folder / "client.toml").write_text(f"""
        server = "{url}"
        scheduler = "htcondor"
        state_dir = "state{count}"
        [glideins]
        start_script = "start.sh"
        {kinds}""")
    return load(ClientSettings, file)


def fill_queue(settings: ClientSettings) -> None:
    """No two running glideins of a cluster have the same times."""
    lately = int(time.time()) // 10 - 3
    clusters = [
        f"""universe = grid
        grid_resource = {kind.gateway}
        executable = /bin/{("true", "false")[number % 2]}
        request_cpus = 1
        request_memory = 2000
        MY.GlidewayTag = "{new_tag(kind.site, name, mark_of(settings))}"
        MY.JobCurrentStartDate = {lately - 360}$(Process)
        MY.LastRemoteStatusUpdate = {lately}$(Process)
        queue {CLUSTER_SIZE}
        """  # another executable begins another cluster
        for name, kind in settings.glideins.partitions.items()
        for number in range(GLIDEINS_PER_SITE // CLUSTER_SIZE)
    ]
    command("condor_submit", input="\n".join(clusters))  # it warns of so many `queue` lines
    command("condor_qedit", "-constraint", "ProcId > 0", "JobStatus", "2")


def churn(number: int) -> None:
    """At each site one running glidein ends, and one that waits begins to run."""
    one_cluster = f"ClusterId % {GLIDEINS_PER_SITE // CLUSTER_SIZE} == {number}"
    command("condor_qedit", "-constraint", f"{one_cluster} && ProcId == 0", "JobStatus", "2")
    remove(f"{one_cluster} && ProcId == 1")


def remove(constraint: str) -> None:
    command("condor_rm", "-constraint", constraint)
    while command(*CONDOR_Q, "-constraint", constraint):
        subprocess.run(["condor_rm", "-forcex", "-constraint", constraint], capture_output=True)
        time.sleep(0.2)


@contextlib.contextmanager
def timed(costs: list[Cost]):
    def now() -> tuple[float, float]:
        return time.perf_counter(), sum(os.times()[:4])

    before = now()
    yield
    costs.append(Cost(*(end - start for start, end in zip(before, now(), strict=True))))


async def measure(client: Client, rounds: int) -> list[Round]:
    """A cycle lasts from the reading until the server has all reports and records."""
    await client.report_once()  # it connects, and finds the glideins
    found = []
    with Path(command("condor_config_val", "SCHEDD_LOG").strip()).open() as log:
        for number in range(rounds):
            churn(number)
            log.read()
            with timed(costs := []):
                await client.report_once()
            calls = sorted(CALL.findall(log.read()))
            for attributes in YARDSTICKS.values():
                with timed(costs):
                    subprocess.run([*CONDOR_Q, *attributes], stdout=subprocess.DEVNULL, check=True)
            found.append(Round(costs[0], calls, dict(zip(YARDSTICKS, costs[1:], strict=True))))
    return found


def glideway(*words: object) -> str:
    return command(sys.executable, "-m", "glideway.cli", *words)


def run(folder: Path, count: int, rounds: int) -> list[Round]:
    with glideway_server() as url:
        (demand := folder / "demand.json").write_text('[{"memory": 1000, "count": 100000}]')
        settings = write_settings(folder, url, count)
        fill_queue(settings)
        glideway("demand", "--server", url, "--set", demand)
        queue = SharedQueue(split(settings))
        with (
            FolderLock(settings.state_dir) as lock,
            contextlib.closing(Client(lock, True)) as client,
        ):
            client.use(queue, client.open(queue))
            found = asyncio.run(measure(client, rounds))
        sites = json.loads(glideway("status", "--server", url, "--json"))["sites"]
    counts = [site["total"]["glideins"] for site in sites if not site["problems"]]
    if [each["running"] + each["idle"] for each in counts] != [GLIDEINS_PER_SITE - rounds] * count:
        sys.exit(f"MISS: the server has wrong counts, or sites with problems: {sites[0]}")
    return found


def report(few: list[Round], many: list[Round]) -> list[str]:
    """Prints the figures and returns the misses. Ratios are within a round, as the load varies."""
    for name, rounds in ("few", few), ("many", many):
        seconds, cpu = map(statistics.median, zip(*(each.cycle for each in rounds), strict=True))
        calls = [len(each.calls) for each in rounds]
        print(f"cycle, {name:4} sites {seconds:15.2f} s {cpu:5.2f} s of CPU  calls {calls}")
    ratios = {}
    for name in YARDSTICKS:
        costs = [each.yardsticks[name] for each in many]
        seconds, cpu = map(statistics.median, zip(*costs, strict=True))
        ratios[name] = statistics.median(r.cycle.seconds / r.yardsticks[name].seconds for r in many)
        cost = f"{seconds:6.2f} s {cpu:5.2f} s of CPU"
        print(f"condor_q, {name:16} {cost}  ours/this {ratios[name]:.2f}")
    print(f"the client's peak: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000} MB")
    checks = {
        "the schedd's log shows no calls": all(each.calls for each in few),
        "the calls differ": [each.calls for each in few] == [each.calls for each in many],
        f"slower than {MAX_RATIO} times condor_q": ratios["same attributes"] <= MAX_RATIO,
    }
    return [miss for miss, met in checks.items() if not met]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 11))
    parser.add_argument("--sites", type=int, default=200)
    options = parser.parse_args()
    if command(*CONDOR_Q, "-allusers"):
        sys.exit("the queue holds jobs already; run this in a fresh testbed")
    folder = Path(tempfile.mkdtemp())
    set_up_schedd(folder)
    become_pilot(folder)
    few = run(folder, 2, options.rounds)
    remove("true")
    if misses := report(few, run(folder, options.sites, options.rounds)):
        sys.exit("MISS: " + "; ".join(misses))


if __name__ == "__main__":
    main()
