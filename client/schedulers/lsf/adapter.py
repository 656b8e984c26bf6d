"""The adapter for IBM Spectrum LSF 10.1: which commands it runs, and when."""

import re
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from functools import partial
from pathlib import Path
from typing import ClassVar

from msgspec.structs import replace

from glideway.client.glidein_settings import Kind
from glideway.client.schedulers.command import (
    CommandScheduler,
    QueuedTask,
    ours,
    try_each,
)
from glideway.client.schedulers.launch import Launch
from glideway.client.schedulers.lsf import submit
from glideway.client.schedulers.lsf.parse import (
    JOB_FIELDS,
    MEGABYTES,
    NOT_STARTED,
    TOOL_FIELDS,
    BhostsRecord,
    BjobsRecord,
    Reservations,
    WordsByName,
    parse_records,
    parse_settings,
    parse_table,
    reserved_memory,
    to_jobs,
    to_nodes,
)
from glideway.client.schedulers.lsf.queues import LsfQueue, parse_queues, reserves_per_task
from glideway.client.schedulers.parsing import noting, parsing
from glideway.client.snapshot import Job, Limits, Node, Snapshot, State
from glideway.common.errors import SchedulerError
from glideway.common.runner import CommandError

_NO_JOBS = re.compile(r"\s*No (unfinished )?job found\s*")  # must be all that bjobs said
_NO_GROUPS = re.compile(r"no (user/)?host group", re.IGNORECASE)


_parsing = partial(parsing, "LSF 10.1")


