"""Whether a job can run in a site or partition, and how long maintenance holds it up.

These are pure functions of a report. The partition "" is the whole site, where a job may go to any
partition.
"""

import math
from collections.abc import Iterator, Sequence

from glideway.common.config.units import format_duration
from glideway.common.messages.limits import Limits, NodeGroup, PartitionTerms
from glideway.common.messages.report import Report, Resources, Section
from glideway.common.text import counted
from glideway.server.ranking.candidates import JobRequest

_CLOSED = "it starts no jobs"
_RESOURCES = ("CPUs", "memory", "GPUs")
_NAMED = 3  # partitions in a reason


def section_of(report: Report, partition: str) -> Section | None:
    return report.partitions.get(partition) if partition else report.total


def why_impossible(report: Report, partition: str, request: JobRequest) -> str | None:
    """Returns why the job cannot run there, or None if it may.

    If no node is known, the job is not refused for its size, since nodes may yet be added.
    """
    if section := section_of(report, partition):
        if section.closed:
            return _CLOSED
        if (sizes := _sizes(section)) and not any(_holds(each, request.size) for each in sizes):
            return _never_fits(request.size, sizes)
    causes = {}
    for name, terms in _choices(report, partition).items():
        if not (cause := _refusal(terms, request)):
            return None
        causes[name] = cause
    if len(set(causes.values())) <= 1:
        return next(iter(causes.values()), None)
    named = sorted(causes, key=lambda name: causes[name] == _CLOSED)[:_NAMED]
    return "no partition takes the job: " + "; ".join(f"{name}: {causes[name]}" for name in named)


def unchecked(report: Report, partition: str, request: JobRequest) -> list[str]:
    """Returns what the job asks for that `why_impossible` had nothing to compare with."""
    section, choices = section_of(report, partition), _choices(report, partition)
    nodes: list[Resources | NodeGroup] = [*_groups(report, partition, request)]
    if not choices or not any(terms.nodes for terms in choices.values()):
        nodes = [*(section.largest_nodes or ())] if section else []
    holding = [each for each in nodes if _holds(each, request.size)]
    known = bool(holding), any(each.memory_mb for each in holding), bool(holding), bool(choices)
    asked = zip((*_RESOURCES, "walltime"), (*request.size, request.walltime), known, strict=True)
    return [name for name, amount, is_known in asked if amount and not is_known]


def short_now(report: Report, partition: str, request: JobRequest) -> list[str]:
    """Returns the resources of which less is free than the job needs, each with what is free."""
    if not (section := section_of(report, partition)) or not (capacity := section.capacity):
        return []
    amounts = capacity.cpus, capacity.memory_mb, capacity.gpus
    return [
        f"{name} ({amount.free:,}{' MB' * (name == 'memory')} free)"
        for name, amount, need in zip(_RESOURCES, amounts, request.size, strict=True)
        if amount.total and amount.free < need
    ]


def wait_past_outages(report: Report, partition: str, request: JobRequest, wait: float) -> float:
    """Returns the first time from `wait` on at which the job would meet no outage."""
    age, earliest = request.now - report.time, math.inf
    for group in _groups(report, partition, request):
        start = age + wait
        for begins, ends in group.outages:
            if begins < start + request.longest_run and ends > start:
                start = ends
        if start == age + wait:
            return wait
        earliest = min(earliest, start - age)
    return wait if earliest == math.inf else earliest


def _choices(report: Report, partition: str) -> dict[str, PartitionTerms]:
    """Returns the partitions that the job may go to. One without nodes only leads to others."""
    if partition:
        return {partition: report.terms[partition]} if partition in report.terms else {}
    return {name: terms for name, terms in report.terms.items() if terms.nodes} or report.terms


def _groups(report: Report, partition: str, request: JobRequest) -> Iterator[NodeGroup]:
    for terms in _choices(report, partition).values():
        if not _refusal(terms, request):
            size = _size_given(terms.limits, request)
            yield from (group for group in terms.nodes if _holds(group, size))


def _refusal(terms: PartitionTerms, request: JobRequest) -> str | None:
    limits = terms.limits
    if limits.denied or terms.closed:
        return limits.denied or _CLOSED
    if (most := limits.max_walltime) and request.walltime > most.amount:
        return f"{most.name} allows {format_duration(most.amount)} at most"
    cpus, memory, gpus = size = _size_given(limits, request)
    for need, unit, least, most in (
        (cpus, "CPUs", limits.min_cpus, limits.max_cpus),
        (memory, "MB", None, limits.max_memory_mb),
        (gpus, "GPUs", limits.min_gpus, limits.max_gpus),
    ):
        if most and need > most.amount:
            return f"{most.name} allows {most.amount} {unit} at most"
        if least and need < least.amount:
            return f"{least.name} demands {least.amount} {unit} at least"
    if terms.nodes and not any(_holds(group, size) for group in terms.nodes):
        return _never_fits(size, terms.nodes)
    return None


def _size_given(limits: Limits, request: JobRequest) -> tuple[int, int, int]:
    cpus, memory, gpus = request.size
    return limits.cpus_given(cpus, memory), memory, gpus


def _sizes(section: Section) -> list[Resources]:
    if not section.largest_nodes and (capacity := section.capacity) and capacity.cpus.total:
        return [Resources(capacity.cpus.total, capacity.memory_mb.total, capacity.gpus.total)]
    return section.largest_nodes or []


def _holds(node: Resources | NodeGroup, size: tuple[int, int, int]) -> bool:
    """Whether a job fits on an empty node. A memory of 0 is unknown."""
    cpus, memory, gpus = size
    return cpus <= node.cpus and memory <= (node.memory_mb or memory) and gpus <= node.gpus


def _never_fits(size: tuple[int, int, int], nodes: Sequence[Resources | NodeGroup]) -> str:
    """Names the resources that no node has enough of, or else those that none has together."""
    cpus, memory, gpus = size
    needs = counted(cpus, "CPU"), f"{memory} MB of memory", counted(gpus, "GPU")
    offers = [(node.cpus, node.memory_mb or memory, node.gpus) for node in nodes]
    short, scarce = [], []
    for need, amount, offered in zip(needs, size, zip(*offers, strict=True), strict=True):
        if (most := max(offered)) < amount:
            short.append(f"{need} (the most is {most})" if most else f"any {need.split()[-1]}")
        elif min(offered) < amount:
            scarce.append(need)
    lacking = " or ".join(short) or f"{' and '.join(scarce)} together"
    return f"the job can never fit: no node has {lacking}"
