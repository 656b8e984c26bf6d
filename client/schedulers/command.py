"""`CommandScheduler`, the base class of adapters that submit and cancel by running commands.

The functions below it are its steps, for adapters that need only some of them.
"""

import contextlib
import os
import re
import shlex
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

from glideway.client.schedulers.base import Scheduler
from glideway.client.schedulers.launch import Launch
from glideway.client.snapshot import Job
from glideway.common.errors import RejectedError, SchedulerError
from glideway.common.runner import CommandError

IDS_PER_CALL = 1000  # keeps a command line short enough
_INHERITED = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|LANG|LD_LIBRARY_PATH|KRB5CCNAME"
    r"|MODULE\w*|LMOD_\w+|BASH_FUNC_(_?module\w*|ml)\W+"
)


class QueuedTask(NamedTuple):
    """One of our jobs, or one task of an array, as it stands in the queue at this moment."""

    id: str  # as the hold, release and delete commands take it
    label: str  # as in `Job.label`; it guards against an id that has gone to another job
    waiting: bool  # it has not started
    held: bool  # it has a hold on it, so it cannot start if it still waits


class CommandScheduler(Scheduler):
    """An adapter that runs glideins with commands such as qsub, qhold, qrls and qdel.

    This class owns the procedures: `render`, `submit`, `cancel_pending` and `remove`. A subclass
    provides `read`, `submit_command` and `list_tasks`, and sets `hold_command`, `release_command`
    and `delete_command`. Most also set `size_directives`, `refusal_pattern` and `gone_pattern`.
    The other hooks have defaults that suit a simple batch system.
    """

    # For `run`: variables to set, and the prefixes of variables to unset, such as those with which
    # a user changes a command's output.
    environment: ClassVar[Mapping[str, str]] = {}
    unset_variables: tuple[str, ...] = ()
    # The submit command's variables may reach the job, so it inherits only a few harmless ones.
    # These name more that it inherits, some to set, and the prefixes of some to unset.
    submit_inherits: tuple[str, ...] = ()
    submit_environment: ClassVar[Mapping[str, str]] = {}
    submit_unset_variables: tuple[str, ...] = ()

    # The script's lines that ask for the glidein's size, as templates for `Launch.directives`.
    size_directives: tuple[str, ...] = ()
    # Finds the job id in the submit command's output. By default, a number on a line of its own.
    job_id_pattern = re.compile(r"^(\d+)$", re.MULTILINE)
    # The submit command's errors that prove that nothing was queued, such as "unknown queue"...
    refusal_pattern: re.Pattern[str] | None = None
    # ...unless it also printed one of these, which suggest that a reply was lost.
    doubt_pattern = re.compile(r"time(d )?out|connect|socket", re.IGNORECASE)
    # The delete command's complaint about a job that has already ended, which is no error.
    gone_pattern: re.Pattern[str] | None = None
    # Whether the hold command suspends a task that is running. If so, we release every task that
    # we may have caught just as it started, whatever the listing says of its hold.
    hold_suspends = False

    def run(self, *command: str) -> str:
        """Runs one of the batch system's commands and returns its output."""
        return self.runner.run(command, env=self.environment, unset=self.unset_variables)

    def run_submit(self, command: Sequence[str], script: str) -> str:
        """Runs the submit command on a script, with only the variables that a job may inherit."""
        return self.runner.run(
            command,
            inherit=inherited_environment(*self.submit_inherits),
            env=self.submit_environment,
            unset=self.submit_unset_variables,
            stdin=script,
        )

    # The procedures

    def render(self, launch: Launch) -> str:
        return f"# {shlex.join(self.submit_command(launch))}\n{self.job_script(launch)}"

    def submit(self, launch: Launch) -> str:
        command, script = self.submit_command(launch), self.job_script(launch)
        make_log_dir(launch)
        with rejected_if(self.is_refusal):
            output = self.run_submit(command, script)
        if not (ids := self.parse_job_ids(output)):
            raise SchedulerError(
                f"{command[0]} may have queued the job, but gave no id: {output[-200:]!r}"
            )
        return ids[-1]  # a site's submit filter may print other numbers first

    def cancel_pending(self, jobs: Sequence[Job]) -> None:
        """Holds the tasks, lists them again, releases those that started and deletes the others.

        A task may start between a listing and a delete command, and would then be killed with a
        user's job in it. So only a task that was seen waiting on hold is deleted.
        """
        if not (jobs := ours(jobs)) or not (wanted := self.find_waiting_tasks(jobs)):
            return
        to_hold = [task.id for task in wanted if self.needs_hold(task)]
        failure = self.hold(to_hold)
        keys = {(task.id, task.label) for task in wanted}
        try:
            tasks = [task for task in self.list_tasks(jobs) if (task.id, task.label) in keys]
        except SchedulerError:
            if self.hold_suspends:
                self.release(to_hold)
            raise
        maybe_held = set(to_hold) if self.hold_suspends else {t.id for t in tasks if t.held}
        self.release([task.id for task in tasks if task.id in maybe_held and not task.waiting])
        self.delete([task for task in tasks if task.held and task.waiting], only_waiting=True)
        if any(task.waiting and not task.held for task in tasks):
            raise failure or SchedulerError(
                "some glideins did not stay held, so they were not cancelled and still wait; "
                "check that this account may hold its own jobs"
            )

    def remove(self, jobs: Sequence[Job]) -> None:
        if jobs := ours(jobs):
            self.delete(self.find_tasks(jobs), only_waiting=False)

    # Hooks for submitting

    @abstractmethod
    def submit_command(self, launch: Launch) -> list[str]:
        """Returns the command that queues the launch. It gets `job_script` on its standard input.

        It should name the job `launch.tag`, ask for `launch.count` tasks in `launch.queue`, log to
        `launch.log_dir`, forbid reruns, and include the site's `launch.kind.submit_arguments`.
        Raise RejectedError for a launch that cannot be submitted.
        """

    def job_script(self, launch: Launch) -> str:
        """Returns the script: `size_directives`, the site's directives, and `launch.body`."""
        directives = launch.directives(self.size_directives)
        # The runner sets LC_ALL for the submit command, and the job should not inherit it.
        return "\n".join(["#!/bin/bash", *directives, "unset LC_ALL", launch.body])

    def parse_job_ids(self, output: str) -> list[str]:
        """Returns all that looks like a job id in the submit command's output. The last counts."""
        return self.job_id_pattern.findall(output)

    def is_refusal(self, error: CommandError) -> bool:
        """Returns whether the submit command's failure proves that nothing was queued.

        When in doubt, return False: the client then looks for the glideins before it submits more.
        By default, the command must have exited with `refusal_pattern` and no `doubt_pattern`.
        """
        if not self.refusal_pattern or error.code is None:
            return False
        errors = [line for line in error.stderr.splitlines() if "warning" not in line.lower()]
        refused = any(map(self.refusal_pattern.search, errors))
        return refused and not self.doubt_pattern.search(error.stderr)

    # Hooks for cancelling

    @property
    @abstractmethod
    def hold_command(self) -> Sequence[str]:
        """The command that keeps tasks from starting, such as `("qhold",)`. Ids are appended."""

    @property
    @abstractmethod
    def release_command(self) -> Sequence[str]:
        """The command that undoes `hold_command`, such as `("qrls",)`. Ids are appended."""

    @property
    @abstractmethod
    def delete_command(self) -> Sequence[str]:
        """The command that ends tasks, running or not, such as `("qdel",)`. Ids are appended."""

    @abstractmethod
    def list_tasks(self, jobs: Sequence[Job]) -> list[QueuedTask]:
        """Asks the batch system afresh for our account's tasks that wait or run.

        Only the tasks of `jobs` are needed, but others of our own account do no harm.
        """

    def find_tasks(self, jobs: Sequence[Job]) -> list[QueuedTask]:
        """Returns the tasks that these jobs of the latest snapshot stand for, if still queued.

        By default a job is the one task with its id and label. If `read` returns several tasks as
        one Job, override this to choose `count` of them.
        """
        keys = {(job.id, job.label) for job in jobs}
        return [task for task in self.list_tasks(jobs) if (task.id, task.label) in keys]

    def find_waiting_tasks(self, jobs: Sequence[Job]) -> list[QueuedTask]:
        """Returns the tasks that `cancel_pending` sets out to cancel."""
        return [task for task in self.find_tasks(jobs) if task.waiting]

    def needs_hold(self, task: QueuedTask) -> bool:
        """Returns whether to hold a waiting task. By default, one that is held is left as it is."""
        return not task.held

    def hold(self, ids: Sequence[str]) -> CommandError | None:
        """Holds the tasks. A failure is returned, not raised: the next listing shows its effect."""
        return try_each(self.run, self.with_ids(self.hold_command, ids))

    def release(self, ids: Sequence[str]) -> None:
        """Releases the tasks. A failure is ignored, so that the others are still deleted."""
        try_each(self.run, self.with_ids(self.release_command, ids))

    def delete(self, tasks: Sequence[QueuedTask], *, only_waiting: bool) -> None:
        """Deletes the tasks, and raises any failure that is not about tasks that are gone.

        `only_waiting` says that all of them were seen waiting on hold. An adapter may pass that on
        to its command as a further guard.
        """
        ids = [task.id for task in tasks]
        run_each(self.run, self.with_ids(self.delete_command, ids), self.gone_pattern)

    def with_ids(self, command: Sequence[str], ids: Sequence[str]) -> list[list[str]]:
        """Returns the command once for each batch of ids, with the ids appended."""
        return [[*command, *batch] for batch in batches(ids)]


