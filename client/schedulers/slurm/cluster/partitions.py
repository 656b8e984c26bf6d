"""Reads partitions: who may use each, and what it allows a job."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from glideway.client.schedulers.slurm.amounts import parse_time_limit
from glideway.client.schedulers.slurm.cluster.nodes import SlurmNode
from glideway.client.schedulers.slurm.controller import Controller
from glideway.client.schedulers.slurm.records import Record, hosts, names, parse_record
from glideway.client.snapshot import Limit, Limits
from glideway.common.messages.limits import lowest_limit
from glideway.common.messages.report import Resources


class Submitter(NamedTuple):
    """Our account and host. The functions run a command, so they are called only if needed."""

    uid: int
    groups: Callable[[], Collection[str]]
    host: Callable[[], str]


class Partition(NamedTuple):
    """One record of `scontrol show partition`."""

    name: str
    state: str
    limits: Limits  # its own, whatever a job's account, QOS and reservation
    record: Record
    cpus_per_core: int  # on the node where that is largest

    def lists(self, key: str) -> list[str]:
        """Returns the members of a list such as AllowQos, or none if it is unset or ALL."""
        text = self.record.get(key, "")
        return [] if text == "ALL" else names(text.lower())


def parse_partition(
    text: str, controller: Controller, nodes_in: dict[str, list[SlurmNode]], us: Submitter
) -> Partition:
    """Reads one record of `scontrol show partition`. `nodes_in` has each partition's nodes."""
    record = parse_record(text)
    nodes = nodes_in.get(record["PartitionName"], [])
    walltime = parse_time_limit(record["MaxTime"])
    # A partition without a limit on memory has the cluster's.
    own_memory = any(_amount(record, key) for key in ("MaxMemPerNode", "MaxMemPerCPU"))
    memory, whose = (record, "partition") if own_memory else (controller.settings, "cluster")
    per_node = _amount(memory, "MaxMemPerNode")
    limits = Limits(
        denied=_denial(record, controller, us),
        max_walltime=Limit(walltime, "the partition's MaxTime") if walltime else None,
        max_cpus=_max_cpus(record, nodes),
        max_memory_mb=Limit(per_node, f"the {whose}'s MaxMemPerNode") if per_node else None,
        cpu_step=_cpu_step(record, controller, nodes),
        memory_per_cpu_mb=_amount(memory, "MaxMemPerCPU"),
        whole_nodes=(
            controller.has("SelectType", "select/linear")
            or record.get("OverSubscribe") == "EXCLUSIVE"
            or record.get("Exclusive") in ("NODE", "TOPO")  # as Slurm 26.05 says it
        ),
    )
    per_core = max((node.cpus_per_core for node in nodes), default=1)
    return Partition(record["PartitionName"], record["State"], limits, record, per_core)


def _amount(record: Record, key: str) -> int:
    text = record.get(key, "UNLIMITED")
    return 0 if text == "UNLIMITED" else int(text)


def _denial(record: Record, controller: Controller, us: Submitter) -> str:
    groups, submit_hosts = record.get("AllowGroups", "ALL"), record.get("AllocNodes", "ALL")
    if record["State"] in ("DRAIN", "INACTIVE"):
        return f"the partition's State is {record['State']}"
    if record.get("MaxNodes") == "0":
        return "the partition's MaxNodes is 0"
    if record.get("RootOnly") == "YES" and not controller.privileged:
        return "the partition is RootOnly"
    if record.get("DisableRootJobs") == "YES" and us.uid == 0:
        return "the partition has DisableRootJobs"
    if groups != "ALL" and not controller.privileged and set(names(groups)).isdisjoint(us.groups()):
        return "the partition's AllowGroups leaves this account out"
    if submit_hosts != "ALL" and us.host() not in hosts(submit_hosts):
        return "the partition's AllocNodes leaves this host out"
    return ""


def _max_cpus(record: Record, nodes: Sequence[SlurmNode]) -> Limit | None:
    sockets = max((node.sockets for node in nodes), default=0)
    amounts = {
        "MaxCPUsPerNode": _amount(record, "MaxCPUsPerNode"),
        "MaxCPUsPerSocket": _amount(record, "MaxCPUsPerSocket") * sockets,
    }
    limits = [Limit(amount, f"the partition's {key}") for key, amount in amounts.items() if amount]
    return lowest_limit(limits)


def _cpu_step(record: Record, controller: Controller, nodes: Sequence[SlurmNode]) -> int:
    """Returns the CPUs of the unit that Slurm hands out, on the node where that is largest."""
    unit = record.get("SelectTypeParameters", "NONE")
    if unit == "NONE":
        unit = controller.settings.get("SelectTypeParameters", "")
    by_socket = "CR_SOCKET" in unit.upper()
    return max((n.cpus_per_socket if by_socket else n.cpus_per_core for n in nodes), default=1)


def offer(
    partition: Partition, node: SlurmNode, unused: Resources, beside: list[Partition]
) -> Resources:
    """Returns the part of what is unused on a node that a job could get through a partition.

    `beside` holds the partitions that have jobs on the node.
    """
    limits, record = partition.limits, partition.record
    cpus = unused.cpus
    if limits.max_cpus:
        # Slurm may count against the limit every CPU that it cannot give, whoever has it.
        taken = node.sockets * node.cpus_per_socket - unused.cpus
        cpus = min(cpus, limits.max_cpus.amount - taken)
    for_one_user = record.get("ExclusiveUser") == "YES" or record.get("Exclusive") == "USER"
    if for_one_user and node.allocated.cpus and node.owner is None:
        cpus = 0  # its jobs came through other partitions, and may be anyone's
    if any(_keeps_apart(partition, other) for other in beside if other is not partition):
        cpus = 0
    if limits.whole_nodes and cpus < node.total.cpus:
        cpus = 0
    return replace(unused, cpus=cpus) if cpus > 0 else Resources()


def _keeps_apart(partition: Partition, other: Partition) -> bool:
    """Returns whether a job stays off the nodes on which another partition has jobs.

    Slurm does not put jobs that must share CPUs on one node with those that do not.
    """
    ours, theirs = (each.record.get("OverSubscribe", "") for each in (partition, other))
    if ours.startswith("FORCE"):
        return not theirs.startswith("FORCE")
    return theirs.startswith("FORCE") and theirs != "FORCE:1"
