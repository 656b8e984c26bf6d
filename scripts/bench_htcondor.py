"""Times a snapshot of 100,000 HTCondor jobs against `condor_q -af`, and measures its memory.

Run it in a testbed of its own, since it leaves the queue full:

    scripts/bench htcondor
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

from glideway.client.schedulers.htcondor.ads import JOB_ATTRIBUTES

JOBS = 100_000
MAX_MEGABYTES = 150
CONDOR_Q = ["condor_q", "-allusers", "-af", "ProcId"]
SNAPSHOT, SAME, SHORT = "glideway snapshot", "condor_q, same attributes", "condor_q, 3 attributes"
COMMANDS = {
    SNAPSHOT: [sys.executable, "-m", "glideway.cli", "snapshot", "--scheduler=htcondor", "--json"],
    SAME: [*CONDOR_Q, *JOB_ATTRIBUTES],
    SHORT: [*CONDOR_Q, "ClusterId", "JobStatus"],
}


class Run(NamedTuple):
    seconds: float
    megabytes: float  # of the largest process, children included
    jobs: int


def fill_queue(cluster_size: int, varied: bool) -> None:
    """A tenth of the jobs are held, and clusters differ in their requests."""
    for first in range(0, JOBS, cluster_size):
        count = min(cluster_size, JOBS - first)
        lines = [
            "executable = /bin/true",
            f"request_cpus = {1 + first // cluster_size % 8}",
            "request_memory = 1$(Process)" if varied else "",
            f"hold = {first < JOBS // 10}",
            f"queue {count}\n",
        ]
        subprocess.run(
            ["/usr/sbin/runuser", "-u", "pilot", "--", "condor_submit"],
            input="\n".join(lines).encode(),
            stdout=subprocess.DEVNULL,
            cwd="/tmp",
            check=True,
        )


def measure(name: str) -> Run:
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(COMMANDS[name], stdout=output).pid, 0)
        seconds = time.perf_counter() - start
        if status:
            sys.exit(f"{name} failed")
        output.seek(0)
        if name == SNAPSHOT:
            counts = json.load(output)["total"]["jobs"]
            jobs = counts["running"] + counts["idle"] + counts["held"]
        else:
            jobs = sum(1 for _ in output)
    return Run(seconds, usage.ru_maxrss * 1024 / 1e6, jobs)


def report(rounds: list[dict[str, Run]]) -> list[str]:
    """Prints the figures and returns the misses. Ratios are within a round, as the load varies."""
    ratios, peaks = {}, {}
    for name in COMMANDS:
        seconds = statistics.median(runs[name].seconds for runs in rounds)
        peaks[name] = max(runs[name].megabytes for runs in rounds)
        ratios[name] = statistics.median(
            runs[SNAPSHOT].seconds / runs[name].seconds for runs in rounds
        )
        print(f"{name:26} {seconds:5.2f} s {peaks[name]:4.0f} MB  ours/this {ratios[name]:.2f}")
    checks = {
        "a count is wrong": all(run.jobs == JOBS for runs in rounds for run in runs.values()),
        f"not faster than {SAME}": ratios[SAME] < 1,
        f"a process passed {MAX_MEGABYTES} MB": peaks[SNAPSHOT] <= MAX_MEGABYTES,
    }
    return [miss for miss, met in checks.items() if not met]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--cluster-size", type=int, default=500)
    parser.add_argument("--varied", action="store_true", help="no two jobs of a cluster are equal")
    options = parser.parse_args()
    if queued := measure(SHORT).jobs:
        sys.exit(f"the queue holds {queued} jobs already; run this in a fresh testbed")
    fill_queue(options.cluster_size, options.varied)
    rounds = [{name: measure(name) for name in COMMANDS} for _ in range(options.rounds)]
    if misses := report(rounds):
        sys.exit("MISS: " + "; ".join(misses))


if __name__ == "__main__":
    main()
