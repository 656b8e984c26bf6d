"""What a partition allows a job, and when its nodes are away. Ranking and glideins heed both."""

import math
from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta, Struct

from glideway.common.messages.fields import Count, Text, Time

MAX_NODE_GROUPS = 16
MAX_OUTAGES = 8


class Limit(Struct, frozen=True):
    """A bound on one job, with the name by which the site's admin knows it."""

    amount: Count
    name: Text  # such as "the partition's MaxTime"; it leaves the site, so it names no user


def lowest_limit(limits: Iterable[Limit | None]) -> Limit | None:
    """Returns the lowest of the limits that are set, or None. Of equal ones it is the first."""
    return min(filter(None, limits), key=lambda limit: limit.amount, default=None)


class Limits(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a partition allows a job of our account, and what it gives one. None is no limit."""

    denied: Text = ""  # why our account can start no job there; it names no user
    max_walltime: Limit | None = None  # seconds
    max_cpus: Limit | None = None
    max_memory_mb: Limit | None = None
    max_gpus: Limit | None = None
    min_cpus: Limit | None = None
    min_gpus: Limit | None = None
    cpu_step: Count = 1  # a job's CPUs are rounded up to a multiple of this, as to whole cores
    cpu_factor: Count = 1  # a job holds this many CPUs for each, as if it uses one thread a core
    memory_per_cpu_mb: Count = 0  # a job with more memory is given more CPUs
    whole_nodes: bool = False  # a job holds all of its node

    def cpus_given(self, cpus: int, memory_mb: int) -> int:
        """Returns the CPUs that a job with these requests gets, on a node that it shares."""
        if self.memory_per_cpu_mb:
            cpus = max(cpus, math.ceil(memory_mb / self.memory_per_cpu_mb))
        step = max(1, self.cpu_step)
        return math.ceil(cpus * max(1, self.cpu_factor) / step) * step


class NodeGroup(Struct, omit_defaults=True, gc=False):
    """Nodes that are at most this large, and are all away in the same periods."""

    cpus: Count
    memory_mb: Count  # 0 if nobody configured it
    gpus: Count
    # The start and the end of each period, in seconds after the report, the earliest first.
    outages: Annotated[list[tuple[Time, Time]], Meta(max_length=MAX_OUTAGES)] = []


class PartitionTerms(Struct, omit_defaults=True):
    """On what terms a partition runs a job of the client's account."""

    limits: Limits = Limits()
    nodes: Annotated[list[NodeGroup], Meta(max_length=MAX_NODE_GROUPS)] = []  # none if unknown
    closed: bool = False  # starts no jobs for now
