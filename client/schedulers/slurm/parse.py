"""Turns the output of squeue into jobs. Bad text raises ValueError."""

import functools
import re
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from msgspec import Struct

from glideway.client.schedulers.parsing import apply_throttle
from glideway.client.schedulers.slurm.amounts import (
    count_gpus,
    parse_time_limit,
    tres_gpus,
    tres_memory_mb,
)
from glideway.client.snapshot import EndCause, Job, State
from glideway.common.messages.report import Resources
from glideway.common.text import counted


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


_STATE_NAMES = {
    State.RUNNING: "RUNNING CONFIGURING COMPLETING RESIZING SIGNALING STOPPED",
    State.IDLE: "PENDING REQUEUED REQUEUE_FED EXPEDITING",
    State.HELD: "SUSPENDED REQUEUE_HOLD RESV_DEL_HOLD SPECIAL_EXIT",
    State.ENDED: "COMPLETED CANCELLED FAILED TIMEOUT PREEMPTED NODE_FAIL BOOT_FAIL DEADLINE "
    "OUT_OF_MEMORY REVOKED STAGE_OUT",
}
_STATES = {name: state for state, names in _STATE_NAMES.items() for name in names.split()}
FINISHED_STATES = "BF,CA,CD,DL,F,NF,OOM,PR,TO"
END_CAUSES: dict[str, EndCause] = {
    "CANCELLED": "cancelled",
    "TIMEOUT": "timed_out",
    "DEADLINE": "timed_out",
    "PREEMPTED": "preempted",
    "OUT_OF_MEMORY": "out_of_memory",
    "NODE_FAIL": "node_failed",
    "BOOT_FAIL": "node_failed",
}
_THROTTLED = "JobArrayTaskLimit"
_HELD_REASONS = {
    *("JobHeldUser", "JobHeldAdmin", "JobHoldMaxRequeue", "ReservationDeleted"),
    *("Dependency", "DependencyNeverSatisfied", "BeginTime", _THROTTLED),
    *("BadConstraints", "InvalidAccount", "InvalidQOS", "AccountNotAllowed", "QOSNotAllowed"),
    *("JobLaunchFailure", "BurstBufferOperation"),
}
# Reasons that no amount of waiting removes. InvalidAccount is not one: Slurm also gives it while
# it has not heard from its database.
_FOR_EVER = re.compile(
    r"Partition(TimeLimit|NodeLimit|Config)|MaxMemPerLimit|BadConstraints|(Account|QOS)NotAllowed"
    r"|(Assoc|QOS)Max[A-Za-z]+Per(Job|Node)(Limit)?|QOSMin[A-Za-z]+"
    r"|DependencyNeverSatisfied|Reservation(Deleted|Invalid)"
)
# In place of some reasons, Slurm shows a sentence that names users, groups or accounts.
_NOT_PERMITTED = re.compile(r"(group|account|QOS).(not.)?permitted.to.use.this.partition")
_NONE = "N/A"
_UNSET = (_NONE, "n/a", "(null)", "")
_UNREADABLE = Resources(cpus=1)

# The fields of SqueueRow, then the arguments of parse_request.
JOB_COLUMNS = (
    *("JobID", "ArrayJobID", "ArrayTaskID", "UserID", "State", "Reason", "PriorityLong"),
    *("Partition", "SubmitTime", "EligibleTime", "StartTime", "EndTime", "TimeLimit", "BatchHost"),
    *("UserName", "Reservation"),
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
    user: str
    state: str
    reason: str
    on_hold: bool
    partitions: tuple[str, ...]
    submitted_at: int
    eligible_at: int | None
    started_at: int  # only a forecast while the job waits
    ended_at: int  # only a forecast until the job ends
    walltime: int
    host: str  # its first node, now or earlier; empty if it never had one
    on_one_node: bool
    reservation: str
    request: Resources | None  # None if it could not be read


def parse_rows(
    table: Iterable[list[str]], may_be_pilot: Callable[[str, int], bool], notes: list[str]
) -> list[SqueueRow]:
    """Reads the queue. A row that cannot be read is left out, with a note.

    If `may_be_pilot` is true of its job id and user id, it raises ValueError instead, since a
    glidein that is missed is submitted again.
    """
    rows, left_out = [], 0
    for fields in table:
        try:
            rows.append(parse_row(fields))
        except ValueError:
            if may_be_pilot(fields[0], int(fields[JOB_COLUMNS.index("UserID")])):
                raise
            left_out += 1
    if left_out:
        notes.append(f"left out {counted(left_out, 'job')} that squeue showed in an unknown form")
    if unsized := sum(row.request is None for row in rows):
        notes.append(f"took {counted(unsized, 'job')} of an unreadable size to ask for one CPU")
    return rows


def parse_row(fields: list[str]) -> SqueueRow:
    """Reads the values of JOB_COLUMNS."""
    job, array, tasks, uid, state, reason, priority, partitions, submitted, eligible = fields[:10]
    started, ended, limit, host, user, reservation, _, nodes = fields[10:18]
    if not job.isdecimal():
        raise ValueError("not a job id")
    count, throttle = (1, None) if tasks == _NONE else parse_tasks(tasks)
    return SqueueRow(
        id=job,
        array_id="" if tasks == _NONE else array,
        count=count,
        throttle=throttle,
        uid=int(uid),
        user=user,
        state=state,
        reason=reason,
        on_hold=priority == "0",  # true of every hold, however its reason is worded
        partitions=_parse_partitions(partitions),
        submitted_at=int(submitted),
        eligible_at=None if eligible in (_NONE, "Unknown", "None") else int(eligible),
        started_at=int(started) if started.isdecimal() else 0,
        ended_at=int(ended) if ended.isdecimal() else 0,
        walltime=parse_time_limit(limit),
        host="" if host in _UNSET else host,
        on_one_node=nodes == "1",
        reservation="" if reservation in _UNSET else reservation,
        request=parse_request(*fields[16:]),
    )


@functools.lru_cache(maxsize=1024)
def _parse_partitions(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, text.split(","))))


