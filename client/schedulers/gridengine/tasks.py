"""Finds our glideins task by task, to hold or delete them."""

from collections.abc import Iterable, Mapping
from itertools import chain, islice
from typing import NamedTuple

from glideway.client.schedulers.gridengine.format import parse_tasks
from glideway.client.schedulers.gridengine.listing import Row
from glideway.client.snapshot import Job


class Task(NamedTuple):
    id: str  # as qdel takes it
    name: str


def by_task(rows: Iterable[Row]) -> dict[Task, Row]:
    return {Task(each, row.name): row for row in rows for each in _task_ids(row.id)}


def choose(jobs: Iterable[Job], present: Mapping[Task, Row]) -> list[Task]:
    """`count` of each job's tasks that are still there under its name, the highest first."""
    chosen: dict[Task, None] = {}
    for job in jobs:
        tasks = [Task(each, job.label) for each in _task_ids(job.id.removesuffix("%"))]
        left = [task for task in reversed(tasks) if task in present and task not in chosen]
        chosen |= dict.fromkeys(islice(left, job.count))
    return list(chosen)


def _task_ids(job_id: str) -> list[str]:
    number, _, tasks = job_id.partition(".")
    return [f"{number}.{index}" for index in chain(*parse_tasks(tasks))] if tasks else [number]
