"""Turns the rows of `sinfo` into nodes. Bad text raises ValueError."""

import re
from collections.abc import Iterable, Sequence

from glideway.client.schedulers.slurm.format import count_gpus
from glideway.client.snapshot import Node
from glideway.common.messages.report import Resources

# Any other state or flag, such as drain, maint, reserved or * (not responding), bars new jobs.
_USABLE = {
    *("idle", "mixed", "allocated", "completing", "planned", "-"),
    *("cloud", "dynamic_norm", "dynamic_future"),
    *("powered_down", "~", "powering_up", "#"),  # Slurm wakes a sleeping node for a job
}


def node_columns(release: tuple[int, ...]) -> list[str]:
    # StateLong shows one flag at most, but old releases have nothing better.
    state = "StateComplete" if release >= (22, 5) else "StateLong"
    sizes = ["AllocMem", "Memory", "CPUsState"]
    return ["NodeList", *sizes, state, "Partition", "Gres", "GresUsed", "Available"]


def is_usable(state: str) -> bool:
    """Reads both "idle+drain" and "drained*"."""
    flags = re.findall(r"\w+|[^\w+]", state.lower())
    return bool(flags) and _USABLE.issuperset(flags)


def parse_nodes(rows: Iterable[Sequence[str]]) -> tuple[list[Node], dict[str, bool]]:
    """The nodes, and whether each partition is up. There is a row for each node and partition."""
    nodes: dict[str, Node] = {}
    partitions: dict[str, bool] = {}
    for name, used_memory, memory, cpus, state, partition, gres, used_gres, available in rows:
        if name not in nodes:
            # A draining node's spare CPUs are "other", not "idle".
            used_cpus, _idle, _other, all_cpus = map(int, cpus.split("/"))
            total = Resources(all_cpus, int(memory), count_gpus(gres))
            unused = Resources(
                max(0, total.cpus - used_cpus),
                max(0, total.memory_mb - int(used_memory)),
                max(0, total.gpus - count_gpus(used_gres)),
            )
            nodes[name] = Node(
                name=name, partitions=(), total=total, unused=unused, usable=is_usable(state)
            )
        partition = partition.removesuffix("*")  # marks the default
        nodes[name].partitions += (partition,)
        partitions[partition] = available == "up"
    return list(nodes.values()), partitions
