"""Stand-ins for batch systems: one small model, printed in each system's own formats.

Each module here is named after its scheduler, and has a subclass of StandIn named `Commands`.
"""

import importlib
import itertools
import pkgutil
import time
from dataclasses import dataclass, field

from glideway.client import schedulers
from glideway.client.settings import ClientSettings
from glideway.common.runner import Runner


@dataclass
class Task:
    """A job, or one task of an array."""

    number: int
    state: str  # idle, running, held, dependent, error, done, failed or cancelled
    index: int | None = None  # in an array; from 1
    name: str = "job"
    own: bool = False
    queue: str = "main"
    cpus: int = 1
    memory_mb: int = 1024
    gpus: int = 0
    walltime: int = 3600
    submitted_at: int = 0
    started_at: int = 0
    ended_at: int = 0


@dataclass
class Machine:
    name: str
    cpus: int = 16
    memory_mb: int = 32768
    gpus: int = 0
    closed: bool = False  # draining or offline


@dataclass
class Cluster:
    """Running tasks are on the first machine."""

    now: int = field(default_factory=lambda: int(time.time()))
    tasks: list[Task] = field(default_factory=list)
    machines: list[Machine] = field(default_factory=lambda: [Machine("n1", 64, 262144, 4)])
    numbers: itertools.count = field(default_factory=lambda: itertools.count(101))

    def add(self, state, tasks=None, age=600, **fields):
        """A job, or an array of so many tasks. One that ran waited half of its age."""
        number, began = next(self.numbers), self.now - age // 2
        times = {
            "submitted_at": self.now - age,
            "started_at": began if state in ("running", "done", "failed") else 0,
            "ended_at": self.now - 10 if state in ("done", "failed", "cancelled") else 0,
        }
        indexes = range(1, tasks + 1) if tasks else [None]
        added = [Task(number, state, index, **times | fields) for index in indexes]
        self.tasks += added
        return added

    def start(self, task):
        """As a scheduler would: a task on hold stays where it is."""
        if task.state == "idle":
            task.state, task.started_at = "running", self.now


class StandIn(Runner):
    """Answers an adapter's commands in this process. An unknown flag must fail the test."""

    # What it cannot have: states, "arrays", more "machines", "other users" or "commands".
    lacks: frozenset[str] = frozenset()
    directive = ""  # a line that a site might add to its job scripts

    def __init__(self, cluster):
        super().__init__(10)
        self.cluster, self.calls = cluster, []
        self.before_call = lambda command: None
        self.before_submission = lambda command: None  # for answer() to call as it queues a job
        self.edit_output = lambda output: output

    def run(self, command, *, env=None, stdin="", **_):
        self.before_call(command)
        self.calls.append(list(command))
        return self.edit_output(self.answer(list(command), env or {}, stdin))

    def answer(self, command, env, stdin):
        """The command's output, or CommandError. Local times follow TZ in `env`, else ours."""
        raise NotImplementedError

    def freeze(self):
        """For the benchmark: a command that is repeated from now on gets its recorded answer."""
        self.answer = remembered(self.answer)

    def adapter(self, state_dir, **settings):
        name = type(self).__module__.rpartition(".")[2]
        if name in settings:
            settings["tables"] = {name: settings.pop(name)}
        client = ClientSettings(scheduler=name, site="cedar", state_dir=state_dir, **settings)
        return schedulers.create(client, self)


def remembered(function):
    answers = {}

    def recall(*arguments, **options):
        if (key := repr((arguments, options))) not in answers:
            answers[key] = function(*arguments, **options)
        return answers[key]

    return recall


NAMES = [module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_"]


def stand_in(name, cluster):
    return importlib.import_module(f"{__name__}.{name}").Commands(cluster)
