"""Turns the API server's pods and nodes into a snapshot's jobs and nodes.

The structs declare the fields that we read. Decoding skips all others.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import datetime
from fractions import Fraction
from functools import lru_cache

from msgspec import Struct, field

from glideway.client.schedulers.kubernetes.settings import KubernetesSettings, Toleration
from glideway.client.snapshot import EndCause, Job, Node, State
from glideway.common.messages.report import Resources

TAG_LABEL = "glideway-tag"
# In seconds. A volume that cannot be mounted shows only as a start that never ends.
LONGEST_START = 900
_FAILURE = re.compile(r"\w*(Err|BackOff|Invalid|Unavailable|Failed)\w*")
_FOR_GOOD = ("InvalidImageName", "ErrImageNeverPull")  # the kubelet never tries to pull these
_END_CAUSES: dict[str, EndCause] = {  # by the reason of a pod, a condition or a container
    "DeadlineExceeded": "timed_out",
    "Evicted": "preempted",
    "Preempting": "preempted",
    "PreemptionByScheduler": "preempted",
    "EvictionByEvictionAPI": "preempted",
    "DeletionByTaintManager": "node_failed",
    "DeletionByPodGC": "node_failed",
    "OOMKilled": "out_of_memory",
}

Thousandths = Counter[str]  # by resource name, in thousandths of a CPU, byte or device
_MEGABYTE = 1000 * 2**20
MAX_AMOUNT = 10**12  # of CPUs, MB or GPUs; a larger amount counts as unreadable
_UNREADABLE = 10**40  # in thousandths; it is above MAX_AMOUNT, and leaves no node any room
_QUANTITY = re.compile(r"([+-]?(?:\d{1,40}\.?\d{0,40}|\.\d{1,40})(?:[eE][+-]?\d{1,2})?)(\w{0,2})")
_FACTORS = {
    **{unit: Fraction(1000) ** n for n, unit in enumerate([*"num", "", *"kMGTPE"], -3)},
    **{f"{unit}i": Fraction(1024) ** n for n, unit in enumerate("KMGTPE", 1)},
}


class ApiObject(Struct, rename="camel", gc=False):
    """An object of the API, or a part of one. Its fields are camelCase in JSON."""


class Metadata(ApiObject):
    name: str
    uid: str
    creation_timestamp: datetime
    namespace: str = ""
    resource_version: str = ""
    deletion_timestamp: datetime | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class Condition(ApiObject):
    type: str
    status: str
    reason: str = ""
    last_transition_time: datetime | None = None


class Requirements(ApiObject):
    requests: dict[str, str] = {}


class Container(ApiObject):
    name: str = ""
    resources: Requirements = field(default_factory=Requirements)
    restart_policy: str = ""


class PodSpec(ApiObject):
    containers: list[Container]
    init_containers: list[Container] = []
    resources: Requirements = field(default_factory=Requirements)
    overhead: dict[str, str] = {}
    restart_policy: str = "Always"
    node_name: str = ""
    scheduling_gates: list[object] = []
    active_deadline_seconds: int = 0


class ContainerState(ApiObject):
    reason: str = ""
    message: str = ""
    started_at: datetime | None = None
    finished_at: datetime | None = None


class ContainerStatus(ApiObject):
    state: dict[str, ContainerState] = {}  # under "waiting", "running" or "terminated"
    name: str = ""
    resources: Requirements = field(default_factory=Requirements)  # as the container has them now
    allocated_resources: dict[str, str] = {}


class PodStatus(ApiObject):
    phase: str = ""
    reason: str = ""
    message: str = ""
    start_time: datetime | None = None
    nominated_node_name: str = ""  # where it has preempted other pods, and waits for them to go
    conditions: list[Condition] = []
    init_container_statuses: list[ContainerStatus] = []
    container_statuses: list[ContainerStatus] = []


class Pod(ApiObject):
    """A pod as the API describes it."""

    metadata: Metadata
    spec: PodSpec
    status: PodStatus

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def container_states(self) -> list[ContainerState]:
        containers = self.status.init_container_statuses + self.status.container_statuses
        return [state for container in containers for state in container.state.values()]


class Placement(ApiObject):
    node_name: str = ""


class OddPod(ApiObject):
    """The least that we must know of a pod that is not in the form of `Pod`."""

    metadata: Metadata
    spec: Placement

    def as_pod(self) -> Pod:
        """Returns a pod of unknown state and size."""
        unknown = Requirements({"cpu": "unknown"})
        spec = PodSpec([], resources=unknown, restart_policy="", node_name=self.spec.node_name)
        return Pod(self.metadata, spec, PodStatus())


class Taint(ApiObject):
    key: str
    effect: str
    value: str = ""


class NodeSpec(ApiObject):
    unschedulable: bool = False
    taints: list[Taint] = []


class NodeStatus(ApiObject):
    allocatable: dict[str, str] = {}
    conditions: list[Condition] = []


class NodeObject(ApiObject):
    """A node as the API describes it. `Node` is the snapshot's."""

    metadata: Metadata
    spec: NodeSpec
    status: NodeStatus


