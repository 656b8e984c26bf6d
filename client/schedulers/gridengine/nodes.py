"""Turns queue instances into hosts, each of which may serve several queues."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from glideway.client.schedulers.gridengine.parse import (
    MEGABYTE,
    Complex,
    Complexes,
    QstatListing,
    QueueInstance,
)
from glideway.client.snapshot import Node
from glideway.common.messages.report import Resources

HOST_VALUES = ("slots", "num_proc", "mem_total")
_BUSY = set("aAS")  # load alarms and suspension for another queue, which end by themselves


def open_queues(instances: Iterable[QueueInstance]) -> dict[str, bool]:
    """Returns whether each queue starts jobs: it does if any instance is up or only busy."""
    is_open: dict[str, bool] = defaultdict(bool)
    for instance in instances:
        is_open[instance.queue] |= _BUSY.issuperset(instance.state)
    return dict(is_open)


def may_hide_slot_limits(instances: Iterable[QueueInstance]) -> bool:
    """Returns whether some host has several queues, so that qhost must be asked for its slots.

    qstat shows only the tightest limit, which may then be a queue's and not the host's.
    """
    queues_on = Counter(instance.host for instance in instances)
    return any(count > 1 for count in queues_on.values())


def to_nodes(
    listing: QstatListing, complexes: Complexes, slot_limits: Mapping[str, float] = {}
) -> list[Node]:
    """Returns a node for each host. `slot_limits` come from qhost, by host."""
    by_host = defaultdict(list)
    for instance in listing.instances:
        by_host[instance.host].append(instance)
    memory, gpus = (_taken(listing, each) for each in complexes)
    return [
        _to_node(on, complexes, slot_limits.get(host), memory[host], gpus[host])
        for host, on in by_host.items()
    ]


def _taken(listing: QstatListing, resource: Complex) -> dict[str, float]:
    """Returns what jobs hold of a resource, by host. A per-job amount counts on the first host."""
    taken: dict[str, float] = defaultdict(float)
    met: Counter[tuple[str, str]] = Counter()
    for row in listing.rows:
        if host := row.instance.partition("@")[2]:
            met[key := (row.id, host if resource.per == "host" else "")] += 1
            if resource.per == "slot" or met[key] == 1:
                taken[host] += resource.amount(row.requests, row.slots, 1)
    return taken


def _to_node(
    instances: list[QueueInstance],
    complexes: Complexes,
    slot_limit: float | None,
    memory: float,
    gpus: float,
) -> Node:
    slots, free_slots = _slots(instances, slot_limit)
    free_memory = _left(instances, complexes.memory.name)
    if free_memory is None:
        free_memory = _measured(instances, "mem_total") - memory
    free_gpus = _left(instances, complexes.gpus.name)
    if free_gpus is None:
        free_gpus = gpus = 0
    return Node(
        name=instances[0].host,
        partitions=tuple(instance.queue for instance in instances),
        total=Resources(slots, round((free_memory + memory) / MEGABYTE), round(free_gpus + gpus)),
        unused=Resources(free_slots, max(0, round(free_memory / MEGABYTE)), int(free_gpus)),
        usable=any(not instance.state for instance in instances),
    )


def _slots(instances: list[QueueInstance], limit: float | None) -> tuple[int, int]:
    """Returns a host's total and unused slots. Its queues usually share the same processors."""
    used, sizes = sum(each.used for each in instances), [each.slots for each in instances]
    if limit is None:
        left = _left(instances, "slots", ("hc",))
        limit = max(*sizes, _measured(instances, "num_proc")) if left is None else used + left
    total = int(min(sum(sizes), limit))
    # On a host that takes no jobs, the spare slots are unused all the same.
    offering = [each for each in instances if not each.state] or instances
    offered = sum(max(0, each.slots - max(each.used, each.reserved)) for each in offering)
    return total, max(0, min(total - used, offered))


def _left(
    instances: list[QueueInstance], name: str, sources: tuple[str, ...] = ("hc", "qc")
) -> float | None:
    """Returns what is left of a consumable resource on the host, or in one of its queues."""
    values = [each.values[name] for each in instances if name in each.values]
    return max((amount for source, amount in values if source in sources), default=None)


def _measured(instances: list[QueueInstance], name: str) -> float:
    return instances[0].values.get(name, ("", 0))[1]
