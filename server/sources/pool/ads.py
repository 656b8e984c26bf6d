"""What the pool's ads mean. Users write most of a job's ad, so no value is taken on trust."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from classad2 import ClassAd, ClassAdException, ExprTree, Value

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

_MAX_NUMBER = 10**12
# The worker that a request sees if it refers to the machine. Memory is in MB, and disk in KB.
_SMALL_WORKER = {"Cpus": 1, "Memory": 2048, "Disk": 1024 * 1024, "Gpus": 0}
_SLOT_PREFIXES = ("", "Total", "TotalSlot")


def value(ad: ClassAd, name: str, target: ClassAd | None = None) -> Any:
    try:
        found = ad.get(name, Value.Undefined)
        return found.eval(ad, target) if isinstance(found, ExprTree) else found
    except (ValueError, OverflowError, ClassAdException):  # such as text that is not UTF-8
        return Value.Error


def number(ad: ClassAd, name: str) -> int:
    return _whole(value(ad, name)) or 0


def text(ad: ClassAd, name: str) -> str:
    found = value(ad, name)
    return found if isinstance(found, str) else ""


def job_shape(job: ClassAd) -> Shape | None:
    """None if a request is no amount, for then no worker would run the job."""
    amounts = _requests(job, _SMALL_WORKER)
    if amounts:
        # The worker grows to fit the job, and one request may follow another's part of it.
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
    since = max(number(job, name) for name in TIME_ATTRIBUTES)
    return max(0, now - since) if since else 0


def census(slots: Iterable[ClassAd], now: float) -> PoolState:
    """Takes static and partitionable slots; the latter tell of their dynamic ones."""
    free: Counter[tuple[Shape, bool]] = Counter()
    glideins, claimed = defaultdict(set), set()
    for slot in slots:
        if tag := text(slot, "GlidewayTag"):
            glideins[tag].add(text(slot, "GlidewayId") or text(slot, "Name"))
            if text(slot, "State") == "Claimed" or number(slot, "NumDynamicSlots"):
                claimed.add(tag)
        if _is_open(slot) and (shape := _room(slot, now)):
            free[shape, bool(tag)] += 1
    return PoolState(
        free_slots=[FreeSlot(shape, count, ours) for (shape, ours), count in sorted(free.items())],
        joined={tag: len(ids) for tag, ids in glideins.items()},
        claimed=claimed,
    )


def _requests(job: ClassAd, worker: dict[str, int]) -> dict[str, int] | None:
    machine = {prefix + name: worker[name] for name in worker for prefix in _SLOT_PREFIXES}
    # In matchmaking a name that the job lacks means the machine's; the bindings need help.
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
    except (ValueError, OverflowError, ClassAdException):  # `in` converts the value
        return False


@lru_cache(maxsize=1024)
def _as_ad(*items: tuple[str, int]) -> ClassAd:
    return ClassAd(dict(items))


def _is_open(slot: ClassAd) -> bool:
    return (
        text(slot, "State") in ("Unclaimed", "Backfill")
        and not any(value(slot, name) is True for name in ("Draining", "Offline", "BackfillSlot"))
        and value(slot, "Start") is not False  # undefined where it depends on the job
    )


def _room(slot: ClassAd, now: float) -> Shape | None:
    cpus, memory_mb, left = number(slot, "Cpus"), number(slot, "Memory"), _time_left(slot, now)
    if not cpus or not memory_mb or (left is not None and left <= 0):
        return None
    disk_mb, gpus = number(slot, "Disk") // 1024, number(slot, "Gpus")
    return Shape(cpus, memory_mb, disk_mb, gpus, left or 0, _os(slot, "GlidewayOS"))


def _time_left(slot: ClassAd, now: float) -> int | None:
    if (retires := _whole(value(slot, "GlidewayRetireTime"))) is None:
        return None
    sent, heard = number(slot, "MyCurrentTime"), number(slot, "LastHeardFrom")
    workers_now = sent + max(0, now - heard) if sent and heard else now  # its clock may be off
    return int(retires - workers_now)


def _os(ad: ClassAd, name: str) -> str:
    return printable(text(ad, name).strip().lower())[:MAX_NAME]


def _whole(found: object) -> int | None:
    # Not isinstance: `undefined`, `error` and booleans are all ints to Python.
    if (type(found) is int or type(found) is float) and 0 <= found <= _MAX_NUMBER:
        return math.ceil(found)
    return None
