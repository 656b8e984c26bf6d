"""Turns the pool's slot ads into glideins that have joined, free slots, and workers' samples."""

import heapq
import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache

from classad2 import ClassAd, ExprTree

from glideway.common.allocation.tags import prefix_of
from glideway.common.htcondor.expressions import Ad, beyond_shape, clauses, project
from glideway.common.htcondor.values import (
    UNREADABLE,
    as_number,
    expression,
    number,
    text,
    timestamp,
    value,
)
from glideway.common.messages.glideins import FreeSlot, Shape
from glideway.server.sources.pool.jobs import os_name
from glideway.server.sources.pool.messages import GPU_ATTRIBUTES, Sample, SlotGroup

WORKER_ATTRIBUTES = [
    *("Name", "State", "NumDynamicSlots", "LastHeardFrom", "TotalSlotGPUs"),
    *("GlidewayTag", "GlidewayId", "GlidewayProfile"),
]
FREE_SLOT_ATTRIBUTES = [
    *("Name", "Start", "Cpus", "Memory", "Disk", "Gpus", "MyCurrentTime", "LastHeardFrom"),
    *("GlidewayTag", "GlidewayRetireTime", "GlidewayOS"),
]
MAX_GROUPS = 20_000  # of free slots
MAX_SAMPLES = 100  # in one reading
MAX_SAMPLE_SIZE = 50_000  # characters

# What a startd says of its own running, and what sets one GPU apart from its equals.
_STATISTICS = re.compile(
    r"(recent|monitorself|dc|updates|child|totaltime|job(busy|duration)|stats)"
)
_GPU_IDENTITY = re.compile(r'\b(?:Id|DeviceUuid|DevicePciBusId) = "[^"]*"(?:; )?', re.IGNORECASE)


@dataclass(slots=True)
class Worker:
    """A glidein's slot that is not a dynamic one, as the collector lists it."""

    name: str
    tag: str
    id: str  # the same for all slots of one glidein
    profile: str
    has_gpus: bool
    is_claimed: bool
    heard_at: int
    slots: int = 1  # the dynamic slots that it is split into, or else itself

    @classmethod
    def of(cls, slot: ClassAd) -> "Worker":
        return cls(
            name := text(slot, "Name"),
            text(slot, "GlidewayTag"),
            text(slot, "GlidewayId") or name,
            text(slot, "GlidewayProfile"),
            bool(number(slot, "TotalSlotGPUs")),
            bool(number(slot, "NumDynamicSlots")) or text(slot, "State") == "Claimed",
            timestamp(slot, "LastHeardFrom"),
            max(1, int(number(slot, "NumDynamicSlots") or 0)),
        )

    @property
    def group(self) -> str:
        return f"{prefix_of(self.tag)} {self.profile} {self.has_gpus}"


def still_running(workers: Iterable[Worker], ended: Mapping[str, int]) -> list[Worker]:
    """The workers, less those whose glideins have ended.

    Sites know only how many of a tag's glideins still run. Those are the ones last heard from.
    """
    running, ids = [], defaultdict[str, set[str]](set)
    for worker in sorted(workers, key=lambda worker: -worker.heard_at):
        if worker.tag in ended and worker.id not in ids[worker.tag]:
            if len(ids[worker.tag]) >= ended[worker.tag]:
                continue
            ids[worker.tag].add(worker.id)
        running.append(worker)
    return running


def choose_samples(workers: Iterable[Worker], sampled_at: Mapping[str, float]) -> list[Worker]:
    """A random worker from each of the groups that have gone longest without a sample."""
    groups = defaultdict(list)
    for worker in workers:
        groups[worker.group].append(worker)
    due = heapq.nsmallest(MAX_SAMPLES, groups, key=lambda group: sampled_at.get(group, 0))
    return [random.choice(groups[group]) for group in due]


