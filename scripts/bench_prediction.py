"""The wait predictor's scores on changed copies of workload logs, and its cost.

Usage: bench_prediction.py [TRACE...]; by default, the two small logs beside the checkout.
       bench_prediction.py --growth TRACE; times its replay against that of its first 40,000 jobs.
"""

import heapq
import random
import sys
import time
import timeit
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

from msgspec.structs import astuple, replace

from glideway.cli.backtest.replay import replay
from glideway.cli.backtest.scores import baseline, compare
from glideway.cli.backtest.swf import LoggedJob, WorkloadLog, read_trace
from glideway.client.monitoring.metrics import summarize
from glideway.client.snapshot import Job, Node, Snapshot, State
from glideway.common.messages.account import AccountJobs, AccountStart
from glideway.common.messages.job_events import Start
from glideway.common.messages.report import Resources
from glideway.server.prediction.account_features import Sent
from glideway.server.prediction.account_predictor import AccountPredictor
from glideway.server.prediction.predictor import Predictor

TRACES = Path(__file__).resolve().parents[2] / "shared" / "data" / "traces"
SMALL_LOGS = "KTH-SP2.swf.gz", "HPC2N-head.swf.gz"
SLICE = 3000
HEAD = 40_000


def schedule(jobs: list[LoggedJob], cpus: int, *, backfill: bool) -> WorkloadLog:
    """The waits under first come, first served, with or without EASY backfilling."""
    coming, done = jobs[::-1], []
    queue: list[LoggedJob] = []
    running: list[tuple[float, float, int]] = []  # end, time limit, CPUs
    free = cpus
    while coming or queue:
        now = min([job.submit for job in coming[-1:]] + [end for end, _, _ in running[:1]])
        while running and running[0][0] <= now:
            free += heapq.heappop(running)[2]
        while coming and coming[-1].submit <= now:
            job = coming.pop()
            queue.append(replace(job, cpus=min(job.cpus, cpus)))
        reserved, spare = None, 0
        for job in list(queue):
            limit = now + (job.walltime or job.run)
            in_the_way = reserved is not None and limit > reserved
            if job.cpus <= (min(free, spare) if in_the_way else free):
                free, spare = free - job.cpus, spare - job.cpus * in_the_way
                queue.remove(job)
                heapq.heappush(running, (min(now + job.run, limit), limit, job.cpus))
                done.append(replace(job, wait=now - job.submit, run=min(job.run, limit - now)))
            elif not backfill:
                break
            elif reserved is None:
                limits, sizes = zip(*sorted(each[1:] for each in running), strict=True)
                room = zip(limits, accumulate(sizes), strict=True)
                reserved, spare = next(
                    (at, free + n - job.cpus) for at, n in room if free + n >= job.cpus
                )
    return WorkloadLog(sorted(done, key=lambda job: (job.submit, job.number)), cpus)


