"""Checks that each adapter's time and memory grow linearly from 10,000 to 100,000 jobs.

The output of the tests' stand-ins is recorded once, so only the adapter is measured.
Run it as: scripts/bench parsers [SCHEDULER...]
"""

import argparse
import gc
import statistics
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

from glideway.client.snapshot import Snapshot, State

sys.path.insert(0, str(Path(__file__).parents[1]))  # for the tests, which are not installed
from tests.client.schedulers.standins import NAMES, Cluster, Machine, stand_in

SIZES = (10_000, 100_000)
MAX_GROWTH = 13
STATES = ("idle",) * 12 + ("running",) * 5 + ("held",) * 2 + ("done",)

Read = Callable[[], Snapshot]


def record(name: str, size: int, folder: Path) -> Read:
    """Single jobs, which are the most work; a seventh are ours, and there is a node for 100."""
    cluster = Cluster(machines=[Machine("n0", 8 * size, 8192 * size, size)])
    system = stand_in(name, cluster)
    if "several nodes" not in system.lacks:
        cluster.machines += [Machine(f"n{number}") for number in range(1, size // 100)]
    for number in range(size):
        state = STATES[number % len(STATES)]
        request = {"cpus": 1 + number % 8, "memory_mb": 1024 * (1 + number % 3)}
        fields = {"name": f"tool_{number}", "own": number % 7 == 0, **request}
        cluster.add("idle" if state in system.lacks else state, age=600 + number % 9000, **fields)
    system.freeze()
    adapter = system.adapter(folder / str(size), tool_attribute="name")

    def read() -> Snapshot:
        return adapter.read(cluster.now - 120)

    jobs = read().jobs
    found = sum(job.count for job in jobs), sum(j.count for j in jobs if j.state is State.ENDED)
    if found != (expected := (size, size // len(STATES))):
        raise RuntimeError(f"it read {found} jobs and ended jobs, not {expected}")
    cluster.tasks.clear()  # a read that still reached the model would now show
    if sum(job.count for job in read().jobs) != size:
        raise RuntimeError("its second read did not come from the recording")
    return read


def cpu_seconds(read: Read, repeats: int) -> float:
    gc.collect()
    start = time.process_time()
    for _ in range(repeats):
        read()
    return (time.process_time() - start) / repeats


def peak_megabytes(read: Read) -> float:
    """Of what Python allocates in a read, so without the recording."""
    tracemalloc.start()
    read()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / 1e6


def measure(name: str, rounds: int) -> bool:
    # Adapters put random marks and the time into commands, which must match the recorded ones.
    now = time.time()
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("secrets.token_bytes", lambda length=None: b"\xa7" * (length or 32)),
        mock.patch("time.time", lambda: now),
    ):
        small, large = reads = [record(name, size, Path(folder)) for size in SIZES]
        gc.collect()
        gc.freeze()  # the recording is no garbage of the adapter's
        # The sizes take turns of equal length, so that a change in load touches both alike.
        repeats = SIZES[1] // SIZES[0]
        times = [(cpu_seconds(small, repeats), cpu_seconds(large, 1)) for _ in range(rounds)]
        less, more = map(peak_megabytes, reads)
    short, long = map(statistics.median, zip(*times, strict=True))
    slower, larger = statistics.median(b / a for a, b in times), more / less
    met = max(slower, larger) <= MAX_GROWTH
    figures = f"{short:8.3f}{long:8.3f}{slower:7.1f}{less:10.1f}{more:8.1f}{larger:7.1f}"
    print(f"{name:12}{figures}{'' if met else '  MISS'}", flush=True)
    return met


def passes(name: str, rounds: int) -> bool:
    """In a process of its own, so that no adapter inherits another's heap."""
    with ProcessPoolExecutor(1) as child:
        result = child.submit(measure, name, rounds)
        if error := result.exception():
            print(f"{name:12}failed: {error!r}", flush=True)
        return not error and result.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("schedulers", nargs="*", default=NAMES, help="all by default")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.schedulers) - set(NAMES):
        parser.error(
            f"no stand-in for {', '.join(sorted(unknown))}; choose from {', '.join(NAMES)}"
        )
    print(f"{'':12}{'CPU seconds':>16}{'':7}{'peak MB':>18}")
    sizes = f"{SIZES[0]:8}{SIZES[1]:8}{'ratio':>7}"
    print(f"{'jobs':12}{sizes}  {sizes}", flush=True)
    if misses := [name for name in options.schedulers if not passes(name, options.rounds)]:
        sys.exit(f"MISS: failed, or grew more than {MAX_GROWTH} times: {', '.join(misses)}")


if __name__ == "__main__":
    main()
