"""What a pod asks for, and what it is as a job."""

import re
from collections import Counter
from collections.abc import Iterable
from datetime import datetime

from glideway.client.schedulers.kubernetes.objects import Pod, PodSpec
from glideway.client.schedulers.kubernetes.quantities import Amounts, amounts, rounded_up
from glideway.client.schedulers.kubernetes.settings import KubernetesSettings
from glideway.client.settings import ClientSettings
from glideway.client.snapshot import Job, State

TAG_LABEL = "glideway-tag"
LONGEST_START = 900  # a volume that cannot be mounted shows only as a start that never ends
_FAILURE = re.compile(r"\w*(Err|BackOff|Invalid|Unavailable|Failed)\w*")


def requests(spec: PodSpec) -> Amounts:
    """Init containers run one by one, each beside the sidecars that were started before it."""
    lasting: Amounts = Counter()
    peak: Amounts = Counter()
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
    return pod.spec.restart_policy == "Always"


def is_unstarted(pod: Pod) -> bool:
    return pod.status.phase == "Pending" and not any(stage.started_at for stage in pod.stages)


def obstacle(pod: Pod, now: float) -> str | None:
    """Why an unstarted pod would not start even in an empty cluster."""
    if pod.spec.scheduling_gates:
        return "SchedulingGated"
    if failure := next((s.reason for s in pod.stages if _FAILURE.fullmatch(s.reason)), None):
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


def to_job(pod: Pod, asked: Amounts, settings: ClientSettings, now: float) -> Job:
    options = settings.table(KubernetesSettings)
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
        started_at=min(_seconds(stage.started_at for stage in pod.stages), default=0),
        succeeded=pod.status.phase == "Succeeded",
        walltime=pod.spec.active_deadline_seconds,
        own=own,
        label=about.labels.get(TAG_LABEL, about.name) if own else "",
    )
    if job.state is State.RUNNING and not job.started_at:  # between two tries of a container
        job.started_at = (pod.status.start_time or created).timestamp()
    if job.state is State.ENDED:
        job.ended_at = _ended_at(pod)
        if attribute := settings.tool_attribute:
            texts = {**about.annotations, **about.labels, "name": about.name}
            job.tool_text = texts.get(attribute, "")
    return job


def _ended_at(pod: Pod) -> float:
    """A pod that was evicted or never ran may have no container that finished."""
    finished = _seconds(stage.finished_at for stage in pod.stages)
    changed = _seconds(condition.last_transition_time for condition in pod.status.conditions)
    return max(finished or changed, default=pod.metadata.creation_timestamp.timestamp())


def _seconds(times: Iterable[datetime | None]) -> list[float]:
    """A container that could not be started has the time 0."""
    return [seconds for time in times if time and (seconds := time.timestamp()) > 0]
