"""Computes a report's numbers from a snapshot. Pure functions."""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from itertools import accumulate
from typing import TypeVar

from msgspec.structs import astuple

from glideway.client.snapshot import Job, Node, Snapshot, State
from glideway.common.allocation.tags import tag_prefix
from glideway.common.messages.fields import MAX_COUNT, MAX_NAME
from glideway.common.messages.names import escape
from glideway.common.messages.report import (
    Amount,
    Capacity,
    QueueMetrics,
    Requested,
    Resources,
    Section,
    SizeClass,
)

Member = TypeVar("Member", Job, Node)
MAX_PARTITIONS = 200  # keeps a report under the server's size limit
_NODE_SIZES = 4
_LARGEST_SIZE_CLASS = 16  # as a power of two
_SPLIT_CLASSES = 24  # the most size classes that splitting by requested time may make
_LATEST_ENDING = 14  # as a power of two, in minutes


def summarize(
    snapshot: Snapshot,
    site: str | None = None,
    arrived: Set[str] | None = None,
    also: Iterable[str] = (),
    ours: Callable[[str], bool] | None = None,
) -> tuple[Section, dict[str, Section]]:
    """Returns the numbers of the whole site, and those of each partition.

    `arrived` holds the origins of the jobs that are new; without it `submitted` is unknown.
    `also` holds the reported names of partitions to list even if the snapshot lacks them.
    `ours` tests a glidein's tag; without it, the site's glideins of every pool count.
    """
    prefix = tag_prefix(site)
    is_glidein = ours or (lambda tag: tag.startswith(prefix))
    denied = {name for name, limits in snapshot.limits.items() if limits.denied}

    def section(jobs: Sequence[Job], nodes: Sequence[Node], open_in: Set[str]) -> Section:
        glideins = [job for job in jobs if job.own and is_glidein(job.label)]
        visible = snapshot.all_users
        return Section(
            jobs=_queue_metrics(jobs, snapshot.time, arrived) if visible else None,
            glideins=_queue_metrics(glideins, snapshot.time, arrived),
            capacity=None if snapshot.nodes is None else _capacity(nodes, open_in - denied),
            largest_nodes=largest_sizes(nodes) or None,
            closed=True if names and not open_in else None,
            waiting=_size_classes(jobs, snapshot.time) if visible else None,
            ending=_ending(jobs, snapshot.time) if visible else None,
        )

    jobs_in, nodes_in = by_partition(snapshot.jobs), by_partition(snapshot.nodes or [])
    names = rank_partitions(snapshot, jobs_in, nodes_in)
    present = set(map(reported_name, names))
    names += [name for name in also if name not in present]
    starting = {name for name in names if snapshot.partitions.get(name, True)}
    return section(snapshot.jobs, snapshot.nodes or [], starting), {
        reported_name(name): section(jobs_in[name], nodes_in[name], starting & {name})
        for name in sorted(names[:MAX_PARTITIONS])
    }


def rank_partitions(
    snapshot: Snapshot, jobs_in: Mapping[str, Sequence[Job]], with_nodes: Iterable[str]
) -> list[str]:
    """Returns the partitions, most important first: declared, with nodes, then the busiest."""
    busiest = sorted(jobs_in, key=lambda name: -len(jobs_in[name]))
    return list(dict.fromkeys([*snapshot.partitions, *with_nodes, *busiest]))


def reported_name(partition: str) -> str:
    """Returns a partition's name in reports, which is escaped only if it is empty or too long."""
    return partition if 0 < len(partition) <= MAX_NAME else escape(partition)


def by_partition(members: Sequence[Member]) -> defaultdict[str, list[Member]]:
    """Groups jobs or nodes by partition. One that is in several appears in each."""
    groups = defaultdict(list)
    for member in members:
        for name in member.partitions if len(member.partitions) < 2 else set(member.partitions):
            groups[name].append(member)
    return groups


def _queue_metrics(jobs: Sequence[Job], now: float, arrived: Set[str] | None) -> QueueMetrics:
    running, idle, held = (
        [job for job in jobs if job.state is state]
        for state in (State.RUNNING, State.IDLE, State.HELD)
    )
    ages = _ages(idle, now)
    return QueueMetrics(
        submitted=None if arrived is None else _tasks(j for j in jobs if j.origin in arrived),
        running=_tasks(running),
        idle=ages.total(),
        held=_tasks(held),
        min_idle_time=min(ages, default=0),
        avg_idle_time=round(sum(age * n for age, n in ages.items()) / (ages.total() or 1), 2),
        max_idle_time=max(ages, default=0),
        requested=Requested(running=_requested(running), idle=_requested(idle)),
    )


