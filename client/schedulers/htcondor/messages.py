"""What the adapter and its child processes tell each other."""

from typing import Literal

from msgspec import Struct

from glideway.client.snapshot import Job, Limits, Node

DEFAULT_PARTITION = "default"  # of jobs and slots that name none

RETIRE_ATTRIBUTE = "GlidewayRetire"  # true in the ad of a glidein that is asked to retire

Topic = Literal["queue", "history", "glideins", "slots"]


class ReadRequest(Struct):
    """Asks query.py for a SlotList, or for a JobList of any other topic."""

    topic: Topic
    schedd: str | None = None
    collector: str | None = None
    partition_attribute: str | None = None
    account: str = ""
    since: float = 0
    tool_attribute: str | None = None
    machine_attribute: str | None = None
    in_detail: bool = False


class JobList(Struct):
    """Jobs of the queue or of the history. The `array_id` of each is its cluster."""

    jobs: list[Job]
    cluster_sizes: dict[str, int] = {}  # as submitted; 1 where unlisted
    time: float = 0
    notes: list[str] = []


class SlotList(Struct):
    """The pool's slots as nodes, and the limits that their sizes put on any job."""

    nodes: list[Node]
    limits: Limits = Limits()


class ChangeRequest(Struct):
    """Asks change.py to submit a description or, without one, to change the jobs in `tags`."""

    where: ReadRequest  # names the schedd and our account
    description: str = ""
    tags: dict[str, str] = {}  # by job id
    only_pending: bool = True
    retire: bool = False  # ask the jobs to retire, instead of removing them


class ChangeResult(Struct):
    """The cluster that a submission made, or why nothing was queued. Empty for a removal."""

    cluster: str = ""
    refusal: str | None = None


class ProbeRequest(Struct):
    """Asks gateways/probe.py to log in to a gateway."""

    gateway: str
    token_file: str  # empty if there is none
    timeout: float
    queue: str = ""
    walltime: int = 0


class ProbeResult(Struct):
    """What a gateway allows, or why it would take no glidein."""

    answer: str = ""
    refusal: str | None = None
