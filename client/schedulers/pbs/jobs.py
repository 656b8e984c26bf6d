"""Turns the attributes of PBS's and Torque's jobs into `Job`s."""

import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from glideway.client.schedulers.pbs.parse import (
    Attributes,
    chunk,
    is_amount,
    megabytes,
    moment,
    number,
    seconds,
    text_at,
)
from glideway.client.snapshot import EndCause, Job, State
from glideway.common.messages.fields import MAX_COUNT
from glideway.common.messages.report import Resources

Records = Iterable[tuple[str, Attributes]]  # by job id
Request = Callable[[Attributes], Resources]  # finds the size in a job's Resource_List
JOB_ID = re.compile(r"(\d+)(?:\[(\d*)\])?([.@][\w.@:-]+)?", re.ASCII)
_LETTERS = {State.RUNNING: "RE", State.IDLE: "QT", State.HELD: "HWSU", State.ENDED: "CFXM"}
_STATES = {letter: state for state, letters in _LETTERS.items() for letter in letters}
_ON_A_NODE = frozenset("RESU")
_AMOUNTS = ("ncpus", "ngpus", "procs", "mem", "pmem", "vmem", "pvmem")
_NEVER = "Can Never Run"  # how PBS's scheduler begins such a comment; for others, "Not Running"
# PBS and Torque spell the attribute differently, and give the numbers different meanings.
_EXIT_CAUSES: dict[tuple[str, str], EndCause] = {
    ("Exit_status", "-26"): "out_of_memory",
    ("Exit_status", "-27"): "out_of_memory",
    ("Exit_status", "-29"): "timed_out",
    ("exit_status", "-10"): "out_of_memory",
    ("exit_status", "-11"): "timed_out",
}
_TERMINATED = "91"  # PBS's substate after qdel
_TAG_AS_NAME = re.compile(r"glideway(_[a-z0-9]+){3}")


def name_for(tag: str) -> str:
    """Returns the job name for a tag. Older releases of PBS allow no dot in a name."""
    return tag.replace(".", "_")


def is_running_glidein(job: Job) -> bool:
    return job.state is State.RUNNING and bool(_TAG_AS_NAME.fullmatch(name_for(job.label)))


def select_request(wanted: Attributes) -> Resources:
    """Returns a PBS job's size: the server's totals, or else the sum of its `select` chunks."""
    cpus = memory = gpus = 0
    for text in str(wanted.get("select", 1)).split("+"):
        count, each = chunk(text)
        cpus += count * number(each.get("ncpus"), 1)
        memory += count * megabytes(each.get("mem"))
        gpus += count * number(each.get("ngpus"))
    memory = megabytes(wanted.get("mem")) or memory
    return Resources(number(wanted.get("ncpus"), cpus), memory, number(wanted.get("ngpus"), gpus))


def nodes_request(wanted: Attributes) -> Resources:
    """Returns a Torque job's size. "1:ppn=2+2:ppn=3" is 8 CPUs, and `pmem` is for each CPU."""
    if "task_count.0" in wanted and wanted.keys().isdisjoint(("nodes", "procs", "ncpus")):
        return _tasks_request(wanted)
    cpus, gpus = number(wanted.get("procs")), 0
    for text in filter(None, text_at(wanted, "nodes").partition("#")[0].split("+")):
        count, each = chunk(text)
        cpus += count * number(each.get("ppn"), 1)
        gpus += count * number(each.get("gpus"))
    cpus = max(cpus, number(wanted.get("ncpus")), 1)
    limits = (("mem", 1), ("pmem", cpus), ("vmem", 1), ("pvmem", cpus))
    memory = next((megabytes(wanted[name]) * n for name, n in limits if name in wanted), 0)
    return Resources(cpus, memory, gpus or number(wanted.get("gpus")))


def _tasks_request(wanted: Attributes) -> Resources:
    """Returns the size of a job in Torque's `-L` syntax. Each amount is for one task."""
    cpus = memory = gpus = 0
    for index in (name.partition(".")[2] for name in wanted if name.startswith("task_count.")):
        tasks = number(wanted[f"task_count.{index}"], 1)
        cpus += tasks * number(wanted.get(f"lprocs.{index}"), 1)
        memory += tasks * megabytes(wanted.get(f"memory.{index}"))
        gpus += tasks * number(wanted.get(f"gpus.{index}"))
    return Resources(cpus, memory, gpus)