def inherited_environment(*also: str) -> dict[str, str]:
    """Returns the variables that a job needs to find programs and load modules, and `also`.

    The client's other variables may hold secrets.
    """
    return {k: v for k, v in os.environ.items() if k in also or _INHERITED.fullmatch(k)}


@contextlib.contextmanager
def rejected_if(is_refusal: Callable[[CommandError], bool]) -> Iterator[None]:
    """Turns a submit command's failure into RejectedError if it surely queued nothing.

    That is so if `is_refusal` says so, or if the command could not even be started.
    """
    try:
        yield
    except CommandError as error:
        if (error.code == 127 and not error.stderr) or is_refusal(error):
            raise RejectedError(str(error)) from None
        raise


def forbidden_option(option: str, setting: str) -> RejectedError:
    """Returns the error for an option of the site's that would hide glideins from the client."""
    return RejectedError(
        f"Glideway cannot keep track of glideins that are submitted with {option!r}; "
        f"remove it from `{setting}`"
    )


def make_log_dir(launch: Launch) -> None:
    """Creates the folder for the launch's logs, or raises RejectedError."""
    with writing_to(launch.log_dir):
        launch.log_dir.mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Turns a failure to write in the log folder, before a submission, into RejectedError."""
    try:
        yield
    except OSError as error:
        raise RejectedError(
            f"cannot write {path} ({error.strerror}); "
            "set `glideins.log_dir` to a folder that this account can write in"
        ) from None


def ours(jobs: Iterable[Job]) -> list[Job]:
    """Returns the jobs that we may cancel: those of our account that have a label and a task."""
    return [job for job in jobs if job.own and job.label and job.count > 0]


def batches(ids: Sequence[str], size: int | None = None) -> Iterator[Sequence[str]]:
    """Splits ids into groups that each fit on one command line."""
    size = size or IDS_PER_CALL
    return (ids[start : start + size] for start in range(0, len(ids), size))


def try_each(
    run: Callable[..., str], commands: Iterable[Sequence[str]], gone: re.Pattern[str] | None = None
) -> CommandError | None:
    """Runs all commands, and returns the last failure that is not only about `gone` jobs.

    One job that has just ended fails a whole command, so callers check the queue afterwards.
    """
    failure = None
    for command in commands:
        try:
            run(*command)
        except CommandError as error:
            if not _says_only(gone, error):
                failure = error
    return failure


def run_each(
    run: Callable[..., str], commands: Iterable[Sequence[str]], gone: re.Pattern[str] | None
) -> None:
    """Runs the commands, and raises the first failure.

    A command that exited and complained only of `gone` jobs has not failed. One that hung has.
    """
    for command in commands:
        try:
            run(*command)
        except CommandError as error:
            if not (error.exited and _says_only(gone, error)):
                raise


def _says_only(pattern: re.Pattern[str] | None, error: CommandError) -> bool:
    complaints = error.stderr.strip().splitlines()
    return bool(pattern and complaints and all(map(pattern.search, complaints)))
