"""Sums up each partition's limits, node sizes and outages for ranking. Pure functions."""

import operator
from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import astuple

from glideway.client.monitoring.metrics import (
    MAX_PARTITIONS,
    by_partition,
    largest_sizes,
    reported_name,
)
from glideway.client.snapshot import Limits, Node, Outage, Snapshot
from glideway.common.messages.limits import MAX_OUTAGES, NodeGroup, PartitionTerms

_PLANS = 3  # different plans of outages that a partition reports
_FAR = 366 * 86400  # seconds; stands for the end of an outage that has none


def terms_of(snapshot: Snapshot) -> dict[str, PartitionTerms]:
    """Returns the terms of every partition, or of none if they are too many for a report."""
    nodes_in = by_partition(snapshot.nodes or [])
    names = {*snapshot.partitions, *snapshot.limits, *nodes_in}
    return {
        reported_name(name): PartitionTerms(
            snapshot.limits.get(name, Limits()),
            _node_groups(nodes_in[name], snapshot.time),
            closed=not snapshot.partitions.get(name, True),
        )
        for name in (sorted(names) if len(names) <= MAX_PARTITIONS else ())
    }


def _node_groups(nodes: Sequence[Node], now: float) -> list[NodeGroup]:
    """Groups nodes by their outages. Where it must simplify, it shows nodes as more available."""
    by_plan: dict[tuple[Outage, ...], list[Node]] = defaultdict(list)
    down: list[Node] = []
    for node in nodes:
        plan = tuple(sorted(each for each in node.outages if each.end > now))
        (by_plan[plan] if plan or node.usable else down).append(node)
    while len(by_plan) > _PLANS:
        first, second = sorted(by_plan, key=lambda plan: len(by_plan[plan]))[:2]
        members = by_plan.pop(first) + by_plan.pop(second)
        by_plan[tuple(each for each in first if each in second)] += members
    groups = [
        NodeGroup(
            size.cpus,
            size.memory_mb,
            size.gpus,
            [_relative(each, now) for each in plan[:MAX_OUTAGES]],
        )
        for plan, members in by_plan.items()
        for size in largest_sizes(members)
    ]
    # A node that is down may come back, but is no way around the others' maintenance.
    sizes = (astuple(size) for size in largest_sizes(down))
    return groups + [
        NodeGroup(*size)
        for size in sizes
        if not any(all(map(operator.le, size, astuple(group))) for group in groups)
    ]


def _relative(outage: Outage, now: float) -> tuple[float, float]:
    return round(min(max(0, outage.start - now), _FAR)), round(min(outage.end - now, _FAR))
