"""What slots have, what jobs have reserved of it, and what they really use."""

from collections import defaultdict
from collections.abc import Iterable

from classad2 import ClassAd

from glideway.client.monitoring.machine_report import add_up
from glideway.client.schedulers.htcondor import ads
from glideway.client.snapshot import Node, NodeUsage
from glideway.common.messages.fields import MAX_COUNT
from glideway.common.messages.machine_report import Amounts

_SIZE = ("Cpus", "Memory", "Disk")
_WHOLE_SIZE = ("TotalSlotCpus", "TotalSlotMemory", "TotalSlotDisk")
_USE = ("CpusUsage", "ResidentSetSize", "DiskUsage")
_IN_KILOBYTES = ("Disk", "TotalSlotDisk", "ResidentSetSize", "DiskUsage")
SLOT_ATTRIBUTES = [*ads.SLOT_ATTRIBUTES, "Activity", "Disk", "TotalSlotDisk", *_USE]


def parse_slots(slots: Iterable[ClassAd], attribute: str | None) -> list[Node]:
    """Takes dynamic slots too, since only they tell of their jobs."""
    machines = defaultdict(list)
    for slot in slots:
        if not ads.flag(slot, "BackfillSlot"):  # it uses what another slot advertises
            machines[ads.place(slot, attribute)].append(slot)
    nodes = []
    for members in machines.values():
        for node in ads.parse_slots(members, attribute):  # none, if its parent slot has left
            node.usage = _usage(members)
            nodes.append(node)
    return nodes


def _usage(slots: list[ClassAd]) -> NodeUsage:
    claimed = [
        slot
        for slot in slots
        if ads.text(slot, "State") in ("Claimed", "Preempting")
        and not ads.flag(slot, "PartitionableSlot")
    ]
    return NodeUsage(
        claimed=bool(claimed),
        total=add_up(
            _amounts(slot, _WHOLE_SIZE if ads.flag(slot, "PartitionableSlot") else _SIZE)
            for slot in slots
            if not ads.flag(slot, "DynamicSlot")
        ),
        reserved=add_up(_amounts(slot, _SIZE) for slot in claimed),
        used=add_up(_amounts(slot, _USE) for slot in claimed if _has_job(slot)),
    )


def _has_job(slot: ClassAd) -> bool:
    return ads.text(slot, "Activity") != "Idle"


def _amounts(slot: ClassAd, names: tuple[str, str, str]) -> Amounts:
    return Amounts(*(_amount(slot, name) for name in names))


def _amount(slot: ClassAd, name: str) -> float | None:
    found = ads.value(slot, name)
    if type(found) not in (int, float) or not 0 <= found <= MAX_COUNT:
        return None
    return float(found / 1024 if name in _IN_KILOBYTES else found)
