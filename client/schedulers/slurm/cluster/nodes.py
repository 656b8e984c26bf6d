"""Reads nodes, and works out what a job of ours could have of each."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from glideway.client.schedulers.slurm.amounts import busy_gpus, count_gpus
from glideway.client.schedulers.slurm.cluster.reservations import Reservation
from glideway.client.schedulers.slurm.records import names, numbers, parse_record
from glideway.client.snapshot import Node
from glideway.common.messages.report import Resources

# Slurm wakes a sleeping node for a job, and it need not answer until then.
_ASLEEP = {"powered_down", "power", "~", "powering_up", "power_up", "#"}
_SILENT = {"not_responding", "*"}
_RESERVED = {"reserved", "maintenance", "maint", "$"}
# Any other state or flag, such as drain, bars new jobs.
_USABLE = _ASLEEP | {
    *("idle", "mixed", "allocated", "completing", "planned", "-"),
    *("cloud", "dynamic", "dynamic_norm", "dynamic_future"),
}
_UNCONFIGURED_MEMORY = 1  # the default of RealMemory


class SlurmNode(NamedTuple):
    """One record of `scontrol show node`."""

    name: str
    partitions: tuple[str, ...]
    state: str
    total: Resources  # without the cores and memory that are set aside for the system
    allocated: Resources
    sockets: int
    cpus_per_socket: int
    cpus_per_core: int
    owner: int | None  # the only user whose jobs it takes now
    labelled: bool  # it takes only the jobs with a certain MCS label now


# By reservation and node: what the jobs hold that run in the one and on the other.
ReservedUse = Mapping[tuple[str, str], Resources]


def parse_node(text: str) -> SlurmNode:
    """Reads one record of `scontrol --details show node`."""
    record = parse_record(text)
    cpus, sockets = int(record["CPUTot"]), max(1, int(record["Sockets"]))
    # Not ThreadsPerCore: a site may count only cores as CPUs.
    per_core = max(1, cpus // (sockets * max(1, int(record["CoresPerSocket"]))))
    set_aside = int(record.get("CoreSpecCount", 0)) * per_core
    if not set_aside and "CPUSpecList" in record:
        set_aside = len(numbers(record["CPUSpecList"]))
    memory, gres = int(record["RealMemory"]), record.get("Gres", "")
    memory = 0 if memory == _UNCONFIGURED_MEMORY else memory - int(record.get("MemSpecLimit", 0))
    owner = re.search(r"\((\d+)\)$", record.get("Owner", ""))
    return SlurmNode(
        name=record["NodeName"],
        partitions=tuple(names(record.get("Partitions", ""))),
        state=record["State"],
        total=Resources(
            max(0, int(record.get("CPUEfctv", cpus - set_aside))), max(0, memory), count_gpus(gres)
        ),
        allocated=Resources(
            int(record["CPUAlloc"]),
            int(record["AllocMem"]),
            busy_gpus(gres, record.get("GresUsed", "")),
        ),
        sockets=sockets,
        cpus_per_socket=cpus // sockets,
        cpus_per_core=per_core,
        owner=int(owner[1]) if owner else None,
        labelled="MCS_label" in record,
    )


def is_usable(state: str, reservations_known: bool = False) -> bool:
    """Returns whether a node takes new jobs, from a state such as "IDLE+DRAIN" or "DOWN*".

    With `reservations_known`, the flags that a reservation sets are left to the caller.
    """
    flags = set(re.findall(r"\w+|[^\w+]", state.lower()))
    excused = (_SILENT if flags & _ASLEEP else set()) | (_RESERVED if reservations_known else set())
    return bool(flags) and flags - excused <= _USABLE


def to_nodes(
    listed: Iterable[SlurmNode],
    reservations: Iterable[Reservation],
    ours: Collection[str],
    use: ReservedUse,
    uid: int,
    now: float,
) -> list[Node]:
    """Returns the nodes as our account finds them. `ours` names the reservations that it uses."""
    on_node = defaultdict(list)
    for reservation in reservations:
        for name in reservation.nodes:
            on_node[name].append(reservation)
    return [_to_node(node, on_node[node.name], ours, use, uid, now) for node in listed]


def _to_node(
    node: SlurmNode,
    reservations: list[Reservation],
    ours: Collection[str],
    use: ReservedUse,
    uid: int,
    now: float,
) -> Node:
    outages, parts = [], []
    for each in (each for each in reservations if each.name not in ours):
        cores = each.cores.get(node.name)
        if cores is None or len(cores) * node.cpus_per_core >= node.total.cpus:
            outages += [outage for outage in each.outages() if outage.end > now]
        elif each.is_active(now):
            parts.append(each)
    reserved = _reserved_and_idle(node, parts, use)
    return Node(
        name=node.name,
        partitions=node.partitions,
        total=node.total,
        unused=Resources(
            max(0, node.total.cpus - node.allocated.cpus - reserved.cpus),
            max(0, node.total.memory_mb - node.allocated.memory_mb),
            max(0, node.total.gpus - node.allocated.gpus - reserved.gpus),
        ),
        usable=(
            is_usable(node.state, any(each.is_active(now) for each in reservations))
            and all(outage.start > now for outage in outages)
            and node.owner in (None, uid)
            and not node.labelled
        ),
        outages=tuple(sorted(outages)),
    )


def _reserved_and_idle(node: SlurmNode, parts: list[Reservation], use: ReservedUse) -> Resources:
    """Returns what reservations of a part of the node hold, beyond what their jobs hold."""
    cores = {core for each in parts for core in each.cores[node.name]}  # they may overlap
    gpus = sum(math.ceil(each.gpus / len(each.nodes)) for each in parts)
    inside = [use.get((each.name, node.name), Resources()) for each in parts]
    return Resources(
        cpus=max(0, len(cores) * node.cpus_per_core - sum(held.cpus for held in inside)),
        gpus=max(0, gpus - sum(held.gpus for held in inside)),
    )
