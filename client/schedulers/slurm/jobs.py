"""Turns the rows of `squeue` into jobs. Bad text raises ValueError."""

import functools
from collections import Counter
from collections.abc import Iterable

from msgspec import Struct

from glideway.client.schedulers.parsing import apply_throttle
from glideway.client.schedulers.slurm.format import (
    count_gpus,
    parse_tasks,
    parse_time_limit,
    tres_gpus,
    tres_memory_mb,
)
from glideway.client.snapshot import Job, State
from glideway.common.messages.report import Resources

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

# Row's fields, then the arguments of parse_request.
JOB_COLUMNS = (
    *("JobID", "ArrayJobID", "ArrayTaskID", "UserID", "State", "Reason", "PriorityLong"),
    *("Partition", "SubmitTime", "EligibleTime", "StartTime", "EndTime", "TimeLimit", "BatchHost"),
    *("NumCPUs", "NumNodes", "NumTasks", "Sockets", "tres-alloc"),
    *("tres-per-job", "tres-per-node", "tres-per-task", "tres-per-socket"),
)


class Row(Struct, gc=False):
    """A job, a task, or the waiting tasks of an array."""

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
    started_at: int  # of a waiting job, a forecast
    ended_at: int  # of a job that has not ended, a forecast
    walltime: int
    has_node: bool  # or had one: Slurm gives a start time also to a job that ended unstarted
    request: Resources


def parse_row(fields: list[str]) -> Row:
    job, array, tasks, uid, state, reason, priority, partitions, submitted, eligible = fields[:10]
    started, ended, limit, host = fields[10:14]
    if not job.isdecimal():
        raise ValueError("not a job id")
    count, throttle = (1, None) if tasks == _NONE else parse_tasks(tasks)
    return Row(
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
    """TRES holds GPUs only where the site accounts for them; else the job's options tell."""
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


def mixed_arrays(rows: Iterable[Row]) -> list[str]:
    """Arrays for which squeue folded idle and held tasks into one row, joining their reasons."""
    return [
        row.array_id
        for row in rows
        if row.count > 1 and len({reason in _HELD_REASONS for reason in row.reason.split(",")}) > 1
    ]


def unfold(rows: list[Row], waiting_tasks: Iterable[Row]) -> list[Row]:
    """Takes the tasks that have a job id of their own out of their array's row."""
    listed = {row.id for row in rows}
    apart = [task for task in waiting_tasks if task.id not in listed]
    taken = Counter(task.array_id for task in apart)
    for row in rows:
        if row.id in taken:
            row.count -= taken[row.id]
    return [row for row in rows if row.count > 0] + apart


def to_jobs(rows: list[Row], now: float, uid: int) -> list[Job]:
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


def _to_job(row: Row, now: float, uid: int) -> Job:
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


def _is_held(row: Row, now: float) -> bool:
    """Slurm updates a job's reason late, so its priority and eligible time come first."""
    reason = row.reason.partition(",")[0]  # the rest belong to tasks that were folded in
    if row.on_hold or (row.eligible_at or 0) > now:
        return True
    if (reason == "BeginTime" and row.eligible_at) or (reason == _THROTTLED and row.throttle):
        return False
    return reason in _HELD_REASONS
