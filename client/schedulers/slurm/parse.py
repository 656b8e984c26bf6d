"""Turns the output of squeue and sinfo into jobs and nodes. Bad text raises ValueError."""

import functools
import re
import secrets
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from glideway.client.schedulers.parsing import apply_throttle
from glideway.client.snapshot import Job, Node, State
from glideway.common.config.units import parse_size
from glideway.common.messages.report import Resources


class ColumnFormat:
    """A `--Format` option for chosen columns, and the parser of the output that it gives.

    Columns and rows end in a random token, which no user can guess and put in a job's text.
    """

    def __init__(self, columns: Iterable[str]) -> None:
        *leading, last = columns
        token = secrets.token_urlsafe(6)
        self._width = len(leading) + 1
        # The second bar parts the token from the next value, so a bug report can keep the value.
        self._separator, self._end = f"|{token}|", f";{token}"
        marked = [f"{column}:{self._separator}" for column in leading]
        self.option = "--Format=" + ",".join([*marked, f"{last}:{self._end}"])

    def rows(self, output: str) -> Iterator[list[str]]:
        """Yields the rows below the header. Without a header, the output counts as cut off."""
        *lines, rest = output.split(self._end + "\n")
        if not lines or rest:
            raise ValueError("the output is cut off")
        for line in lines[1:]:
            row = line.split(self._separator)
            if len(row) != self._width:
                raise ValueError("a row has the wrong number of columns")
            yield row


def parse_tasks(text: str) -> tuple[int, int | None]:
    """Returns the number of tasks in a list such as "1-40:3,50%5", and how many may run at once."""
    ranges, _, throttle = text.partition("%")
    count = 0
    for part in ranges.split(","):
        match = re.fullmatch(r"(\d+)(?:-(\d+)(?::([1-9]\d*))?)?", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError("not a task list")
        count += (int(match[2] or match[1]) - int(match[1])) // int(match[3] or 1) + 1
    return count, int(throttle or 0) or None


@functools.lru_cache(maxsize=1024)
def parse_time_limit(text: str) -> int:
    """Returns the seconds in "[days-][hours:]minutes:seconds", or 0 for a word like UNLIMITED."""
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text)
    days, hours, minutes, seconds = map(int, match.groups("0")) if match else (0, 0, 0, 0)
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def count_gpus(gres: str) -> int:
    """Counts the GPUs in a list like "gpu:t4:1(S:0),gpu:l4:2", as any release spells it."""
    count = 0
    for entry in re.sub(r"\([^()]*\)", "", gres).split(","):
        name, *details = re.split("[:=]", re.sub("^gres[:/]", "", entry))
        if name == "gpu":
            count += int(details[-1]) if details and details[-1].isdecimal() else 1
    return count


def tres_gpus(tres: str) -> int:
    """Counts the GPUs in a TRES list. In "gres/gpu=2,gres/gpu:a100=2", the first is the total."""
    overall = re.search(r"(?:^|,)gres/gpu=(\d+)", tres)
    return int(overall[1]) if overall else count_gpus(tres)


def tres_memory_mb(tres: str) -> int:
    """Returns the whole job's memory. Slurm has already summed per-CPU and per-GPU requests."""
    match = re.search(r"(?:^|,)mem=([^,]*)", tres)
    return parse_size(match[1]) if match else 0


_STATE_NAMES = {
    State.RUNNING: "RUNNING CONFIGURING COMPLETING RESIZING SIGNALING STOPPED",
    State.IDLE: "PENDING REQUEUED REQUEUE_FED",
    State.HELD: "SUSPENDED REQUEUE_HOLD RESV_DEL_HOLD SPECIAL_EXIT",
    State.ENDED: "COMPLETED CANCELLED FAILED TIMEOUT PREEMPTED NODE_FAIL BOOT_FAIL DEADLINE "
    "OUT_OF_MEMORY REVOKED STAGE_OUT",
}
_STATES = {name: state for state, names in _STATE_NAMES.items() for name in names.split()}
_THROTTLED = "JobArrayTaskLimit"
_HELD_REASONS = {
    *("JobHeldUser", "JobHeldAdmin", "JobHoldMaxRequeue", "ReservationDeleted"),
    *("Dependency", "DependencyNeverSatisfied", "BeginTime", _THROTTLED),
    *("BadConstraints", "InvalidAccount", "InvalidQOS", "AccountNotAllowed", "QOSNotAllowed"),
    *("JobLaunchFailure", "BurstBufferOperation"),
}
_NONE = "N/A"
_NO_HOST = (_NONE, "n/a", "(null)", "")

