"""Grid Engine and its forks, through their commands."""

import contextlib
import os
import re
import shlex
import shutil
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from glideway.client.schedulers.base import Scheduler
from glideway.client.schedulers.command import (
    NOT_HELD,
    batches,
    inherited_environment,
    make_log_dir,
    ours,
    rejected_if,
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
from glideway.client.schedulers.gridengine.tasks import Task, by_task, choose
from glideway.client.schedulers.launch import Launch
from glideway.client.schedulers.parsing import noting, parsing
from glideway.client.settings import ClientSettings
from glideway.client.snapshot import Job, Snapshot, State
from glideway.common.errors import SchedulerError
from glideway.common.runner import CommandError, Runner

MAX_DETAILED_JOBS = 2000  # `qstat -j` prints a job's whole environment
_CLUSTER = ("SGE_ROOT", "SGE_CELL", "SGE_CLUSTER_NAME", "SGE_QMASTER_PORT", "SGE_EXECD_PORT")
_FILTER = re.compile(r"^[^#\n]*?(?<!\S)(-q|-qs|-l|-pe|-U|-ne)(?!\S)", re.MULTILINE)
_LONGEST_RUN = 86400  # how far back to look where qacct selects only by start time
_QACCT_REST = 3600  # seconds without qacct after it timed out


_parsing = partial(parsing, "Grid Engine")


class GridEngine(Scheduler):
    settings_class = GridEngineSettings
    options: GridEngineSettings
    commands = ("qstat", "qconf", "qhost", "qacct", "qsub", "qhold", "qrls", "qdel")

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
            table = self._run("qconf", "-sc")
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
                slot_limits = parse_slot_limits(self._run("qhost", "-xml", "-q", "-F", "slots"))
        return Snapshot(
            time=now,
            jobs=jobs,
            nodes=to_nodes(listing, self._complexes, slot_limits) or None,
            partitions=open_queues(listing.instances),
            notes=notes,
        )

    def render(self, launch: Launch) -> str:
        return f"# {shlex.join(qsub.command(launch))}\n{self._script(launch)}"

    def submit(self, launch: Launch) -> str:
        command, script = qsub.command(launch), self._script(launch)
        make_log_dir(launch)
        kept = inherited_environment(*_CLUSTER)
        with rejected_if(qsub.is_refusal):
            return qsub.parse_reply(self.runner.run(command, inherit=kept, stdin=script))

    def cancel_pending(self, jobs: Sequence[Job]) -> None:
        """qdel takes no condition, so only a hold rules out a start."""
        if not (jobs := ours(jobs)):
            return
        before = self._own_tasks(jobs)
        if not (wanted := [task for task in choose(jobs, before) if before[task].waits]):
            return
        failure = self._change("qhold", wanted)
        after = self._own_tasks(jobs)
        held = [task for task in wanted if task in after and "h" in after[task].state]
        self._change("qrls", [task for task in held if not after[task].waits])
        self._delete([task for task in held if after[task].waits], jobs)
        if any(after[task].waits for task in (after.keys() & wanted).difference(held)):
            raise failure or SchedulerError(NOT_HELD)

    def remove(self, jobs: Sequence[Job]) -> None:
        if jobs := ours(jobs):
            self._delete(choose(jobs, self._own_tasks(jobs)), jobs)

    def _script(self, launch: Launch) -> str:
        return qsub.script(launch, self.options.parallel_environment, self._complexes)

    def _own_tasks(self, jobs: Sequence[Job]) -> dict[Task, Row]:
        numbers = {job.origin for job in jobs}
        rows = self._list(user := self.account.name, "prs", "-r").rows
        with _parsing("qstat"):
            return by_task(row for row in rows if row.owner == user and row.number in numbers)

    def _delete(self, tasks: Sequence[Task], jobs: Sequence[Job]) -> None:
        if failure := self._change("qdel", tasks):
            left = self._own_tasks(jobs)
            if any(task in left and "d" not in left[task].state for task in tasks):
                raise failure

    def _change(self, program: str, tasks: Sequence[Task]) -> CommandError | None:
        ids = [task.id for task in tasks]
        return try_each(self._run, ([program, *some] for some in batches(ids)))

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
        output = self._run("qstat", "-xml", "-j", ",".join(numbers[:MAX_DETAILED_JOBS]))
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
                return self._run("qacct", "-j", "-b", _stamp(since), "-E", "-m")
            except CommandError as error:
                if "usage: qacct" not in error.stdout + error.stderr:
                    raise
                self._qacct_selects_by_end = False
        return self._run("qacct", "-j", "-b", _stamp(since - _LONGEST_RUN))

    def _list(self, user: str, states: str, *options: str) -> Listing:
        if not self.runner.overrides.ssh:
            _refuse_default_filters(self.account.name)
        with _parsing("qstat"):
            return parse_listing(self._run("qstat", "-xml", "-u", user, "-s", states, *options))

    def _run(self, *command: str) -> str:
        return self.runner.run(command, env={"TZ": "UTC0"}, unset=("SGE_DEBUG", "SGE_QSTAT_"))


def _stamp(moment: float) -> str:
    return time.strftime("%Y%m%d%H%M.%S", time.gmtime(max(0, moment)))


def _refuse_default_filters(user: str) -> None:
    """No option undoes these, and a glidein that they hid would be submitted again."""
    cell = Path(os.environ.get("SGE_ROOT", "/"), os.environ.get("SGE_CELL", "default"))
    for file in (cell / "common/sge_qstat", Path(f"~{user}/.sge_qstat")):
        with contextlib.suppress(OSError, RuntimeError):  # no such file, or no home
            if found := _FILTER.search(file.expanduser().read_text(errors="replace")):
                raise SchedulerError(f"{found[1]} in {file} makes qstat hide jobs; remove it")