def copies(trace: WorkloadLog) -> Iterator[tuple[str, WorkloadLog]]:
    jobs, cpus = trace.jobs, trace.cpus or max(job.cpus for job in trace.jobs)
    yield "as it is", trace
    size = min(SLICE, len(jobs) // 2)
    for first in range(0, len(jobs) - size + 1, size):
        yield f"jobs {first + 1} to {first + size}", WorkloadLog(jobs[first : first + size], cpus)
    last = jobs[-2 * SLICE :]
    yield "every third job", WorkloadLog(jobs[::3], cpus)
    yield "no requested times", WorkloadLog([replace(job, walltime=0) for job in last], cpus)
    yield "4 times as fast, 64 times as wide", WorkloadLog([*map(rescaled, last)], 64 * cpus)
    yield "simulated backfilling", schedule(last, cpus, backfill=True)
    yield "simulated strict order", schedule(last, cpus * 5 // 4, backfill=False)


def rescaled(job: LoggedJob) -> LoggedJob:
    wait = job.wait and job.wait / 4
    return LoggedJob(
        job.number, job.submit / 4, wait, job.run / 4, job.cpus * 64, job.walltime // 4, job.user
    )


def busy_site() -> WorkloadLog:
    """Bursts of small jobs, some 20 a minute, that keep 1,000 CPUs nearly full."""
    chance, now = random.Random(1), 0.0
    jobs: list[LoggedJob] = []
    while len(jobs) < 30_000:
        now += chance.expovariate(1 / 120)
        cpus, walltime = chance.choice([1, 1, 1, 2, 8]), chance.choice([600, 1800, 7200])
        for _ in range(int(chance.expovariate(1 / 40))):
            run = chance.uniform(0, 0.7) * walltime
            jobs.append(LoggedJob(len(jobs), now, 0, run, cpus, walltime, "router"))
    return schedule(jobs, 1000, backfill=True)


def print_score(name: str, trace: WorkloadLog) -> None:
    """With each user as the router's account, and then with no account."""
    cells, base = [], baseline(trace.jobs)
    for jobs in trace.jobs, [replace(job, user="") for job in trace.jobs]:
        scores = compare(jobs, list(replay(replace(trace, jobs=jobs))), base)
        if (ours := scores.glideway) and scores.ratio:
            cells.append(f"{ours.score:5.2f} {scores.ratio:5.2f} {ours.p95_coverage:8.1%}")
    print(f"{name:56}", "   ".join(cells), flush=True)


def print_growth(trace: WorkloadLog) -> None:
    seconds = []
    for jobs in trace.jobs[:HEAD], trace.jobs:
        began = time.process_time()
        list(replay(replace(trace, jobs=jobs)))
        seconds.append(time.process_time() - began)
        print(f"{len(jobs):9} jobs {seconds[-1]:7.0f} s {seconds[-1] / seconds[0]:5.1f} times")


def print_costs() -> None:
    """With as many waiting groups and recent shapes as there can be."""
    shapes = [(2**size, 600 * 4**length) for size in range(6) for length in range(4)]
    jobs = [
        Job(id="", state=State.IDLE, partitions=(), cpus=cpus, walltime=walltime, submitted_at=1)
        for cpus, walltime in shapes
    ]
    node = Node(name="", partitions=(), total=Resources(99), unused=Resources(), usable=True)
    section = summarize(Snapshot(time=1e6, jobs=jobs, nodes=[node]))[0]
    predictor, clock = Predictor(), iter(range(10**6, 10**9, 60))
    starts = [Start("", cpus, 0, walltime, 100, 0) for cpus, walltime in shapes]
    for _ in range(99):
        predictor.observe(next(clock), section, starts[:12])
        predictor.observe(next(clock), section, starts[12:])
    account = AccountPredictor(predictor)
    own_starts = [AccountStart(*astuple(start)) for start in starts]
    account.observe(0, AccountJobs(idle=9, starts=own_starts))
    tasks = {
        "predict for the account": lambda: account.predict(4, 0, 3600, 2e6, Sent(3, 12)),
        "predict, asked before": lambda: predictor.predict(4, 0, 3600, 2e6),
        "predict, a new job": lambda: predictor.predict(4, 0, next(clock), 2e6),
        "observe, no starts": lambda: predictor.observe(next(clock), section, []),
    }
    for name, task in tasks.items():
        print(f"{name:32} {min(timeit.repeat(task, number=100, repeat=30)) * 1e4:7.1f} µs")
    full = timeit.repeat(
        lambda: predictor.observe(next(clock), section, starts), number=1, repeat=99
    )
    print(f"{'observe, many starts':32} {sorted(full)[49] * 1e6:7.1f} µs")


def main() -> None:
    if sys.argv[1:2] == ["--growth"]:
        print_growth(read_trace(Path(sys.argv[2])))
        return
    print(f"{'':56} {'with the account':20}   without")
    print(f"{'':56} score ratio coverage   score ratio coverage")
    for path in [*map(Path, sys.argv[1:])] or [TRACES / name for name in SMALL_LOGS]:
        for name, trace in copies(read_trace(path)):
            print_score(f"{path.name}: {name}", trace)
    print_score("simulated site with bursts of small jobs", busy_site())
    print_costs()


if __name__ == "__main__":
    main()
