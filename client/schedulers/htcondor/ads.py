"""Turns HTCondor's job ads into jobs, and its slot ads into nodes."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable

from classad2 import ClassAd, Value

from glideway.client.monitoring.machine_report import add_up
from glideway.client.schedulers.htcondor import routing
from glideway.client.schedulers.htcondor.gateways import ads as gateway_ads
from glideway.client.schedulers.htcondor.gateways import arc_ads
from glideway.client.schedulers.htcondor.messages import DEFAULT_PARTITION, ReadRequest
from glideway.client.schedulers.htcondor.policy import Identity, refuses
from glideway.client.snapshot import EndCause, Job, Limit, Limits, Node, NodeUsage, State
from glideway.common.htcondor.values import as_number, flag, number, text, timestamp, value
from glideway.common.messages.fields import MAX_COUNT, MAX_NAME
from glideway.common.messages.machine_report import Amounts
from glideway.common.messages.report import Resources

JOB_ATTRIBUTES = [
    *("ClusterId", "TotalSubmitProcs", "Owner", "GlidewayTag", "JobUniverse"),
    *("JobStatus", "HoldReasonCode", "QDate", "EnteredCurrentStatus", "DeferralTime"),
    *("RequestCpus", "RequestMemory", "RequestGpus", "MaxRuntime"),
    *("CpusProvisioned", "MemoryProvisioned", "GpusProvisioned", "RemotePool"),
    *("MaxHosts", "WantParallelScheduling", "JobCoolDownExpiration", "Managed"),
    *routing.ATTRIBUTES,
]
# Read only of our own jobs. They differ from job to job, so they would split others' groups.
OWN_ATTRIBUTES = ["Cmd", "JobCurrentStartDate"]
GLIDEIN_ATTRIBUTES = ["RemoteHost", "LastJobStatus", *gateway_ads.ATTRIBUTES]
ENDED_ATTRIBUTES = [
    *("ProcId", "JobFinishedHookDone", "LastJobStatus", "LastVacateTime", "CompletionDate"),
    *("ExitCode", "ExitBySignal", "JobBatchName"),
    *("RemoteHost", "LastRemoteHost", "RemoteWallClockTime", "RemoveReason", "LastHoldReasonCode"),
    *gateway_ads.ATTRIBUTES,
]
SLOT_ATTRIBUTES = [
    *("Machine", "Name", "PartitionableSlot", "DynamicSlot", "BackfillSlot"),
    *("State", "Start", "Draining", "Offline", "SlotBrokenReason"),
    *("Cpus", "Memory", "Gpus", "TotalSlotCpus", "TotalSlotMemory", "TotalSlotGpus"),
]
# Attributes of a slot, in the order of the fields of Amounts.
_SIZE = ("Cpus", "Memory", "Disk")
_WHOLE_SIZE = ("TotalSlotCpus", "TotalSlotMemory", "TotalSlotDisk")
_USE = ("CpusUsage", "ResidentSetSize", "DiskUsage")
SLOT_USAGE_ATTRIBUTES = [*SLOT_ATTRIBUTES, "Activity", "Disk", "TotalSlotDisk", *_USE]

_STATES = {
    1: State.IDLE,
    2: State.RUNNING,
    3: State.ENDED,  # being removed
    4: State.ENDED,  # completed
    5: State.HELD,
    6: State.RUNNING,  # transferring output
    7: State.RUNNING,  # suspended
}
_IDLE, _REMOVED, _COMPLETED, _HELD = 1, 3, 4, 5
_HOLD_CAUSES: dict[int, EndCause] = {34: "out_of_memory", 46: "timed_out", 47: "timed_out"}
_OUR_WALLTIME = re.compile(r"JobCurrentStartDate > (\d+)")  # in a glidein's `periodic_remove`
_SPOOLING = 16
_SUBMIT_HOST_UNIVERSES = (7, 12)  # scheduler and local
_PARALLEL_UNIVERSES = (8, 11)  # MPI and parallel
_GRID_UNIVERSE = 9
_MAX_HOSTS = 10**6
_MAX_AMOUNT = {"Cpus": 10**6, "Memory": 10**9, "Gpus": 10**6}
_MAX_WALLTIME = 10**9
_VACANT_STATES = ("Unclaimed", "Backfill", "Owner", "Drained")
_CLOSED_STATES = ("Owner", "Drained")
_IN_KILOBYTES = ("Disk", "TotalSlotDisk", "ResidentSetSize", "DiskUsage")


def _partition(ad: ClassAd, attribute: str | None) -> str:
    name = _as_text(ad, attribute) if attribute else ""
    return name if 0 < len(name) <= MAX_NAME else DEFAULT_PARTITION


def parse_job(ad: ClassAd, job_id: str, now: float, request: ReadRequest) -> Job:
    """The job that an ad describes. `now` is the time on the schedd's clock."""
    state = _STATES.get(status := number(ad, "JobStatus"), State.UNKNOWN)
    submitted_at = timestamp(ad, "QDate", int(now))
    job = Job(
        id=job_id,
        array_id=job_id.partition(".")[0],
        state=state,
        partitions=(_partition(ad, request.partition_attribute),),
        submitted_at=submitted_at,
        cpus=0,
        user=text(ad, "Owner"),
        walltime=number(ad, "MaxRuntime", limit=_MAX_WALLTIME),
    )
    if state is State.HELD and number(ad, "HoldReasonCode") == _SPOOLING:
        job.state = State.IDLE
    if job.state is State.IDLE:
        start = max(timestamp(ad, "DeferralTime"), timestamp(ad, "JobCoolDownExpiration"))
        if start > now or _awaits_router(ad):
            job.state = State.HELD
        else:
            idle_since = timestamp(ad, "EnteredCurrentStatus", submitted_at)
            job.eligible_at = min(now, max(start, idle_since))
    if request.account and job.user == request.account:
        job.own, job.label = True, text(ad, "GlidewayTag") or _program(ad)
    glidein = job.own and is_glidein(ad)
    if is_shutting_down(ad):
        state = job.state = State.RUNNING
    if state is State.RUNNING:
        job.node = _host(ad, "RemoteHost") if glidein else ""
        started_at = timestamp(ad, "JobCurrentStartDate")
        job.started_at = started_at or timestamp(ad, "EnteredCurrentStatus")
    universe = number(ad, "JobUniverse")
    if glidein and universe == _GRID_UNIVERSE:
        gateway_ads.add_passage(job, ad, status, now)
        state = job.state
    # With `collector` set, the pool that we report may be the one to which the job has flocked.
    flocked = state is State.RUNNING and text(ad, "RemotePool") and not request.collector
    elsewhere = universe == _GRID_UNIVERSE or flocked
    # Our own jobs keep their size wherever they run, since it counts against the caps.
    if universe not in _SUBMIT_HOST_UNIVERSES and (job.own or not elsewhere):
        is_parallel = universe in _PARALLEL_UNIVERSES or flag(ad, "WantParallelScheduling")
        slots = (is_parallel and number(ad, "MaxHosts", limit=_MAX_HOSTS)) or 1
        has_slot = state is State.RUNNING or (glidein and state is State.ENDED)
        cpus, memory_mb, gpus = _of_one_slot(ad, has_slot)
        job.cpus, job.memory_mb, job.gpus = slots * (cpus or 1), slots * memory_mb, slots * gpus
    return job


