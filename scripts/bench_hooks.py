"""What each Slurm hook costs a job that did not ask for monitoring, against an empty script."""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

HOOKS = Path(__file__).resolve().parent.parent / "deploy" / "slurm"
GOAL = 3
ROUNDS = 1000
ENVIRONMENT = {
    "SLURM_JOB_ID": "4242424242",
    "SLURM_JOB_NAME": "an unmarked job",
    "SLURM_PRIO_PROCESS": "0",
    "SLURM_LOCALID": "0",
    "SLURM_CLUSTER_NAME": "bench",
}


def seconds_for(script):
    started = time.perf_counter()
    _, status = os.waitpid(os.posix_spawn(script, [script], ENVIRONMENT), 0)
    if status:
        raise SystemExit(f"{script} failed")
    return time.perf_counter() - started


def main():
    with tempfile.TemporaryDirectory() as folder:
        (empty := Path(folder) / "empty.sh").write_text("#!/bin/sh\n")
        empty.chmod(0o755)
        scripts = [empty, *sorted(HOOKS.glob("*.sh"))]
        rounds = [[seconds_for(script) for script in scripts] for _ in range(ROUNDS)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    for script, median in zip(scripts, medians, strict=True):
        print(f"{script.name:16}{median * 1000:6.2f} ms{median / medians[0]:6.2f} times")
    print(f"goal: at most {GOAL} times")
    return max(medians) > GOAL * medians[0]


if __name__ == "__main__":
    sys.exit(main())
