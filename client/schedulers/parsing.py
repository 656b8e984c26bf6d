"""What the adapters share when they read a queue."""

import contextlib
from collections.abc import Iterator

from msgspec.structs import replace

from glideway.client.snapshot import Job, State
from glideway.common.errors import SchedulerError


@contextlib.contextmanager
def parsing(
    product: str, program: str, garbled: tuple[type[Exception], ...] = (ValueError,)
) -> Iterator[None]:
    """Turns trouble with a command's output into an error that quotes none of it."""
    try:
        yield
    except garbled:  # the exception may quote what a user wrote
        raise SchedulerError(
            f"{program} printed output that is cut off or not in the form asked for; "
            f"check that it is from {product} and that no wrapper changes its output"
        ) from None


@contextlib.contextmanager
def noting(notes: list[str], consequence: str) -> Iterator[None]:
    """Around a part that a reading can do without: its failure becomes a note."""
    try:
        yield
    except SchedulerError as error:
        notes.append(f"{consequence}: {error}")


def apply_throttle(job: Job, room: int) -> list[Job]:
    """Leaves `room` of an array's waiting tasks idle, and holds the others.

    Where that splits the job, returns the held part, whose id is the job's and a "%".
    """
    if room <= 0:
        job.state = State.HELD
    elif room < job.count:
        rest = replace(job, id=f"{job.id}%", state=State.HELD, count=job.count - room)
        job.count = room
        return [rest]
    return []
