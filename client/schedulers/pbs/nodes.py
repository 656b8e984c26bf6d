"""Turns the attributes of nodes and queues into capacity."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from glideway.client.schedulers.pbs.values import Attributes, is_true, megabytes, number
from glideway.client.snapshot import Job, Node
from glideway.common.messages.report import Resources

Queues = Mapping[str, Attributes]
_IN_SERVICE = {"free", "job-busy", "job-exclusive", "job-sharing"}
_RESERVATION = re.compile(r"[RSM]\d+")
_SLOTS = re.compile(r"([\d,-]+)/([^,\s]+),?")


def pbs_nodes(vnodes: Mapping[str, Attributes], queues: Queues) -> Iterator[Node]:
    executing = {name: q for name, q in _executing(queues) if not _RESERVATION.fullmatch(name)}
    for name, vnode in vnodes.items():
        served = [queue for queue, rules in executing.items() if _serves(vnode, queue, rules)]
        total, used = (_amounts(vnode, f"resources_{key}") for key in ("available", "assigned"))
        yield _node(name, vnode, served, total, [used])


def _amounts(vnode: Attributes, key: str) -> Resources:
    has = vnode.get(key, {})
    return Resources(number(has.get("ncpus")), megabytes(has.get("mem")), number(has.get("ngpus")))


def _serves(vnode: Attributes, name: str, queue: Attributes) -> bool:
    if "queue" in vnode or is_true(queue.get("hasnodes")):
        return str(vnode.get("queue")) == name
    needed, offered = _qlist(queue, "default_chunk"), _qlist(vnode, "resources_available")
    return needed <= offered and vnode.get("partition") == queue.get("partition")


def _qlist(attributes: Attributes, key: str) -> set[str]:
    """The custom resource with which sites commonly tie nodes to several queues."""
    lists = (value for name, value in attributes.get(key, {}).items() if name.lower() == "qlist")
    return {entry for value in lists for entry in str(value).split(",")}


def torque_nodes(nodes: Iterable[Attributes], queues: Queues, jobs: list[Job]) -> Iterator[Node]:
    by_number = {job.id.partition(".")[0]: job for job in jobs}
    needs = {name: q.get("resources_default.neednodes", "") for name, q in _executing(queues)}
    for node in nodes:
        properties = {"", *node.get("properties", "").split(",")}
        served = [name for name, need in needs.items() if properties.issuperset(need.split(":"))]
        memory = re.search(r"\bphysmem=(\w+)", node.get("status", ""))
        total = Resources(
            int(node["np"]), megabytes(memory and memory[1]), number(node.get("gpus"))
        )
        slots = _slots(node.get("jobs", "")).items()
        used = [_share(by_number.get(job), count, total) for job, count in slots]
        yield _node(node["name"], node, served, total, used)


def _slots(listed: str) -> Counter[str]:
    """How many cores each job has in a list such as "1/136.host,0,2-3/138.host"."""
    slots: Counter[str] = Counter()
    for cores, job_id in _SLOTS.findall(listed):
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", cores):
            slots[job_id.partition(".")[0]] += int(last or first) - int(first) + 1
    return slots


def _share(job: Job | None, cores: int, node: Resources) -> Resources:
    """Torque tells only cores, so the rest goes by them. A hidden job takes the node's mix."""
    whole = job or node
    memory, gpus = (math.ceil(n * cores / (whole.cpus or 1)) for n in (whole.memory_mb, whole.gpus))
    return Resources(cores, memory, gpus)


def _executing(queues: Queues) -> list[tuple[str, Attributes]]:
    return [(name, q) for name, q in queues.items() if q.get("queue_type", "")[:1] in ("E", "e")]


def _node(
    name: str, attributes: Attributes, served: list[str], total: Resources, used: list[Resources]
) -> Node:
    states = set(attributes["state"].split(","))
    left = (
        max(0, getattr(total, resource) - sum(getattr(part, resource) for part in used))
        for resource in Resources.__struct_fields__
    )
    return Node(
        name=name,
        partitions=tuple(served),
        total=total,
        unused=Resources() if "job-exclusive" in states else Resources(*left),
        usable=states <= _IN_SERVICE and attributes.get("power_state", "Running") == "Running",
    )