# The fields of SqueueRow, then the arguments of parse_request.
JOB_COLUMNS = (
    *("JobID", "ArrayJobID", "ArrayTaskID", "UserID", "State", "Reason", "PriorityLong"),
    *("Partition", "SubmitTime", "EligibleTime", "StartTime", "EndTime", "TimeLimit", "BatchHost"),
    *("NumCPUs", "NumNodes", "NumTasks", "Sockets", "tres-alloc"),
    *("tres-per-job", "tres-per-node", "tres-per-task", "tres-per-socket"),
)


class SqueueRow(Struct, gc=False):
    """One row of squeue: a job, a task, or all the waiting tasks of an array."""

    id: str
    array_id: str  # empty outside arrays
    count: int
    throttle: int | None
    uid: int
    state: str
    reason: str
    on_hold: bool
    partitions: tuple[str, ...]
    submitted_at: int
    eligible_at: int | None
    started_at: int  # only a forecast while the job waits
    ended_at: int  # only a forecast until the job ends
    walltime: int
    has_node: bool  # now or earlier; a start time proves nothing, as cancelled jobs get one too
    request: Resources


def parse_row(fields: list[str]) -> SqueueRow:
    """Reads the values of JOB_COLUMNS."""
    job, array, tasks, uid, state, reason, priority, partitions, submitted, eligible = fields[:10]
    started, ended, limit, host = fields[10:14]
    if not job.isdecimal():
        raise ValueError("not a job id")
    count, throttle = (1, None) if tasks == _NONE else parse_tasks(tasks)
    return SqueueRow(
        id=job,
        array_id="" if tasks == _NONE else array,
        count=count,
        throttle=throttle,
        uid=int(uid),
        state=state,
        reason=reason,
        on_hold=priority == "0",  # true of every hold, however its reason is worded
        partitions=_parse_partitions(partitions),
        submitted_at=int(submitted),
        eligible_at=None if eligible in (_NONE, "Unknown", "None") else int(eligible),
        started_at=int(started) if started.isdecimal() else 0,
        ended_at=int(ended) if ended.isdecimal() else 0,
        walltime=parse_time_limit(limit),
        has_node=host not in _NO_HOST,
        request=parse_request(*fields[14:]),
    )


@functools.lru_cache(maxsize=1024)
def _parse_partitions(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, text.split(","))))


@functools.lru_cache(maxsize=1024)
def parse_request(
    cpus: str, nodes: str, tasks: str, sockets: str, tres: str, *gres: str
) -> Resources:
    """Returns a job's size.

    TRES includes GPUs only if the site accounts for them. Otherwise they come from the job's
    `tres-per-*` options.
    """
    node_count, task_count, sockets_per_node = map(_at_least_one, (nodes, tasks, sockets))
    per_job, per_node, per_task, per_socket = map(count_gpus, gres)
    gpus = tres_gpus(tres) or max(
        per_job,
        per_node * node_count,
        per_task * task_count,
        per_socket * sockets_per_node * node_count,
    )
    return Resources(int(cpus), tres_memory_mb(tres), gpus)


def _at_least_one(text: str) -> int:
    least = text.partition("-")[0]
    return max(1, int(least)) if least.isdecimal() else 1


def mixed_arrays(rows: Iterable[SqueueRow]) -> list[str]:
    """Returns the arrays whose idle and held tasks squeue has folded into one row."""
    return [
        row.array_id
        for row in rows
        if row.count > 1 and len({reason in _HELD_REASONS for reason in row.reason.split(",")}) > 1
    ]


def unfold(rows: list[SqueueRow], waiting_tasks: Iterable[SqueueRow]) -> list[SqueueRow]:
    """Returns the rows with a separate one for each waiting task that has its own job id."""
    listed = {row.id for row in rows}
    apart = [task for task in waiting_tasks if task.id not in listed]
    taken = Counter(task.array_id for task in apart)
    for row in rows:
        if row.id in taken:
            row.count -= taken[row.id]
    return [row for row in rows if row.count > 0] + apart


