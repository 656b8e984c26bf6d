"""The adapter for Grid Engine and its forks: its settings, which commands it runs, and when."""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Annotated, ClassVar

from glideway.client.schedulers.command import (
    CommandScheduler,
    QueuedTask,
    try_each,
)
from glideway.client.schedulers.gridengine import submit
from glideway.client.schedulers.gridengine.cancel import TaskKey, by_task, choose, task_keys
from glideway.client.schedulers.gridengine.jobs import date_eligibility, to_jobs, with_details
from glideway.client.schedulers.gridengine.nodes import (
    HOST_VALUES,
    may_hide_slot_limits,
    open_queues,
    to_nodes,
)
from glideway.client.schedulers.gridengine.parse import (
    Complexes,
    JobDetails,
    QstatListing,
    QstatRow,
    parse_complexes,
    parse_details,
    parse_finished,
    parse_listing,
    parse_slot_limits,
)
from glideway.client.schedulers.launch import Launch
from glideway.client.schedulers.parsing import noting, parsing
from glideway.client.settings import ClientSettings
from glideway.client.snapshot import Job, Snapshot, State
from glideway.common.checks import Advice
from glideway.common.errors import ConfigError, SchedulerError
from glideway.common.runner import CommandError, Runner

MAX_DETAILED_JOBS = 2000  # `qstat -j` prints a job's whole environment
_FILTER = re.compile(r"^[^#\n]*?(?<!\S)(-q|-qs|-l|-pe|-U|-ne)(?!\S)", re.MULTILINE)
_LONGEST_RUN = 86400  # how far back to look where qacct selects only by start time
_QACCT_REST = 3600  # seconds without qacct after it timed out


_parsing = partial(parsing, "Grid Engine")


def _gridengine_name(value: object) -> str:
    if not re.fullmatch(r"[\w*][\w.*-]*", name := str(value).strip()):
        raise ValueError("not a name; use one that `qconf -spl` or `qconf -sc` lists")
    return name


@dataclass(frozen=True)
class GridEngineSettings:
    """The table [gridengine] of a site's settings."""

    parallel_environment: Annotated[str, _gridengine_name] = "smp"
    memory_resource: Annotated[str, _gridengine_name] = "h_vmem"
    gpu_resource: Annotated[str, _gridengine_name] = "gpu"
    accounting: bool = True

    def complexes(self) -> Complexes:
        """Returns the two resources as they are assumed to be until `qconf -sc` is read."""
        return Complexes.assumed(self.memory_resource, self.gpu_resource)


