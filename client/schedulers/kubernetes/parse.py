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
from glideway.client.snapshot import Job, Node, State
from glideway.common.errors import SchedulerError
from glideway.common.messages.report import Resources

TAG_LABEL = "glideway-tag"
# In seconds. A volume that cannot be mounted shows only as a start that never ends.
LONGEST_START = 900
_FAILURE = re.compile(r"\w*(Err|BackOff|Invalid|Unavailable|Failed)\w*")

Thousandths = Counter[str]  # by resource name, in thousandths of a CPU, byte or device
_MEGABYTE = 1000 * 2**20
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
    last_transition_time: datetime | None = None


class Requirements(ApiObject):
    requests: dict[str, str] = {}


class Container(ApiObject):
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
    started_at: datetime | None = None
    finished_at: datetime | None = None


class ContainerStatus(ApiObject):
    state: dict[str, ContainerState] = {}  # under "waiting", "running" or "terminated"


class PodStatus(ApiObject):
    phase: str = ""
    reason: str = ""
    start_time: datetime | None = None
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


@lru_cache(maxsize=4096)
def thousandths(quantity: str) -> int:
    """Parses a quantity such as `7910m`, `1.5Gi` or `12e6` into whole thousandths."""
    if not (match := _QUANTITY.fullmatch(quantity)) or match[2] not in _FACTORS:
        raise SchedulerError(
            "kubectl printed an amount that is not a Kubernetes quantity, such as 500m or 2Gi; "
            "check that no wrapper changes its output"
        )
    return math.ceil(Fraction(match[1]) * _FACTORS[match[2]] * 1000)


def amounts(quantities: Mapping[str, str]) -> Thousandths:
    return Counter({name: thousandths(quantity) for name, quantity in quantities.items()})


def rounded_down(offered: Thousandths, gpu: str) -> Resources:
    return Resources(offered["cpu"] // 1000, offered["memory"] // _MEGABYTE, offered[gpu] // 1000)


def rounded_up(asked: Thousandths, gpu: str) -> Resources:
    units = {"cpu": 1000, "memory": _MEGABYTE}
    return Resources(*(-(-asked[name] // units.get(name, 1000)) for name in (*units, gpu)))


def requests(spec: PodSpec) -> Thousandths:
    """Returns the most that the pod needs at any one time.

    Init containers run one by one, each beside the sidecars that were started before it.
    """
    lasting: Thousandths = Counter()
    peak: Thousandths = Counter()
    for container in spec.init_containers:
        asked = lasting + amounts(container.resources.requests)
        peak |= asked
        if container.restart_policy == "Always":
            lasting = asked
    for container in spec.containers:
        lasting += amounts(container.resources.requests)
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
    )
    if job.state is State.RUNNING and not job.started_at:  # between two tries of a container
        job.started_at = (pod.status.start_time or created).timestamp()
    if job.state is State.ENDED:
        job.ended_at = _ended_at(pod)
        if tool_attribute:
            texts = {**about.annotations, **about.labels, "name": about.name}
            job.tool_text = texts.get(tool_attribute, "")
    return job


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
