from hypothesis import given
from hypothesis import strategies as st
from msgspec import convert, to_builtins

from glideway.client.monitoring.machine_report import measure
from glideway.client.snapshot import Snapshot
from glideway.common.messages.machine_report import Amounts, GroupUsage
from tests.client.schedulers.test_htcondor import NOW, ODD_VALUES, classad2, slot
from tests.support import shared_data

GB = 1024 * 1024  # in kB


def groups(*slots):
    from glideway.client.schedulers.htcondor.ads import parse_slots_with_usage  # only on Linux

    nodes = parse_slots_with_usage(slots, "clientgroup")
    return measure(Snapshot(time=NOW, jobs=[], nodes=nodes))


def parent(machine="a", **attributes):
    size = {"TotalSlotCpus": 8, "TotalSlotMemory": 8192, "TotalSlotDisk": 100 * GB}
    return slot(machine=machine, PartitionableSlot="true", **size | attributes)


def child(machine="a", **attributes):
    size = {"Cpus": 2, "Memory": 1024, "Disk": 10 * GB}
    return slot("Claimed", machine, DynamicSlot="true", **size | attributes)


def test_available_reserved_and_used():
    use = {"CpusUsage": 0.25, "ResidentSetSize": GB // 2, "DiskUsage": GB}
    static = slot("Claimed", "b", Cpus=1, Memory=100, Disk=GB, **use)
    ignored = parent(BackfillSlot="true"), child(BackfillSlot="true", **use), child("gone", **use)
    found = groups(
        *(parent(), child(**use), child(), child(Activity='"Idle"', **use), static, *ignored),
        *(parent("c"), parent("d", state="Drained"), parent("e", ClientGroup='"njs"')),
    )
    group = found["default"]
    assert (group.claimed, group.unclaimed, group.closed) == (2, 1, 1)
    assert group.available == Amounts(17, 16484, 201 * 1024)
    assert group.reserved == Amounts(7, 3172, 31 * 1024)
    assert group.used == Amounts(0.5, 1024, 2048)
    assert found["njs"].reserved == found["njs"].used == Amounts(0, 0, 0)


def test_use_is_unknown_until_a_job_is_measured():
    assert groups(parent(), child(), parent("b"))["default"].used == Amounts()


def test_the_captured_partitionable_machine():
    text = shared_data("captures/htcondor/condor_status-long-partitionable.txt").read_text()
    (group,) = groups(*classad2.parseAds(text)).values()
    assert (group.claimed, group.available.cpus, group.available.memory_mb) == (1, 8, 15940)
    assert (group.reserved.cpus, group.reserved.memory_mb) == (4, 512)
    assert 0 < group.reserved.disk_mb < group.available.disk_mb


@given(st.dictionaries(st.sampled_from(["Disk", "CpusUsage", "DiskUsage", "Memory"]), ODD_VALUES))
def test_no_value_of_a_slot_makes_the_report_invalid(attributes):
    (group,) = groups(parent(), child(**attributes), child(**attributes)).values()
    assert convert(to_builtins(group), GroupUsage).reserved.cpus == 4