class OddNode(ApiObject):
    """The least that we must know of a node that is not in the form of `NodeObject`."""

    metadata: Metadata

    def as_node(self) -> NodeObject:
        """Returns a node of unknown size that is not ready."""
        return NodeObject(self.metadata, NodeSpec(), NodeStatus({"cpu": "unknown"}))


@lru_cache(maxsize=4096)
def thousandths(quantity: str) -> int:
    """Parses a quantity such as `7910m`, `1.5Gi` or `12e6` into whole thousandths.

    Anything else, such as `1e102`, gives an amount that `is_readable` rejects.
    """
    if not (match := _QUANTITY.fullmatch(quantity)) or match[2] not in _FACTORS:
        return _UNREADABLE
    return math.ceil(Fraction(match[1]) * _FACTORS[match[2]] * 1000)


def amounts(quantities: Mapping[str, str]) -> Thousandths:
    return Counter({name: thousandths(quantity) for name, quantity in quantities.items()})


def units(resource: str) -> int:
    """Returns the thousandths in one CPU, one MB or one device."""
    return _MEGABYTE if resource == "memory" else 1000


def is_readable(found: Thousandths, gpu: str) -> bool:
    return all(found[name] <= MAX_AMOUNT * units(name) for name in ("cpu", "memory", gpu))


