"""Grid Engine and its forks, through their commands."""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import ClassVar

from glideway.client.schedulers.command import (
    CommandScheduler,
    QueuedTask,
    try_each,
)
from glideway.client.schedulers.gridengine import qsub
from glideway.client.schedulers.gridengine.format import Complexes
from glideway.client.schedulers.gridengine.jobs import date_eligibility, to_jobs, with_details
from glideway.client.schedulers.gridengine.listing import (
    Details,
    Listing,
    Row,
    parse_details,
    parse_listing,
    parse_slot_limits,
)
from glideway.client.schedulers.gridengine.nodes import (
    HOST_VALUES,
    may_hide_slot_limits,
    open_queues,
    to_nodes,
)
from glideway.client.schedulers.gridengine.qacct import parse_finished
from glideway.client.schedulers.gridengine.settings import GridEngineSettings
from glideway.client.schedulers.gridengine.tasks import TaskKey, by_task, choose, task_keys
from glideway.client.schedulers.launch import Launch
from glideway.client.schedulers.parsing import noting, parsing
from glideway.client.settings import ClientSettings
from glideway.client.snapshot import Job, Snapshot, State
from glideway.common.errors import SchedulerError
from glideway.common.runner import CommandError, Runner

MAX_DETAILED_JOBS = 2000  # `qstat -j` prints a job's whole environment
_FILTER = re.compile(r"^[^#\n]*?(?<!\S)(-q|-qs|-l|-pe|-U|-ne)(?!\S)", re.MULTILINE)
_LONGEST_RUN = 86400  # how far back to look where qacct selects only by start time
_QACCT_REST = 3600  # seconds without qacct after it timed out


_parsing = partial(parsing, "Grid Engine")


