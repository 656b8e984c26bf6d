"""Turns the rows of `qstat` into jobs. Bad text raises ValueError."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from glideway.client.schedulers.gridengine.parse import (
    UNREAD,
    Complexes,
    JobDetails,
    QstatListing,
    QstatRow,
    is_wanted,
    parse_bound,
    parse_seconds,
    parse_tasks,
)
from glideway.client.schedulers.parsing import apply_throttle
from glideway.client.snapshot import Job, State
from glideway.common.text import counted


def to_jobs(listing: QstatListing, complexes: Complexes, user: str) -> list[Job]:
    """Returns the listing's jobs. The rows of a parallel job, one per queue or slot, become one."""
    queues = tuple(dict.fromkeys(instance.queue for instance in listing.instances))
    by_id = defaultdict(list)
    for row in listing.rows:
        by_id[row.id].append(row)
    return [_to_job(rows, queues, complexes, user) for rows in by_id.values()]


def describe_unread(listing: QstatListing, complexes: Complexes) -> Iterator[str]:
    """Yields a note for each kind of element that could not be read."""
    if unread := {row.id for row in listing.rows if row.state == UNREAD}:
        yield f"{counted(len(unread), 'job')} of qstat could not be read; the state is unknown"
    names = [each.name for each in complexes.sizes]
    amounts = ((row.number, row.requests.get(name, "0")) for row in listing.rows for name in names)
    if odd := {number for number, text in amounts if _is_unreadable(text)}:
        yield f"memory or GPUs of {counted(len(odd), 'job')} could not be read, and count as 0"
    if count := listing.unread_instances:
        yield f"capacity lacks {counted(count, 'queue instance')} that could not be read"


def with_details(jobs: list[Job], details: Mapping[str, JobDetails]) -> Iterator[Job]:
    """Adds submission times, and holds the tasks that exceed their array's `-tc`."""
    active = Counter(job.origin for job in jobs if job.started_at)
    for job in jobs:
        submitted_at, throttle, _ = details.get(job.origin, JobDetails())
        job.submitted_at = job.submitted_at or submitted_at
        if throttle and job.state is State.IDLE:
            room = throttle - active[job.origin]
            active[job.origin] += job.count
            yield from apply_throttle(job, room)
        yield job


def date_eligibility(
    jobs: Iterable[Job], known: Mapping[str, float], now: float
) -> dict[str, float]:
    """Sets each job's `eligible_at`, and returns the times to pass as `known` next time.

    Grid Engine does not record when a hold was released, so we use the time of the last snapshot in
    which the job was held.
    """
    since: dict[State, dict[str, float]] = defaultdict(dict)
    for job in jobs:
        job.eligible_at = max(job.submitted_at, known.get(job.origin, 0))
        since[job.state][job.origin] = now if job.state is State.HELD else job.eligible_at
    return since[State.RUNNING] | since[State.HELD] | since[State.IDLE]


def _to_job(rows: list[QstatRow], queues: tuple[str, ...], complexes: Complexes, user: str) -> Job:
    row = rows[0]
    places = [each.instance.partition("@") for each in rows if each.instance]
    slots = row.parallel_slots or sum(each.slots for each in rows)
    size = complexes.size(row.requests, slots, len({host for _, _, host in places}) or 1)
    in_queues = tuple(dict.fromkeys(queue for queue, _, _ in places))
    return Job(
        id=row.id,
        array_id=row.number if row.tasks else "",
        count=sum(map(len, parse_tasks(row.tasks))) if row.tasks else 1,
        state=_state(row),
        partitions=in_queues or _matching(row.wanted_queues, queues),
        cpus=size.cpus,
        memory_mb=size.memory_mb,
        gpus=size.gpus,
        submitted_at=row.submitted_at,
        started_at=0 if row.waits else row.started_at,
        walltime=parse_seconds(row.requests.get("h_rt") or row.requests.get("s_rt", "")),
        own=row.owner == user,
        user=row.owner,
        label=row.name if row.owner == user else "",
        node=places[0][2] if row.owner == user and places else "",
    )


@functools.lru_cache(maxsize=1024)
def _is_unreadable(amount: str) -> bool:
    return parse_bound(amount) == math.inf and amount.upper() != "INFINITY"


def _state(row: QstatRow) -> State:
    letters = set(row.state)
    if row.waits:
        return State.HELD if letters & set("hE") else State.IDLE
    if letters & set("sST"):
        return State.HELD
    return State.RUNNING if letters & set("rt") else State.UNKNOWN


@functools.lru_cache(maxsize=1024)
def _matching(wanted: tuple[str, ...], queues: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the queues that match a job's `-q` patterns. Without any, all queues match."""
    return tuple(queue for queue in queues if is_wanted(wanted, queue))
