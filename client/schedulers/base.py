"""`Scheduler`, the base class of every adapter for a batch system."""

import os
import pwd
import re
import shlex
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from glideway.client.glidein_settings import Kind
from glideway.client.schedulers.launch import Launch
from glideway.client.settings import ClientSettings
from glideway.client.snapshot import Job, Limits, Snapshot, State
from glideway.common.allocation.tags import tag_prefix
from glideway.common.errors import RejectedError, SchedulerError
from glideway.common.runner import CommandError, Overrides, Runner

T = TypeVar("T")


class Account(NamedTuple):
    """A Unix account, as the batch system knows it."""

    uid: int
    name: str


class PartialHistoryError(SchedulerError):
    """The batch system's accounting may not reach back as far as was asked.

    `jobs` are the glideins that it does know. They are true, but there may have been more.
    """

    def __init__(self, why: str, jobs: list[Job]) -> None:
        super().__init__(why)
        self.jobs = jobs


class Scheduler(ABC):
    """An adapter: what the client knows of one batch system.

    To monitor a queue, implement `read` and nothing else. To run glideins as well, also implement
    `render`, `submit`, `cancel_pending` and `remove`. If the batch system is driven by commands,
    subclass `command.CommandScheduler`, which has those four.

    Methods may block, and raise SchedulerError when the batch system gives no usable answer. Run
    commands with `self.runner`, which applies the site's timeout and overrides.
    """

    # The dataclass of the adapter's own table in the site's settings. See `options`.
    settings_class: type | None = None
    # The keys of that table that choose the queue. A running client refuses to change them.
    fixed_options: tuple[str, ...] = ()
    # The programs that the adapter runs, which a site may override. Put the queue's listing first.
    commands: tuple[str, ...] = ()
    # The batch system's keywords, options, column names and states, separated by spaces. A bug
    # report keeps these and replaces other words, so list none that may be somebody's name. A
    # word in capitals is kept only in capitals, and any other word in any case.
    vocabulary = ""
    # Whether one submission can queue several glideins. If not, `Launch.count` is always 1.
    has_arrays = True
    # Whether jobs see the submit host's files. If not, `submit` must send `Launch.inputs` along.
    shares_files = True
    # Whether a waiting job may get a node that `read` does not list, as through an autoscaler. If
    # not, no glidein is submitted that is larger than every node of its partition.
    gains_nodes = False
    # The seconds to whose multiple a job's walltime is rounded up. Budgets reserve that much.
    walltime_step = 60

    def __init__(self, settings: ClientSettings, runner: Runner) -> None:
        self.settings = settings
        self.runner = runner

    @cached_property
    def options(self) -> Any:
        """The adapter's own table of the site's settings, as an instance of `settings_class`."""
        return self.settings_class and self.settings.table(self.settings_class)

    @cached_property
    def account(self) -> Account:
        """The account whose jobs are ours. If commands run over ssh, it is the remote account.

        It does not come from $USER, which anyone can set.
        """
        if ssh := self.runner.overrides.ssh:
            probe = Runner(self.runner.timeout, overrides=Overrides(prefix=ssh))
            if not (found := re.search(r"uid=(\d+)\(([^)]+)\)", probe.run(["id"]))):
                raise SchedulerError("`id` over ssh named no account; check the ssh command")
            return Account(int(found[1]), found[2])
        try:
            return Account(os.getuid(), pwd.getpwuid(os.getuid()).pw_name)
        except KeyError:  # without a name we would lose sight of our own glideins
            raise SchedulerError(f"user {os.getuid()} has no name; is LDAP down?") from None

    @classmethod
    def installed(cls) -> bool:
        """Returns whether this machine looks like a submit host of the batch system.

        It must be quick and run nothing. By default, it looks for the first of `commands` on the
        PATH. `scheduler = "auto"` takes the first built-in adapter that is installed.
        """
        return bool(cls.commands) and shutil.which(cls.commands[0]) is not None

    def doctor_check(self) -> str | None:
        """Checks the parts of the site's set-up that only this adapter knows, for `doctor`.

        Returns a sentence on what it found, or None if it has nothing to check. Raises a
        GlidewayError for a fault, or `common.checks.Advice` for something that works but should
        be changed. It must change nothing.
        """
        return None

    def rarely(self, name: str, read: Callable[[], T]) -> T:
        """Returns what `read` last gave under this name, and calls it anew every tenth interval.

        It is for what seldom changes, such as limits. If `read` raises, nothing is kept. But a
        command that gave no answer fails at once until then, so as not to slow every reading.
        """
        now, longest = time.monotonic(), min(600, 10 * self.settings.interval)
        if name not in self._kept or now - self._kept[name][0] >= longest:
            try:
                self._kept[name] = now, read()
            except CommandError as error:
                if error.exited:
                    raise
                self._kept[name] = time.monotonic(), error
        if isinstance(kept := self._kept[name][1], CommandError):
            raise kept.with_traceback(None)
        return cast(T, kept)

    def ask_host(self, *command: str) -> str:
        """Runs an ordinary command, rarely, on the host where the batch system's commands run."""
        runner = self.runner
        if ssh := runner.overrides.ssh:
            runner = Runner(runner.timeout, overrides=Overrides(prefix=ssh))
        return self.rarely(shlex.join(command), lambda: runner.run(command))

    def groups(self) -> set[str]:
        """Returns the names of the account's Unix groups, for a partition's access rules."""
        try:
            printed = self.ask_host("id", self.account.name)  # -Gn fails if a group has no name
        except CommandError:  # its words would name the account
            raise SchedulerError("`id` could not list this account's groups") from None
        return set(re.findall(r"\d\(([^)]+)\)", printed.partition("gid=")[2]))

    @cached_property
    def _kept(self) -> dict[str, tuple[float, object]]:
        return {}

    # Monitoring

    @abstractmethod
    def read(self, ended_since: float | None) -> Snapshot:
        """Returns the queue and the nodes. The number of calls must not grow with the queue.

        The snapshot includes the jobs that ended at or after `ended_since`, as far as the batch
        system still knows them. Earlier ones do no harm. With None, no ended job is needed.

        If the queue cannot be read whole, raise SchedulerError: a glidein that is missing from a
        snapshot would be submitted again.
        """

    def read_in_detail(self) -> Snapshot:
        """Returns a snapshot with `Node.usage` filled in, if the batch system measures that.

        Only machine reports call it. They are rare, so it may cost more than `read`.
        """
        return self.read(None)

    # Running glideins

    def render(self, launch: Launch) -> str:
        """Returns exactly what `submit` would hand to the batch system, and changes nothing."""
        raise SchedulerError(f"{type(self).__name__} does not implement `render`")

    def submit(self, launch: Launch) -> str:
        """Queues all of the launch's glideins or none, and returns a job id for the log.

        The batch system must be told never to run a glidein a second time. Raise RejectedError
        only when it is sure that nothing was queued. After any other error, the client assumes
        that the glideins may exist.
        """
        raise RejectedError(f"{type(self).__name__} does not implement `submit`")

    def read_history(self, since: float) -> list[Job] | None:
        """Returns our account's glideins that ended at or after `since`, from the batch system's
        own accounting, in a fixed number of calls. None means that it keeps none.

        Each job is one task, with the `id` that it had while it ran, and what it was allocated.
        Only tasks that never started may share a Job. If older records may have been deleted
        since then, raise PartialHistoryError: a budget must not be worked out from the rest.
        """
        return None

    def limits_for(self, kind: Kind, queue: str, snapshot: Snapshot) -> Limits:
        """Returns the limits that a kind's glideins meet. It runs no command.

        By default they are their partition's. Override it if the kind's own directives matter, such
        as one that asks for whole nodes.
        """
        return snapshot.limits.get(queue or snapshot.default_partition, Limits())

    def test_submit(self, launch: Launch) -> str | None:
        """Asks the batch system whether it would accept a launch, for `doctor`. Queues nothing.

        Returns a few words on its answer, or None if it cannot be asked. Raises RejectedError if it
        would refuse.
        """
        return None

    def cancel_pending(self, jobs: Sequence[Job]) -> None:
        """Cancels `count` waiting tasks of each of these idle or held jobs, in a few calls.

        The jobs are our own, from the latest snapshot, perhaps with a lower `count`. A task that
        has started since then must keep running.
        """
        raise SchedulerError(f"{type(self).__name__} does not implement `cancel_pending`")

    def remove(self, jobs: Sequence[Job]) -> None:
        """Ends these jobs, running or not. They are our own, from the latest snapshot.

        A job that is already gone is no error.
        """
        raise SchedulerError(f"{type(self).__name__} does not implement `remove`")

    def retire_test(self, tag: str, kind: Kind, log_dir: Path) -> str | None:
        """Returns a bash command that succeeds on a glidein's node after `ask_to_retire`.

        None means that running glideins cannot be reached. By default, and only with
        `shares_files`, the command looks for a file beside the logs.
        """
        return f"test -e {shlex.quote(str(_marker(tag, log_dir)))}" if self.shares_files else None

    def ask_to_retire(self, jobs: Sequence[Job], log_dir: Path) -> None:
        """Makes `retire_test` succeed for these jobs, which are all that are left of their tags.

        They are our own, from the latest snapshot. Asking twice is no error.
        """
        for tag in {job.label for job in jobs} if self.shares_files else ():
            try:
                log_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
                _marker(tag, log_dir).touch()
            except OSError as error:
                raise SchedulerError(f"cannot write in {log_dir}: {error.strerror}") from None

    def tidy_up(self, snapshot: Snapshot, log_dir: Path) -> None:  # noqa: B027
        """Does the adapter's housekeeping, once a cycle at a site that runs glideins.

        For example, if the batch system keeps the logs itself, this moves those of ended glideins
        into `log_dir`. By default it does nothing.
        """


def ended_glideins(jobs: Iterable[Job], since: float) -> list[Job]:
    """Returns those of the jobs that belong in `read_history(since)`."""
    ended = (job for job in jobs if job.state is State.ENDED and job.ended_at >= int(since))
    return [job for job in ended if job.own and job.label.startswith(tag_prefix(None))]


def _marker(tag: str, log_dir: Path) -> Path:
    """The file that asks a tag's glideins to retire. It is cleared away with their logs."""
    return log_dir.absolute() / f"{tag.replace('/', '_')}.retire"