def to_jobs(rows: list[SqueueRow], now: float, uid: int) -> list[Job]:
    """Returns the rows as jobs. Tasks beyond their array's throttle count as held."""
    jobs = [_to_job(row, now, uid) for row in rows]
    active = Counter(  # the tasks that take up room under their array's throttle
        job.array_id
        for job, row in zip(jobs, rows, strict=True)
        if row.array_id and not row.throttle and job.state in (State.RUNNING, State.IDLE)
    )
    blocked = []
    for job, row in zip(jobs, rows, strict=True):
        if row.throttle and job.state is State.IDLE:
            blocked += apply_throttle(job, row.throttle - active[row.array_id])
    return jobs + blocked


def _to_job(row: SqueueRow, now: float, uid: int) -> Job:
    state = _STATES.get(row.state, State.UNKNOWN)
    ran = state is State.ENDED and row.has_node
    started = ran or state is State.RUNNING or row.state == "SUSPENDED"
    return Job(
        id=row.id,
        array_id=row.array_id,
        count=row.count,
        state=State.HELD if state is State.IDLE and _is_held(row, now) else state,
        partitions=row.partitions,
        cpus=row.request.cpus,
        memory_mb=row.request.memory_mb,
        gpus=row.request.gpus,
        submitted_at=row.submitted_at,
        eligible_at=row.eligible_at or now,  # unset until the scheduler's next pass
        started_at=row.started_at if started else 0,
        ended_at=row.ended_at if state is State.ENDED else 0,
        succeeded=row.state == "COMPLETED",  # any other exit code than 0 makes it FAILED
        walltime=row.walltime,
        own=row.uid == uid,
        uid=row.uid,
    )


def _is_held(row: SqueueRow, now: float) -> bool:
    """Whether a pending job is held. Its reason counts last, since Slurm updates that late."""
    reason = row.reason.partition(",")[0]  # the rest belong to tasks that were folded in
    if row.on_hold or (row.eligible_at or 0) > now:
        return True
    if (reason == "BeginTime" and row.eligible_at) or (reason == _THROTTLED and row.throttle):
        return False
    return reason in _HELD_REASONS


# Any other state or flag, such as drain, maint, reserved or * (not responding), bars new jobs.
_USABLE = {
    *("idle", "mixed", "allocated", "completing", "planned", "-"),
    *("cloud", "dynamic_norm", "dynamic_future"),
    *("powered_down", "~", "powering_up", "#"),  # Slurm wakes a sleeping node for a job
}


def node_columns(release: tuple[int, ...]) -> list[str]:
    """Returns the columns to ask of sinfo in this release of Slurm."""
    # StateLong shows one flag at most, but old releases have nothing better.
    state = "StateComplete" if release >= (22, 5) else "StateLong"
    sizes = ["AllocMem", "Memory", "CPUsState"]
    return ["NodeList", *sizes, state, "Partition", "Gres", "GresUsed", "Available"]


def is_usable(state: str) -> bool:
    """Returns whether a node takes new jobs, from a state such as "idle+drain" or "drained*"."""
    flags = re.findall(r"\w+|[^\w+]", state.lower())
    return bool(flags) and _USABLE.issuperset(flags)


def parse_nodes(rows: Iterable[Sequence[str]]) -> tuple[list[Node], dict[str, bool]]:
    """Returns the nodes, and whether each partition is up, from a row per node and partition."""
    nodes: dict[str, Node] = {}
    partitions: dict[str, bool] = {}
    for name, used_memory, memory, cpus, state, partition, gres, used_gres, available in rows:
        if name not in nodes:
            # A draining node's spare CPUs are "other", not "idle".
            used_cpus, _idle, _other, all_cpus = map(int, cpus.split("/"))
            total = Resources(all_cpus, int(memory), count_gpus(gres))
            unused = Resources(
                max(0, total.cpus - used_cpus),
                max(0, total.memory_mb - int(used_memory)),
                max(0, total.gpus - count_gpus(used_gres)),
            )
            nodes[name] = Node(
                name=name, partitions=(), total=total, unused=unused, usable=is_usable(state)
            )
        partition = partition.removesuffix("*")  # marks the default
        nodes[name].partitions += (partition,)
        partitions[partition] = available == "up"
    return list(nodes.values()), partitions
