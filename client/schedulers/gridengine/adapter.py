"""The adapter for Grid Engine and its forks: its settings, which commands it runs, and when."""

import contextlib
import dataclasses
import grp
import os
import pwd
import re
import shutil
import time
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Annotated, ClassVar

from msgspec.structs import replace

from glideway.client.glidein_settings import Kind
from glideway.client.schedulers.base import PartialHistoryError, ended_glideins
from glideway.client.schedulers.command import (
    CommandScheduler,
    QueuedTask,
    rejected_if,
    try_each,
)
from glideway.client.schedulers.gridengine import limits, submit
from glideway.client.schedulers.gridengine.accounting import has_usage, parse_finished
from glideway.client.schedulers.gridengine.cancel import TaskKey, by_task, choose, task_keys
from glideway.client.schedulers.gridengine.config import Config, User, read_config
from glideway.client.schedulers.gridengine.jobs import (
    date_eligibility,
    describe_unread,
    to_jobs,
    with_details,
)
from glideway.client.schedulers.gridengine.nodes import (
    HOST_VALUES,
    Surroundings,
    count_whole_hosts,
    may_hide_host_values,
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
    parse_host_values,
    parse_listing,
)
from glideway.client.schedulers.gridengine.reservations import read_reservations
from glideway.client.schedulers.launch import Launch
from glideway.client.schedulers.parsing import noting, parsing
from glideway.client.settings import ClientSettings
from glideway.client.snapshot import Job, Limits, Node, Snapshot, State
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


