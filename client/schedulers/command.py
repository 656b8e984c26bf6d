"""What the adapters share when they submit and cancel through a scheduler's commands."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from glideway.client.schedulers.launch import Launch
from glideway.client.snapshot import Job
from glideway.common.errors import RejectedError, SchedulerError
from glideway.common.runner import CommandError

_INHERITED = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|LANG|LD_LIBRARY_PATH|KRB5CCNAME"
    r"|MODULE\w*|LMOD_\w+|BASH_FUNC_(_?module\w*|ml)\W+"
)


def inherited_environment(*also: str) -> dict[str, str]:
    """What a job needs of ours to find programs and load modules. The rest may hold secrets."""
    return {k: v for k, v in os.environ.items() if k in also or _INHERITED.fullmatch(k)}


def last_id(program: str, ids: Sequence[str], output: str) -> str:
    """Of the `ids` found in a submit command's output. A site's filter may print others first."""
    if not ids:
        raise SchedulerError(
            f"{program} may have queued the job, but gave no id: {output[-200:]!r}"
        )
    return ids[-1]


def surely_refused(error: CommandError, refusal: re.Pattern[str], doubt: re.Pattern[str]) -> bool:
    """Whether the command ended with a known `refusal`, and no word that casts `doubt` on it."""
    failed = error.code is not None and not doubt.search(error.stderr)
    errors = [line for line in error.stderr.splitlines() if "warning" not in line.lower()]
    return failed and any(map(refusal.search, errors))


@contextlib.contextmanager
def rejected_if(is_refusal: Callable[[CommandError], bool]) -> Iterator[None]:
    """Around a submit command. One that could not be started has surely queued nothing."""
    try:
        yield
    except CommandError as error:
        if (error.code == 127 and not error.stderr) or is_refusal(error):
            raise RejectedError(str(error)) from None
        raise


def make_log_dir(launch: Launch) -> None:
    with writing_to(launch.log_dir):
        launch.log_dir.mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def writing_to(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RejectedError(
            f"cannot write {path} ({error.strerror}); set `glideins.log_dir` to a folder of ours"
        ) from None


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