def to_jobs(
    records: Records, request: Request, user: str, tool: str | None, notes: list[str]
) -> list[Job]:
    """Returns a job for each record. An array's own record only limits how many tasks may run.

    A job whose size or times cannot be read still counts, and `notes` then says so.
    """
    jobs, limits, unreadable = [], {}, 0
    for job_id, attributes in records:
        if not (parts := JOB_ID.fullmatch(job_id)):
            raise ValueError("not a job id")
        letter = text_at(attributes, "job_state")
        if parts[2] == "":
            blocked = letter in ("H", "W")
            limits[job_id] = 0 if blocked else number(attributes.get("max_run_subjobs"), -1)
            continue
        job = Job(
            id=job_id,
            array_id=f"{parts[1]}[]{parts[3] or ''}" if parts[2] else "",
            state=_STATES.get(letter, State.UNKNOWN),
            partitions=(sys.intern(text_at(attributes, "queue")),),
            # Without its owner, a glidein would be lost from sight. So that is an error.
            user=sys.intern(str(attributes["Job_Owner"]).partition("@")[0]),
        )
        sized, timed = _add_size(job, attributes, request), _add_times(job, attributes)
        unreadable += not (sized and timed)
        if job.user == user:
            _mark_own(job, attributes)
        if tool and job.state is State.ENDED:
            job.tool_text = text_at(attributes, "Job_Name" if tool == "name" else tool)
        jobs.append(job)
    _hold_blocked_tasks(jobs, {array: n for array, n in limits.items() if n >= 0})
    if unreadable:
        notes.append(f"qstat shows a size or a time that cannot be read, for {unreadable} job(s)")
    return jobs


def _mark_own(job: Job, attributes: Attributes) -> None:
    name, comment = text_at(attributes, "Job_Name"), text_at(attributes, "comment")
    job.own = True
    job.label = name.replace("_", ".") if _TAG_AS_NAME.fullmatch(name) else name
    if job.state is State.IDLE and comment.startswith(_NEVER):
        job.never_starts = comment[:200]
    if job.started_at:
        job.node = text_at(attributes, "exec_host").partition("/")[0]
    if job.state is State.ENDED:
        job.end_cause = _end_cause(job, attributes)


def _end_cause(job: Job, attributes: Attributes) -> EndCause:
    for (name, code), cause in _EXIT_CAUSES.items():
        if str(attributes.get(name)) == code:
            return cause
    if job.started_at and not job.succeeded and 0 < job.walltime <= job.ended_at - job.started_at:
        return "timed_out"  # Torque may show only the signal
    return "cancelled" if str(attributes.get("substate")) == _TERMINATED else ""


def _add_size(job: Job, attributes: Attributes, request: Request) -> bool:
    """Fills in what a job asks for. Returns whether all of that could be read."""
    try:
        wanted = {
            **(attributes.get("req_information") or {}),
            **attributes.get("Resource_List", {}),
        }
    except TypeError:
        return False
    size = request(wanted)
    job.cpus, job.gpus = min(size.cpus, MAX_COUNT), min(size.gpus, MAX_COUNT)
    job.memory_mb = min(size.memory_mb, MAX_COUNT)
    job.walltime = min(seconds(wanted.get("walltime")), MAX_COUNT)
    return all(is_amount(wanted[name]) for name in _AMOUNTS if name in wanted)


def _add_times(job: Job, attributes: Attributes) -> bool:
    """Fills in a job's times and its outcome. Returns whether the times could be read."""

    def time(*names: str) -> int:
        for name in names:
            if name in attributes:
                return moment(attributes[name])
        return 0

    code = attributes.get("Exit_status", attributes.get("exit_status"))
    # A task without a record of its own shows its array's start time and exit status.
    has_record = not job.array_id or "exec_host" in attributes or "run_count" in attributes
    ran = job.state is State.ENDED and code is not None and has_record
    job.succeeded = ran and str(code) == "0"
    # A requeued job keeps its old start time.
    started = ran or text_at(attributes, "job_state") in _ON_A_NODE
    try:
        job.started_at = time("stime", "start_time") if started else 0
        job.ended_at = time("obittime", "comp_time", "mtime") if job.state is State.ENDED else 0
        job.submitted_at = time("ctime", "qtime")
        job.eligible_at = time("etime", "qtime") if started or job.state is State.IDLE else 0
    except (ValueError, OverflowError):
        return False
    return True


def _hold_blocked_tasks(jobs: list[Job], limits: Mapping[str, int]) -> None:
    """Marks the tasks of a held or throttled array as held. PBS shows them as queued."""
    taken = Counter(job.array_id for job in jobs if job.state is State.RUNNING)
    for job in jobs:
        if job.state is State.IDLE and job.array_id in limits:
            taken[job.array_id] += 1
            if taken[job.array_id] > limits[job.array_id]:
                job.state = State.HELD
