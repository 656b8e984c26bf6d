"""The adapter for Slurm 20.11 and later: which commands it runs, and when."""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import ClassVar

from glideway.client.glidein_settings import Kind
from glideway.client.schedulers.base import PartialHistoryError, ended_glideins
from glideway.client.schedulers.command import (
    CommandScheduler,
    QueuedTask,
    batches,
    run_each,
)
from glideway.client.schedulers.launch import Launch
from glideway.client.schedulers.parsing import noting
from glideway.client.schedulers.slurm import history, submit
from glideway.client.schedulers.slurm.cancel import (
    TASK_COLUMNS,
    SqueueTask,
    choose,
    parse_task,
    scancel_arguments,
)
from glideway.client.schedulers.slurm.cluster.reader import ClusterReader, reading
from glideway.client.schedulers.slurm.cluster.rules import Rules
from glideway.client.schedulers.slurm.controller import Controller, parse_controller
from glideway.client.schedulers.slurm.options import kind_options
from glideway.client.schedulers.slurm.parse import (
    FINISHED_STATES,
    JOB_COLUMNS,
    ColumnFormat,
    SqueueRow,
    mixed_arrays,
    occupancy,
    parse_rows,
    to_jobs,
    unfold,
)
from glideway.client.schedulers.slurm.vocabulary import VOCABULARY
from glideway.client.settings import ClientSettings
from glideway.client.snapshot import Job, Limits, Snapshot, State
from glideway.common.allocation.tags import tag_prefix
from glideway.common.config.loader import suggest
from glideway.common.config.units import format_duration
from glideway.common.errors import ConfigError, RejectedError, SchedulerError
from glideway.common.runner import CommandError, Runner

_TOOL_COLUMNS = {"name": "Name", "comment": "Comment", "wckey": "WCKey", "account": "Account"}
_FINISHED = f"--states={FINISHED_STATES}"
_SHORTEST_RETENTION = 3600  # the least that PurgeJobAfter can be


