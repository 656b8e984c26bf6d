"""Chooses the single jobs and tasks that a reading's rows stand for, and names them to Slurm."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from glideway.client.schedulers.command import QueuedTask, batches
from glideway.client.snapshot import Job, State

TASK_COLUMNS = ("JobID", "ArrayJobID", "ArrayTaskID", "State", "PriorityLong", "Name")
MAX_NAMED_CALLS = 10


class SqueueTask(NamedTuple):
    id: str  # the array's, until Slurm gives the task a record of its own
    origin: str
    number: int | None  # in its array
    pending: bool
    on_hold: bool
    name: str

    @property
    def address(self) -> str:
        """Never a bare id in an array: one task has the array's own, which stands for them all."""
        return self.id if self.number is None else f"{self.origin}_{self.number}"

    def as_queued(self) -> QueuedTask:
        return QueuedTask(self.address, self.name, waiting=self.pending, held=self.on_hold)


def parse_task(fields: list[str]) -> SqueueTask:
    job, array, number, state, priority, name = fields
    origin, index = (job, None) if number == "N/A" else (array, int(number))
    return SqueueTask(job, origin, index, state == "PENDING", priority == "0", name)


def choose(
    jobs: Sequence[Job], tasks: Iterable[SqueueTask], listed: set[str] | None
) -> list[SqueueTask]:
    """At most `count` tasks for each job, the highest numbers first, and only under its label.

    `listed` holds the ids of the reading. Any other task of an array was in its waiting row.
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
    """`--name` guards against a reused id, but costs a call for each name, so many go without."""
    by_name = defaultdict(list)
    for task in tasks:
        by_name[task.label].append(task.id)
    if len(by_name) > MAX_NAMED_CALLS:
        yield from batches([task.id for task in tasks])
        return
    for name, named in by_name.items():
        yield from ([f"--name={name}", *ids] for ids in batches(named))
