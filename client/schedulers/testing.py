"""The contract suite: what every scheduler's adapter must do, as tests that any package can run.

The tests put jobs into a `Cluster`, which is a small model of a batch system. You write a
`StandIn`, which answers your adapter's commands from that model, and subclass a contract:

    class TestFlux(SubmittingContract):  # or MonitoringContract, if it has only `read`
        @pytest.fixture
        def stand_in(self):
            return FluxStandIn()

This module needs pytest, so only tests import it. docs/dev/writing-a-scheduler.md has an example.
"""

import itertools
import os
import shlex
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Literal
from zoneinfo import ZoneInfo

import psutil
import pytest

from glideway.client.glidein_settings import Kind
from glideway.client.monitoring.metrics import summarize
from glideway.client.schedulers.base import Scheduler
from glideway.client.schedulers.launch import Launch
from glideway.client.settings import ClientSettings
from glideway.client.snapshot import Job, State
from glideway.common.allocation.tags import new_tag, tag_prefix
from glideway.common.errors import RejectedError, SchedulerError
from glideway.common.messages.glideins import Shape
from glideway.common.messages.report import Amount, QueueMetrics, Requested, Resources, Section
from glideway.common.runner import CommandError, Runner

__all__ = [
    "AccountingContract",
    "Cluster",
    "Machine",
    "MonitoringContract",
    "StandIn",
    "SubmittingContract",
    "Task",
]

_TaskState = Literal["idle", "running", "held", "dependent", "error", "done", "failed", "cancelled"]
_BLOCKED: tuple[_TaskState, ...] = ("dependent", "error", "held")
_SITE = "cedar"
_ODD_NAMES = ["a b|c,d;e", '"<job_list>&\\d', "Zürich ☃", "x\n7 RUN main", "-", "1" * 200]


@dataclass
class Task:
    """A job in the model, or one task of an array. Times are seconds since 1970, or 0."""

    number: int  # the job's id, which the tasks of an array share
    state: _TaskState  # "dependent" waits for another job; "error" waits for an admin
    index: int | None = None  # in an array; from 1
    name: str = "job"
    own: bool = False  # belongs to the account that runs the tests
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
    """A node in the model. It serves the queue "main"."""

    name: str
    cpus: int = 16
    memory_mb: int = 32768
    gpus: int = 0
    closed: bool = False  # draining or offline


@dataclass
class Cluster:
    """The model of a batch system. Nothing happens in it unless a test or a command does it.

    All running tasks are on the first machine.
    """

    now: int = field(default_factory=lambda: int(time.time()))
    tasks: list[Task] = field(default_factory=list)
    machines: list[Machine] = field(default_factory=lambda: [Machine("n1", 64, 262144, 4)])
    numbers: Iterator[int] = field(default_factory=lambda: itertools.count(101))

    def add(
        self, state: _TaskState, tasks: int | None = None, age: int = 600, **fields: Any
    ) -> list[Task]:
        """Adds a job, or an array of so many `tasks`, that was submitted `age` seconds ago.

        `fields` are those of `Task`. A job that has started waited for half of its age.
        """
        number, began = next(self.numbers), self.now - age // 2
        times: dict[str, Any] = {
            "submitted_at": self.now - age,
            "started_at": began if state in ("running", "done", "failed") else 0,
            "ended_at": self.now - 10 if state in ("done", "failed", "cancelled") else 0,
        }
        indexes = range(1, tasks + 1) if tasks else [None]
        added = [Task(number, state, index, **times | fields) for index in indexes]
        self.tasks += added
        return added

    def start(self, task: Task) -> None:
        """Starts the task if it is idle. As in a real batch system, a held one stays held."""
        if task.state == "idle":
            task.state, task.started_at = "running", self.now