class Lsf(CommandScheduler):
    """Reads with bjobs, bhosts and others. Runs glideins with bsub, bstop, bresume and bkill."""

    commands = (
        *("bjobs", "bparams", "badmin", "bhosts", "bqueues", "bmgroup", "lshosts", "lsload"),
        *("bsub", "bstop", "bresume", "bkill"),
    )
    vocabulary = """
        u all a X o json l r w I showconf mbd COMMAND JOBS HOSTS RECORDS ERROR
        jobid stat jobindex user queue job_name pend_reason submit_time specified_start_time
        ipendtime start_time finish_time runtimelimit slots nreq_slot exec_host combined_resreq
        memlimit job_description job_group proj_name application command exit_reason
        TERM_RUNLIMIT TERM_MEMLIMIT TERM_PREEMPT TERM_OWNER TERM_ADMIN TERM_FORCE_OWNER
        TERM_FORCE_ADMIN TERM_ZOMBIE
        RUN PROV PEND WAIT PSUSP USUSP SSUSP DONE EXIT UNKWN ZOMBI L E
        job dependency condition not satisfied specified start time running element limit unfinished
        found
        select order rusage span ptile mem host hosts task ngpus_physical ngpus_excl_p ngpus_excl_t
        ngpus_shared Kbytes Mbytes Gbytes Tbytes
        host_name status MAX njobs ngpus ngpus_alloc ok closed_Full closed_Adm closed_Busy
        closed_Excl closed_LIM unavail unreach type model cpuf ncpus maxmem maxswp server RESOURCES
        GROUP_NAME PRIO NICE USERS Open Closed Active Inact Inact_Win Inact_Adm others
        RESOURCE_RESERVE_PER_TASK RESOURCE_RESERVE_PER_SLOT SECURE_JOB_INFO_LEVEL CLEAN_PERIOD
        LSF_UNIT_FOR_LIMITS Y N ABS_RUNLIMIT DEFAULT_QUEUE QUEUE_NAME DEFAULT MAXIMUM LIMITS
        RUNLIMIT TASKLIMIT PROCLIMIT MEMLIMIT min of SCHEDULING POLICIES ONLY_INTERACTIVE
    """
    # Without LSB_NTRIES, a command prints "LSF is down. Please wait ..." for ever.
    environment: ClassVar = {"TZ": "UTC0", "LSB_DISPLAY_YEAR": "Y", "LSB_NTRIES": "2"}
    unset_variables = ("LSB_BJOBS_", "LSB_BHOSTS_", "LSB_BQUEUES_", "LSF_LSHOSTS_", "LSF_LSLOAD_")
    submit_inherits = ("LSF_ENVDIR", "LSF_SERVERDIR", "LSF_BINDIR", "LSF_LIBDIR", "EGO_CONFDIR")
    submit_environment: ClassVar = {"LSB_NTRIES": "1"}
    job_id_pattern = re.compile(r"^Job <(\d+)> is submitted", re.MULTILINE)
    hold_command = ("bstop",)
    hold_suspends = True
    release_command = ("bresume",)
    delete_command = ("bkill",)
    gone_pattern = re.compile(r"already finished|no matching job|is being terminated", re.I)

    _stopped: frozenset[str] = frozenset()  # glideins that our bstop may have left suspended

    def read(self, ended_since: float | None) -> Snapshot:
        notes: list[str] = []
        with _parsing("bparams"):
            parameters = parse_settings(self.run("bparams", "-a"))
        rules = Reservations(self._memory_unit(notes), reserves_per_task(parameters))
        tool_field = self._tool_field(notes)
        users = self.account.name if self.settings.own_jobs_only else "all"
        ended = [] if ended_since is None else ["-a"]
        rows = self._list(dict.fromkeys([*JOB_FIELDS, tool_field or "jobid"]), users, *ended)
        now = time.time()
        with _parsing("bjobs"):
            jobs = to_jobs(rows, now, self.account.name, rules, notes, tool_field)
        level = parameters.get("SECURE_JOB_INFO_LEVEL", "0") if self.account.uid else "0"
        hidden = level in ("2", "3", "4")
        if hidden or level in ("1", "5"):
            what = "other users' jobs" if hidden else "why others' jobs wait, and what they ask for"
            notes.append(f"LSF hides {what} (SECURE_JOB_INFO_LEVEL={level})")
        kept = parameters.get("CLEAN_PERIOD", "")
        if ended_since is not None and kept.isdecimal() and float(kept) < now - ended_since:
            notes.append(
                "`submitted` may miss short jobs: LSF forgets ended jobs after "
                "CLEAN_PERIOD, and the previous reading is older"
            )
        all_users = users == "all" and not hidden
        snapshot = Snapshot(time=now, jobs=jobs, nodes=None, all_users=all_users, notes=notes)
        with noting(notes, "capacity is unknown, as are the queues' limits"):
            queues = self._add_queues(snapshot, parameters)
            with noting(notes, "capacity is unknown"):
                snapshot.nodes = self._read_nodes(queues, reserved_memory(rows, jobs), notes)
        return snapshot

    def limits_for(self, kind: Kind, queue: str, snapshot: Snapshot) -> Limits:
        """Returns the limits of the queue that bsub is given, as the kind's options change them.

        Of several queues LSF picks one that suits the job, so then no limit is certain.
        """
        names = submit.queues(kind, queue) or snapshot.default_partition.split()
        limits = Limits()
        if len(names) == 1 and snapshot.limits:
            limits = snapshot.limits.get(names[0], Limits(denied="LSF has no such queue"))
        own = submit.site_options(kind)
        if kind.size_directives is not None or " -n " in own:
            limits = replace(limits, min_cpus=None, max_cpus=None)
        if kind.size_directives is not None or " -M " in own:
            limits = replace(limits, max_memory_mb=None)
        if " -W " in own:
            limits = replace(limits, max_walltime=None)
        return replace(limits, whole_nodes=submit.is_exclusive(kind))

    def submit_command(self, launch: Launch) -> list[str]:
        return submit.command(launch)

    def job_script(self, launch: Launch) -> str:
        return submit.script(launch)

    def is_refusal(self, error: CommandError) -> bool:
        return submit.is_refusal(error)

    def list_tasks(self, jobs: Sequence[Job]) -> list[QueuedTask]:
        """Lists our jobs. Only one in the state PSUSP counts as held, since it cannot start."""
        rows = self._list(("jobid", "jobindex", "stat", "user", "job_name"), self.account.name)
        with _parsing("bjobs"):
            return [
                QueuedTask(row.address, row.name, row.stat in NOT_STARTED, row.stat == "PSUSP")
                for row in rows
                if row.user == self.account.name
            ]

    def hold(self, ids: Sequence[str]) -> CommandError | None:
        self._stopped |= set(ids)
        return try_each(self.run, self.with_ids(self.hold_command, ids), self.gone_pattern)

    def tidy_up(self, snapshot: Snapshot, log_dir: Path) -> None:
        """Resumes glideins that we left suspended: a slow bstop may act after its bresume."""
        touched = [job for job in ours(snapshot.jobs) if job.id in self._stopped]
        suspended = [job.id for job in touched if job.state is State.HELD and job.started_at]
        self.release(suspended)
        self._stopped = frozenset(job.id for job in touched if job.state is not State.ENDED)

    def _list(self, fields: Iterable[str], user: str, *options: str) -> list[BjobsRecord]:
        try:
            output = self.run("bjobs", "-u", user, *options, "-X", *_json(fields))
        except CommandError as error:
            if _NO_JOBS.fullmatch(error.stderr or error.stdout):
                return []
            raise
        with _parsing("bjobs"):
            return [] if _NO_JOBS.fullmatch(output) else parse_records(output, BjobsRecord)

    def _memory_unit(self, notes: list[str]) -> str:
        try:
            with _parsing("badmin"):
                settings = self.rarely(
                    "lsf.conf", lambda: parse_settings(self.run("badmin", "showconf", "mbd"))
                )
        except SchedulerError as error:
            notes.append(f"jobs' memory is taken to be in MB (LSF_UNIT_FOR_LIMITS): {error}")
            return "M"
        unit = settings.get("LSF_UNIT_FOR_LIMITS", "").strip('"')[:1].upper()
        return unit if unit in MEGABYTES else "M"

    def _tool_field(self, notes: list[str]) -> str:
        attribute = (self.settings.tool_attribute or "").lower()
        if attribute and attribute not in ("name", *TOOL_FIELDS):
            notes.append(f"`tool_attribute` has no effect; use one of {', '.join(TOOL_FIELDS)}")
            return ""
        return "job_name" if attribute == "name" else attribute

    def _add_queues(self, snapshot: Snapshot, parameters: Mapping[str, str]) -> list[LsfQueue]:
        with _parsing("bqueues"):
            queues = parse_queues(self.run("bqueues", "-l"))
        if unreadable := sum(not queue.status for queue in queues):
            snapshot.notes.append(f"bqueues shows no status that we know for {unreadable} queue(s)")
        accepting = None
        if not all(queue.for_everyone for queue in queues):
            with noting(snapshot.notes, "queues' USERS are taken to admit us"):
                accepting = self.rarely("our queues", self._read_our_queues)
        snapshot.partitions = {q.name: q.status == "Open:Active" for q in queues if q.status}
        snapshot.limits = {queue.name: queue.limits(parameters, accepting) for queue in queues}
        defaults = parameters.get("DEFAULT_QUEUE", "").split()
        if len(defaults) == 1 and defaults[0] in snapshot.limits:
            snapshot.default_partition = defaults[0]
        return queues

    def _read_our_queues(self) -> Set[str]:
        """Asks LSF which queues accept our account, since only it knows its user groups."""
        try:
            return set(self._table("QUEUE_NAME", "bqueues", "-w", "-u", self.account.name))
        except CommandError:  # its words may name the account
            raise SchedulerError("`bqueues -u` failed for this account") from None

    def _read_nodes(
        self, queues: Sequence[LsfQueue], reserved: Counter[str], notes: list[str]
    ) -> list[Node]:
        groups = self._host_groups()
        hardware = self._table("HOST_NAME", "lshosts", "-w")
        load = self._table("HOST_NAME", "lsload", "-w", "-I", "mem")
        with _parsing("bhosts or lshosts"):
            hosts = parse_records(
                self.run("bhosts", "-X", *_json(BhostsRecord.__struct_fields__)), BhostsRecord
            )
            members = {queue.name: queue.hosts for queue in queues}
            return to_nodes(hosts, members, groups, hardware, load, reserved, notes)

    def _host_groups(self) -> WordsByName:
        try:
            return self._table("GROUP_NAME", "bmgroup", "-r", "-w")
        except CommandError as error:
            if _NO_GROUPS.search(error.stderr):
                return {}
            raise

    def _table(self, heading: str, *command: str) -> WordsByName:
        with _parsing(command[0]):
            return parse_table(self.run(*command), heading)


def _json(fields: Iterable[str]) -> list[str]:
    return ["-o", " ".join(fields), "-json"]
