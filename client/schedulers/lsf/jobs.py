"""Turns the records of `bjobs` into jobs. Bad text raises ValueError."""

import functools
import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

from glideway.client.schedulers.lsf.format import (
    NUMBER,
    parse_count,
    parse_date,
    parse_megabytes,
    parse_seconds,
    parse_slots_by_host,
)
from glideway.client.snapshot import Job, State

_STATE_NAMES = {
    State.RUNNING: "RUN PROV",
    State.IDLE: "PEND WAIT",
    State.HELD: "PSUSP USUSP SSUSP",
    State.ENDED: "DONE EXIT",
}
_STATES = {name: state for state, names in _STATE_NAMES.items() for name in names.split()}
NOT_STARTED = ("PEND", "WAIT", "PSUSP")
_HELD_REASON = re.compile(
    r"dependency condition|specified start time|running element limit", re.IGNORECASE
)
_GPU_RESOURCES = "ngpus_physical|ngpus_excl_p|ngpus_excl_t|ngpus_shared"
TOOL_FIELDS = ("job_name", "job_description", "job_group", "proj_name", "application", "command")


class Row(Struct, rename=str.upper, gc=False):
    """A job, or one task of an array. LSF leaves empty what it hides or does not know."""

    jobid: str
    stat: str
    jobindex: str = ""
    user: str = ""
    queue: str = ""
    job_name: str = ""
    pend_reason: str = ""
    submit_time: str = ""
    specified_start_time: str = ""
    ipendtime: str = ""
    start_time: str = ""
    finish_time: str = ""
    runtimelimit: str = ""
    slots: str = ""
    nreq_slot: str = ""
    exec_host: str = ""
    combined_resreq: str = ""
    memlimit: str = ""
    # Asked for only as a site's `tool_attribute`.
    job_description: str = ""
    job_group: str = ""
    proj_name: str = ""
    application: str = ""
    command: str = ""

    @property
    def index(self) -> int:
        """0 outside arrays. Where LSF hides the field, the name still ends in it."""
        if self.jobindex not in ("", "-"):
            return int(self.jobindex)
        suffix = re.search(r"\[(\d{1,10})\]\Z", self.job_name)
        return int(suffix[1]) if suffix else 0

    @property
    def address(self) -> str:
        """Never 0 or an array's bare id: to bkill, those stand for many jobs."""
        if (number := int(self.jobid)) <= 0:
            raise ValueError("not a job id")
        return f"{number}[{index}]" if (index := self.index) else str(number)

    @property
    def name(self) -> str:
        return self.job_name.removesuffix(f"[{self.index}]")


JOB_FIELDS = [f for f in Row.__struct_fields__ if f == "job_name" or f not in TOOL_FIELDS]


class Reservations(NamedTuple):
    """How a cluster reads `rusage[mem=N]`."""

    unit: str = "M"
    per_task: bool = False


def to_jobs(
    rows: Iterable[Row], now: float, user: str, rules: Reservations, tool_field: str = ""
) -> list[Job]:
    date = functools.lru_cache(maxsize=4096)(lambda text: parse_date(text, now))
    jobs = []
    for row in rows:
        state, own = _state(row), row.user == user
        cpus = parse_count(row.slots) or parse_count(row.nreq_slot) or 1
        hosts = len(parse_slots_by_host(row.exec_host))
        memory_mb, gpus = _request(row.combined_resreq, row.memlimit, cpus, hosts, rules)
        job = Job(
            id=row.address,
            array_id=row.jobid.strip() if row.index else "",
            state=state,
            partitions=(row.queue,),
            cpus=cpus,
            memory_mb=memory_mb,
            gpus=gpus,
            submitted_at=date(row.submit_time),
            started_at=0 if row.stat in NOT_STARTED else date(row.start_time),
            walltime=parse_seconds(row.runtimelimit, unit=60),
            own=own,
            label=row.name if own else "",
        )
        unblocked_at = job.submitted_at + parse_seconds(row.ipendtime)
        job.eligible_at = max(unblocked_at, date(row.specified_start_time))
        if state is State.ENDED:  # before that, its finish time is a forecast
            job.ended_at, job.succeeded = date(row.finish_time), row.stat == "DONE"
            if tool_field:
                job.tool_text = row.name if tool_field == "job_name" else getattr(row, tool_field)
        jobs.append(job)
    return jobs


def reserved_memory(rows: Iterable[Row], jobs: Iterable[Job]) -> Counter[str]:
    """Megabytes on each host. A job's memory is spread as its slots are."""
    reserved: Counter[str] = Counter()
    for row, job in zip(rows, jobs, strict=True):
        if job.state is not State.ENDED and row.stat not in NOT_STARTED:
            slots = parse_slots_by_host(row.exec_host)
            for host, count in slots.items():
                reserved[host] += job.memory_mb * count // (slots.total() or 1)
    return reserved


def _state(row: Row) -> State:
    if row.stat == "PEND" and _HELD_REASON.search(row.pend_reason):
        return State.HELD
    return _STATES.get(row.stat, State.UNKNOWN)


@functools.lru_cache(maxsize=1024)
def _request(
    requirement: str, limit: str, cpus: int, hosts: int, rules: Reservations
) -> tuple[int, int]:
    """The whole job's memory and GPUs. Users write the requirement, so none of it is an error."""
    tile = re.search(r"ptile=([1-9]\d{0,8})", requirement)
    hosts = hosts or (math.ceil(cpus / int(tile[1])) if tile else 1)
    usage = requirement.partition("rusage[")[2].partition("]")[0]
    times = {"job": 1, "host": hosts, "task": cpus}

    def amount(names: str) -> re.Match[str] | None:
        return re.search(rf"\b(?:{names}) *= *\(?({NUMBER})([A-Za-z]*)(?:/(job|host|task))?", usage)

    megabytes = parse_megabytes(limit, rules.unit)
    if memory := amount("mem"):
        scope = memory[3] or ("task" if rules.per_task else "host")
        megabytes = parse_megabytes(memory[1] + memory[2], rules.unit) * times[scope]
    gpus = amount(_GPU_RESOURCES)
    return math.ceil(megabytes), math.ceil(float(gpus[1]) * times[gpus[3] or "host"]) if gpus else 0