def is_glidein(ad: ClassAd) -> bool:
    return isinstance(value(ad, "GlidewayTag"), str)


def is_shutting_down(ad: ClassAd) -> bool:
    """Whether a job in the queue is a glidein that was removed, and still holds its slot."""
    return number(ad, "JobStatus") == _REMOVED and is_glidein(ad) and bool(text(ad, "RemoteHost"))


def has_yet_to_end(ad: ClassAd) -> bool:
    """Whether a removed or completed job in the queue is a glidein that may still be running."""
    removed = number(ad, "JobStatus") == _REMOVED
    return is_shutting_down(ad) or (removed and is_glidein(ad) and gateway_ads.is_leaving(ad))


def _host(ad: ClassAd, attribute: str) -> str:
    """The machine in the name of a slot, such as "slot1_2@n7"."""
    return text(ad, attribute).rpartition("@")[2]


def _awaits_router(ad: ClassAd) -> bool:
    """Whether the job router has taken the job, and has not yet named its copy."""
    taken = text(ad, "Managed") == "External" and number(ad, "JobUniverse") != _GRID_UNIVERSE
    return taken and not text(ad, "RoutedToJobId")


def _of_one_slot(ad: ClassAd, has_slot: bool) -> list[int]:
    """What a job asks for or, once it runs, the size of its slot, which may be larger."""
    given = [number(ad, f"{name}Provisioned") if has_slot else 0 for name in _MAX_AMOUNT]
    return [
        amount or number(ad, f"Request{name}")
        for name, amount in zip(_MAX_AMOUNT, given, strict=True)
    ]


