"""What an adapter reads from a batch system. All times are seconds since 1970."""

from enum import StrEnum

from msgspec import Struct

from glideway.common.messages.machine_report import Amounts
from glideway.common.messages.report import Resources


class State(StrEnum):
    RUNNING = "running"  # holds resources now
    IDLE = "idle"  # waits for the cluster
    HELD = "held"  # waits for a reason of its own
    ENDED = "ended"
    UNKNOWN = "unknown"  # in the queue, in a state that we cannot place


class Job(Struct, kw_only=True, gc=False):
    """One job, or `count` equal tasks of an array. The resources are those of one task."""

    id: str  # differs from that of every other Job in the snapshot
    state: State
    partitions: tuple[str, ...]
    count: int = 1
    array_id: str = ""  # where tasks change their `id` as they start: what they share for life
    cpus: int = 1
    memory_mb: int = 0
    gpus: int = 0
    submitted_at: float = 0
    eligible_at: float = 0  # when an idle job last began to wait for the cluster
    started_at: float = 0  # of a job that is on a node now, even suspended, or that ran and ended
    ended_at: float = 0
    succeeded: bool = False  # ended by itself, with exit code 0
    walltime: int = 0  # the seconds that it asked for; 0 if unknown or unlimited
    tool_text: str = ""  # of an ended job: the value of the site's `tool_attribute`, if it has one
    own: bool = False  # belongs to the account that runs this client
    uid: int | None = None  # of its user, where job monitoring needs it; never reported
    label: str = ""  # of own jobs only: the name or attribute that carries a glidein's tag

    @property
    def origin(self) -> str:
        """Stays the same from submission to end."""
        return self.array_id or self.id


class NodeUsage(Struct, kw_only=True, gc=False):
    claimed: bool
    total: Amounts
    reserved: Amounts
    used: Amounts  # as measured


class Node(Struct, kw_only=True, gc=False):
    """One machine, listed once however many partitions it serves."""

    name: str
    partitions: tuple[str, ...]
    total: Resources
    unused: Resources
    usable: bool  # up, and neither draining nor reserved
    usage: NodeUsage | None = None  # only from `read_in_detail`


class Snapshot(Struct, kw_only=True):
    time: float  # by the scheduler's clock where it gives one
    jobs: list[Job]  # with those that ended lately
    nodes: list[Node] | None  # None if they could not be read
    partitions: dict[str, bool] = {}  # whether each starts jobs; unlisted ones do
    all_users: bool = True  # False where the scheduler hides other users' jobs
    notes: list[str] = []  # what is missing from this reading, and why

    def partition_names(self) -> set[str]:
        groups = {job.partitions for job in self.jobs} | {n.partitions for n in self.nodes or []}
        return set(self.partitions).union(*groups)
