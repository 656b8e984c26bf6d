"""What the adapters share when they hold, release and end many jobs."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from glideway.client.snapshot import Job
from glideway.common.runner import CommandError

IDS_PER_CALL = 1000  # keeps a command line short enough
NOT_HELD = "some glideins did not stay held, so they still wait"

Run = Callable[..., str]  # takes the words of a command
Commands = Iterable[Sequence[str]]


def ours(jobs: Iterable[Job]) -> list[Job]:
    return [job for job in jobs if job.own and job.label and job.count > 0]


def batches(ids: Sequence[str], size: int | None = None) -> Iterator[Sequence[str]]:
    size = size or IDS_PER_CALL
    return (ids[start : start + size] for start in range(0, len(ids), size))


def try_each(
    run: Run, commands: Commands, gone: re.Pattern[str] | None = None
) -> CommandError | None:
    """Runs them all, and returns the last failure that is not only about jobs that are `gone`.

    One job that has just ended fails a whole call, so callers check the queue afterwards.
    """
    failure = None
    for command in commands:
        try:
            run(*command)
        except CommandError as error:
            if not (gone and _says_only(gone, error)):
                failure = error
    return failure


def run_each(run: Run, commands: Commands, gone: re.Pattern[str]) -> None:
    """Raises the first failure, unless the command ended and only named jobs that are `gone`."""
    for command in commands:
        try:
            run(*command)
        except CommandError as error:
            if not (error.exited and _says_only(gone, error)):
                raise


def _says_only(pattern: re.Pattern[str], error: CommandError) -> bool:
    complaints = error.stderr.strip().splitlines()
    return bool(complaints) and all(map(pattern.search, complaints))
