"""Helpers for an adapter's `read`: bad output, optional parts, and throttled arrays."""

import contextlib
from collections.abc import Iterator

from msgspec.structs import replace

from glideway.client.snapshot import Job, State
from glideway.common.errors import SchedulerError


@contextlib.contextmanager
def parsing(
    product: str, program: str, garbled: tuple[type[Exception], ...] = (ValueError,)
) -> Iterator[None]:
    """Turns the `garbled` exceptions of a parser into a SchedulerError that names `program`.

    The error quotes none of the output, which may hold users' text and must not leave the site.
    """
    try:
        yield
    except garbled:
        raise SchedulerError(
            f"{program} printed output that is cut off or not in the form asked for; "
            f"check that it is from {product} and that no wrapper changes its output"
        ) from None


@contextlib.contextmanager
def noting(notes: list[str], consequence: str) -> Iterator[None]:
    """Turns a SchedulerError into a note, for a part that a snapshot can do without.

    `consequence` says what the site loses, such as "capacity is unknown".
    """
    try:
        yield
    except SchedulerError as error:
        notes.append(f"{consequence}: {error}")


def apply_throttle(job: Job, room: int) -> list[Job]:
    """Leaves `room` of an array's waiting tasks idle, and marks the others as held.

    It changes `job`. If the job has to be split, it returns the held part as a new Job, whose id is
    the job's with "%" added.
    """
    if room <= 0:
        job.state = State.HELD
    elif room < job.count:
        rest = replace(job, id=f"{job.id}%", state=State.HELD, count=job.count - room)
        job.count = room
        return [rest]
    return []
