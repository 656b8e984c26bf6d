"""`Snapshot` and its parts: what an adapter reads from a batch system.

All times are seconds since 1970, and 0 stands for a time that is unknown or has not come.
"""

from collections.abc import Set
from enum import StrEnum
from typing import Literal

from msgspec import Struct
from msgspec.structs import astuple

from glideway.common.messages.limits import Limit as Limit
from glideway.common.messages.limits import Limits as Limits
from glideway.common.messages.machine_report import Amounts
from glideway.common.messages.report import Resources

# Why the batch system ended a job. Empty if the job ended by itself, or the cause is unknown.
EndCause = Literal["", "cancelled", "timed_out", "preempted", "out_of_memory", "node_failed"]


class State(StrEnum):
    """A job's state, in terms that fit every batch system."""

    RUNNING = "running"  # it holds resources
    IDLE = "idle"  # it would start if the cluster had room
    HELD = "held"  # it waits for something else, such as a hold or a dependency, or is suspended
    ENDED = "ended"
    UNKNOWN = "unknown"  # it is in the queue, in a state that the adapter does not know


class Passage(Struct, omit_defaults=True, gc=False):
    """What the queue knows of a glidein that goes through a gateway. It knows everything late."""

    gateway: str  # its name
    heard_at: float = 0  # when the gateway last told of the glidein; 0 while it does not have it
    silent_since: float = 0  # if the gateway is down, or has long told nothing
    hold_reason: str = ""  # if the glidein is on hold, or was removed from one
    beyond_retry: bool = False  # it is on hold, and must be removed
    leaving: bool = False  # it was removed, and the gateway has yet to confirm that
    # Of a glidein that has ended:
    left_at: float = 0  # when it left this queue, which may be long after its end
    known_seconds: float = 0  # for how long it was known to run
    estimate: bool = False  # its start and end are the widest that they can have been


class Job(Struct, kw_only=True, gc=False):
    """One job, or `count` equal tasks of an array. The resources are those of one task.

    Only `id`, `state` and `partitions` are required. To run glideins, an adapter must also set
    `own`, `label` and `started_at`.
    """

    id: str  # differs from that of every other Job in the snapshot
    state: State
    partitions: tuple[str, ...]  # where it runs, or all of those in which it may start
    count: int = 1
    array_id: str = ""  # the id that an array's tasks share, even if their `id` changes
    cpus: int = 1
    memory_mb: int = 0
    gpus: int = 0
    submitted_at: float = 0
    eligible_at: float = 0  # when an idle job last became free to start, such as after a hold
    started_at: float = 0  # only if it is on a node, even suspended, or if it ran and ended
    ended_at: float = 0
    succeeded: bool = False  # ended by itself, with exit code 0
    walltime: int = 0  # the seconds that it asked for; 0 if unknown or unlimited
    tool_text: str = ""  # for an ended job, the value of the attribute that `tool_attribute` names
    own: bool = False  # belongs to the account that runs this client
    uid: int | None = None  # its user's, for job monitoring; it never leaves the site
    label: str = ""  # for an own job, the name or attribute in which `submit` puts `Launch.tag`
    user: str = ""  # its owner's name, to tell the router's jobs; it never leaves the site
    never_starts: str = ""  # for an own job that would wait for ever, the scheduler's reason
    node: str = ""  # for an own job that has started, where it runs or ran
    end_cause: EndCause = ""  # for an own job that has ended
    passage: Passage | None = None  # for an own glidein that goes through a gateway

    @property
    def origin(self) -> str:
        """The id that stays the same from the job's submission to its end."""
        return self.array_id or self.id


class NodeUsage(Struct, kw_only=True, gc=False):
    """What a node has, what its jobs reserved and what they use, for machine reports."""

    claimed: bool  # some job holds a part of it
    total: Amounts
    reserved: Amounts
    used: Amounts  # as measured


class Outage(Struct, frozen=True, order=True, gc=False):
    """A period in which a node runs no job of our account: maintenance, or a reservation."""

    start: float
    end: float


class Node(Struct, kw_only=True, gc=False):
    """One machine, listed once however many partitions it serves."""

    name: str
    partitions: tuple[str, ...]
    total: Resources  # what jobs can get; a size that nobody configured is 0
    unused: Resources  # what no job or reservation holds, even if the node is not usable
    usable: bool  # our account could start a job on it now, if it had room
    usage: NodeUsage | None = None  # only from `read_in_detail`
    outages: tuple[Outage, ...] = ()  # those that have begun or are planned
    # Where partitions get only a part of `unused`: that part, by partition. The others get none.
    offers: dict[str, Resources] | None = None
    checks_memory: bool = True  # if not, a job that asks for more than it has starts all the same

    def free_in(self, partitions: Set[str]) -> Resources:
        """Returns what new jobs of our account could take now, through any of these partitions."""
        if not self.usable or partitions.isdisjoint(self.partitions):
            return Resources()
        offers = [self.unused]
        if self.offers is not None:
            offers = [offer for name, offer in self.offers.items() if name in partitions]
        has_no_memory_size = not self.total.memory_mb
        rooms = [
            astuple(o) for o in offers if o.cpus > 0 and (o.memory_mb > 0 or has_no_memory_size)
        ]
        columns = zip(astuple(self.unused), *rooms, strict=True)
        return Resources(*(max(0, min(unused, sum(parts))) for unused, *parts in columns))


class Snapshot(Struct, kw_only=True):
    """The queue and the nodes at one moment, as `Scheduler.read` returns them."""

    time: float  # when it was read, by the scheduler's clock if that can be had
    jobs: list[Job]  # all that are in the queue, and those that ended recently
    nodes: list[Node] | None  # None if they could not be read
    partitions: dict[str, bool] = {}  # whether each starts jobs; one that is not listed does
    all_users: bool = True  # False where the scheduler hides other users' jobs
    notes: list[str] = []  # what is missing from this reading, and why
    limits: dict[str, Limits] = {}  # by partition; one that is not listed has none that we know
    default_partition: str = ""  # where a job goes that names none, if known; "*" is anywhere
    alternates: dict[str, str] = {}  # by partition, another that gets the jobs submitted to it
    lists_all_partitions: bool = False  # a partition that `partitions` lacks does not exist
    ended_whole_since: float = 0  # `jobs` surely has every job that ran and ended since then

    def partition_names(self) -> set[str]:
        """Returns every partition that is listed, or that a job or a node names."""
        groups = {job.partitions for job in self.jobs} | {n.partitions for n in self.nodes or []}
        return set(self.partitions).union(*groups)
