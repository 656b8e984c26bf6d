"""What a site's report, or else the statistics, say about a candidate for one job.

These are pure functions. router.py chooses which of them applies.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from glideway.common.messages.report import Section
from glideway.common.messages.statistics import ImportedQueue, Summary
from glideway.server.ranking.ordering import (
    ASSUMED_CPUS,
    UNKNOWN_RUN,
    UNKNOWN_WAIT,
    Option,
    Percentiles,
)

_IMPORTED_QUEUE_SECONDS = 900


@dataclass(slots=True)
class JobRequest:
    """The job that is being ranked, with its defaults filled in and its tool's past times."""

    now: float
    size: tuple[int, int, int]  # CPUs, megabytes and GPUs
    walltime: float  # 0 if unknown
    run: Percentiles  # the usual run time, over all destinations
    tool_times: Mapping[str, Summary]  # the past times of the job's tool, by destination

    @property
    def longest_run(self) -> float:
        """The time for which the job needs its node: its walltime, or else its tool's p95."""
        return self.walltime or self.run[1]


def from_section(name: str, section: Section) -> Option:
    """Returns the option for a site or partition that has reported, as yet without a wait."""
    option = Option(name, "its queue is hidden")
    if jobs := section.jobs:
        option.reason = f"{jobs.idle} waiting, {jobs.running} running"
        option.total = max(ASSUMED_CPUS, jobs.running), 0, 0
    if (capacity := section.capacity) and (cpus := capacity.cpus).total:
        option.free = cpus.free, capacity.memory_mb.free, capacity.gpus.free
        option.total = cpus.total, capacity.memory_mb.total, capacity.gpus.total
        option.reason += f", {cpus.free} of {cpus.total} CPUs free"
    return option


def wait_without_queue(
    option: Option, section: Section, past: Summary | None, request: JobRequest
) -> Percentiles | None:
    """Estimates the wait where no predictor knows the queue.

    Free capacity says more than past waits. A job that fits now waits at most UNKNOWN_WAIT, and one
    that does not waits at least as long as it would run.
    """
    usual = (past.wait_p50, past.wait_p95) if past else None
    if not (section.capacity and section.capacity.cpus.total):
        return usual
    amounts = zip(request.size, option.free, option.total, strict=True)
    if all(need <= free for need, free, total in amounts if total):
        return min(usual or UNKNOWN_WAIT, UNKNOWN_WAIT)
    _, p95 = usual or UNKNOWN_WAIT
    return max(p95, request.run[0]), max(3 * p95, request.run[1])


def from_statistics(
    name: str,
    past: Summary | None,
    overall: Summary | None,
    queue: ImportedQueue | None,
    now: float,
) -> Option:
    """Returns the option for a destination that has no client, from its past waits.

    If freshly imported queue counts suggest a longer wait, that is used:

        p50 = queued * median run time / running
        p95 = 3 * p50
    """
    option = Option(
        name, "no live data, so ranked by its past waits" if past else "nothing is known of it"
    )
    option.wait = (past.wait_p50, past.wait_p95) if past else None
    if queue and abs(now - queue.time) < _IMPORTED_QUEUE_SECONDS:
        per_job = (overall.run_p50 if overall else UNKNOWN_RUN[0]) / max(1, queue.running)
        p50, p95 = option.wait or (0, 0)
        option.wait = max(p50, queue.queued * per_job), max(p95, 3 * queue.queued * per_job)
        option.reason = f"{queue.queued} waiting, {queue.running} running, as imported"
        option.total = max(ASSUMED_CPUS, queue.running), 0, 0
    return option
