"""Finds the jobs that started or finished since the previous reading, so each is reported once."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import TypeVar

from msgspec.structs import replace

from glideway.client.monitoring.metrics import reported_name
from glideway.client.snapshot import Job, Snapshot, State
from glideway.common.allocation.tags import tag_prefix
from glideway.common.messages.account import AccountStart, Arrival
from glideway.common.messages.fields import MAX_COUNT, MAX_TOOL
from glideway.common.messages.job_events import MAX_FINISHED, MAX_STARTS, Finished, Start

T = TypeVar("T", Start, Finished, Arrival, AccountStart)
OVERLAP = 120  # seconds by which readings overlap, since a reading is not one instant


def fresh_events(
    snapshot: Snapshot, since: float, told: set[str]
) -> tuple[list[Job], list[Job], set[str]]:
    """Returns the jobs that started, the jobs that finished, and the next reading's `told`.

    `told` holds the keys of the recent events that have been reported already.
    """
    started: list[Job] = []
    finished: list[Job] = []
    still_recent = set()
    for job in snapshot.jobs:
        for kind, at, found in (("s", job.started_at, started), ("e", job.ended_at, finished)):
            if job.started_at and at > since - OVERLAP:
                key = f"{kind}{job.id}@{job.started_at:.0f}"
                if key not in told:
                    found.append(job)
                if at > snapshot.time - OVERLAP:
                    still_recent.add(key)
    if any(job.state is State.RUNNING and not job.started_at for job in snapshot.jobs):
        started = finished  # this scheduler gives a job's start time only once it has ended
    return started, finished, still_recent


def to_starts(jobs: Iterable[Job], now: float) -> list[Start]:
    """Returns the report's entries for jobs that started. Identical jobs share one."""
    alike: Counter[Start] = Counter()
    for job in jobs:
        alike[start_of(job, now)] += job.count
    return sample([replace(start, count=count) for start, count in alike.items()], MAX_STARTS)


def start_of(job: Job, now: float) -> Start:
    """Returns the entry for one task of a job that started."""
    ago = max(0, round(now - job.started_at))
    # One absurd request must not make the whole report invalid.
    cpus, gpus, walltime = (min(n, MAX_COUNT) for n in (job.cpus, job.gpus, job.walltime))
    return Start(_partition(job), cpus, gpus, walltime, _wait(job), ago)


def to_finished(jobs: Iterable[Job], pattern: re.Pattern[str] | None) -> list[Finished]:
    """Returns the report's entries for jobs that ended. Glideins run no tool, and are skipped."""
    finished = [
        Finished(
            tool=_tool(job.tool_text, pattern),
            partition=_partition(job),
            wait=_wait(job),
            run=max(0, round(job.ended_at - job.started_at, 1)),
            succeeded=job.succeeded,
            count=job.count,
        )
        for job in jobs
        if not job.label.startswith(tag_prefix(None))
    ]
    return sample(finished, MAX_FINISHED)


def _tool(text: str, pattern: re.Pattern[str] | None) -> str:
    text = text[: 2 * MAX_TOOL]
    if pattern:
        match = pattern.search(text)
        text = (match[1] or "") if match else ""
    return text[:MAX_TOOL]


def _wait(job: Job) -> float:
    since = job.eligible_at if 0 < job.eligible_at <= job.started_at else job.submitted_at
    return max(0, round(job.started_at - (since or job.started_at), 1))


def _partition(job: Job) -> str:
    return reported_name(job.partitions[0]) if job.partitions else ""


def sample(events: Sequence[T], limit: int) -> list[T]:
    """Returns at most `limit` events. One that is kept also counts for its dropped neighbours."""
    if len(events) <= limit:
        return list(events)
    bounds = pairwise(index * len(events) // limit for index in range(limit + 1))
    return [replace(events[a], count=sum(each.count for each in events[a:b])) for a, b in bounds]
