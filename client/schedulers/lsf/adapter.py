"""IBM Spectrum LSF 10.1, through its commands."""

import re
import shlex
import shutil
import time
from collections import Counter
from collections.abc import Iterable, Sequence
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
    run_each,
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

# Without LSB_NTRIES, a command prints "LSF is down. Please wait ..." for ever.
_ENVIRONMENT = {"TZ": "UTC0", "LSB_DISPLAY_YEAR": "Y", "LSB_NTRIES": "2"}
_USER_DEFAULTS = ("LSB_BJOBS_", "LSB_BHOSTS_", "LSB_BQUEUES_", "LSF_LSHOSTS_", "LSF_LSLOAD_")
_INSTALLATION = ("LSF_ENVDIR", "LSF_SERVERDIR", "LSF_BINDIR", "LSF_LIBDIR", "EGO_CONFDIR")
_NO_JOBS = re.compile(r"\s*No (unfinished )?job found\s*")  # beside an error, it proves nothing
_NO_GROUPS = re.compile(r"no (user/)?host group", re.IGNORECASE)
_GONE = re.compile(r"already finished|no matching job|is being terminated", re.IGNORECASE)


_parsing = partial(parsing, "LSF 10.1")


class Lsf(Scheduler):
    commands = (
        *("bjobs", "bparams", "badmin", "bhosts", "bqueues", "bmgroup", "lshosts", "lsload"),
        *("bsub", "bstop", "bresume", "bkill"),
    )
    _stopped: frozenset[str] = frozenset()  # glideins that our bstop may have left suspended

    @classmethod
    def installed(cls) -> bool:
        return shutil.which("bjobs") is not None

    def read(self, ended_since: float | None) -> Snapshot:
        notes: list[str] = []
        with _parsing("bparams"):
            parameters = parse_settings(self._run("bparams", "-a"))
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

    def render(self, launch: Launch) -> str:
        return f"# {shlex.join(bsub.command(launch))}\n{bsub.script(launch)}"

    def submit(self, launch: Launch) -> str:
        command, script = bsub.command(launch), bsub.script(launch)
        make_log_dir(launch)
        kept = inherited_environment(*_INSTALLATION)
        with rejected_if(bsub.is_refusal):
            reply = self.runner.run(command, env={"LSB_NTRIES": "1"}, inherit=kept, stdin=script)
        return bsub.parse_reply(reply)

    def cancel_pending(self, jobs: Sequence[Job]) -> None:
        """Only a job in PSUSP cannot start. bstop suspends one that just did, so it is resumed."""
        waiting = {job: state for job, state in self._states(jobs).items() if state in NOT_STARTED}
        if not waiting:
            return
        stopped = [job for job, state in waiting.items() if state != "PSUSP"]
        self._stopped |= set(stopped)
        failure = self._signal("bstop", stopped)
        try:
            states = self._states([job for job in jobs if job.id in waiting])
        except SchedulerError:
            self._signal("bresume", stopped)
            raise
        self._signal("bresume", [j for j in stopped if states.get(j, "PEND") not in NOT_STARTED])
        self._kill([job for job, state in states.items() if state == "PSUSP"])
        if not {"PEND", "WAIT"}.isdisjoint(states.values()):
            raise failure or SchedulerError(NOT_HELD)

    def remove(self, jobs: Sequence[Job]) -> None:
        self._kill(list(self._states(jobs)))

    def tidy_up(self, snapshot: Snapshot, log_dir: Path) -> None:
        """Resumes again, since a slow bstop may land after its bresume."""
        touched = [job for job in ours(snapshot.jobs) if job.id in self._stopped]
        suspended = [job.id for job in touched if job.state is State.HELD and job.started_at]
        self._signal("bresume", suspended)
        self._stopped = frozenset(job.id for job in touched if job.state is not State.ENDED)

    def _states(self, jobs: Sequence[Job]) -> dict[str, str]:
        """Of those jobs that are still queued under our account and their label."""
        if not (labels := {job.id: job.label for job in ours(jobs)}):
            return {}
        rows = self._list(("jobid", "jobindex", "stat", "user", "job_name"), self.account.name)
        with _parsing("bjobs"):
            own = (row for row in rows if row.user == self.account.name)
            return {row.address: row.stat for row in own if labels.get(row.address) == row.name}

    def _signal(self, program: str, ids: Sequence[str]) -> CommandError | None:
        return try_each(self._run, ([program, *some] for some in batches(ids)), _GONE)

    def _kill(self, ids: Sequence[str]) -> None:
        run_each(self._run, (["bkill", *some] for some in batches(ids)), _GONE)

    def _list(self, fields: Iterable[str], user: str, *options: str) -> list[Row]:
        try:
            output = self._run("bjobs", "-u", user, *options, "-X", *_json(fields))
        except CommandError as error:
            if _NO_JOBS.fullmatch(error.stderr or error.stdout):
                return []
            raise
        with _parsing("bjobs"):
            return [] if _NO_JOBS.fullmatch(output) else parse_records(output, Row)

    def _memory_unit(self, notes: list[str]) -> str:
        try:
            with _parsing("badmin"):
                settings = parse_settings(self._run("badmin", "showconf", "mbd"))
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
            queues = parse_queues(self._run("bqueues", "-l"))
        groups = self._host_groups()
        hardware = self._table("HOST_NAME", "lshosts", "-w")
        load = self._table("HOST_NAME", "lsload", "-w", "-I", "mem")
        with _parsing("bhosts or lshosts"):
            hosts = parse_records(self._run("bhosts", "-X", *_json(Host.__struct_fields__)), Host)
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
            return parse_table(self._run(*command), heading)

    def _run(self, *command: str) -> str:
        return self.runner.run(command, env=_ENVIRONMENT, unset=_USER_DEFAULTS)


def _json(fields: Iterable[str]) -> list[str]:
    return ["-o", " ".join(fields), "-json"]