def _tasks(jobs: Iterable[Job]) -> int:
    return sum(job.count for job in jobs)


def _ages(idle: Sequence[Job], now: float) -> Counter[int]:
    """Returns how many tasks have waited each whole number of seconds."""
    tasks_since: dict[float, int] = defaultdict(int)
    for job in idle:
        tasks_since[job.eligible_at or job.submitted_at or now] += job.count
    ages: Counter[int] = Counter()
    for since, count in tasks_since.items():
        ages[max(0, int(now - since))] += count
    return +ages


def _requested(jobs: Sequence[Job]) -> Resources:
    cpus = memory_mb = gpus = 0
    for job in jobs:
        cpus += job.cpus * job.count
        memory_mb += job.memory_mb * job.count
        gpus += job.gpus * job.count
    return Resources(_in_range(cpus), _in_range(memory_mb), _in_range(gpus))


def _in_range(amount: int) -> int:
    """Returns an amount that a report can hold, so that one absurd job or node cannot spoil it."""
    return max(0, min(MAX_COUNT, amount))


def _capacity(nodes: Sequence[Node], open_in: Set[str]) -> Capacity:
    free = [node.free_in(open_in) for node in nodes]
    return Capacity(
        *(
            Amount(
                total=_in_range(sum(getattr(node.total, resource) for node in nodes)),
                free=_in_range(sum(getattr(each, resource) for each in free)),
            )
            for resource in Capacity.__struct_fields__
        )
    )


def largest_sizes(nodes: Sequence[Node]) -> list[Resources]:
    """Returns the node sizes that no other node matches or exceeds in every resource.

    If there are more than a few, the last entry is a size that covers all the rest.
    """
    sizes: list[tuple[int, ...]] = []
    for size in sorted({astuple(node.total) for node in nodes}, reverse=True):
        if not any(all(map(operator.le, size, other)) for other in sizes):
            sizes.append(size)
        if len(sizes) > _NODE_SIZES:
            sizes[-2:] = [tuple(map(max, *sizes[-2:]))]
    return [Resources(*map(_in_range, size)) for size in sizes]


def _size_classes(jobs: Sequence[Job], now: float) -> list[SizeClass]:
    """Groups idle jobs by CPUs, GPUs and requested time, the last coarser if there are many."""
    classes = defaultdict(list)
    for job in jobs:
        if job.state is State.IDLE and job.count:
            power = min(((job.cpus or 1) - 1).bit_length(), _LARGEST_SIZE_CLASS)
            classes[power, job.gpus > 0, (job.walltime // 60).bit_length()].append(job)
    while len(classes) > _SPLIT_CLASSES and any(length for _, _, length in classes):
        finer, classes = classes, defaultdict(list)
        for (power, gpu, length), members in finer.items():
            classes[power, gpu, length // 2] += members
    summary = [
        _size_class(2**power, gpu, members, now)
        for (power, gpu, _), members in sorted(classes.items())
    ]
    for size in summary if len(summary) > _SPLIT_CLASSES else ():
        size.walltime = 0  # left out, so that the largest report fits a message
    return summary


def _size_class(max_cpus: int, gpu: bool, jobs: Sequence[Job], now: float) -> SizeClass:
    ages, counts = zip(*sorted(_ages(jobs, now).items()), strict=True)
    total = sum(counts)
    median = next(a for a, n in zip(ages, accumulate(counts), strict=True) if 2 * n >= total)
    limited = [job for job in jobs if job.walltime]
    walltime = sum(job.walltime * job.count for job in limited) // (_tasks(limited) or 1)
    return SizeClass(max_cpus, gpu, total, ages[0], median, ages[-1], min(walltime, MAX_COUNT))


def _ending(jobs: Sequence[Job], now: float) -> list[int]:
    """Returns the CPUs that time limits will free, in spans of minutes that double in width."""
    cpus: dict[int, int] = defaultdict(int)
    for job in jobs:
        if job.state is State.RUNNING and job.walltime and job.started_at:
            minutes = max(0, int(job.started_at + job.walltime - now)) // 60
            cpus[min(minutes.bit_length(), _LATEST_ENDING)] += job.cpus * job.count
    return [min(cpus[power], MAX_COUNT) for power in range(max(cpus, default=-1) + 1)]
