"""Finds the single tasks behind a snapshot's jobs, so that they can be held and cancelled."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from glideway.client.schedulers.command import QueuedTask, batches
from glideway.client.snapshot import Job, State

TASK_COLUMNS = ("JobID", "ArrayJobID", "ArrayTaskID", "State", "PriorityLong", "Name")
MAX_NAMED_CALLS = 10


class SqueueTask(NamedTuple):
    """One row of `squeue --array`: a job, or a single task of an array."""

    id: str  # the array's, until Slurm gives the task a record of its own
    origin: str  # as in `Job.origin`
    number: int | None  # its index in the array
    pending: bool
    on_hold: bool
    name: str

    @property
    def address(self) -> str:
        """The id to give to scontrol and scancel.

        For a task it is always ARRAY_INDEX. One task has the array's own job id, and to those
        commands that id means the whole array.
        """
        return self.id if self.number is None else f"{self.origin}_{self.number}"

    def as_queued(self) -> QueuedTask:
        """Returns the task as CommandScheduler needs it."""
        return QueuedTask(self.address, self.name, waiting=self.pending, held=self.on_hold)


def parse_task(fields: list[str]) -> SqueueTask:
    """Reads the values of TASK_COLUMNS."""
    job, array, number, state, priority, name = fields
    origin, index = (job, None) if number == "N/A" else (array, int(number))
    return SqueueTask(job, origin, index, state == "PENDING", priority == "0", name)


def choose(
    jobs: Sequence[Job], tasks: Iterable[SqueueTask], listed: set[str] | None
) -> list[SqueueTask]:
    """Returns up to `count` tasks of each job that still have its label, highest numbers first.

    `listed` holds our job ids in the latest snapshot. An array's task with any other id was then
    still part of the array's row of waiting tasks.
    """
    families, by_id = defaultdict(list), defaultdict(list)
    for task in sorted(tasks, key=lambda task: task.number or 0, reverse=True):
        families[task.origin, task.name].append(task)
        by_id[task.origin, task.name, task.id].append(task)
    chosen: dict[SqueueTask, None] = {}
    for job in jobs:
        members = by_id[job.origin, job.label, job.id]
        if job.state in (State.IDLE, State.HELD) and job.id.removesuffix("%") == job.array_id:
            members = [t for t in families[job.origin, job.label] if _was_in_row(t, listed)]
        chosen |= dict.fromkeys([task for task in members if task not in chosen][: job.count])
    return list(chosen)


def _was_in_row(task: SqueueTask, listed: set[str] | None) -> bool:
    return task.id == task.origin or (task.pending if listed is None else task.id not in listed)


def scancel_arguments(tasks: Sequence[QueuedTask]) -> Iterator[Sequence[str]]:
    """Yields the ids for each scancel call, with `--name` as a guard against reused ids.

    That takes a call for each name, so the guard is left out if there are many names.
    """
    by_name = defaultdict(list)
    for task in tasks:
        by_name[task.label].append(task.id)
    if len(by_name) > MAX_NAMED_CALLS:
        yield from batches([task.id for task in tasks])
        return
    for name, named in by_name.items():
        yield from ([f"--name={name}", *ids] for ids in batches(named))
