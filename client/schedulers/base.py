"""What every batch system's adapter provides."""

import os
import pwd
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from glideway.client.schedulers.launch import Launch
from glideway.client.settings import ClientSettings
from glideway.client.snapshot import Job, Snapshot
from glideway.common.errors import SchedulerError
from glideway.common.runner import Overrides, Runner


class Account(NamedTuple):
    uid: int
    name: str


class Scheduler(ABC):
    """Builds commands and parses their output. Methods block, and raise SchedulerError."""

    settings_class: type | None = None  # the dataclass of its own table in the settings
    vocabulary = ""  # the words of its commands and their output that a bug report may keep
    commands: tuple[str, ...] = ()  # the programs that it runs, which a site may override
    has_arrays = True  # whether one call can queue several glideins; else `Launch.count` is 1
    shares_files = True  # whether jobs see the submit host's files; else `Launch.inputs` travel

    def __init__(self, settings: ClientSettings, runner: Runner) -> None:
        self.settings = settings
        self.runner = runner

    @cached_property
    def options(self) -> Any:
        """Its own table of the site's settings, as an instance of `settings_class`."""
        return self.settings_class and self.settings.table(self.settings_class)

    def doctor_check(self) -> str | None:
        """Checks what only this adapter can know of the site's set-up, and changes nothing.

        Returns a sentence on what it found, or None where it has nothing to check. It raises a
        GlidewayError for a fault, or Advice for something that works but should be changed.
        """
        return None

    @cached_property
    def account(self) -> Account:
        """Whose jobs are ours. Not from $USER, which anyone can set; over ssh, as seen there."""
        if way := self.runner.overrides.ssh:
            probe = Runner(self.runner.timeout, overrides=Overrides(prefix=way))
            if not (found := re.search(r"uid=(\d+)\(([^)]+)\)", probe.run(["id"]))):
                raise SchedulerError("`id` over ssh named no account; check the ssh command")
            return Account(int(found[1]), found[2])
        try:
            return Account(os.getuid(), pwd.getpwuid(os.getuid()).pw_name)
        except KeyError:  # without a name we would lose sight of our own glideins
            raise SchedulerError(f"user {os.getuid()} has no name; is LDAP down?") from None

    @classmethod
    @abstractmethod
    def installed(cls) -> bool:
        """Whether this machine looks like a submit host of this kind. Quick, and runs nothing."""

    @abstractmethod
    def read(self, ended_since: float | None) -> Snapshot:
        """The queue and the nodes, from a fixed number of calls.

        Includes the jobs that ended at or after `ended_since`, as far as the scheduler still
        knows them. Earlier ones do no harm. With None, no ended job is needed.
        """

    def read_in_detail(self) -> Snapshot:
        """For machine reports, which are rare: with `Node.usage` too, where it can be had."""
        return self.read(None)

    @abstractmethod
    def render(self, launch: Launch) -> str:
        """Exactly what `submit` would hand to the batch system. Changes nothing."""

    @abstractmethod
    def submit(self, launch: Launch) -> str:
        """Queues all of the glideins or none, never to be run twice. Returns an id, for the log.

        Raises RejectedError only where it is sure that nothing was queued.
        """

    @abstractmethod
    def cancel_pending(self, jobs: Sequence[Job]) -> None:
        """Withdraws `count` tasks of each of our own idle or held jobs, in a few calls.

        The jobs come from the latest reading, with `count` perhaps lowered. A task that has
        started since must run on.
        """

    @abstractmethod
    def remove(self, jobs: Sequence[Job]) -> None:
        """Ends our own jobs from the latest reading, running or not. Gone ones are no error."""

    def tidy_up(self, snapshot: Snapshot, log_dir: Path) -> None:  # noqa: B027
        """Called once a cycle at a site that runs glideins, with the latest reading.

        Where the batch system keeps the logs, it moves those of ended glideins into the folder.
        """