def has_bad_request(ad: ClassAd) -> bool:
    """Whether a request is no valid amount. An undefined one may just depend on the machine."""
    requests = (value(ad, f"Request{name}") for name in _MAX_AMOUNT)
    return any(each is not Value.Undefined and as_number(each) is None for each in requests)


def add_ending(job: Job, ad: ClassAd, tool_attribute: str | None) -> None:
    """Fills in how and when a job ended. One that was removed while it waited gets no start."""
    before = number(ad, "LastJobStatus")
    completed = _COMPLETED in (number(ad, "JobStatus"), before)  # it may be removed afterwards
    job.state, job.started_at = State.ENDED, 0
    job.ended_at = timestamp(ad, "CompletionDate") or timestamp(ad, "EnteredCurrentStatus")
    if completed or _STATES.get(before) is State.RUNNING:
        job.started_at = timestamp(ad, "JobCurrentStartDate")
        job.eligible_at = _waited_since(ad, job)
    exited = completed and not flag(ad, "ExitBySignal")
    job.succeeded = exited and number(ad, "ExitCode", default=1) == 0
    if job.own and is_glidein(ad):
        if job.passage:
            gateway_ads.add_ending(job, ad, completed=completed)
        else:
            _add_run(job, ad)
        job.end_cause = "" if completed else arc_ads.end_cause(ad) or _end_cause(job, ad)
    if tool_attribute and tool_attribute.lower() == "name":
        job.tool_text = text(ad, "JobBatchName") or _program(ad)
    elif tool_attribute:
        job.tool_text = _as_text(ad, tool_attribute)


def _add_run(glidein: Job, ad: ClassAd) -> None:
    """Sets the time for which it held a slot, as HTCondor accounts it.

    That ends after a removal, and it ends before one if the glidein was evicted or held.
    """
    started_at, seconds = timestamp(ad, "JobCurrentStartDate"), number(ad, "RemoteWallClockTime")
    if started_at and seconds:
        glidein.started_at, glidein.ended_at = started_at, started_at + seconds
    if glidein.started_at:
        glidein.node = _host(ad, "LastRemoteHost") or _host(ad, "RemoteHost")


def _end_cause(glidein: Job, ad: ClassAd) -> EndCause:
    """Why a glidein was removed. Its own `periodic_remove` does that once it has lost its slot."""
    before, reason = number(ad, "LastJobStatus"), text(ad, "RemoveReason")
    if timestamp(ad, "JobCurrentStartDate") and glidein.started_at and before == _IDLE:
        return "preempted"
    if glidein.started_at and before == _HELD:
        return _HOLD_CAUSES.get(number(ad, "LastHoldReasonCode"), "cancelled")
    walltime = _OUR_WALLTIME.search(reason)
    if walltime and glidein.started_at and glidein.ended_at - glidein.started_at > int(walltime[1]):
        return "timed_out"
    return "cancelled"


def _waited_since(ad: ClassAd, job: Job) -> float:
    """When a started job began to wait. Includes holds, as HTCondor keeps no time of release."""
    deferred_to = min(timestamp(ad, "DeferralTime"), job.started_at)
    evicted_at = timestamp(ad, "LastVacateTime")  # a removal sets it too
    return max(job.submitted_at, deferred_to, evicted_at if evicted_at < job.started_at else 0)


def _program(ad: ClassAd) -> str:
    return text(ad, "Cmd").rpartition("/")[2]


def _as_text(ad: ClassAd, name: str) -> str:
    found = value(ad, name)
    return str(found) if type(found) in (str, int, bool) else ""


def parse_slots(
    ads: Iterable[ClassAd], partition_attribute: str | None, us: Identity = ()
) -> list[Node]:
    """One node for each machine, or one for each partition that the machine's slots are in."""
    machines = defaultdict(list)
    for ad in filter(_is_primary, ads):
        machines[_place(ad, partition_attribute)].append(ad)
    return [_node(machine, group, slots, us) for (machine, group), slots in machines.items()]


