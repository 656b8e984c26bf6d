"""The adapter for Slurm 20.11 and later: which commands it runs, and when."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import ClassVar, NamedTuple

from glideway.client.schedulers.command import (
    CommandScheduler,
    QueuedTask,
    batches,
    run_each,
)
from glideway.client.schedulers.launch import Launch
from glideway.client.schedulers.parsing import noting, parsing
from glideway.client.schedulers.slurm import submit
from glideway.client.schedulers.slurm.cancel import (
    TASK_COLUMNS,
    SqueueTask,
    choose,
    parse_task,
    scancel_arguments,
)
from glideway.client.schedulers.slurm.parse import (
    JOB_COLUMNS,
    ColumnFormat,
    SqueueRow,
    mixed_arrays,
    node_columns,
    parse_nodes,
    parse_row,
    to_jobs,
    unfold,
)
from glideway.client.settings import ClientSettings
from glideway.client.snapshot import Job, Node, Snapshot, State
from glideway.common.config.loader import suggest
from glideway.common.config.units import format_duration
from glideway.common.errors import ConfigError, SchedulerError
from glideway.common.runner import Runner

_TOOL_COLUMNS = {"name": "Name", "comment": "Comment", "wckey": "WCKey", "account": "Account"}
_FINISHED = "--states=BF,CA,CD,DL,F,NF,OOM,PR,TO"


class Controller(NamedTuple):
    """What `scontrol show config` tells of the Slurm controller."""

    time: int
    release: tuple[int, ...]
    hides_jobs: bool  # it hides other users' jobs from our account
    keeps_ended_for: int  # seconds; 0 is for ever


def parse_controller(config: str, uid: int) -> Controller:
    """Reads the output of `scontrol show config`, as it applies to the user `uid`."""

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


class Slurm(CommandScheduler):
    """Reads with squeue, sinfo and scontrol. Runs glideins with sbatch, scontrol and scancel."""

    commands = ("squeue", "sinfo", "scontrol", "sbatch", "scancel")
    vocabulary = """
        all local noconvert Format states user array jobs Node show config BF CA CD DL F NF OOM PR
        TO
        JobID ArrayJobID ArrayTaskID UserID State Reason PriorityLong Partition SubmitTime
        EligibleTime StartTime EndTime TimeLimit BatchHost NumCPUs NumNodes NumTasks Sockets
        tres-alloc tres-per-job tres-per-node tres-per-task tres-per-socket Name Comment WCKey
        Account NodeList AllocMem Memory CPUsState StateComplete StateLong Gres GresUsed Available
        RUNNING CONFIGURING COMPLETING RESIZING SIGNALING STOPPED PENDING REQUEUED REQUEUE_FED
        SUSPENDED REQUEUE_HOLD RESV_DEL_HOLD SPECIAL_EXIT COMPLETED CANCELLED FAILED TIMEOUT
        PREEMPTED NODE_FAIL BOOT_FAIL DEADLINE OUT_OF_MEMORY REVOKED STAGE_OUT
        None Priority Resources NonZeroExitCode ReqNodeNotAvail JobArrayTaskLimit JobHeldUser
        JobHeldAdmin JobHoldMaxRequeue ReservationDeleted Dependency DependencyNeverSatisfied
        BeginTime BadConstraints InvalidAccount InvalidQOS AccountNotAllowed QOSNotAllowed
        JobLaunchFailure BurstBufferOperation
        idle mixed allocated completing planned cloud dynamic_norm dynamic_future powered_down
        powering_up drain drained draining down fail maint reserved not_responding up inactive
        n a Unknown UNLIMITED INVALID NOT_SET cpu mem gpu billing S IDX
        Configuration data as of MinJobAge sec PrivateData SlurmUser SLURM_VERSION
    """
    environment: ClassVar = {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0", "TZ": "UTC0"}
    unset_variables = (
        *("SQUEUE_", "SINFO_", "SCONTROL_", "SCANCEL_"),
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

    def __init__(self, settings: ClientSettings, runner: Runner) -> None:
        super().__init__(settings, runner)
        attribute = (settings.tool_attribute or "").lower()
        if attribute and attribute not in _TOOL_COLUMNS:
            hint = suggest(attribute, _TOOL_COLUMNS)
            raise ConfigError(f"`tool_attribute`: Slurm's jobs have no {attribute!r}; {hint}")
        self._tool_column = _TOOL_COLUMNS.get(attribute)

    def read(self, ended_since: float | None) -> Snapshot:
        uid = self.account.uid
        rows = self._read_queue()
        # After the queue, so that a job just submitted does not seem to begin in the future.
        with _parsing("scontrol"):
            controller = parse_controller(self.run("scontrol", "show", "config"), uid)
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

    def submit_command(self, launch: Launch) -> list[str]:
        return submit.command(launch)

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
        with _parsing("squeue"):
            listed = self._table("squeue", TASK_COLUMNS, "--array", f"--user={self.account.uid}")
            return list(map(parse_task, listed))

    @property
    def _scope(self) -> list[str]:
        """The squeue options that limit a listing to our account, if the site wants that."""
        return [f"--user={self.account.uid}"] if self.settings.own_jobs_only else []

    def _read_queue(self) -> list[SqueueRow]:
        with _parsing("squeue"):
            listed = self._table("squeue", JOB_COLUMNS, "--states=all", *self._scope)
            rows = list(map(parse_row, listed))
            if arrays := mixed_arrays(rows):
                only = ["--states=PENDING", f"--jobs={','.join(arrays)}"]
                tasks = self._table("squeue", JOB_COLUMNS, "--array", *only)
                return unfold(rows, map(parse_row, tasks))
            return rows

    def _label(self, own_jobs: list[Job], uid: int) -> None:
        """Sets our jobs' labels. It runs after the queue was read, so it must find each of them."""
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
        """Sets `tool_text`, with a call of its own so that users' text cannot spoil the queue's."""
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
        table = ColumnFormat(columns)
        output = self.run(program, "--all", "--local", "--noconvert", *options, table.option)
        return table.rows(output)


def _notes(controller: Controller, ended_since: float | None) -> Iterator[str]:
    if controller.hides_jobs:
        yield "Slurm hides other users' jobs from this account (PrivateData=jobs)"
    if ended_since is not None and 0 < controller.keeps_ended_for < controller.time - ended_since:
        yield (
            "`submitted` may miss short jobs: Slurm forgets ended jobs after "
            f"{format_duration(controller.keeps_ended_for)} (MinJobAge), "
            "and the previous reading is older"
        )
