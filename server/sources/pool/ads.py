"""Turns the pool's job ads into shapes, and its slot ads into free slots and glideins."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import lru_cache

from classad2 import ClassAd, Value

from glideway.common.htcondor.values import (
    UNREADABLE,
    as_number,
    flag,
    number,
    text,
    timestamp,
    value,
)
from glideway.common.messages.fields import MAX_NAME
from glideway.common.messages.glideins import FreeSlot, Shape
from glideway.common.text import printable
from glideway.server.sources.pool.messages import PoolState

SHAPE_ATTRIBUTES = [
    *("RequestCpus", "RequestMemory", "RequestDisk", "RequestGpus", "MaxRuntime", "RequestOS"),
]
TIME_ATTRIBUTES = ["EnteredCurrentStatus", "DeferralTime"]
SLOT_ATTRIBUTES = [
    *("Name", "State", "Start", "Draining", "Offline", "BackfillSlot", "NumDynamicSlots"),
    *("Cpus", "Memory", "Disk", "Gpus", "MyCurrentTime", "LastHeardFrom"),
    *("GlidewayTag", "GlidewayId", "GlidewayRetireTime", "GlidewayOS"),
]

# The worker that a request sees if it refers to the machine. Memory is in MB, and disk in KB.
_SMALL_WORKER = {"Cpus": 1, "Memory": 2048, "Disk": 1024 * 1024, "Gpus": 0}
_SLOT_PREFIXES = ("", "Total", "TotalSlot")


def job_shape(job: ClassAd) -> Shape | None:
    """What a job asks for. None if a request is not a valid number: no worker would run it."""
    amounts = _requests(job, _SMALL_WORKER)
    if amounts:
        # Evaluate again on a worker that fits the job: memory may be given per CPU of the worker.
        grown = {name: max(least, amounts[name]) for name, least in _SMALL_WORKER.items()}
        amounts = amounts if grown == _SMALL_WORKER else _requests(job, grown)
    if not amounts:
        return None
    return Shape(
        cpus=amounts["Cpus"] or 1,
        memory_mb=amounts["Memory"],
        disk_mb=math.ceil(amounts["Disk"] / 1024),
        gpus=amounts["Gpus"],
        walltime=number(job, "MaxRuntime"),
        os=_os(job, "RequestOS"),
    )


def idle_time(job: ClassAd, now: float) -> float:
    """Seconds since the job last became able to start, or 0 if its ad does not say."""
    since = max(timestamp(job, name) for name in TIME_ATTRIBUTES)
    return max(0, now - since) if since else 0


def parse_pool_state(slots: Iterable[ClassAd], now: float) -> PoolState:
    """Counts free slots and glideins. Needs no dynamic slots, since their parents count them."""
    free: Counter[tuple[Shape, bool]] = Counter()
    glideins, claimed = defaultdict(set), set()
    for slot in slots:
        if tag := text(slot, "GlidewayTag"):
            glideins[tag].add(text(slot, "GlidewayId") or text(slot, "Name"))
            if text(slot, "State") == "Claimed" or number(slot, "NumDynamicSlots"):
                claimed.add(tag)
        if _is_open(slot) and (shape := _free_shape(slot, now)):
            free[shape, bool(tag)] += 1
    return PoolState(
        free_slots=[FreeSlot(shape, count, ours) for (shape, ours), count in sorted(free.items())],
        joined={tag: len(ids) for tag, ids in glideins.items()},
        claimed=claimed,
    )


def _requests(job: ClassAd, worker: dict[str, int]) -> dict[str, int] | None:
    """A job's requests as evaluated against `worker`, or None if one is not a valid number."""
    machine = {prefix + name: worker[name] for name in worker for prefix in _SLOT_PREFIXES}
    # Matchmaking looks in the machine for a name that the job lacks. The bindings do not, so
    # those names are put in the job while it is evaluated.
    lacking = [name for name in machine if _lacks(job, name)]
    job.update({name: machine[name] for name in lacking})
    found = {name: value(job, f"Request{name}", _as_ad(*machine.items())) for name in worker}
    for name in lacking:
        del job[name]
    amounts = {name: 0 if each is Value.Undefined else _whole(each) for name, each in found.items()}
    known = {name: amount for name, amount in amounts.items() if amount is not None}
    return known if len(known) == len(worker) else None


def _lacks(ad: ClassAd, name: str) -> bool:
    try:
        return name not in ad
    except UNREADABLE:  # `in` converts the value
        return False


@lru_cache(maxsize=1024)
def _as_ad(*items: tuple[str, int]) -> ClassAd:
    return ClassAd(dict(items))


def _is_open(slot: ClassAd) -> bool:
    return (
        text(slot, "State") in ("Unclaimed", "Backfill")
        and not any(flag(slot, name) for name in ("Draining", "Offline", "BackfillSlot"))
        and value(slot, "Start") is not False  # undefined where it depends on the job
    )


def _free_shape(slot: ClassAd, now: float) -> Shape | None:
    """What is left of a slot, or None if that could run no job."""
    cpus, memory_mb, left = number(slot, "Cpus"), number(slot, "Memory"), _time_left(slot, now)
    if not cpus or not memory_mb or (left is not None and left <= 0):
        return None
    disk_mb, gpus = number(slot, "Disk") // 1024, number(slot, "Gpus")
    return Shape(cpus, memory_mb, disk_mb, gpus, left or 0, _os(slot, "GlidewayOS"))


def _time_left(slot: ClassAd, now: float) -> int | None:
    """Seconds until a glidein stops taking jobs, or None if the slot names no such time."""
    if (retires := _whole(value(slot, "GlidewayRetireTime"))) is None:
        return None
    sent, heard = timestamp(slot, "MyCurrentTime"), timestamp(slot, "LastHeardFrom")
    workers_now = sent + max(0, now - heard) if sent and heard else now  # its clock may be off
    return int(retires - workers_now)


def _os(ad: ClassAd, name: str) -> str:
    return printable(text(ad, name).strip().lower())[:MAX_NAME]


def _whole(found: object) -> int | None:
    amount = as_number(found)
    return None if amount is None else math.ceil(amount)