def rounded_down(offered: Thousandths, gpu: str) -> Resources:
    return _resources(offered[name] // units(name) for name in ("cpu", "memory", gpu))


def rounded_up(asked: Thousandths, gpu: str) -> Resources:
    return _resources(-(-asked[name] // units(name)) for name in ("cpu", "memory", gpu))


def _resources(whole: Iterable[int]) -> Resources:
    return Resources(*(amount if amount <= MAX_AMOUNT else 0 for amount in whole))


def requests(spec: PodSpec, status: PodStatus | None = None) -> Thousandths:
    """Returns the most that the pod needs at any one time.

    Init containers run one by one, each beside the sidecars that were started before it. While a
    container is resized, it holds the larger of its old and new sizes, unless its node has refused.
    """
    status = status or PodStatus()
    statuses = {c.name: c for c in status.init_container_statuses + status.container_statuses}
    refused = any(
        (c.type, c.reason) == ("PodResizePending", "Infeasible") for c in status.conditions
    )

    def held_by(container: Container) -> Thousandths:
        wanted, now = container.resources.requests, statuses.get(container.name)
        if not now or not (now.resources.requests or now.allocated_resources):
            return amounts(wanted)
        held = amounts(now.resources.requests) | amounts(now.allocated_resources)
        return held if refused else held | amounts(wanted)

    lasting: Thousandths = Counter()
    peak: Thousandths = Counter()
    for container in spec.init_containers:
        asked = lasting + held_by(container)
        peak |= asked
        if container.restart_policy == "Always":
            lasting = asked
    for container in spec.containers:
        lasting += held_by(container)
    of_whole_pod = amounts(spec.resources.requests)
    return Counter({**(lasting | peak), **of_whole_pod}) + amounts(spec.overhead)


def is_service(pod: Pod) -> bool:
    """Whether the pod is meant to run for ever. It then takes resources, but is not a job."""
    return pod.spec.restart_policy == "Always"


def is_unstarted(pod: Pod) -> bool:
    return pod.status.phase == "Pending" and not any(
        state.started_at for state in pod.container_states
    )


def obstacle(pod: Pod, now: float) -> str | None:
    """Returns why an unstarted pod would not start even in an empty cluster, or None."""
    if pod.spec.scheduling_gates:
        return "SchedulingGated"
    if failure := next(
        (s.reason for s in pod.container_states if _FAILURE.fullmatch(s.reason)), None
    ):
        return failure
    if (placed := pod.status.start_time) and now - placed.timestamp() > LONGEST_START:
        return f"ContainerCreating for over {LONGEST_START // 60} minutes"
    return None


def state_of(pod: Pod, now: float) -> State:
    if pod.finished or (is_unstarted(pod) and pod.metadata.deletion_timestamp):
        return State.ENDED
    if is_unstarted(pod):
        return State.HELD if obstacle(pod, now) else State.IDLE
    return State.RUNNING if pod.status.phase in ("Pending", "Running") else State.UNKNOWN


def to_job(
    pod: Pod,
    asked: Thousandths,
    options: KubernetesSettings,
    tool_attribute: str | None,
    now: float,
) -> Job:
    """Returns the pod as a job. `asked` is what `requests` gives for it."""
    about, size = pod.metadata, rounded_up(asked, options.gpu_resource)
    created, own = (about.creation_timestamp, about.namespace == options.namespace)
    job = Job(
        id=about.uid,
        state=state_of(pod, now),
        partitions=(about.namespace,),
        cpus=size.cpus,
        memory_mb=size.memory_mb,
        gpus=size.gpus,
        submitted_at=created.timestamp(),
        eligible_at=created.timestamp(),
        started_at=min(_seconds(state.started_at for state in pod.container_states), default=0),
        succeeded=pod.status.phase == "Succeeded",
        walltime=pod.spec.active_deadline_seconds,
        own=own,
        label=about.labels.get(TAG_LABEL, about.name) if own else "",
        user=about.namespace,
    )
    if own and job.state is State.HELD and (why := obstacle(pod, now)) in _FOR_GOOD:
        job.never_starts = why
    if job.state is State.RUNNING and not job.started_at:  # between two tries of a container
        job.started_at = (pod.status.start_time or created).timestamp()
    if own and job.started_at:
        job.node = pod.spec.node_name
    if job.state is State.ENDED:
        job.ended_at = _ended_at(pod)
        job.end_cause = _end_cause(pod) if own else ""
        if tool_attribute:
            texts = {**about.annotations, **about.labels, "name": about.name}
            job.tool_text = texts.get(tool_attribute, "")
    return job


def _end_cause(pod: Pod) -> EndCause:
    holding = (each.reason for each in pod.status.conditions if each.status == "True")
    # A container is `OOMKilled` if any of its processes was, even if it went on and ended well.
    failed = pod.container_states if pod.status.phase != "Succeeded" else []
    for reason in (pod.status.reason, *holding, *(state.reason for state in failed)):
        if reason in _END_CAUSES:
            return _END_CAUSES[reason]
    return (
        "cancelled" if pod.metadata.deletion_timestamp and pod.status.phase != "Succeeded" else ""
    )


def _ended_at(pod: Pod) -> float:
    """Returns when the last container finished, or else when the pod last changed.

    A pod that was evicted or never ran may have no container that finished.
    """
    finished = _seconds(state.finished_at for state in pod.container_states)
    changed = _seconds(condition.last_transition_time for condition in pod.status.conditions)
    return max(finished or changed, default=pod.metadata.creation_timestamp.timestamp())


def _seconds(times: Iterable[datetime | None]) -> list[float]:
    """Returns the times that are set. A container that could not be started has the time 0."""
    return [seconds for time in times if time and (seconds := time.timestamp()) > 0]


def to_node(
    node: NodeObject, taken: Thousandths, namespaces: tuple[str, ...], settings: KubernetesSettings
) -> Node:
    """Returns the node with what is left of it after the pods have `taken` their share."""
    allocatable = amounts(node.status.allocatable)
    left = allocatable - taken
    return Node(
        name=node.metadata.name,
        partitions=namespaces,
        total=rounded_down(allocatable, settings.gpu_resource),
        unused=rounded_down(left, settings.gpu_resource),
        usable=left["pods"] > 0 and _accepts_glideins(node, settings),
    )


def _accepts_glideins(node: NodeObject, settings: KubernetesSettings) -> bool:
    return (
        any((each.type, each.status) == ("Ready", "True") for each in node.status.conditions)
        and not node.spec.unschedulable
        and settings.node_selector.items() <= node.metadata.labels.items()
        and all(_is_tolerated(taint, settings.tolerations) for taint in node.spec.taints)
    )


def _is_tolerated(taint: Taint, tolerations: list[Toleration]) -> bool:
    return taint.effect == "PreferNoSchedule" or any(
        key == taint.key and value in (None, taint.value) and effect in (None, taint.effect)
        for key, value, effect in tolerations
    )
