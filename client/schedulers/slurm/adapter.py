"""Slurm 20.11 and later, through its commands."""

import re
import shlex
import shutil
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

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
from glideway.client.schedulers.parsing import noting, parsing
from glideway.client.schedulers.slurm import sbatch
from glideway.client.schedulers.slurm.format import Table
from glideway.client.schedulers.slurm.jobs import (
    JOB_COLUMNS,
    Row,
    mixed_arrays,
    parse_row,
    to_jobs,
    unfold,
)
from glideway.client.schedulers.slurm.nodes import node_columns, parse_nodes
from glideway.client.schedulers.slurm.tasks import (
    TASK_COLUMNS,
    Task,
    choose,
    parse_task,
    scancel_arguments,
)
from glideway.client.settings import ClientSettings
from glideway.client.snapshot import Job, Node, Snapshot, State
from glideway.common.config.loader import suggest
from glideway.common.config.units import format_duration
from glideway.common.errors import ConfigError, SchedulerError
from glideway.common.runner import CommandError, Runner

_ENVIRONMENT = {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0", "TZ": "UTC0"}
_USER_DEFAULTS = (
    *("SQUEUE_", "SINFO_", "SCONTROL_", "SCANCEL_"),
    *("SLURM_CLUSTERS", "SLURM_DEBUG_FLAGS", "SLURM_JSON", "SLURM_YAML"),
)
_TOOL_COLUMNS = {"name": "Name", "comment": "Comment", "wckey": "WCKey", "account": "Account"}
_FINISHED = "--states=BF,CA,CD,DL,F,NF,OOM,PR,TO"
_GONE = re.compile(r"invalid job id|already (finished|complet)", re.IGNORECASE)


class Controller(NamedTuple):
    time: int
    release: tuple[int, ...]
    hides_jobs: bool  # other users', from us
    keeps_ended_for: int  # seconds; 0 is for ever


def parse_controller(config: str, uid: int) -> Controller:
    def find(pattern: str) -> str:
        if not (match := re.search(f"^{pattern}", config, re.MULTILINE)):
            raise ValueError("a setting is missing")
        return match[1]

    privileged = uid in (0, int(find(r"SlurmUser *= .*\((\d+)\)")))
    return Controller(
        time=int(find(r"Configuration data as of (\d+)$")),  # the controller stamps its reply
        release=tuple(map(int, find(r"SLURM_VERSION *= (\d+\.\d+)").split("."))),
        hides_jobs="jobs" in find(r"PrivateData *= (.*)").lower().split(",") and not privileged,
        keeps_ended_for=int(find(r"MinJobAge *= (\d+)")),
    )


_parsing = partial(parsing, "Slurm 20.11 or later")


class Slurm(Scheduler):
    commands = ("squeue", "sinfo", "scontrol", "sbatch", "scancel")
    _listed: set[str] | None = None  # the ids of our jobs in the latest reading

    def __init__(self, settings: ClientSettings, runner: Runner) -> None:
        super().__init__(settings, runner)
        attribute = (settings.tool_attribute or "").lower()
        if attribute and attribute not in _TOOL_COLUMNS:
            hint = suggest(attribute, _TOOL_COLUMNS)
            raise ConfigError(f"`tool_attribute`: Slurm's jobs have no {attribute!r}; {hint}")
        self._tool_column = _TOOL_COLUMNS.get(attribute)

    @classmethod
    def installed(cls) -> bool:
        return shutil.which("squeue") is not None

    def read(self, ended_since: float | None) -> Snapshot:
        uid = self.account.uid
        rows = self._read_queue()
        # After the queue, so that a job just submitted does not seem to begin in the future.
        with _parsing("scontrol"):
            controller = parse_controller(self._run("scontrol", "show", "config"), uid)
        jobs = to_jobs(rows, controller.time, uid)
        self._label([job for job in jobs if job.own], uid)
        self._listed = {job.id for job in jobs if job.own}
        snapshot = Snapshot(
            time=controller.time,
            jobs=jobs,
            nodes=None,
            all_users=not (controller.hides_jobs or self.settings.own_jobs_only),
            notes=list(_notes(controller, ended_since)),
        )
        with noting(snapshot.notes, "capacity is unknown"):
            snapshot.nodes, snapshot.partitions = self._read_nodes(controller)
        with noting(snapshot.notes, "the tools of finished jobs are unknown"):
            self._name_tools([job for job in jobs if job.started_at and job.ended_at])
        return snapshot

    def render(self, launch: Launch) -> str:
        return f"# {shlex.join(sbatch.command(launch))}\n{sbatch.script(launch)}"

    def submit(self, launch: Launch) -> str:
        command, script = sbatch.command(launch), sbatch.script(launch)
        make_log_dir(launch)
        kept = inherited_environment("SLURM_CONF", "SLURM_CONF_SERVER")
        with rejected_if(sbatch.is_refusal):
            return sbatch.parse_reply(self.runner.run(command, inherit=kept, stdin=script))

    def cancel_pending(self, jobs: Sequence[Job]) -> None:
        """scancel tests `--state` on a listing of its own, so only a hold rules out a start."""
        waiting = [task for task in self._find(jobs) if task.pending]
        if not waiting:
            return
        failure = self._scontrol("uhold", [task for task in waiting if not task.on_hold])
        wanted = {(task.address, task.name) for task in waiting}
        tasks = [task for task in self._own_tasks() if (task.address, task.name) in wanted]
        # A hold does nothing to a running job but zero its priority, so this only tidies up.
        self._scontrol("release", [task for task in tasks if task.on_hold and not task.pending])
        self._scancel([task for task in tasks if task.on_hold and task.pending], "--state=PENDING")
        if any(task.pending and not task.on_hold for task in tasks):
            raise failure or SchedulerError(NOT_HELD)

    def remove(self, jobs: Sequence[Job]) -> None:
        self._scancel(self._find(jobs))

    def _find(self, jobs: Sequence[Job]) -> list[Task]:
        jobs = ours(jobs)
        return choose(jobs, self._own_tasks(), self._listed) if jobs else []

    def _own_tasks(self) -> list[Task]:
        with _parsing("squeue"):
            listed = self._table("squeue", TASK_COLUMNS, "--array", f"--user={self.account.uid}")
            return list(map(parse_task, listed))

    def _scontrol(self, action: str, tasks: Sequence[Task]) -> CommandError | None:
        ids = [task.address for task in tasks]
        return try_each(self._run, (["scontrol", action, ",".join(some)] for some in batches(ids)))

    def _scancel(self, tasks: Sequence[Task], *filters: str) -> None:
        command = ["scancel", f"--user={self.account.uid}", *filters]
        run_each(self._run, ([*command, *words] for words in scancel_arguments(tasks)), _GONE)

    @property
    def _scope(self) -> list[str]:
        return [f"--user={self.account.uid}"] if self.settings.own_jobs_only else []

    def _read_queue(self) -> list[Row]:
        with _parsing("squeue"):
            listed = self._table("squeue", JOB_COLUMNS, "--states=all", *self._scope)
            rows = list(map(parse_row, listed))
            if arrays := mixed_arrays(rows):
                only = ["--states=PENDING", f"--jobs={','.join(arrays)}"]
                tasks = self._table("squeue", JOB_COLUMNS, "--array", *only)
                return unfold(rows, map(parse_row, tasks))
            return rows

    def _label(self, own_jobs: list[Job], uid: int) -> None:
        """Runs after the queue was read, so it knows every job that the queue held."""
        if not own_jobs:
            return
        with _parsing("squeue"):
            listed = self._table("squeue", ("JobID", "Name"), "--states=all", f"--user={uid}")
            names = {row[0]: row[1] for row in listed}
        for job in own_jobs:
            name = names.get(job.id, names.get(job.array_id))
            if name is None and job.state is not State.ENDED:
                raise SchedulerError(f"squeue listed job {job.id}, and then gave no name for it")
            job.label = name or ""

    def _name_tools(self, finished: list[Job]) -> None:
        """A call of its own, so that nothing in users' text can spoil the queue's listing."""
        if not (self._tool_column and finished):
            return
        with _parsing("squeue"):
            listed = self._table("squeue", ("JobID", self._tool_column), _FINISHED, *self._scope)
            texts = {job: text for job, text in listed if text != "(null)"}
        for job in finished:
            job.tool_text = texts.get(job.id, "")

    def _read_nodes(self, controller: Controller) -> tuple[list[Node], dict[str, bool]]:
        with _parsing("sinfo"):
            rows = self._table("sinfo", node_columns(controller.release), "--Node")
            nodes, partitions = parse_nodes(rows)
        if not nodes:
            raise SchedulerError("sinfo shows no nodes to this account; see Slurm's PrivateData")
        return nodes, partitions

    def _table(self, program: str, columns: Iterable[str], *options: str) -> Iterator[list[str]]:
        table = Table(columns)
        output = self._run(program, "--all", "--local", "--noconvert", *options, table.option)
        return table.rows(output)

    def _run(self, *command: str) -> str:
        return self.runner.run(command, env=_ENVIRONMENT, unset=_USER_DEFAULTS)


def _notes(controller: Controller, ended_since: float | None) -> Iterator[str]:
    if controller.hides_jobs:
        yield "Slurm hides other users' jobs from this account (PrivateData=jobs)"
    if ended_since is not None and 0 < controller.keeps_ended_for < controller.time - ended_since:
        yield (
            "`submitted` may miss short jobs: Slurm forgets ended jobs after "
            f"{format_duration(controller.keeps_ended_for)} (MinJobAge), "
            "and the previous reading is older"
        )