def sample_of(slot: ClassAd) -> Sample:
    """A worker's whole ad, less what says nothing of the next worker of its kind."""
    worker, ad, gpus, size = Worker.of(slot), {}, [], 0
    for name in sorted(map(str.lower, slot)):
        if not _STATISTICS.match(name) and (found := expression(slot, name)):
            if size + len(name) + len(found) > MAX_SAMPLE_SIZE:
                continue
            size += len(name) + len(found)
            if name.startswith("gpus_") and found.startswith("["):
                gpus.append(_GPU_IDENTITY.sub("", found))
            else:
                ad[name] = found
    # Equal GPUs stand once, so that workers which differ only in their number look alike.
    ad |= zip(GPU_ATTRIBUTES, sorted(gpus) if len(set(gpus)) > 1 else gpus[:1], strict=False)
    return Sample(worker.group, worker.tag, worker.id, worker.profile, worker.has_gpus, ad)


def group_free_slots(
    slots: Iterable[ClassAd], workers: Iterable[Worker], asked: set[str], now: float
) -> list[SlotGroup]:
    """Groups unclaimed slots by what matching reads, given the attributes that jobs ask for.

    A glidein's slot counts only if it is among `workers`.
    """
    running = {worker.name for worker in workers}
    groups: dict[tuple[tuple[str, str], ...], Counter[tuple[Shape, bool]]] = defaultdict(Counter)
    for slot in slots:
        is_glidein = bool(text(slot, "GlidewayTag"))
        if is_glidein and text(slot, "Name") not in running:
            continue
        if not _refuses_every_job(slot) and (shape := _free_shape(slot, now)):
            key = tuple(_slot_ad(slot, asked).items())
            if key in groups or len(groups) < MAX_GROUPS:
                groups[key][shape, is_glidein] += 1
            else:  # not matched, so trusted no more than a slot that is not a glidein's
                groups[()][shape, False] += 1
    return [
        SlotGroup(
            dict(key) or None,
            [FreeSlot(shape, count, ours) for (shape, ours), count in sorted(counts.items())],
        )
        for key, counts in groups.items()
    ]


def _refuses_every_job(slot: ClassAd) -> bool:
    """Whether a clause of START is false that reads nothing of the job.

    The whole START cannot tell: `(TARGET.RequestGPUs ?: 0) > 0` is also false without a job.
    """
    if value(slot, "Start") is not False:
        return False
    try:
        return any(
            clause.eval(slot) is False and not any(slot.externalRefs(clause))
            for clause in _parsed_clauses(expression(slot, "Start") or "true")
        )
    except UNREADABLE:  # the matcher decides
        return False


@lru_cache(maxsize=1 << 12)
def _parsed_clauses(start: str) -> list[ExprTree]:
    return list(map(ExprTree, clauses(start)))


def _slot_ad(slot: ClassAd, asked: set[str]) -> Ad:
    def lookup(name: str) -> str | None:
        found = expression(slot, name)
        return beyond_shape(found or "true") if name == "start" else found

    return project(lookup, ["start", *asked.intersection(map(str.lower, slot))])


def _free_shape(slot: ClassAd, now: float) -> Shape | None:
    """What is left of a slot, or None if that could run no job."""
    cpus, memory_mb, left = number(slot, "Cpus"), number(slot, "Memory"), _time_left(slot, now)
    if not cpus or not memory_mb or (left is not None and left <= 0):
        return None
    disk_mb, gpus = _rounded_down(number(slot, "Disk") // 1024), number(slot, "Gpus")
    return Shape(cpus, memory_mb, disk_mb, gpus, left or 0, os_name(slot, "GlidewayOS"))


def _time_left(slot: ClassAd, now: float) -> int | None:
    """Seconds until a glidein stops taking jobs, or None if the slot names no such time."""
    if (retires := as_number(value(slot, "GlidewayRetireTime"))) is None:
        return None
    sent, heard = timestamp(slot, "MyCurrentTime"), timestamp(slot, "LastHeardFrom")
    workers_now = sent + max(0, now - heard) if sent and heard else now  # its clock may be off
    return int(retires - workers_now)


def _rounded_down(amount: int) -> int:
    """An amount cut to its first five binary digits, which keeps the number of shapes small."""
    spare = max(0, amount.bit_length() - 5)
    return amount >> spare << spare