@functools.lru_cache(maxsize=1024)
def parse_request(
    cpus: str, nodes: str, tasks: str, sockets: str, tres: str, *gres: str
) -> Resources | None:
    """Returns a job's size, or None if it cannot be read.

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
    try:
        return Resources(int(cpus), tres_memory_mb(tres), gpus)
    except ValueError:
        return None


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


class Occupancy(NamedTuple):
    """What the running jobs tell about the nodes. Each is seen only on its first node."""

    partitions: dict[str, set[str]]  # by node, those through which its jobs came
    reserved: dict[tuple[str, str], Resources]  # what jobs hold, by their reservation and node


def occupancy(rows: Iterable[SqueueRow]) -> Occupancy:
    """Returns where the running jobs are."""
    found = Occupancy({}, {})
    for row in (row for row in rows if row.state == "RUNNING"):
        found.partitions.setdefault(row.host, set()).update(row.partitions)
        if row.reservation and row.on_one_node and (size := row.request):
            held = found.reserved.get(key := (row.reservation, row.host), Resources())
            found.reserved[key] = Resources(held.cpus + size.cpus, 0, held.gpus + size.gpus)
    return found


def _to_job(row: SqueueRow, now: float, uid: int) -> Job:
    state = _STATES.get(row.state, State.UNKNOWN)
    ran = state is State.ENDED and row.host  # a job that is cancelled gets a start time too
    request = row.request or _UNREADABLE
    started = ran or state is State.RUNNING or row.state == "SUSPENDED"
    return Job(
        id=row.id,
        array_id=row.array_id,
        count=row.count,
        state=State.HELD if state is State.IDLE and _is_held(row, now) else state,
        partitions=row.partitions,
        cpus=request.cpus,
        memory_mb=request.memory_mb,
        gpus=request.gpus,
        submitted_at=row.submitted_at,
        eligible_at=row.eligible_at or now,  # unset until the scheduler's next pass
        started_at=row.started_at if started else 0,
        ended_at=row.ended_at if state is State.ENDED else 0,
        succeeded=row.state == "COMPLETED",  # any other exit code than 0 makes it FAILED
        walltime=row.walltime,
        own=row.uid == uid,
        uid=row.uid,
        user=row.user,
        never_starts=_never_starts(row) if row.uid == uid and row.state == "PENDING" else "",
        node=row.host if row.uid == uid and started else "",
        end_cause=END_CAUSES.get(row.state, "") if row.uid == uid else "",
    )


def _never_starts(row: SqueueRow) -> str:
    if len(row.partitions) > 1:  # the reason is that of one partition only
        return ""
    return _lasting_reason(row.reason)


@functools.lru_cache(maxsize=1024)
def _lasting_reason(text: str) -> str:
    if barred := _NOT_PERMITTED.search(text):
        return f"{barred[1]} not permitted in the partition"
    reason = text.partition(",")[0]
    return reason if _FOR_EVER.fullmatch(reason) else ""


def _is_held(row: SqueueRow, now: float) -> bool:
    """Whether a pending job is held. Its reason counts last, since Slurm updates that late."""
    reason = row.reason.partition(",")[0]  # the rest belong to tasks that were folded in
    if row.on_hold or (row.eligible_at or 0) > now:
        return True
    if (reason == "BeginTime" and row.eligible_at) or (reason == _THROTTLED and row.throttle):
        return False
    return reason in _HELD_REASONS
