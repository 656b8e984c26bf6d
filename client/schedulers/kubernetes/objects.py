"""The fields that we read of pods and nodes. Decoding skips all others."""

from datetime import datetime

from msgspec import Struct, field


class Part(Struct, rename="camel", gc=False):
    pass


class Metadata(Part):
    name: str
    uid: str
    creation_timestamp: datetime
    namespace: str = ""
    resource_version: str = ""
    deletion_timestamp: datetime | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class Condition(Part):
    type: str
    status: str
    last_transition_time: datetime | None = None


class Requirements(Part):
    requests: dict[str, str] = {}


class Container(Part):
    resources: Requirements = field(default_factory=Requirements)
    restart_policy: str = ""


class PodSpec(Part):
    containers: list[Container]
    init_containers: list[Container] = []
    resources: Requirements = field(default_factory=Requirements)
    overhead: dict[str, str] = {}
    restart_policy: str = "Always"
    node_name: str = ""
    scheduling_gates: list[object] = []
    active_deadline_seconds: int = 0


class Stage(Part):
    reason: str = ""
    started_at: datetime | None = None
    finished_at: datetime | None = None


class ContainerStatus(Part):
    state: dict[str, Stage] = {}  # under "waiting", "running" or "terminated"


class PodStatus(Part):
    phase: str = ""
    reason: str = ""
    start_time: datetime | None = None
    conditions: list[Condition] = []
    init_container_statuses: list[ContainerStatus] = []
    container_statuses: list[ContainerStatus] = []


class Pod(Part):
    metadata: Metadata
    spec: PodSpec
    status: PodStatus

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def stages(self) -> list[Stage]:
        containers = self.status.init_container_statuses + self.status.container_statuses
        return [stage for container in containers for stage in container.state.values()]


class Taint(Part):
    key: str
    effect: str
    value: str = ""


class MachineSpec(Part):
    unschedulable: bool = False
    taints: list[Taint] = []


class MachineStatus(Part):
    allocatable: dict[str, str] = {}
    conditions: list[Condition] = []


class Machine(Part):
    """Kubernetes calls it a Node."""

    metadata: Metadata
    spec: MachineSpec
    status: MachineStatus