class GridEngine(CommandScheduler):
    """Reads with qstat, qconf, qhost and qacct. Runs glideins with qsub, qhold, qrls and qdel."""

    settings_class = GridEngineSettings
    options: GridEngineSettings
    commands = ("qstat", "qconf", "qhost", "qacct", "qsub", "qhold", "qrls", "qdel")
    vocabulary = """
        sc spl u s prs ha f r j b E m q
        job_info queue_info job_list Queue-List name qtype state slots slots_used slots_resv
        slots_total resource type tasks JB_job_number JB_name full_job_name JB_owner
        JB_submission_time JAT_prio JAT_start_time queue_name requested_pe granted_pe hard_request
        hard_req_queue resource_contribution xmlns xsd detailed_job_info djob_info element
        unknown_jobs JB_ja_task_concurrency qhost host queue queuevalue resourcevalue dominance
        pending qw hqw hRwq Rq Eqw Ehqw hr dr dt Rr Rt t ts tS d a au adu o c
        num_proc mem_total mem_free h_vmem s_vmem h_rt s_rt gpu hl hc hf qc qf gc INFINITY
        shortcut relop requestable consumable default urgency INT DOUBLE MEMORY TIME BOOL RSMAP YES
        NO FORCED JOB
        qname owner project jobname jobnumber taskid pe_taskid undefined NONE qsub_time start_time
        end_time failed exit_status category l pe
    """
    environment: ClassVar = {"TZ": "UTC0"}
    unset_variables = ("SGE_DEBUG", "SGE_QSTAT_")
    submit_inherits = (
        *("SGE_ROOT", "SGE_CELL", "SGE_CLUSTER_NAME"),
        *("SGE_QMASTER_PORT", "SGE_EXECD_PORT"),
    )
    job_id_pattern = submit.JOB_ID
    hold_command = ("qhold",)
    release_command = ("qrls",)
    delete_command = ("qdel",)

    def __init__(self, settings: ClientSettings, runner: Runner) -> None:
        super().__init__(settings, runner)
        self._complexes = self.options.complexes()  # until `read` has run qconf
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
            self._complexes = self.options.complexes().as_defined(table)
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

    def doctor_check(self) -> str:
        """Checks that the cluster has what [gridengine] names, as far as the site needs it."""
        try:
            return self._check_names()
        except SchedulerError as error:  # a site can do without qconf
            raise Advice(f"the names in [gridengine] could not be checked: {error}") from None

    def _check_names(self) -> str:
        options, glideins = self.options, self.settings.glideins
        kinds = glideins.partitions.values() if glideins else ()
        sizes = [kind.sizing.largest for kind in kinds if kind.size_directives is None]
        with _parsing("qconf"):
            defined = parse_complexes(self.run("qconf", "-sc"))
        needed = {"memory_resource": options.memory_resource}
        if any(size.gpus for size in sizes):
            needed["gpu_resource"] = options.gpu_resource
        found = [f"the resource {name}" for name in needed.values()]
        if any(size.cpus > 1 for size in sizes):
            self._check_parallel_environment()
            found.append(f"the parallel environment {options.parallel_environment}")
        for setting, name in needed.items():
            if name not in defined:
                raise (ConfigError if sizes else Advice)(
                    f"Grid Engine has no resource {name}; "
                    f"set `gridengine.{setting}` to a name that `qconf -sc` lists"
                )
        return f"Grid Engine has {' and '.join(found)}"

    def _check_parallel_environment(self) -> None:
        wanted = self.options.parallel_environment
        try:
            names = self.run("qconf", "-spl").split()
        except CommandError as error:
            if "no parallel environment" not in error.stderr:
                raise
            names = []
        if not any(fnmatchcase(name, wanted) for name in names):
            raise ConfigError(
                f"Grid Engine has no parallel environment {wanted}, which glideins with several "
                "CPUs need; set `gridengine.parallel_environment` to one that `qconf -spl` lists"
            )

    def submit_command(self, launch: Launch) -> list[str]:
        return submit.command(launch)

    def job_script(self, launch: Launch) -> str:
        return submit.script(launch, self.options.parallel_environment, self._complexes)

    def is_refusal(self, error: CommandError) -> bool:
        return submit.is_refusal(error)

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
        """Runs qdel. If that fails, a new listing shows whether any of the tasks is left."""
        ids = [task.id for task in tasks]
        if failure := try_each(self.run, self.with_ids(self.delete_command, ids)):
            left = self._own_tasks({each.partition(".")[0] for each in ids})
            rows = (left.get((task.id, task.label)) for task in tasks)
            if any(row and "d" not in row.state for row in rows):
                raise failure

    def _own_tasks(self, numbers: set[str]) -> dict[TaskKey, QstatRow]:
        rows = self._list(user := self.account.name, "prs", "-r").rows
        with _parsing("qstat"):
            return by_task(row for row in rows if row.owner == user and row.number in numbers)

    def _hold_until_begin_time(self, jobs: list[Job]) -> None:
        """Marks jobs with a future start time (`qsub -a`) as held. qstat shows them as `qw`."""
        if idle := [job for job in jobs if job.state is State.IDLE]:
            early = {row.number for row in self._list("*", "ha").rows}
            for job in idle:
                job.state = State.HELD if job.origin in early else State.IDLE

    def _read_details(
        self, jobs: list[Job], since: float | None, notes: list[str]
    ) -> dict[str, JobDetails]:
        """Reads what the listing lacks: arrays' throttles, and running jobs' submission times."""
        arrays = [job for job in jobs if job.array_id and job.state is State.IDLE]
        arrays.sort(key=lambda job: -job.count)
        started = [job for job in jobs if since is not None and job.started_at > max(since, 0)]
        numbers = list(dict.fromkeys(job.origin for job in arrays + started))
        if len(numbers) > MAX_DETAILED_JOBS:
            notes.append(
                f"array throttles and waiting times are known for only {MAX_DETAILED_JOBS} jobs"
            )
        if not numbers:
            return {}
        output = self.run("qstat", "-xml", "-j", ",".join(numbers[:MAX_DETAILED_JOBS]))
        with _parsing("qstat"):
            return parse_details(output)

    def _read_finished(self, since: float, present: set[str], notes: list[str]) -> list[Job]:
        if time.monotonic() < self._qacct_rests_until:
            notes.append(
                "finished jobs are unknown: qacct was too slow; "
                "ask the cluster's admin to rotate the accounting file"
            )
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
        """Returns the accounting records of jobs that may have ended since then.

        With -E, the option -b selects by end time. Forks that lack -E select by start time.
        """
        if self._qacct_selects_by_end:
            try:
                return self.run("qacct", "-j", "-b", _stamp(since), "-E", "-m")
            except CommandError as error:
                if "usage: qacct" not in error.stdout + error.stderr:
                    raise
                self._qacct_selects_by_end = False
        return self.run("qacct", "-j", "-b", _stamp(since - _LONGEST_RUN))

    def _list(self, user: str, states: str, *options: str) -> QstatListing:
        if not self.runner.overrides.ssh:
            _refuse_default_filters(self.account.name)
        with _parsing("qstat"):
            return parse_listing(self.run("qstat", "-xml", "-u", user, "-s", states, *options))


def _stamp(moment: float) -> str:
    return time.strftime("%Y%m%d%H%M.%S", time.gmtime(max(0, moment)))


def _refuse_default_filters(user: str) -> None:
    """Raises SchedulerError if a defaults file makes qstat hide some jobs.

    No option undoes such a filter, and a glidein that it hid would be submitted again.
    """
    cell = Path(os.environ.get("SGE_ROOT", "/"), os.environ.get("SGE_CELL", "default"))
    for file in (cell / "common/sge_qstat", Path(f"~{user}/.sge_qstat")):
        with contextlib.suppress(OSError, RuntimeError):  # no such file, or no home
            if found := _FILTER.search(file.expanduser().read_text(errors="replace")):
                raise SchedulerError(f"{found[1]} in {file} makes qstat hide jobs; remove it")
