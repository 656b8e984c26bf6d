"""What HTCondor's ads mean. Users write most of a job's ad, so no value is taken on trust."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from classad2 import ClassAd, ClassAdException, ExprTree

from glideway.client.schedulers.htcondor.adapter import DEFAULT_PARTITION, Question
from glideway.client.snapshot import Job, Node, State
from glideway.common.messages.fields import MAX_NAME
from glideway.common.messages.report import Resources

JOB_ATTRIBUTES = [
    *("ClusterId", "TotalSubmitProcs", "Owner", "GlidewayTag", "JobUniverse"),
    *("JobStatus", "HoldReasonCode", "QDate", "EnteredCurrentStatus", "DeferralTime"),
    *("RequestCpus", "RequestMemory", "RequestGpus", "MaxRuntime"),
]
# Not asked of other users' jobs, whose groups they would break up.
OWN_ATTRIBUTES = ["Cmd", "JobCurrentStartDate"]
ENDED_ATTRIBUTES = [
    *("ProcId", "JobFinishedHookDone", "LastJobStatus", "LastVacateTime", "CompletionDate"),
    *("ExitCode", "ExitBySignal", "JobBatchName"),
]
SLOT_ATTRIBUTES = [
    *("Machine", "Name", "PartitionableSlot", "DynamicSlot", "BackfillSlot"),
    *("State", "Start", "Draining", "Offline"),
    *("Cpus", "Memory", "Gpus", "TotalSlotCpus", "TotalSlotMemory", "TotalSlotGpus"),
]

_STATES = {
    1: State.IDLE,
    2: State.RUNNING,
    3: State.ENDED,  # being removed
    4: State.ENDED,  # completed
    5: State.HELD,
    6: State.RUNNING,  # transferring output
    7: State.RUNNING,  # suspended
}
_COMPLETED = 4
_SPOOLING = 16
_SUBMIT_HOST_UNIVERSES = (7, 12)  # scheduler and local
_MAX_AMOUNT = {"Cpus": 10**6, "Memory": 10**9, "Gpus": 10**6}
_MAX_TIME = 10**11
_MAX_WALLTIME = 10**9
_VACANT_STATES = ("Unclaimed", "Backfill", "Owner", "Drained")
_CLOSED_STATES = ("Owner", "Drained")


def value(ad: ClassAd, name: str) -> Any:
    """An attribute, evaluated. None if it is absent, or is text in another encoding than UTF-8."""
    try:
        found = ad[name]
        return found.eval(ad) if isinstance(found, ExprTree) else found
    except (KeyError, ValueError, OverflowError, ClassAdException):
        return None


def number(ad: ClassAd, name: str, default: int = 0, limit: int = _MAX_TIME) -> int:
    found = value(ad, name)
    # Not isinstance: `undefined`, `error` and booleans are all ints to Python.
    return math.ceil(found) if type(found) in (int, float) and 0 <= found <= limit else default


def text(ad: ClassAd, name: str) -> str:
    found = value(ad, name)
    return found if isinstance(found, str) else ""


def flag(ad: ClassAd, name: str) -> bool:
    return value(ad, name) is True


def partition(ad: ClassAd, attribute: str | None) -> str:
    name = _as_text(ad, attribute) if attribute else ""
    return name if 0 < len(name) <= MAX_NAME else DEFAULT_PARTITION


def parse_job(ad: ClassAd, job_id: str, now: float, question: Question) -> Job:
    state = _STATES.get(number(ad, "JobStatus"), State.UNKNOWN)
    submitted_at = number(ad, "QDate", int(now))
    job = Job(
        id=job_id,
        array_id=job_id.partition(".")[0],
        state=state,
        partitions=(partition(ad, question.partition_attribute),),
        submitted_at=submitted_at,
        cpus=0,
        walltime=number(ad, "MaxRuntime", limit=_MAX_WALLTIME),
    )
    if state is State.HELD and number(ad, "HoldReasonCode") == _SPOOLING:
        job.state = State.IDLE
    if job.state is State.IDLE:
        start = number(ad, "DeferralTime")
        if start > now:
            job.state = State.HELD
        else:
            job.eligible_at = min(now, max(start, number(ad, "EnteredCurrentStatus", submitted_at)))
    if state is State.RUNNING:
        job.started_at = number(ad, "JobCurrentStartDate") or number(ad, "EnteredCurrentStatus")
    if number(ad, "JobUniverse") not in _SUBMIT_HOST_UNIVERSES:
        job.cpus, job.memory_mb, job.gpus = _amounts(ad, "Request")
        job.cpus = job.cpus or 1
    if question.account and text(ad, "Owner") == question.account:
        job.own, job.label = True, text(ad, "GlidewayTag") or _program(ad)
    return job


def add_ending(job: Job, ad: ClassAd, tool_attribute: str | None) -> None:
    """From an ended job's own ad. One that was removed while it waited finished no run."""
    before = number(ad, "LastJobStatus")
    completed = _COMPLETED in (number(ad, "JobStatus"), before)  # perhaps kept, then removed
    job.state, job.started_at = State.ENDED, 0
    job.ended_at = number(ad, "CompletionDate") or number(ad, "EnteredCurrentStatus")
    if completed or _STATES.get(before) is State.RUNNING:
        job.started_at = number(ad, "JobCurrentStartDate")
        job.eligible_at = _waited_since(ad, job)
    exited = completed and not flag(ad, "ExitBySignal")
    job.succeeded = exited and number(ad, "ExitCode", default=1) == 0
    if tool_attribute and tool_attribute.lower() == "name":
        job.tool_text = text(ad, "JobBatchName") or _program(ad)
    elif tool_attribute:
        job.tool_text = _as_text(ad, tool_attribute)