class GridEngine(CommandScheduler):
    settings_class = GridEngineSettings
    options: GridEngineSettings
    commands = ("qstat", "qconf", "qhost", "qacct", "qsub", "qhold", "qrls", "qdel")
    environment: ClassVar = {"TZ": "UTC0"}
    unset_variables = ("SGE_DEBUG", "SGE_QSTAT_")
    submit_inherits = (
        *("SGE_ROOT", "SGE_CELL", "SGE_CLUSTER_NAME"),
        *("SGE_QMASTER_PORT", "SGE_EXECD_PORT"),
    )
    job_id_pattern = qsub.JOB_ID
    hold_command = ("qhold",)
    release_command = ("qrls",)
    delete_command = ("qdel",)

    def __init__(self, settings: ClientSettings, runner: Runner) -> None:
        super().__init__(settings, runner)
        self._complexes = Complexes.assumed(self.options)  # until a reading tells
        self._eligible: dict[str, float] = {}
        self._qacct_selects_by_end = True
        self._qacct_rests_until = 0.0

    @classmethod
    def installed(cls) -> bool:
        return all(map(shutil.which, ("qstat", "qconf")))  # PBS and Torque have no qconf

    def read(self, ended_since: float | None) -> Snapshot:
        notes: list[str] = []
        with noting(notes, "memory and GPUs of parallel jobs may be miscounted"), _parsing("qconf"):
            table = self.run("qconf", "-sc")
            self._complexes = Complexes.assumed(self.options).as_defined(table)
        resources = ",".join([*HOST_VALUES, *(each.name for each in self._complexes)])
        listing = self._list("*", "prs", "-f", "-F", resources, "-r")
        with _parsing("qstat"):
            jobs = to_jobs(listing, self._complexes, self.account.name)
        self._hold_until_begin_time(jobs)
        jobs = list(with_details(jobs, self._read_details(jobs, ended_since, notes)))
        if ended_since is not None and self.options.accounting:
            jobs += self._read_finished(ended_since, {job.id for job in jobs}, notes)
        now = time.time()
        self._eligible = date_eligibility(jobs, self._eligible, now)
        if not listing.instances:
            notes.append("capacity is unknown: qstat shows no queues to this account")
        slot_limits = {}
        if may_hide_slot_limits(listing.instances):
            with noting(notes, "CPUs of shared hosts may be miscounted"), _parsing("qhost"):
                slot_limits = parse_slot_limits(self.run("qhost", "-xml", "-q", "-F", "slots"))
        return Snapshot(
            time=now,
            jobs=jobs,
            nodes=to_nodes(listing, self._complexes, slot_limits) or None,
            partitions=open_queues(listing.instances),
            notes=notes,
        )

    def submit_command(self, launch: Launch) -> list[str]:
        return qsub.command(launch)

    def job_script(self, launch: Launch) -> str:
        return qsub.script(launch, self.options.parallel_environment, self._complexes)

    def is_refusal(self, error: CommandError) -> bool:
        return qsub.is_refusal(error)

    def list_tasks(self, jobs: Sequence[Job]) -> list[QueuedTask]:
        rows = self._own_tasks({job.origin for job in jobs})
        return [
            QueuedTask(*key, waiting=rows[key].waits, held="h" in rows[key].state)
            for key in dict.fromkeys(key for job in jobs for key in task_keys(job))
            if key in rows
        ]

    def find_tasks(self, jobs: Sequence[Job]) -> list[QueuedTask]:
        return choose(jobs, self.list_tasks(jobs))

    def needs_hold(self, task: QueuedTask) -> bool:
        return True  # "h" also stands for a dependency, which may be met at any moment

    def delete(self, tasks: Sequence[QueuedTask], *, only_waiting: bool) -> None:
        """If qdel fails, the queue shows whether that was only about tasks that are gone."""
        ids = [task.id for task in tasks]
        if failure := try_each(self.run, self.with_ids(self.delete_command, ids)):
            left = self._own_tasks({each.partition(".")[0] for each in ids})
            rows = (left.get((task.id, task.label)) for task in tasks)
            if any(row and "d" not in row.state for row in rows):
                raise failure

    def _own_tasks(self, numbers: set[str]) -> dict[TaskKey, Row]:
        rows = self._list(user := self.account.name, "prs", "-r").rows
        with _parsing("qstat"):
            return by_task(row for row in rows if row.owner == user and row.number in numbers)

    def _hold_until_begin_time(self, jobs: list[Job]) -> None:
        """Such a job shows as plain `qw`."""
        if idle := [job for job in jobs if job.state is State.IDLE]:
            early = {row.number for row in self._list("*", "ha").rows}
            for job in idle:
                job.state = State.HELD if job.origin in early else State.IDLE

    def _read_details(
        self, jobs: list[Job], since: float | None, notes: list[str]
    ) -> dict[str, Details]:
        """The list lacks the throttles of arrays, and when the jobs that run were submitted."""
        arrays = [job for job in jobs if job.array_id and job.state is State.IDLE]
        arrays.sort(key=lambda job: -job.count)
        started = [job for job in jobs if since is not None and job.started_at > max(since, 0)]
        numbers = list(dict.fromkeys(job.origin for job in arrays + started))
        if len(numbers) > MAX_DETAILED_JOBS:
            notes.append(f"throttles and waits are read for {MAX_DETAILED_JOBS} jobs, not for all")
        if not numbers:
            return {}
        output = self.run("qstat", "-xml", "-j", ",".join(numbers[:MAX_DETAILED_JOBS]))
        with _parsing("qstat"):
            return parse_details(output)

    def _read_finished(self, since: float, present: set[str], notes: list[str]) -> list[Job]:
        if time.monotonic() < self._qacct_rests_until:
            notes.append("finished jobs are unknown: qacct was too slow; rotate its file")
            return []
        try:
            with _parsing("qacct"):
                output, tool = self._qacct(since), self.settings.tool_attribute
                jobs = parse_finished(output, self._complexes, self.account.name, tool)
        except SchedulerError as error:
            if isinstance(error, CommandError) and error.code is None:
                self._qacct_rests_until = time.monotonic() + _QACCT_REST
            notes.append(f"finished jobs are unknown: {error}")
            return []
        return [job for job in jobs if job.ended_at >= since and job.id not in present]

    def _qacct(self, since: float) -> str:
        """Not every fork has -E, with which -b means the end."""
        if self._qacct_selects_by_end:
            try:
                return self.run("qacct", "-j", "-b", _stamp(since), "-E", "-m")
            except CommandError as error:
                if "usage: qacct" not in error.stdout + error.stderr:
                    raise
                self._qacct_selects_by_end = False
        return self.run("qacct", "-j", "-b", _stamp(since - _LONGEST_RUN))

    def _list(self, user: str, states: str, *options: str) -> Listing:
        if not self.runner.overrides.ssh:
            _refuse_default_filters(self.account.name)
        with _parsing("qstat"):
            return parse_listing(self.run("qstat", "-xml", "-u", user, "-s", states, *options))


def _stamp(moment: float) -> str:
    return time.strftime("%Y%m%d%H%M.%S", time.gmtime(max(0, moment)))


def _refuse_default_filters(user: str) -> None:
    """No option undoes these, and a glidein that they hid would be submitted again."""
    cell = Path(os.environ.get("SGE_ROOT", "/"), os.environ.get("SGE_CELL", "default"))
    for file in (cell / "common/sge_qstat", Path(f"~{user}/.sge_qstat")):
        with contextlib.suppress(OSError, RuntimeError):  # no such file, or no home
            if found := _FILTER.search(file.expanduser().read_text(errors="replace")):
                raise SchedulerError(f"{found[1]} in {file} makes qstat hide jobs; remove it")