class StandIn(Runner):
    """Takes the place of a batch system's commands, and answers them from `self.cluster`.

    A subclass sets `scheduler` and implements `answer`. In `lacks` it names what its batch system
    or adapter does not have, and the tests then do without that:

    - "held", "dependent", "error": jobs in that state
    - "arrays": job arrays
    - "gpus": GPUs
    - "ended jobs": a record of the jobs that have ended
    - "nodes": a list of the nodes
    - "several nodes": more than one node
    - "other users": the jobs of other accounts
    - "commands": calls that can fail, hang or be cut off
    """

    scheduler: type[Scheduler]  # the adapter under test
    options: object = None  # its settings table, where the defaults will not do
    lacks: Set[str] = frozenset()
    directive = ""  # a line that a site might add to its job scripts; needed to submit

    def __init__(self, cluster: Cluster | None = None) -> None:
        super().__init__(timeout=10)
        self.cluster = cluster or Cluster()
        self.calls: list[list[str]] = []
        # The tests replace these three to bring about faults and races.
        self.before_call: Callable[[Sequence[str]], object] = lambda command: None
        self.before_submission: Callable[[Sequence[str]], object] = lambda command: None
        self.edit_output: Callable[[str], str] = lambda output: output

    def answer(self, command: list[str], env: Mapping[str, str], stdin: str) -> str:
        """Does to the cluster what the real command would, and returns what that would print.

        It raises CommandError where the real command would fail, and should fail the test on a
        flag that it does not know. Before it queues a job, it calls
        `self.before_submission(command)`. Local times follow TZ in `env`, or else our own TZ.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement answer()")

    def adapter(self, state_dir: Path, **settings: Any) -> Scheduler:
        """Returns the adapter, at a site with these settings, with its commands led here."""
        tables = {self.scheduler.__name__.lower(): self.options} if self.options else {}
        site = ClientSettings(site=_SITE, state_dir=state_dir, tables=tables, **settings)
        return self.scheduler(site, self)

    def run(
        self,
        command: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        stdin: str = "",
        **_: object,
    ) -> str:
        self.before_call(command)
        self.calls.append(list(command))
        return self.edit_output(self.answer(list(command), env or {}, stdin))


class MonitoringContract:
    """The tests of `read`. A subclass, named Test..., provides the fixture `stand_in`."""

    @pytest.fixture
    def stand_in(self) -> StandIn:
        pytest.fail(f"{type(self).__name__} needs a fixture `stand_in` that returns a new StandIn")

    @pytest.fixture
    def cluster(self, stand_in: StandIn) -> Cluster:
        return stand_in.cluster

    @pytest.fixture
    def adapter(self, stand_in: StandIn, tmp_path: Path) -> Scheduler:
        return stand_in.adapter(tmp_path)

    def test_an_empty_queue_is_empty(self, adapter: Scheduler) -> None:
        _expect_counts("jobs", _total(adapter).jobs, running=0, idle=0)

    def test_states(self, adapter: Scheduler, stand_in: StandIn, cluster: Cluster) -> None:
        blocked = [state for state in _BLOCKED if state not in stand_in.lacks]
        for state in ("running", "running", "idle", "done", "failed", "cancelled"):
            cluster.add(state)
        for blocked_state in blocked:
            cluster.add(blocked_state)
        _expect_counts("jobs", _total(adapter).jobs, running=2, idle=1, held=len(blocked))

    def test_arrays_count_by_task(
        self, adapter: Scheduler, stand_in: StandIn, cluster: Cluster
    ) -> None:
        gpus = int("gpus" not in stand_in.lacks)
        size = {"cpus": 2, "memory_mb": 2048, "gpus": gpus}
        if "arrays" in stand_in.lacks:
            tasks = [task for _ in range(25) for task in cluster.add("idle", **size)]
        else:
            tasks = cluster.add("idle", tasks=25, **size)
        for task in tasks[:2]:
            cluster.start(task)
        asked = _expect_counts("tasks", _total(adapter).jobs, running=2, idle=23).requested
        running, idle = Resources(4, 4096, 2 * gpus), Resources(46, 23 * 2048, 23 * gpus)
        _expect("what the tasks ask for", asked, Requested(running=running, idle=idle))

    def test_a_job_is_recognised_from_submission_to_end(
        self, adapter: Scheduler, stand_in: StandIn, cluster: Cluster
    ) -> None:
        def origins() -> set[str]:
            return {job.origin for job in adapter.read(cluster.now - 900).jobs}

        tasks = cluster.add("idle", tasks=None if "arrays" in stand_in.lacks else 3)
        at_first = origins()
        cluster.start(tasks[0])
        _expect("`Job.origin` once a task has started", origins(), at_first)
        if "ended jobs" not in stand_in.lacks:
            tasks[0].state, tasks[0].ended_at = "done", cluster.now
            _expect("`Job.origin` once a task has ended", origins(), at_first)

    def test_finished_jobs(self, stand_in: StandIn, cluster: Cluster, tmp_path: Path) -> None:
        _skip_without("ended jobs", stand_in)
        (done,) = cluster.add("done", name="bwa_mem")
        cluster.add("failed", name="other")
        jobs = stand_in.adapter(tmp_path, tool_attribute="name").read(cluster.now - 120).jobs
        _expect(
            "`state` and `succeeded` of a job that failed and one that did not",
            sorted((job.state, job.succeeded) for job in jobs),
            [(State.ENDED, False), (State.ENDED, True)],
        )
        (job,) = (job for job in jobs if job.succeeded)
        for name in ("submitted_at", "started_at", "ended_at"):
            _expect(f"`{name}`", getattr(job, name), pytest.approx(getattr(done, name), abs=60))
        assert "bwa_mem" in job.tool_text, (
            f'with tool_attribute = "name", `tool_text` lacks the job\'s name: {job.tool_text!r}'
        )

    def test_capacity_with_gpus(
        self, adapter: Scheduler, stand_in: StandIn, cluster: Cluster
    ) -> None:
        _skip_without("nodes", stand_in)
        if "several nodes" not in stand_in.lacks:
            cluster.machines.append(Machine("n2", 16, 32768, 2, closed=True))
        cluster.add("running", cpus=4, memory_mb=8192, gpus=1)
        capacity = _total(adapter).capacity
        assert capacity, 'the snapshot has no nodes; if that is meant, add "nodes" to `lacks`'
        for name, free in {"cpus": 60, "memory_mb": 262144 - 8192, "gpus": 3}.items():
            if name not in stand_in.lacks:
                total = sum(getattr(machine, name) for machine in cluster.machines)
                _expect(f"the nodes' {name}", getattr(capacity, name), Amount(total, free))

    @pytest.mark.parametrize("name", _ODD_NAMES, ids=range(len(_ODD_NAMES)))
    def test_no_name_changes_a_count(self, adapter: Scheduler, cluster: Cluster, name: str) -> None:
        cluster.add("idle", name=name)
        cluster.add("running", name=name, own=True)
        total = _total(adapter)
        _expect_counts(f"jobs named {name!r}", total.jobs, running=1, idle=1)
        _expect_counts("glideins", total.glideins, running=0, idle=0)

    @pytest.mark.parametrize("zone", ["UTC", "America/Chicago", "Pacific/Auckland"])
    @pytest.mark.parametrize("moment", ["2027-01-01 00:10", "2028-02-29 08:20", "2027-07-01 12:00"])
    def test_idle_time_in_any_zone_and_across_new_year(
        self, adapter: Scheduler, cluster: Cluster, zone: str, moment: str
    ) -> None:
        cluster.now = int(datetime.fromisoformat(moment).replace(tzinfo=ZoneInfo(zone)).timestamp())
        cluster.add("idle", age=1200)
        try:
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("TZ", zone)
                patch.setattr(time, "time", lambda: cluster.now)
                time.tzset()
                jobs = _total(adapter).jobs
        finally:
            time.tzset()
        _expect("the seconds that the job has waited", jobs and jobs.max_idle_time, 1200)

    def test_calls_do_not_grow_with_the_queue(
        self, adapter: Scheduler, stand_in: StandIn, cluster: Cluster
    ) -> None:
        def calls_after_adding(count: int) -> int:
            for _ in range(count):
                for state in ("idle", "running", "done"):
                    cluster.add(state, own=True)
            stand_in.calls.clear()
            adapter.read(cluster.now - 120)
            return len(stand_in.calls)

        few, many = calls_after_adding(1), calls_after_adding(100)
        assert many <= few <= 8, (
            f"`read` made {few} calls for 3 jobs and {many} for 303; it may make up to 8, "
            "and no more for a longer queue"
        )

    @pytest.mark.parametrize("code", [1, None], ids=["fails", "hangs"])
    def test_a_command_that_fails_never_shortens_the_queue(
        self, adapter: Scheduler, stand_in: StandIn, cluster: Cluster, code: int | None
    ) -> None:
        def fail(command: Sequence[str]) -> None:
            if len(stand_in.calls) == failing:
                stand_in.calls.append(list(command))
                raise CommandError(command[0], "failed", code, "cannot connect")

        _skip_without("commands", stand_in)
        for state in ("idle", "running", "running"):
            cluster.add(state)
        adapter.read(None)
        stand_in.before_call = fail
        for failing in range(len(stand_in.calls)):
            stand_in.calls.clear()
            _expect_all_or_error(f"when call {failing + 1} fails", adapter, running=2, idle=1)

    def test_cut_off_output_never_shortens_the_queue(
        self, adapter: Scheduler, stand_in: StandIn, cluster: Cluster
    ) -> None:
        def cut(output: str) -> str:
            return output[: int(len(output) * share)]

        _skip_without("commands", stand_in)
        for state in ("idle", "running", "idle", "running", "idle"):
            cluster.add(state)
        stand_in.edit_output = cut
        for share in (0, 0.1, 0.37, 0.5, 0.81, 0.97):
            _expect_all_or_error(f"in output cut at {share:.0%}", adapter, running=2, idle=3)

    def test_a_failing_process_is_an_error_with_its_own_words(
        self, adapter: Scheduler, tmp_path: Path
    ) -> None:
        script = "echo 'the master is down' >&2; exit 1"
        with pytest.raises(SchedulerError, match="the master is down"):
            _read_through_script(adapter, script, tmp_path, timeout=60)

    def test_a_hanging_process_is_an_error_and_ends_with_its_child(
        self, adapter: Scheduler, tmp_path: Path
    ) -> None:
        children = tmp_path / "children"
        children.touch()
        script = f"sleep 3600 & echo $! >>{shlex.quote(str(children))}; wait"

        def hang() -> bool:
            with pytest.raises(SchedulerError, match="no answer"):
                _read_through_script(adapter, script, tmp_path, timeout=0.5)
            return bool(children.read_text())

        # On a busy machine, the timeout may come before the child.
        _wait_until(hang, "the command never started")
        pids = [int(pid) for pid in children.read_text().split()]
        _wait_until(lambda: all(map(_has_ended, pids)), "the command's child outlived the timeout")


class SubmittingContract(MonitoringContract):
    """The tests of `render`, `submit`, `cancel_pending` and `remove`, and those of `read`."""

    def test_glideins_come_back_with_their_tag(
        self, adapter: Scheduler, stand_in: StandIn, cluster: Cluster
    ) -> None:
        if "other users" not in stand_in.lacks:
            cluster.add("idle", name=new_tag(_SITE, "main"))  # another user's, named like ours
        _submit(adapter, 3)
        cluster.start(cluster.tasks[-1])
        _expect_counts("own jobs with the tag", _total(adapter).glideins, running=1, idle=2)
        glideins = _queued_glideins(adapter)
        (running,) = (job for job in glideins if job.state is State.RUNNING)
        _expect("`started_at`", running.started_at, pytest.approx(cluster.now, abs=60))
        _expect("the glideins' CPUs", {job.cpus for job in glideins}, {2})

    def test_rendering_changes_nothing_and_keeps_the_sites_directives(
        self, adapter: Scheduler, stand_in: StandIn, cluster: Cluster
    ) -> None:
        directive = stand_in.directive
        assert directive, "set the stand-in's `directive` to a line that a site might add"
        text = adapter.render(_launch(adapter, directives=[directive]))
        assert directive in text, f"the site's directive {directive!r} is missing from:\n{text}"
        _expect("the queue after `render`", cluster.tasks, [])

    def test_a_submission_that_times_out_is_not_called_rejected(
        self, adapter: Scheduler, stand_in: StandIn
    ) -> None:
        def hang(command: Sequence[str]) -> None:
            raise CommandError(command[0], "gave no answer", None)

        _skip_without("commands", stand_in)
        stand_in.before_submission = hang
        try:
            adapter.submit(_launch(adapter))
        except SchedulerError as error:
            assert not isinstance(error, RejectedError), (
                "a command that timed out may have queued the job, so it is not a RejectedError"
            )
        else:
            pytest.fail("`submit` hid a timeout, or `answer` did not call `before_submission`")

    @pytest.mark.parametrize("moment", range(5))
    def test_cancelling_spares_a_glidein_that_has_just_started(
        self, adapter: Scheduler, stand_in: StandIn, cluster: Cluster, moment: int
    ) -> None:
        def start_one(command: Sequence[str]) -> None:
            if len(stand_in.calls) == moment:
                cluster.start(tasks[-1])

        (other,) = cluster.add("idle", own=True, name="mine")
        _submit(adapter, 3)
        glideins, tasks = _queued_glideins(adapter), cluster.tasks[1:]
        stand_in.calls.clear()
        stand_in.before_call = start_one
        adapter.cancel_pending(glideins)
        started = [task.state for task in tasks if task.started_at]
        assert started or moment > 0, "`cancel_pending` made no call"
        _expect(f"what started before call {moment + 1}", started, ["running"] * len(started))
        _expect("glideins left", sum(job.count for job in _queued_glideins(adapter)), len(started))
        _expect("the account's other job", other.state, "idle")

    def test_only_as_many_as_asked_are_cancelled(self, adapter: Scheduler) -> None:
        _submit(adapter, 5)
        first = _queued_glideins(adapter)[0]
        first.count = min(first.count, 2)
        adapter.cancel_pending([first])
        _expect_counts("glideins left", _total(adapter).glideins, running=0, idle=5 - first.count)

    def test_removing_ends_running_glideins_too_and_gone_ones_are_no_error(
        self, adapter: Scheduler, cluster: Cluster
    ) -> None:
        (other,) = cluster.add("running", own=True, name="mine")
        _submit(adapter, 2)
        cluster.start(cluster.tasks[-1])
        glideins = _queued_glideins(adapter)
        for _ in range(2):
            adapter.remove(glideins)
        _expect("glideins left", _queued_glideins(adapter), [])
        _expect("the account's other job", other.state, "running")


class AccountingContract(SubmittingContract):
    """The tests of what glideins are charged from, and those of running them."""

    def test_a_glidein_keeps_its_id_and_size_from_its_start_into_the_history(
        self, adapter: Scheduler, stand_in: StandIn, cluster: Cluster
    ) -> None:
        def facts(jobs: Iterable[Job]) -> list[tuple[str, str, int, float]]:
            return sorted((job.id, job.label, job.cpus, job.started_at) for job in jobs)

        _skip_without("ended jobs", stand_in)
        cluster.add("done", age=7200, ended_at=cluster.now - 3000)  # so the history is long enough
        cluster.add("done", own=True, name="mine")
        _submit(adapter, 3)
        for task in cluster.tasks[-2:]:
            cluster.start(task)
        running = [job for job in _queued_glideins(adapter) if job.state is State.RUNNING]
        _expect("each running glidein's `count`", [job.count for job in running], [1, 1])
        cluster.now += 120
        for task in cluster.tasks[-2:]:
            task.state, task.ended_at = "done", cluster.now
        listed = adapter.read(cluster.now - 60).jobs
        answers = {"`read`": [job for job in listed if job.ended_at > cluster.now - 60]}
        if (history := adapter.read_history(cluster.now - 900)) is not None:
            answers["`read_history`"] = history
        for source, ended in answers.items():
            _expect(f"ids, labels, CPUs and starts in {source}", facts(ended), facts(running))
            _expect(f"ends in {source}", [job.ended_at for job in ended], [cluster.now] * 2)


def _expect(what: str, found: object, expected: object) -> None:
    """Spells out both values, as pytest explains a bare `assert` only in test files."""
    __tracebackhide__ = True
    assert found == expected, f"{what}: expected {expected!r}, but found {found!r}"


def _expect_counts(
    what: str, metrics: QueueMetrics | None, *, running: int, idle: int, held: int = 0
) -> QueueMetrics:
    __tracebackhide__ = True
    assert metrics, f"{what}: not counted, as the snapshot's `all_users` is false"
    found = {"running": metrics.running, "idle": metrics.idle, "held": metrics.held}
    _expect(what, found, {"running": running, "idle": idle, "held": held})
    return metrics


def _expect_all_or_error(when: str, adapter: Scheduler, *, running: int, idle: int) -> None:
    __tracebackhide__ = True
    try:
        jobs = _total(adapter).jobs
    except SchedulerError as error:
        assert str(error), f"the error {when} has no message"
    else:
        what = f"jobs {when} (`read` must find all, or raise SchedulerError)"
        _expect_counts(what, jobs, running=running, idle=idle)


def _skip_without(feature: str, stand_in: StandIn) -> None:
    if feature in stand_in.lacks:
        pytest.skip(f"the stand-in lacks {feature}")


def _total(adapter: Scheduler) -> Section:
    return summarize(adapter.read(None), _SITE)[0]


def _launch(adapter: Scheduler, count: int = 1, directives: Sequence[str] = ()) -> Launch:
    kind, shape = Kind(directives=list(directives)), Shape(2, 2048, 1024, 0, 3600)
    logs = adapter.settings.state_dir / "logs"
    return Launch(new_tag(_SITE, "main"), kind, "main", shape, count, "true\n", logs)


def _submit(adapter: Scheduler, count: int) -> None:
    for each in [count] if adapter.has_arrays else [1] * count:
        adapter.submit(_launch(adapter, each))


def _queued_glideins(adapter: Scheduler) -> list[Job]:
    queued = [job for job in adapter.read(None).jobs if job.state is not State.ENDED]
    return [job for job in queued if job.own and job.label.startswith(tag_prefix(None))]


def _read_through_script(adapter: Scheduler, script: str, folder: Path, timeout: float) -> None:
    """Reads the queue through real processes, with one shell script as each of the commands."""
    if not adapter.commands:
        pytest.skip("the adapter lists no `commands`")
    programs = folder / "bin"
    programs.mkdir(exist_ok=True)
    for command in adapter.commands:
        (programs / command).write_text(f"#!/bin/sh\n{script}\n")
        (programs / command).chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(programs), prepend=os.pathsep)
        type(adapter)(adapter.settings, Runner(timeout)).read(None)


def _wait_until(condition: Callable[[], bool], failure: str) -> None:
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline, failure
        time.sleep(0.1)


def _has_ended(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
