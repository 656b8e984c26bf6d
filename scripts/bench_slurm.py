"""Times a snapshot of a long Slurm queue against bare `squeue -r`. Exits 1 on a missed goal.

Run it as: scripts/bench slurm [--singles]
"""

import argparse
import json
import os
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from glideway.client.monitoring.metrics import summarize
from glideway.client.schedulers.slurm.adapter import Slurm
from glideway.client.settings import ClientSettings
from glideway.common.runner import Runner

MAX_RATIO, MAX_SINGLES_RATIO, MAX_MEGABYTES, ROUNDS, ARRAYS = 3, 10, 150, 7, 50
SBATCH = ["sbatch", "--partition=closed", "--output=/dev/null", "--wrap=true"]
SNAPSHOT = [sys.executable, "-m", "glideway.cli", "snapshot", "--scheduler", "slurm", "--json"]


def run(*command: str) -> bytes:
    return subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout


def fill_queue(tasks: int, singles: bool) -> None:
    """The jobs are our own, which is the slower case: their names are read too."""
    commands = [SBATCH] * tasks if singles else [[*SBATCH, f"--array=1-{tasks // ARRAYS}"]] * ARRAYS
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda command: run(*command), commands))


def median_seconds(actions: dict[str, Callable[[], object]]) -> dict[str, float]:
    """The actions take turns, so that a change in load touches all alike."""
    times: dict[str, list[float]] = {name: [] for name in actions}
    for _ in range(ROUNDS):
        for name, action in actions.items():
            start = time.perf_counter()
            action()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def measure(tasks: int, goal: int) -> bool:
    idle = json.loads(run(*SNAPSHOT))["total"]["jobs"]["idle"]
    # Taken now: later children would inherit the peak of this process.
    megabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    slurm = Slurm(ClientSettings(), Runner(60))
    seconds = median_seconds(
        {
            "squeue -r": lambda: run("squeue", "-r"),
            "read and summarize": lambda: summarize(slurm.read(None)),
            "glideway snapshot": lambda: run(*SNAPSHOT),
        }
    )
    ratios = {name: value / seconds["squeue -r"] for name, value in seconds.items()}
    print(f"{idle} idle tasks of {tasks}; the goal is at most {goal} times squeue")
    for name, ratio in ratios.items():
        print(f"{name:20}{seconds[name]:7.3f} s{ratio:7.1f} times")
    print(f"largest process of a snapshot: {megabytes:.0f} MB; the goal is under {MAX_MEGABYTES}")
    return idle == tasks and max(ratios.values()) <= goal and megabytes < MAX_MEGABYTES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=50_000, help=f"a multiple of {ARRAYS}")
    parser.add_argument("--singles", action="store_true", help="no arrays; takes minutes to submit")
    arguments = parser.parse_args()
    if socket.gethostname() != "testbed":
        sys.exit("This fills the queue, so it runs only inside scripts/testbed.")
    # An installed package has its bytecode, so the command must not compile itself each time.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = tempfile.mkdtemp()
    try:
        fill_queue(arguments.tasks, arguments.singles)
        met = measure(arguments.tasks, MAX_SINGLES_RATIO if arguments.singles else MAX_RATIO)
    finally:
        run("scancel", "--partition=closed")
    sys.exit(0 if met else "A goal was missed.")


if __name__ == "__main__":
    main()
