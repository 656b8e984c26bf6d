"""Turns a listing's attributes into jobs. Bad ones raise ValueError or KeyError."""

import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from glideway.client.schedulers.pbs.values import (
    Attributes,
    megabytes,
    moment,
    number,
    seconds,
    text_at,
)
from glideway.client.snapshot import Job, State
from glideway.common.messages.report import Resources

Records = Iterable[tuple[str, Attributes]]  # by job id
JOB_ID = re.compile(r"(\d+)(?:\[(\d*)\])?([.@][\w.@:-]+)?", re.ASCII)
_LETTERS = {State.RUNNING: "RE", State.IDLE: "QT", State.HELD: "HWSU", State.ENDED: "CFXM"}
_STATES = {letter: state for state, letters in _LETTERS.items() for letter in letters}
_ON_A_NODE = frozenset("RESU")
_TAG_AS_NAME = re.compile(r"glideway(_[a-z0-9]+){3}")


def name_for(tag: str) -> str:
    """Older releases of PBS take no dot in a name."""
    return tag.replace(".", "_")


def select_request(wanted: Attributes) -> Resources:
    """PBS's totals for the job or, for one that it has not summed, those of `select`."""
    cpus = memory = gpus = 0
    for chunk in str(wanted.get("select", 1)).split("+"):
        count, each = _chunk(chunk)
        cpus += count * number(each.get("ncpus"), 1)
        memory += count * megabytes(each.get("mem"))
        gpus += count * number(each.get("ngpus"))
    memory = megabytes(wanted.get("mem")) or memory
    return Resources(number(wanted.get("ncpus"), cpus), memory, number(wanted.get("ngpus"), gpus))


def nodes_request(wanted: Attributes) -> Resources:
    """Torque sums nothing: "1:ppn=2+2:ppn=3" is 8 CPUs, and `pmem` is for each."""
    cpus, gpus = number(wanted.get("procs")), 0
    for chunk in filter(None, wanted.get("nodes", "").partition("#")[0].split("+")):
        count, each = _chunk(chunk)
        cpus += count * number(each.get("ppn"), 1)
        gpus += count * number(each.get("gpus"))
    cpus = max(cpus, number(wanted.get("ncpus")), 1)
    limits = (("mem", 1), ("pmem", cpus), ("vmem", 1), ("pvmem", cpus))
    memory = next((megabytes(wanted[name]) * n for name, n in limits if name in wanted), 0)
    return Resources(cpus, memory, gpus or number(wanted.get("gpus")))


def _chunk(text: str) -> tuple[int, dict[str, str]]:
    parts = text.split(":")
    return number(parts[0], 1), dict(part.partition("=")[::2] for part in parts)


def to_jobs(
    records: Records, request: Callable[[Attributes], Resources], user: str, tool: str | None
) -> list[Job]:
    """An array counts by its tasks. Its own record only says how many of them may run."""
    jobs, limits = [], {}
    for job_id, attributes in records:
        if not (parts := JOB_ID.fullmatch(job_id)):
            raise ValueError("not a job id")
        if parts[2] == "":
            blocked = attributes["job_state"] in ("H", "W")
            limits[job_id] = 0 if blocked else number(attributes.get("max_run_subjobs"), -1)
            continue
        job = _job(job_id, attributes, request)
        if parts[2]:
            job.array_id = f"{parts[1]}[]{parts[3] or ''}"
        if attributes["Job_Owner"].partition("@")[0] == user:
            name = text_at(attributes, "Job_Name")
            job.own = True
            job.label = name.replace("_", ".") if _TAG_AS_NAME.fullmatch(name) else name
        if tool and job.state is State.ENDED:
            job.tool_text = text_at(attributes, "Job_Name" if tool == "name" else tool)
        jobs.append(job)
    _hold_blocked_tasks(jobs, {array: n for array, n in limits.items() if n >= 0})
    return jobs


def _job(job_id: str, attributes: Attributes, request: Callable[[Attributes], Resources]) -> Job:
    def time(*names: str) -> int:
        return moment(next((attributes[name] for name in names if name in attributes), 0))

    letter, wanted = attributes["job_state"], attributes.get("Resource_List") or {}
    state, size = _STATES.get(letter, State.UNKNOWN), request(wanted)
    code = attributes.get("Exit_status", attributes.get("exit_status"))
    ended = state is State.ENDED
    # A requeued job keeps its old start time, and a task without a record shows its array's.
    started = letter in _ON_A_NODE or (ended and code is not None)
    return Job(
        id=job_id,
        state=state,
        partitions=(sys.intern(str(attributes["queue"])),),
        cpus=size.cpus,
        memory_mb=size.memory_mb,
        gpus=size.gpus,
        walltime=seconds(wanted.get("walltime")),
        submitted_at=time("ctime", "qtime"),
        eligible_at=time("etime", "qtime") if state is State.IDLE else 0,
        started_at=time("stime", "start_time") if started else 0,
        ended_at=time("obittime", "comp_time", "mtime") if ended else 0,
        succeeded=ended and str(code) == "0",
    )


def _hold_blocked_tasks(jobs: list[Job], limits: Mapping[str, int]) -> None:
    """PBS shows the tasks of a held or throttled array as queued."""
    taken = Counter(job.array_id for job in jobs if job.state is State.RUNNING)
    for job in jobs:
        if job.state is State.IDLE and job.array_id in limits:
            taken[job.array_id] += 1
            if taken[job.array_id] > limits[job.array_id]:
                job.state = State.HELD
