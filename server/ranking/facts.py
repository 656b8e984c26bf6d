"""What a report, or else Galaxy's own statistics, tell of a destination for one job. Pure."""

from collections.abc import Mapping
from dataclasses import dataclass

from glideway.common.messages.report import Resources, Section
from glideway.common.messages.statistics import ImportedQueue, Summary
from glideway.server.ranking.rule import ASSUMED_CPUS, UNKNOWN_RUN, UNKNOWN_WAIT, Option, Times

_IMPORTED_QUEUE_SECONDS = 900


@dataclass(slots=True)
class JobRequest:
    now: float
    size: tuple[int, int, int]  # CPUs, megabytes and GPUs
    walltime: float
    run: Times
    histories: Mapping[str, Summary]  # of the job's tool, by destination


def obstacle(section: Section, question: JobRequest) -> str | None:
    """Why the job could never run there. Where no node is known, some may yet come."""
    if section.closed:
        return "it starts no jobs"
    cpus, memory, gpus = question.size
    nodes = section.largest_nodes
    if not nodes and (capacity := section.capacity) and capacity.cpus.total:
        nodes = [Resources(capacity.cpus.total, capacity.memory_mb.total, capacity.gpus.total)]
    for node in nodes or ():
        if cpus <= node.cpus and gpus <= node.gpus and memory <= (node.memory_mb or memory):
            return None
    needs = f"{cpus} CPUs, {memory} MB and {gpus} GPUs"
    return f"the job can never fit: no node has {needs}" if nodes else None


def from_section(name: str, section: Section) -> Option:
    option = Option(name, "its queue is hidden")
    if jobs := section.jobs:
        option.situation = f"{jobs.idle} waiting, {jobs.running} running"
        option.total = max(ASSUMED_CPUS, jobs.running), 0, 0
    if (capacity := section.capacity) and (cpus := capacity.cpus).total:
        option.free = cpus.free, capacity.memory_mb.free, capacity.gpus.free
        option.total = cpus.total, capacity.memory_mb.total, capacity.gpus.total
        option.situation += f", {cpus.free} of {cpus.total} CPUs free"
    return option


def wait_without_queue(
    option: Option, section: Section, past: Summary | None, question: JobRequest
) -> Times | None:
    """Where no predictor knows the queue, free room says more than past waits."""
    usual = (past.wait_p50, past.wait_p95) if past else None
    if not (section.capacity and section.capacity.cpus.total):
        return usual
    amounts = zip(question.size, option.free, option.total, strict=True)
    if all(need <= free for need, free, total in amounts if total):
        return min(usual or UNKNOWN_WAIT, UNKNOWN_WAIT)
    _, p95 = usual or UNKNOWN_WAIT
    return max(p95, question.run[0]), max(3 * p95, question.run[1])


def from_statistics(
    name: str,
    past: Summary | None,
    overall: Summary | None,
    queue: ImportedQueue | None,
    now: float,
) -> Option:
    """For a destination without a client."""
    option = Option(
        name, "no live data, so by its past waits" if past else "nothing is known of it"
    )
    option.wait = (past.wait_p50, past.wait_p95) if past else None
    if queue and now - queue.time < _IMPORTED_QUEUE_SECONDS:
        turn = (overall.run_p50 if overall else UNKNOWN_RUN[0]) / max(1, queue.running)
        p50, p95 = option.wait or (0, 0)
        option.wait = max(p50, queue.queued * turn), max(p95, 3 * queue.queued * turn)
        option.situation = f"{queue.queued} waiting, {queue.running} running, as imported"
        option.total = max(ASSUMED_CPUS, queue.running), 0, 0
    return option