@dataclasses.dataclass(frozen=True)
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
    """Reads with qstat, qconf, qhost, qrstat and qacct. Runs glideins with qsub and its kin."""

    settings_class = GridEngineSettings
    walltime_step = 1
    options: GridEngineSettings
    commands = ("qstat", "qconf", "qhost", "qrstat", "qacct", "qsub", "qhold", "qrls", "qdel")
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
        end_time deleted_by failed exit_status category l pe
        sql sq se srqs sp sprj shgrp su ar global hostname complex_values user_lists xuser_lists
        projects xprojects pe_list pe_name acl xacl entries group_name hostlist enabled limit users
        pes queues hosts to EXCL HOST B BI BP BIP IP BIPC JB_ar qrstat ar_summary id granted_slots
        queue_instance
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
        self._terms: list[limits.Terms] = []  # of the latest reading
        self._eligible: dict[str, float] = {}
        self._qacct_selects_by_end = True
        self._qacct_rests_until = 0.0

    @classmethod
    def installed(cls) -> bool:
        return all(map(shutil.which, ("qstat", "qconf")))  # PBS and Torque have no qconf

    def read(self, ended_since: float | None) -> Snapshot:
        notes: list[str] = []
        with noting(notes, "memory and GPUs of parallel jobs may be miscounted"), _parsing("qconf"):
            self._complexes = self.rarely("complexes", self._read_complexes)
        complexes = self._complexes
        resources = ",".join([*HOST_VALUES, *(each.name for each in complexes.sizes)])
        listing = self._list("*", "prs", "-f", "-F", resources, "-r")
        notes += describe_unread(listing, complexes)
        jobs = to_jobs(listing, complexes, self.account.name)
        self._hold_until_begin_time(jobs)
        details = self._read_details(jobs, listing, ended_since, notes)
        config = self._read_config(listing, notes)
        self._terms = [limits.terms_of(each, config, complexes) for each in listing.instances]
        nodes = self._read_nodes(listing, config, details, notes)
        count_whole_hosts(jobs, listing.rows, nodes, complexes, config)
        if listing.unread_instances:  # one of them may allow more
            self._terms = []
        limits.mark_hopeless(jobs, listing.rows, self._terms, complexes)
        jobs = list(with_details(jobs, details))
        if ended_since is not None and self.options.accounting:
            jobs += self._read_finished(ended_since, {job.id for job in jobs}, notes)
        now = time.time()
        self._eligible = date_eligibility(jobs, self._eligible, now)
        queues = open_queues(listing.instances)
        return Snapshot(
            time=now,
            jobs=jobs,
            nodes=nodes or None,
            partitions=queues,
            notes=notes,
            limits=limits.by_queue(self._terms),
            default_partition="*",
            # A queue without hosts is not listed, and a cloud may give it some when jobs wait.
            lists_all_partitions=config.queue_names == queues.keys(),
        )

    def read_history(self, since: float) -> list[Job] | None:
        if not self.options.accounting:
            return None
        notes: list[str] = []
        try:
            jobs = ended_glideins(self._finished(since, notes, "-o", self.account.name), since)
        except CommandError as error:
            if "accounting: No such file" not in error.stdout + error.stderr:
                raise
            raise PartialHistoryError("Grid Engine has no accounting file here", []) from None
        if notes:
            raise PartialHistoryError(notes[0], jobs)
        if self._may_be_rotated() and not has_usage(self.run("qacct", "-e", _stamp(since))):
            raise PartialHistoryError("Grid Engine's accounting file begins later than that", jobs)
        return jobs

    def _may_be_rotated(self) -> bool:
        """Whether qacct's file has older ones beside it. Over ssh, that cannot be seen."""
        return bool(self.runner.overrides.ssh) or any(_cell().glob("common/accounting[.-]*[0-9]*"))

    def limits_for(self, kind: Kind, queue: str, snapshot: Snapshot) -> Limits:
        """Returns the limits of all the queue instances to which a kind's glideins may go."""
        patterns = [*filter(None, queue.split(",")), *submit.site_options(kind, "-q")]
        terms = limits.wanted(self._terms, patterns)
        if kind.size_directives is not None:  # they may name any resource, or none
            found = replace(limits.limits_over(terms), max_cpus=None, max_memory_mb=None)
        else:
            environment = (
                "" if submit.site_options(kind, "-pe") else self.options.parallel_environment
            )
            found = limits.limits_over(terms, environment, kind.sizing.largest.cpus)
        items = (item.partition("=") for item in submit.site_options(kind, "-l"))
        requests = {name: value or "true" for name, _, value in items}
        # A kind's own amount replaces ours, and `mark_hopeless` judges it once the glidein waits.
        if "{" not in requests.get("h_rt", "{"):
            found = replace(found, max_walltime=None)
        if self._complexes.memory.name in requests:
            found = replace(found, max_memory_mb=None)
        return replace(found, whole_nodes=bool(self._complexes.exclusive_in(requests)))

    def test_submit(self, launch: Launch) -> str | None:
        """Runs `qsub -w v`. The script does nothing, as a site's verifier may undo that option."""
        launch = dataclasses.replace(launch, body="exit 0")
        command, script = [*self.submit_command(launch), "-w", "v"], self.job_script(launch)
        with rejected_if(self.is_refusal):
            try:
                answer = self.run_submit(command, script)
            except CommandError as error:
                if words := submit.verdict(f"{error.stdout}\n{error.stderr}"):
                    return words
                raise
        if ids := self.parse_job_ids(answer):
            try_each(self.run, self.with_ids(self.delete_command, ids[-1:]))
            return "qsub accepted it"
        return submit.verdict(answer) or "qsub -w v accepted it"

    def _read_complexes(self) -> Complexes:
        return self.options.complexes().as_defined(self.run("qconf", "-sc"))

    def _read_config(self, listing: QstatListing, notes: list[str]) -> Config:
        name, environment = self.account.name, self.options.parallel_environment
        if hosts := list(dict.fromkeys(each.host for each in listing.instances)):
            with noting(notes, "access lists and quotas are unknown"), _parsing("qconf"):
                return self.rarely(
                    "config", lambda: read_config(self.run, self._user(), hosts, environment)
                )
        return Config(User(name))

    def _user(self) -> User:
        name = self.account.name
        if not self.runner.overrides.ssh:
            with contextlib.suppress(KeyError):  # a group without a name
                ids = [os.getgid(), *os.getgrouplist(name, pwd.getpwnam(name).pw_gid)]
                return User(name, tuple(grp.getgrgid(each).gr_name for each in ids))
        return User(name)

    def _read_nodes(
        self,
        listing: QstatListing,
        config: Config,
        details: dict[str, JobDetails],
        notes: list[str],
    ) -> list[Node]:
        if not listing.instances:
            notes.append("capacity is unknown: qstat shows no queues to this account")
            return []
        host_values, reservations = {}, []
        if may_hide_host_values(listing.instances, self._complexes):
            names = ",".join(["slots", *(each.name for each in self._complexes.sizes)])
            with noting(notes, "the sizes of hosts may be miscounted"), _parsing("qhost"):
                host_values = parse_host_values(self.run("qhost", "-xml", "-F", names))
        with noting(notes, "coming reservations are unknown"), _parsing("qrstat"):
            reservations = self.rarely("reservations", partial(read_reservations, self.run))
        now = time.time()
        around = Surroundings(
            now=now,
            config=config,
            denied={(each.queue, each.host) for each in self._terms if each.denied},
            host_values=host_values,
            reservations=[each for each in reservations if each.end > now],
            in_reservations={number for number, each in details.items() if each.in_reservation},
        )
        return to_nodes(listing, self._complexes, around)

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
        self, jobs: list[Job], listing: QstatListing, since: float | None, notes: list[str]
    ) -> dict[str, JobDetails]:
        """Reads what the listing lacks: throttles, and running jobs' times and reservations."""
        arrays = [job for job in jobs if job.array_id and job.state is State.IDLE]
        arrays.sort(key=lambda job: -job.count)
        started = [job for job in jobs if since is not None and job.started_at > max(since, 0)]
        reserved = {each.name for each in listing.instances if each.reserved}
        beside = [row.number for row in listing.rows if row.instance in reserved]
        numbers = list(dict.fromkeys([*(job.origin for job in arrays + started), *beside]))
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
        with noting(notes, "finished jobs are unknown"):
            jobs = self._finished(since, notes)
            return [job for job in jobs if job.ended_at >= since and job.id not in present]
        return []

    def _finished(self, since: float, notes: list[str], *options: str) -> list[Job]:
        if time.monotonic() < self._qacct_rests_until:
            raise SchedulerError(
                "qacct was too slow; ask the cluster's admin to rotate the accounting file"
            )
        try:
            output, tool = self._qacct(since, *options), self.settings.tool_attribute
        except CommandError as error:
            if error.code is None:
                self._qacct_rests_until = time.monotonic() + _QACCT_REST
            raise
        with _parsing("qacct"):
            return parse_finished(output, self._complexes, self.account.name, tool, notes)

    def _qacct(self, since: float, *options: str) -> str:
        """Returns the accounting records of jobs that may have ended since then.

        With -E, the option -b selects by end time. Forks that lack -E select by start time.
        """
        if self._qacct_selects_by_end:
            try:
                return self.run("qacct", "-j", "-b", _stamp(since), "-E", "-m", *options)
            except CommandError as error:
                if "usage: qacct" not in error.stdout + error.stderr:
                    raise
                self._qacct_selects_by_end = False
        return self.run("qacct", "-j", "-b", _stamp(since - _LONGEST_RUN), *options)

    def _list(self, user: str, states: str, *options: str) -> QstatListing:
        if not self.runner.overrides.ssh:
            _refuse_default_filters(self.account.name)
        with _parsing("qstat"):
            return parse_listing(self.run("qstat", "-xml", "-u", user, "-s", states, *options))


def _stamp(moment: float) -> str:
    return time.strftime("%Y%m%d%H%M.%S", time.gmtime(max(0, moment)))


def _cell() -> Path:
    return Path(os.environ.get("SGE_ROOT", "/"), os.environ.get("SGE_CELL", "default"))


def _refuse_default_filters(user: str) -> None:
    """Raises SchedulerError if a defaults file makes qstat hide some jobs.

    No option undoes such a filter, and a glidein that it hid would be submitted again.
    """
    for file in (_cell() / "common/sge_qstat", Path(f"~{user}/.sge_qstat")):
        with contextlib.suppress(OSError, RuntimeError):  # no such file, or no home
            if found := _FILTER.search(file.expanduser().read_text(errors="replace")):
                raise SchedulerError(f"{found[1]} in {file} makes qstat hide jobs; remove it")
