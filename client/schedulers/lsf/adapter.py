"""IBM Spectrum LSF 10.1, through its commands."""

import re
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import ClassVar

from glideway.client.schedulers.command import (
    CommandScheduler,
    QueuedTask,
    ours,
    try_each,
)
from glideway.client.schedulers.launch import Launch
from glideway.client.schedulers.lsf import bsub
from glideway.client.schedulers.lsf.format import MEGABYTES, parse_records, parse_settings
from glideway.client.schedulers.lsf.hosts import Host, Table, parse_queues, parse_table, to_nodes
from glideway.client.schedulers.lsf.jobs import (
    JOB_FIELDS,
    NOT_STARTED,
    TOOL_FIELDS,
    Reservations,
    Row,
    reserved_memory,
    to_jobs,
)
from glideway.client.schedulers.parsing import noting, parsing
from glideway.client.snapshot import Job, Node, Snapshot, State
from glideway.common.errors import SchedulerError
from glideway.common.runner import CommandError

_NO_JOBS = re.compile(r"\s*No (unfinished )?job found\s*")  # beside an error, it proves nothing
_NO_GROUPS = re.compile(r"no (user/)?host group", re.IGNORECASE)


_parsing = partial(parsing, "LSF 10.1")


class Lsf(CommandScheduler):
    commands = (
        *("bjobs", "bparams", "badmin", "bhosts", "bqueues", "bmgroup", "lshosts", "lsload"),
        *("bsub", "bstop", "bresume", "bkill"),
    )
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
        per_task = (parameters.get(f"RESOURCE_RESERVE_PER_{each}") for each in ("TASK", "SLOT"))
        rules = Reservations(self._memory_unit(notes), not {"Y", "y"}.isdisjoint(per_task))
        tool_field = self._tool_field(notes)
        users = self.account.name if self.settings.own_jobs_only else "all"
        ended = [] if ended_since is None else ["-a"]
        rows = self._list(dict.fromkeys([*JOB_FIELDS, tool_field or "jobid"]), users, *ended)
        now = time.time()
        with _parsing("bjobs"):
            jobs = to_jobs(rows, now, self.account.name, rules, tool_field)
        level = parameters.get("SECURE_JOB_INFO_LEVEL", "0") if self.account.uid else "0"
        hidden = level in ("2", "3", "4")
        if hidden or level in ("1", "5"):
            what = "other users' jobs" if hidden else "why others' jobs wait, and what they ask for"
            notes.append(f"LSF hides {what} (SECURE_JOB_INFO_LEVEL={level})")
        kept = parameters.get("CLEAN_PERIOD", "")
        if ended_since is not None and kept.isdecimal() and float(kept) < now - ended_since:
            notes.append("`submitted` may miss short jobs: LSF forgot them (CLEAN_PERIOD)")
        all_users = users == "all" and not hidden
        snapshot = Snapshot(time=now, jobs=jobs, nodes=None, all_users=all_users, notes=notes)
        with noting(notes, "capacity is unknown"):
            snapshot.nodes, snapshot.partitions = self._read_nodes(reserved_memory(rows, jobs))
        return snapshot

    def submit_command(self, launch: Launch) -> list[str]:
        return bsub.command(launch)

    def job_script(self, launch: Launch) -> str:
        return bsub.script(launch)

    def is_refusal(self, error: CommandError) -> bool:
        return bsub.is_refusal(error)

    def list_tasks(self, jobs: Sequence[Job]) -> list[QueuedTask]:
        """Only a job in PSUSP cannot start."""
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
        """Resumes again, since a slow bstop may land after its bresume."""
        touched = [job for job in ours(snapshot.jobs) if job.id in self._stopped]
        suspended = [job.id for job in touched if job.state is State.HELD and job.started_at]
        self.release(suspended)
        self._stopped = frozenset(job.id for job in touched if job.state is not State.ENDED)

    def _list(self, fields: Iterable[str], user: str, *options: str) -> list[Row]:
        try:
            output = self.run("bjobs", "-u", user, *options, "-X", *_json(fields))
        except CommandError as error:
            if _NO_JOBS.fullmatch(error.stderr or error.stdout):
                return []
            raise
        with _parsing("bjobs"):
            return [] if _NO_JOBS.fullmatch(output) else parse_records(output, Row)

    def _memory_unit(self, notes: list[str]) -> str:
        try:
            with _parsing("badmin"):
                settings = parse_settings(self.run("badmin", "showconf", "mbd"))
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

    def _read_nodes(self, reserved: Counter[str]) -> tuple[list[Node], dict[str, bool]]:
        with _parsing("bqueues"):
            queues = parse_queues(self.run("bqueues", "-l"))
        groups = self._host_groups()
        hardware = self._table("HOST_NAME", "lshosts", "-w")
        load = self._table("HOST_NAME", "lsload", "-w", "-I", "mem")
        with _parsing("bhosts or lshosts"):
            hosts = parse_records(self.run("bhosts", "-X", *_json(Host.__struct_fields__)), Host)
            nodes = to_nodes(hosts, queues, groups, hardware, load, reserved)
        return nodes, {queue.name: queue.open for queue in queues}

    def _host_groups(self) -> Table:
        try:
            return self._table("GROUP_NAME", "bmgroup", "-r", "-w")
        except CommandError as error:
            if _NO_GROUPS.search(error.stderr):
                return {}
            raise

    def _table(self, heading: str, *command: str) -> Table:
        with _parsing(command[0]):
            return parse_table(self.run(*command), heading)


def _json(fields: Iterable[str]) -> list[str]:
    return ["-o", " ".join(fields), "-json"]
