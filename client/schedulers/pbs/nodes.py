"""Turns the attributes of PBS's vnodes and Torque's nodes into `Node`s."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set

from msgspec.structs import astuple

from glideway.client.schedulers.pbs.jobs import is_running_glidein
from glideway.client.schedulers.pbs.parse import (
    Attributes,
    QueueAttributes,
    chunk,
    is_execution,
    is_true,
    megabytes,
    number,
    text_at,
)
from glideway.client.snapshot import Job, Node, Outage
from glideway.common.messages.report import Resources

Vnodes = Mapping[str, Attributes]  # by name

_IN_SERVICE = {"free", "job-busy", "job-exclusive", "job-sharing"}
_RESERVATION = re.compile(r"[RSM]\d+")
_NOT_IN_FORCE = re.compile(r"RESV_(NONE|UNCONFIRMED|FINISHED|.*DELET.*)")
_JOB_NUMBER = re.compile(r"(?<![\w.-])(\d+(?:\[\d+\])?)\.")  # in "7.head" or "7.head/0, 8.head/1"
_SLOTS = re.compile(r"([\d,-]+)/([^,\s]+),?")


def pbs_nodes(
    vnodes: Vnodes, queues: QueueAttributes, reservations: Mapping[str, Attributes]
) -> Iterator[Node]:
    """Yields a node for each host, since one chunk of a job may take several of its vnodes.

    Vnodes that belong to different queues cannot be combined, so they are separate nodes.
    """
    executing = {name: q for name, q in _executing(queues) if not _RESERVATION.fullmatch(name)}
    outages = _outages(vnodes, reservations)
    hosts = defaultdict(list)
    for name, vnode in vnodes.items():
        served = [queue for queue, rules in executing.items() if _serves(vnode, queue, rules)]
        total, used = (_amounts(vnode, f"resources_{key}") for key in ("available", "assigned"))
        node = _node(name, vnode, served, total, [used])
        node.outages = tuple(sorted(outages[name]))
        host = text_at(vnode, "resources_available.host") or name
        hosts[host, text_at(vnode, "queue"), text_at(vnode, "partition")].append(node)
    split = Counter(host for host, _, _ in hosts)
    for (host, _, _), parts in hosts.items():
        # The natural vnode of a host that is split is usually empty.
        if split[host] == 1 or any(part.total != Resources() for part in parts):
            yield _joined(parts)


def _joined(vnodes: Sequence[Node]) -> Node:
    """Returns one node for a host's vnodes. It has an outage only if all their CPUs do."""
    if len(vnodes) == 1:
        return vnodes[0]
    with_cpus = [vnode for vnode in vnodes if vnode.total.cpus] or vnodes
    usable = any(vnode.usable for vnode in with_cpus)
    return Node(
        name=min((vnode.name for vnode in vnodes), key=len),
        partitions=tuple(dict.fromkeys(name for vnode in with_cpus for name in vnode.partitions)),
        total=_sum(vnode.total for vnode in vnodes),
        unused=_sum(vnode.unused for vnode in vnodes if vnode.usable or not usable),
        usable=usable,
        outages=tuple(o for o in with_cpus[0].outages if all(o in v.outages for v in with_cpus)),
    )


def _outages(vnodes: Vnodes, reservations: Mapping[str, Attributes]) -> Mapping[str, set[Outage]]:
    """Returns, for each vnode, the periods in which a reservation has all of it."""
    outages = defaultdict(set)
    for name, reservation in reservations.items():
        if _NOT_IN_FORCE.fullmatch(text_at(reservation, "reserve_state")):
            continue
        period = Outage(reservation["reserve_start"], reservation["reserve_end"])
        whole = name.startswith("M") or "excl" in text_at(reservation, "Resource_List.place")
        taken: Counter[str] = Counter()
        for part in re.findall(r"[^()+]+", text_at(reservation, "resv_nodes")):
            taken[part.partition(":")[0]] += number(chunk(part)[1].get("ncpus"))
        for vnode in taken.keys() & vnodes.keys():
            has = vnodes[vnode]
            full = _is_exclusive(has) or taken[vnode] >= _amounts(has, "resources_available").cpus
            # A vnode lists its reservations, and that list is newer than `reservations`.
            if (whole or full) and name in re.split(r"[,\s]+", text_at(has, "resv")):
                outages[vnode].add(period)
    return outages


def exclusive_queues(vnodes: Vnodes, queues: QueueAttributes, server: Attributes) -> set[str]:
    """Returns the queues in which a job has its vnodes to itself, unless it asks to share them."""
    with_cpus = [v for v in vnodes.values() if _amounts(v, "resources_available").cpus]
    exclusive = set()
    for name, queue in _executing(queues):
        place = text_at(queue, "resources_default.place")
        place = place or text_at(server, "resources_default.place")
        if {_is_exclusive(v, place) for v in with_cpus if _serves(v, name, queue)} == {True}:
            exclusive.add(name)
    return exclusive