class Slurm(CommandScheduler):
    """Reads with squeue, scontrol, sacctmgr and sacct. Runs glideins with sbatch and scancel."""

    # sinfo is never run, but a site's settings may still override it.
    commands = ("squeue", "sinfo", "scontrol", "sacctmgr", "sacct", "sbatch", "scancel")
    vocabulary = VOCABULARY
    environment: ClassVar = {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0", "TZ": "UTC0"}
    unset_variables = (
        *("SQUEUE_", "SINFO_", "SCONTROL_", "SCANCEL_", "SACCT_"),
        *("SLURM_CLUSTERS", "SLURM_DEBUG_FLAGS", "SLURM_JSON", "SLURM_YAML"),
    )
    submit_inherits = ("SLURM_CONF", "SLURM_CONF_SERVER")
    job_id_pattern = submit.JOB_ID
    refusal_pattern = submit.REFUSAL
    doubt_pattern = submit.DOUBT
    hold_command = ("scontrol", "uhold")  # on a running job, it only zeroes the priority
    release_command = ("scontrol", "release")
    delete_command = ("scancel",)
    gone_pattern = re.compile(r"invalid job id|already (finished|complet)", re.IGNORECASE)

    _listed: set[str] | None = None  # the ids of our jobs in the latest reading
    _rules: Rules | None = None  # those of the latest reading that had them
    _pin = ""  # in a federation, the name of the local cluster

    def __init__(self, settings: ClientSettings, runner: Runner) -> None:
        super().__init__(settings, runner)
        attribute = (settings.tool_attribute or "").lower()
        if attribute and attribute not in _TOOL_COLUMNS:
            hint = suggest(attribute, _TOOL_COLUMNS)
            raise ConfigError(f"`tool_attribute`: Slurm's jobs have no {attribute!r}; {hint}")
        self._tool_column = _TOOL_COLUMNS.get(attribute)

    def read(self, ended_since: float | None) -> Snapshot:
        uid = self.account.uid
        notes: list[str] = []
        rows = self._read_queue(notes)
        # After the queue, so that a job just submitted does not seem to begin in the future.
        with reading("scontrol"):
            controller = parse_controller(self.run("scontrol", "show", "config"), uid)
        jobs = to_jobs(rows, controller.time, uid)
        self._label([job for job in jobs if job.own])
        self._listed = {job.id for job in jobs if job.own}
        snapshot = Snapshot(
            time=controller.time,
            jobs=jobs,
            nodes=None,
            all_users=not (controller.hides("jobs") or self.settings.own_jobs_only),
            notes=[*notes, *_notes(controller, ended_since)],
            ended_whole_since=controller.lists_ended_since,
        )
        rules = ClusterReader(self, controller, snapshot).read(occupancy(rows))
        # Only the nodes tell how much a glidein holds, so without them the older rules are better.
        self._rules = rules if snapshot.nodes else self._rules or rules
        if controller.has_database:  # which a federation needs
            self._pin_to_local_cluster(controller, snapshot.notes)
        with noting(snapshot.notes, "the tools of finished jobs are unknown"):
            self._name_tools([job for job in jobs if job.started_at and job.ended_at])
        return snapshot

    def read_history(self, since: float) -> list[Job] | None:
        """Asks sacct, if there is a database. Without one, `read` has all that Slurm knows."""
        with reading("scontrol"):
            controller = parse_controller(self.run("scontrol", "show", "config"), self.account.uid)
        if not controller.has_database:
            return None
        with reading("sacct"):
            output = self.run(*history.sacct_command(self.account.uid, since))
            jobs = ended_glideins(history.parse_ended(output, tag_prefix(None)), since)
        if (age := controller.time - since) > _SHORTEST_RETENTION:
            self._check_retention(age, jobs)
        return jobs

    def _check_retention(self, age: float, jobs: list[Job]) -> None:
        try:
            with reading("sacctmgr"):
                kept = history.parse_retention(self.run("sacctmgr", "show", "config"))
        except SchedulerError as error:
            raise PartialHistoryError(f"Slurm's PurgeJobAfter is unknown: {error}", jobs) from None
        if kept is not None and kept < age:
            why = f"Slurm's database deletes jobs after {format_duration(kept)} (PurgeJobAfter)"
            raise PartialHistoryError(why, jobs)

    def limits_for(self, kind: Kind, queue: str, snapshot: Snapshot) -> Limits:
        options = kind_options(kind, queue)
        if not self._rules:
            return Limits(whole_nodes=options.exclusive)
        return self._rules.for_glidein(options)

    def test_submit(self, launch: Launch) -> str | None:
        try:
            self.run_submit([*self.submit_command(launch), "--test-only"], self.job_script(launch))
        except CommandError as error:
            if not error.exited or error.code == 127 or submit.DOUBT.search(error.stderr):
                raise
            raise RejectedError(str(error)) from None
        return "`sbatch --test-only` accepts it"

    def submit_command(self, launch: Launch) -> list[str]:
        return submit.command(launch, self._pin)

    def job_script(self, launch: Launch) -> str:
        return submit.script(launch)

    def list_tasks(self, jobs: Sequence[Job]) -> list[QueuedTask]:
        return [task.as_queued() for task in self._own_tasks()]

    def find_tasks(self, jobs: Sequence[Job]) -> list[QueuedTask]:
        return [task.as_queued() for task in choose(jobs, self._own_tasks(), self._listed)]

    def with_ids(self, command: Sequence[str], ids: Sequence[str]) -> list[list[str]]:
        return [[*command, ",".join(batch)] for batch in batches(ids)]  # as scontrol takes them

    def delete(self, tasks: Sequence[QueuedTask], *, only_waiting: bool) -> None:
        """Runs scancel, limited to our account and, where asked, to pending jobs.

        `--state` cannot replace the hold: scancel checks it on a listing of its own, and a job may
        start after that.
        """
        command = [*self.delete_command, f"--user={self.account.uid}"]
        command += ["--state=PENDING"] if only_waiting else []
        commands = ([*command, *words] for words in scancel_arguments(tasks))
        run_each(self.run, commands, self.gone_pattern)

    def _own_tasks(self) -> list[SqueueTask]:
        with reading("squeue"):
            listed = self._table("squeue", TASK_COLUMNS, "--array", f"--user={self.account.uid}")
            return list(map(parse_task, listed))

    @property
    def _scope(self) -> list[str]:
        """The squeue options that limit a listing to our account, if the site wants that."""
        return [f"--user={self.account.uid}"] if self.settings.own_jobs_only else []

    def _pin_to_local_cluster(self, controller: Controller, notes: list[str]) -> None:
        """Keeps glideins from a federation's other clusters, where we would not see them."""
        self._pin = controller.settings.get("ClusterName", "")
        with noting(notes, "this cluster is taken to be in a federation"):
            shown = self.rarely("federation", lambda: self.run("scontrol", "show", "federation"))
            if not shown.strip():
                self._pin = ""

    def _read_queue(self, notes: list[str]) -> list[SqueueRow]:
        own_names = functools.cache(self._own_names)
        others = self.settings.glideins.other_pilots if self.settings.glideins else []
        patterns = [f"{tag_prefix(None)}*", *others]

        def may_be_pilot(job_id: str, uid: int) -> bool:
            if uid != self.account.uid:
                return False
            name = own_names().get(job_id)
            return name is None or any(fnmatchcase(name, pattern) for pattern in patterns)

        with reading("squeue"):
            listed = self._table("squeue", JOB_COLUMNS, "--states=all", *self._scope)
            rows = parse_rows(listed, may_be_pilot, notes)
            if arrays := mixed_arrays(rows):
                only = ["--states=PENDING", f"--jobs={','.join(arrays)}"]
                tasks = self._table("squeue", JOB_COLUMNS, "--array", *only)
                return unfold(rows, parse_rows(tasks, may_be_pilot, []))
            return rows

    def _own_names(self) -> dict[str, str]:
        """The names of our account's jobs, by id."""
        with reading("squeue"):
            options = "--states=all", f"--user={self.account.uid}"
            return {row[0]: row[1] for row in self._table("squeue", ("JobID", "Name"), *options)}

    def _label(self, own_jobs: list[Job]) -> None:
        """Sets our jobs' labels. It runs after the queue was read, so it must find each of them."""
        if not own_jobs:
            return
        names = self._own_names()
        for job in own_jobs:
            name = names.get(job.id, names.get(job.array_id))
            if name is None and job.state is not State.ENDED:
                raise SchedulerError(f"squeue listed job {job.id}, and then gave no name for it")
            job.label = name or ""

    def _name_tools(self, finished: list[Job]) -> None:
        """Sets `tool_text`, with a call of its own so that users' text cannot spoil the queue's."""
        if not (self._tool_column and finished):
            return
        with reading("squeue"):
            listed = self._table("squeue", ("JobID", self._tool_column), _FINISHED, *self._scope)
            texts = {job: text for job, text in listed if text != "(null)"}
        for job in finished:
            job.tool_text = texts.get(job.id, "")

    def _table(self, program: str, columns: Iterable[str], *options: str) -> Iterator[list[str]]:
        table = ColumnFormat(columns)
        output = self.run(program, "--all", "--local", "--noconvert", *options, table.option)
        return table.rows(output)


def _notes(controller: Controller, ended_since: float | None) -> Iterator[str]:
    if controller.hides("jobs"):
        yield "Slurm hides other users' jobs from this account (PrivateData=jobs)"
    if ended_since is not None and 0 < controller.keeps_ended_for < controller.time - ended_since:
        yield (
            "`submitted` may miss short jobs: Slurm forgets ended jobs after "
            f"{format_duration(controller.keeps_ended_for)} (MinJobAge), "
            "and the previous reading is older"
        )