def slot_limits(ads: Iterable[ClassAd], nodes: list[Node]) -> Limits:
    """What follows from machines that are cut into several slots, or into static ones.

    A job gets one slot at most, and all of a static one.
    """
    if not (slots := list(filter(_is_primary, ads))):
        return Limits()
    cpus, memory_mb, gpus = zip(*map(_slot_size, slots), strict=True)

    def largest(amounts: tuple[int, ...], resource: str) -> Limit | None:
        limit = Limit(max(amounts), "the pool's largest slot")
        return limit if any(getattr(n.total, resource) > limit.amount for n in nodes) else None

    all_static = not any(flag(slot, "PartitionableSlot") for slot in slots)
    return Limits(
        max_cpus=largest(cpus, "cpus"),
        max_memory_mb=largest(memory_mb, "memory_mb"),
        max_gpus=largest(gpus, "gpus"),
        cpu_step=(all_static and math.gcd(*cpus)) or 1,
    )


def _is_primary(slot: ClassAd) -> bool:
    """False for dynamic and backfill slots, whose resources another slot already advertises."""
    return not flag(slot, "DynamicSlot") and not flag(slot, "BackfillSlot")


def _place(slot: ClassAd, attribute: str | None) -> tuple[str, str]:
    """A slot's machine and partition."""
    return (text(slot, "Machine") or text(slot, "Name")).lower(), _partition(slot, attribute)


def _node(machine: str, group: str, slots: list[ClassAd], us: Identity) -> Node:
    open_slots = [slot for slot in slots if _is_open(slot, us)]
    vacant = [slot for slot in open_slots or slots if text(slot, "State") in _VACANT_STATES]
    return Node(
        name=machine if group == DEFAULT_PARTITION else f"{machine}/{group}",
        partitions=(group,),
        total=_sum(map(_slot_size, slots)),
        unused=_sum(map(_amounts, vacant)),
        usable=bool(open_slots),
    )


def _is_open(slot: ClassAd, us: Identity) -> bool:
    return not (
        text(slot, "State") in _CLOSED_STATES
        or flag(slot, "Draining")
        or flag(slot, "Offline")
        or text(slot, "SlotBrokenReason")
        or refuses(slot, us)
    )


def _slot_size(slot: ClassAd) -> list[int]:
    """A slot's whole size. In a partitionable slot, `Cpus` and the like are only what is left."""
    return _amounts(slot, "TotalSlot" if flag(slot, "PartitionableSlot") else "")


def _amounts(ad: ClassAd, prefix: str = "") -> list[int]:
    return [number(ad, prefix + name, limit=limit) for name, limit in _MAX_AMOUNT.items()]


def _sum(amounts: Iterable[list[int]]) -> Resources:
    return Resources(*map(sum, zip(*amounts, strict=True)))


def parse_slots_with_usage(
    slots: Iterable[ClassAd], attribute: str | None, us: Identity = ()
) -> list[Node]:
    """The nodes, with what jobs reserve and use. Needs the dynamic slots, which tell that."""
    machines = defaultdict(list)
    for slot in slots:
        if not flag(slot, "BackfillSlot"):  # it uses what another slot advertises
            machines[_place(slot, attribute)].append(slot)
    nodes = []
    for members in machines.values():
        for node in parse_slots(members, attribute, us):  # none, if its parent slot has left
            node.usage = _usage(members)
            nodes.append(node)
    return nodes


def _usage(slots: list[ClassAd]) -> NodeUsage:
    claimed = [
        slot
        for slot in slots
        if text(slot, "State") in ("Claimed", "Preempting") and not flag(slot, "PartitionableSlot")
    ]
    return NodeUsage(
        claimed=bool(claimed),
        total=add_up(
            _usage_amounts(slot, _WHOLE_SIZE if flag(slot, "PartitionableSlot") else _SIZE)
            for slot in slots
            if not flag(slot, "DynamicSlot")
        ),
        reserved=add_up(_usage_amounts(slot, _SIZE) for slot in claimed),
        used=add_up(_usage_amounts(slot, _USE) for slot in claimed if _has_job(slot)),
    )


def _has_job(slot: ClassAd) -> bool:
    return text(slot, "Activity") != "Idle"


def _usage_amounts(slot: ClassAd, names: tuple[str, str, str]) -> Amounts:
    return Amounts(*(_usage_amount(slot, name) for name in names))


def _usage_amount(slot: ClassAd, name: str) -> float | None:
    if (found := as_number(value(slot, name), MAX_COUNT)) is None:
        return None
    return float(found / 1024 if name in _IN_KILOBYTES else found)
