"""What a node has left, and whether it would take a glidein."""

from glideway.client.schedulers.kubernetes.objects import Machine, Taint
from glideway.client.schedulers.kubernetes.quantities import Amounts, amounts, rounded_down
from glideway.client.schedulers.kubernetes.settings import KubernetesSettings, Toleration
from glideway.client.snapshot import Node


def to_node(
    machine: Machine, taken: Amounts, namespaces: tuple[str, ...], settings: KubernetesSettings
) -> Node:
    allocatable = amounts(machine.status.allocatable)
    left = allocatable - taken
    return Node(
        name=machine.metadata.name,
        partitions=namespaces,
        total=rounded_down(allocatable, settings.gpu_resource),
        unused=rounded_down(left, settings.gpu_resource),
        usable=left["pods"] > 0 and _welcomes(machine, settings),
    )


def _welcomes(machine: Machine, settings: KubernetesSettings) -> bool:
    return (
        any((each.type, each.status) == ("Ready", "True") for each in machine.status.conditions)
        and not machine.spec.unschedulable
        and settings.node_selector.items() <= machine.metadata.labels.items()
        and all(_is_tolerated(taint, settings.tolerations) for taint in machine.spec.taints)
    )


def _is_tolerated(taint: Taint, tolerations: list[Toleration]) -> bool:
    return taint.effect == "PreferNoSchedule" or any(
        key == taint.key and value in (None, taint.value) and effect in (None, taint.effect)
        for key, value, effect in tolerations
    )