def charge_exclusive_vnodes(jobs: Iterable[Job], vnodes: Vnodes) -> None:
    """Makes each glidein as large as the vnodes that it has to itself, so that caps bound those."""
    held = defaultdict(list)
    for vnode in vnodes.values():
        holders = set(_JOB_NUMBER.findall(text_at(vnode, "jobs")))
        if "job-exclusive" in text_at(vnode, "state") and len(holders) == 1:
            held[holders.pop()].append(_amounts(vnode, "resources_available"))
    for job in filter(is_running_glidein, jobs):
        _charge(job, _sum(held[job.id.partition(".")[0]]))


def _charge(job: Job, held: Resources) -> None:
    job.cpus, job.gpus = max(job.cpus, held.cpus), max(job.gpus, held.gpus)


def _is_exclusive(vnode: Attributes, place: str = "") -> bool:
    """Returns whether a job with this `place` statement keeps others off the vnode."""
    rule, _, mode = text_at(vnode, "sharing").partition("_")
    if rule in ("force", "ignore"):
        return rule == "force"
    return "excl" in place or (mode.startswith("excl") and "shared" not in place)


def _amounts(vnode: Attributes, key: str) -> Resources:
    cpus, memory, gpus = (text_at(vnode, f"{key}.{name}") for name in ("ncpus", "mem", "ngpus"))
    return Resources(number(cpus), megabytes(memory), number(gpus))


def _serves(vnode: Attributes, name: str, queue: Attributes) -> bool:
    if "queue" in vnode or is_true(queue.get("hasnodes")):
        return str(vnode.get("queue")) == name
    needed, offered = _qlist(queue, "default_chunk"), _qlist(vnode, "resources_available")
    return needed <= offered and vnode.get("partition") == queue.get("partition")


def _qlist(attributes: Attributes, key: str) -> set[str]:
    """Returns the values of Qlist, a custom resource that many sites use to tie nodes to queues."""
    lists = (value for name, value in attributes.get(key, {}).items() if name.lower() == "qlist")
    return {entry for value in lists for entry in str(value).split(",")}


def torque_nodes(
    nodes: Iterable[Attributes], queues: QueueAttributes, jobs: list[Job], alone: Set[str]
) -> Iterator[Node]:
    """Yields Torque's nodes. What is in use on each is worked out from `jobs`.

    `alone` holds the ids of the jobs that asked Maui or Moab for nodes of their own. A glidein that
    has a node to itself is made as large as that node.
    """
    by_number = {job.id.partition(".")[0]: job for job in jobs}
    needs = {name: q.get("resources_default.neednodes", "") for name, q in _executing(queues)}
    for node in nodes:
        properties = {"", *node.get("properties", "").split(",")}
        served = [name for name, need in needs.items() if properties.issuperset(need.split(":"))]
        memory = re.search(r"\bphysmem=(\w+)", node.get("status", ""))
        total = Resources(
            number(node.get("np")), megabytes(memory and memory[1]), number(node.get("gpus"))
        )
        slots = _slots(node.get("jobs", "")).items()
        used = [_share(by_number.get(job), count, total) for job, count in slots]
        holder = by_number.get(next(iter(slots))[0]) if len(slots) == 1 else None
        if holder and (holder.id in alone or "job-exclusive" in text_at(node, "state")):
            used = [total]
            if is_running_glidein(holder):
                _charge(holder, total)
        yield _node(node["name"], node, served, total, used)


def _slots(listed: str) -> Counter[str]:
    """Returns how many cores each job has, from a list such as "1/136.host,0,2-3/138.host"."""
    slots: Counter[str] = Counter()
    for cores, job_id in _SLOTS.findall(listed):
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", cores):
            slots[job_id.partition(".")[0]] += int(last or first) - int(first) + 1
    return slots


def _share(job: Job | None, cores: int, node: Resources) -> Resources:
    """Returns what a job holds on a node where it has this many cores.

    Torque reports only the cores, so memory and GPUs are shared out in proportion. A job that we
    cannot see is assumed to have the node's own proportions.
    """
    whole = job or node
    memory, gpus = (math.ceil(n * cores / (whole.cpus or 1)) for n in (whole.memory_mb, whole.gpus))
    return Resources(cores, memory, gpus)


def _executing(queues: QueueAttributes) -> list[tuple[str, Attributes]]:
    return [(name, queue) for name, queue in queues.items() if is_execution(queue)]


def _sum(parts: Iterable[Resources]) -> Resources:
    return Resources(*map(sum, zip(*map(astuple, parts), strict=True)))


def _node(
    name: str, attributes: Attributes, served: list[str], total: Resources, used: list[Resources]
) -> Node:
    states = set(text_at(attributes, "state").split(","))
    left = (
        max(0, has - held) for has, held in zip(astuple(total), astuple(_sum(used)), strict=True)
    )
    return Node(
        name=name,
        partitions=tuple(served),
        total=total,
        unused=Resources() if states & {"job-exclusive", "resv-exclusive"} else Resources(*left),
        usable=states <= _IN_SERVICE and attributes.get("power_state", "Running") == "Running",
    )
