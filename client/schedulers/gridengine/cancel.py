"""Finds the single tasks behind a snapshot's jobs, so that they can be held and deleted."""

from collections.abc import Iterable
from itertools import chain

from glideway.client.schedulers.command import QueuedTask
from glideway.client.schedulers.gridengine.parse import QstatRow, parse_tasks
from glideway.client.snapshot import Job

TaskKey = tuple[str, str]  # a task's id as qdel takes it, and its job's name


def by_task(rows: Iterable[QstatRow]) -> dict[TaskKey, QstatRow]:
    """Returns the row of each single task. The waiting tasks of an array share one."""
    return {(each, row.name): row for row in rows for each in _task_ids(row.id)}


def task_keys(job: Job) -> list[TaskKey]:
    """Returns the tasks that a job of a snapshot stands for, the highest number first."""
    return [(each, job.label) for each in reversed(_task_ids(job.id.removesuffix("%")))]


def choose(jobs: Iterable[Job], tasks: Iterable[QueuedTask]) -> list[QueuedTask]:
    """Returns `count` of each job's tasks that are still queued, the highest numbers first."""
    left = {(task.id, task.label): task for task in tasks}
    chosen: list[QueuedTask] = []
    for job in jobs:
        keys = [key for key in task_keys(job) if key in left]
        chosen += map(left.pop, keys[: job.count])
    return chosen


def _task_ids(job_id: str) -> list[str]:
    number, _, tasks = job_id.partition(".")
    return [f"{number}.{index}" for index in chain(*parse_tasks(tasks))] if tasks else [number]
