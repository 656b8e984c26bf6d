"""Turns the pool's job ads into shapes, and into the ads that matching needs."""

import math
from functools import lru_cache

from classad2 import ClassAd, Value

from glideway.common.htcondor.expressions import Ad, beyond_shape, project
from glideway.common.htcondor.values import (
    UNREADABLE,
    as_number,
    expression,
    number,
    text,
    timestamp,
    value,
)
from glideway.common.messages.fields import MAX_NAME
from glideway.common.messages.glideins import Shape
from glideway.common.text import printable

SHAPE_ATTRIBUTES = [
    *("RequestCpus", "RequestMemory", "RequestDisk", "RequestGpus", "MaxRuntime", "RequestOS"),
]
TIME_ATTRIBUTES = ["EnteredCurrentStatus", "DeferralTime"]
MAX_AD_SIZE = 20_000  # characters, of the expressions that matching reads
BAD_REQUESTS = "requests are not valid numbers"
TOO_LONG = f"requirements are longer than {MAX_AD_SIZE} characters"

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
        os=os_name(job, "RequestOS"),
    )


def job_ad(job: ClassAd, shape: Shape, asked: set[str]) -> Ad | None:
    """What matching reads of a job, given the attributes that machines ask for. None if too long.

    The requests stand as the numbers in the shape, or else what they are computed from would set
    apart jobs that match alike.
    """
    amounts = {
        "requestcpus": shape.cpus,
        "requestmemory": shape.memory_mb,
        "requestdisk": shape.disk_mb * 1024,
        "requestgpus": shape.gpus,
    }

    def lookup(name: str) -> str | None:
        if (found := expression(job, name)) is None:
            return None
        if name == "requirements":
            return beyond_shape(found)
        return str(amounts[name]) if name in amounts else found

    present = asked.intersection(map(str.lower, job))
    ad = {"requirements": "undefined"} | project(lookup, ["requirements", *present])
    return ad if sum(map(len, ad.values())) <= MAX_AD_SIZE else None


def idle_time(job: ClassAd, now: float) -> float:
    """Seconds since the job last became able to start, or 0 if its ad does not say."""
    since = max(timestamp(job, name) for name in TIME_ATTRIBUTES)
    return max(0, now - since) if since else 0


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


def os_name(ad: ClassAd, name: str) -> str:
    """An operating system's name as shapes have it."""
    return printable(text(ad, name).strip().lower())[:MAX_NAME]


def _whole(found: object) -> int | None:
    amount = as_number(found)
    return None if amount is None else math.ceil(amount)