def _waited_since(ad: ClassAd, job: Job) -> float:
    """For a job that started. HTCondor keeps no time of a release."""
    deferred_to = min(number(ad, "DeferralTime"), job.started_at)
    evicted_at = number(ad, "LastVacateTime")  # a removal sets it too
    return max(job.submitted_at, deferred_to, evicted_at if evicted_at < job.started_at else 0)


def _program(ad: ClassAd) -> str:
    return text(ad, "Cmd").rpartition("/")[2]


def _as_text(ad: ClassAd, name: str) -> str:
    found = value(ad, name)
    return str(found) if type(found) in (str, int, bool) else ""


def parse_slots(ads: Iterable[ClassAd], partition_attribute: str | None) -> list[Node]:
    """One node a machine; one for each partition, where a machine's slots differ in that."""
    machines = defaultdict(list)
    for ad in ads:
        # Dynamic and backfill slots use resources that another slot already advertises.
        if not flag(ad, "DynamicSlot") and not flag(ad, "BackfillSlot"):
            machines[place(ad, partition_attribute)].append(ad)
    return [_node(machine, group, slots) for (machine, group), slots in machines.items()]


def place(slot: ClassAd, attribute: str | None) -> tuple[str, str]:
    """A slot's machine and partition."""
    return (text(slot, "Machine") or text(slot, "Name")).lower(), partition(slot, attribute)


def _node(machine: str, group: str, slots: list[ClassAd]) -> Node:
    open_slots = list(filter(_is_open, slots))
    vacant = [slot for slot in open_slots or slots if text(slot, "State") in _VACANT_STATES]
    return Node(
        name=machine if group == DEFAULT_PARTITION else f"{machine}/{group}",
        partitions=(group,),
        total=_sum(map(_slot_size, slots)),
        unused=_sum(map(_amounts, vacant)),
        usable=bool(open_slots),
    )


def _is_open(slot: ClassAd) -> bool:
    return not (
        text(slot, "State") in _CLOSED_STATES
        or flag(slot, "Draining")
        or flag(slot, "Offline")
        or slot.get("Start") is False  # unevaluated: an expression depends on the job
    )


def _slot_size(slot: ClassAd) -> list[int]:
    """The plain amounts of a partitionable slot are only what is left of it."""
    return _amounts(slot, "TotalSlot" if flag(slot, "PartitionableSlot") else "")


def _amounts(ad: ClassAd, prefix: str = "") -> list[int]:
    return [number(ad, prefix + name, limit=limit) for name, limit in _MAX_AMOUNT.items()]


def _sum(amounts: Iterable[list[int]]) -> Resources:
    return Resources(*map(sum, zip(*amounts, strict=True)))
