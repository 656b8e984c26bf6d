"""Turns the output of LSF's commands into jobs and nodes. Bad text raises ValueError."""

import contextlib
import functools
import math
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Generic, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from glideway.client.snapshot import EndCause, Job, Node, State
from glideway.common.messages.fields import MAX_COUNT
from glideway.common.messages.report import Resources

Record = TypeVar("Record")
MEGABYTES = {unit: 1024.0**power for power, unit in enumerate("KMGTPE", start=-1)}
NUMBER = r"\d{1,15}(?:\.\d+)?"
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_DATE = re.compile(
    r"(?P<month>\w{3} |\d\d/) *(?P<day>\d\d?)[ -]+(?P<clock>\d\d:\d\d(?::\d\d)?)"
    r"(?: (?P<year>\d{4}))?(?: [A-Z])?"
)
_CLOCK_SKEW = 86400


class _JsonReply(msgspec.Struct, Generic[Record], rename=str.upper):
    records: list[Record]
    jobs: int | None = None
    hosts: int | None = None


def parse_records(output: str, record: type[Record]) -> list[Record]:
    """Returns the records of `-json` output. Lines like "LSF is down" may come before it."""
    document = output[output.index("{") :]
    try:
        listing = msgspec.json.decode(document, type=_JsonReply[record])  # type: ignore[valid-type]
    except msgspec.DecodeError:
        raise ValueError("not a listing") from None
    if len(listing.records) not in (listing.jobs, listing.hosts):
        raise ValueError("records are missing")
    return listing.records


def parse_settings(output: str) -> dict[str, str]:
    """Returns the NAME = VALUE lines of `bparams -a` or `badmin showconf`."""
    settings = dict(re.findall(r"^[ \t]*(\w+) *= *(.*?) *$", output, re.MULTILINE))
    if not settings or not output.endswith("\n"):
        raise ValueError("the output is cut off")
    return settings


def parse_date(text: str, now: float) -> float:
    """Returns the seconds since 1970 of a date in UTC, or 0 for an empty one.

    A date without a year is taken to be the latest such date that is not in the future.
    """
    if text in ("", "-"):
        return 0
    if not (date := _DATE.fullmatch(text.strip())):
        raise ValueError("not a date")
    name = date["month"][:-1]
    month = int(name) if name.isdecimal() else _MONTHS.index(name) + 1
    hour, minute, second = map(int, f"{date['clock']}:00".split(":")[:3])

    def in_year(year: int) -> float:
        return datetime(year, month, int(date["day"]), hour, minute, second, tzinfo=UTC).timestamp()

    if date["year"]:
        return in_year(int(date["year"]))
    latest = now + _CLOCK_SKEW
    last_year = datetime.fromtimestamp(latest, UTC).year
    for year in range(last_year, last_year - 9, -1):
        with contextlib.suppress(ValueError):  # Feb 29
            if in_year(year) <= latest:
                return in_year(year)
    raise ValueError("not a date")


def parse_count(text: str) -> int:
    """Returns a number, or 0 where LSF prints "-" or nothing."""
    if not re.fullmatch(r"\d{0,15}|-", text := text.strip()):
        raise ValueError("not a count")
    return int(text.strip("-") or 0)


def parse_seconds(text: str, unit: int = 1) -> int:
    """Returns the seconds in "01:30:00", or in "90.0/host" times `unit`. Other text is 0."""
    if clock := re.match(r"(\d{1,9}):(\d\d):(\d\d)", text):
        return int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3])
    number = re.match(NUMBER, text)
    return round(float(number[0]) * unit) if number else 0


def parse_megabytes(text: str, unit: str = "M") -> float:
    """Returns the megabytes in "1.5G", "4 Gbytes" or a bare number of `unit`. Other text is 0."""
    size = re.match(rf"({NUMBER}) ?([KMGTPE])?", text.upper())
    return float(size[1]) * MEGABYTES[size[2] or unit] if size else 0


def parse_slots_by_host(text: str) -> Counter[str]:
    """Returns the slots on each host, from "4*n1:2*n2" or "n1:n1"."""
    slots: Counter[str] = Counter()
    for part in text.split(":") if text not in ("", "-") else []:
        count, _, host = part.rpartition("*")
        slots[host] += int(count) if re.fullmatch(r"\d{1,9}", count) else 1
    return slots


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
_NEVER = re.compile(
    r"job no longer satisfies queue (PROC|TASK)LIMIT configuration"
    r"|dependency condition invalid or never satisfied",
    re.IGNORECASE,
)
_END_CAUSES: dict[str, EndCause] = {  # by how `exit_reason` begins
    "TERM_RUNLIMIT": "timed_out",
    "TERM_MEMLIMIT": "out_of_memory",
    "TERM_PREEMPT": "preempted",
    "TERM_OWNER": "cancelled",
    "TERM_ADMIN": "cancelled",
    "TERM_FORCE_OWNER": "cancelled",
    "TERM_FORCE_ADMIN": "cancelled",
    "TERM_ZOMBIE": "node_failed",
}
_GPU_RESOURCES = "ngpus_physical|ngpus_excl_p|ngpus_excl_t|ngpus_shared"
TOOL_FIELDS = ("job_name", "job_description", "job_group", "proj_name", "application", "command")


class BjobsRecord(Struct, rename=str.upper, gc=False):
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
    exit_reason: str = ""
    # Asked for only as a site's `tool_attribute`.
    job_description: str = ""
    job_group: str = ""
    proj_name: str = ""
    application: str = ""
    command: str = ""

    @property
    def index(self) -> int:
        """The task's index, or 0 outside arrays. If LSF hides the field, the name has it."""
        if self.jobindex not in ("", "-"):
            return int(self.jobindex)
        suffix = re.search(r"\[(\d{1,10})\]\Z", self.job_name)
        return int(suffix[1]) if suffix else 0

    @property
    def address(self) -> str:
        """The id to give to bkill. It is never 0 or an array's bare id, which mean many jobs."""
        if (number := int(self.jobid)) <= 0:
            raise ValueError("not a job id")
        return f"{number}[{index}]" if (index := self.index) else str(number)

    @property
    def name(self) -> str:
        """The job's name without the array index."""
        return self.job_name.removesuffix(f"[{self.index}]")


JOB_FIELDS = [f for f in BjobsRecord.__struct_fields__ if f == "job_name" or f not in TOOL_FIELDS]


class Reservations(NamedTuple):
    """What `rusage[mem=N]` means on this cluster: its unit, and whether it is for each task."""

    unit: str = "M"
    per_task: bool = False


def to_jobs(
    rows: Iterable[BjobsRecord],
    now: float,
    user: str,
    rules: Reservations,
    notes: list[str],
    tool_field: str = "",
) -> list[Job]:
    """Returns one job for each record, in the same order.

    A job whose size or times cannot be read still counts, and `notes` then says so.
    """
    date = functools.lru_cache(maxsize=4096)(lambda text: parse_date(text, now))
    jobs, unreadable = [], 0
    for row in rows:
        own, never = row.user == user, row.stat == "PEND" and _NEVER.search(row.pend_reason)
        job = Job(
            id=row.address,
            array_id=row.jobid.strip() if row.index else "",
            state=_state(row),
            partitions=(row.queue,),
            succeeded=row.stat == "DONE",
            walltime=parse_seconds(row.runtimelimit, unit=60),
            own=own,
            user=sys.intern(row.user),
            label=row.name if own else "",
            never_starts=never[0] if own and never else "",
        )
        sized, timed = _add_size(job, row, rules), _add_times(job, row, date)
        unreadable += not (sized and timed)
        if own and job.started_at:
            job.node = next(iter(parse_slots_by_host(row.exec_host)), "")
        if own and job.state is State.ENDED:
            job.end_cause = _END_CAUSES.get(row.exit_reason.partition(":")[0], "")
        if tool_field and job.state is State.ENDED:
            job.tool_text = row.name if tool_field == "job_name" else getattr(row, tool_field)
        jobs.append(job)
    if unreadable:
        notes.append(f"bjobs shows a size or a time that cannot be read, for {unreadable} job(s)")
    return jobs


def _add_size(job: Job, row: BjobsRecord, rules: Reservations) -> bool:
    """Fills in what a job asks for. Returns whether that could be read."""
    try:
        job.cpus = parse_count(row.slots) or parse_count(row.nreq_slot) or 1
    except ValueError:
        return False
    hosts = len(parse_slots_by_host(row.exec_host))
    asked = _request(row.combined_resreq, row.memlimit, job.cpus, hosts, rules)
    job.memory_mb, job.gpus = (min(amount, MAX_COUNT) for amount in asked)
    return True


def _add_times(job: Job, row: BjobsRecord, date: Callable[[str], float]) -> bool:
    """Fills in a job's times. Returns whether they could be read."""
    try:
        job.started_at = 0 if row.stat in NOT_STARTED else date(row.start_time)
        # Until a job ends, its finish time is a forecast.
        job.ended_at = date(row.finish_time) if job.state is State.ENDED else 0
        job.submitted_at = date(row.submit_time)
        unblocked_at = job.submitted_at + parse_seconds(row.ipendtime)
        job.eligible_at = max(unblocked_at, date(row.specified_start_time))
    except ValueError:
        return False
    return True


def reserved_memory(rows: Iterable[BjobsRecord], jobs: Iterable[Job]) -> Counter[str]:
    """Returns the megabytes that jobs hold on each host. Memory is spread like the slots."""
    reserved: Counter[str] = Counter()
    for row, job in zip(rows, jobs, strict=True):
        if job.state is not State.ENDED and row.stat not in NOT_STARTED:
            slots = parse_slots_by_host(row.exec_host)
            for host, count in slots.items():
                reserved[host] += job.memory_mb * count // (slots.total() or 1)
    return reserved


def _state(row: BjobsRecord) -> State:
    if row.stat == "PEND" and _HELD_REASON.search(row.pend_reason):
        return State.HELD
    return _STATES.get(row.stat, State.UNKNOWN)


@functools.lru_cache(maxsize=1024)
def _request(
    requirement: str, limit: str, cpus: int, hosts: int, rules: Reservations
) -> tuple[int, int]:
    """Returns the whole job's memory and GPUs. Users write the requirement, so it never raises."""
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


WordsByName = Mapping[str, Sequence[str]]


class BhostsRecord(Struct, rename=str.upper, gc=False):
    """One host in the output of `bhosts -json`."""

    host_name: str
    status: str
    max: str
    njobs: str  # slots in use: running, suspended and reserved
    ngpus: str = ""
    ngpus_alloc: str = ""


def parse_table(output: str, heading: str) -> WordsByName:
    """Returns the words of each line below the heading, keyed by the line's first word."""
    lines = output[output.index(heading) :].splitlines()[1:]
    if not output.endswith("\n"):
        raise ValueError("the output is cut off")
    return {words[0]: words[1:] for words in map(str.split, lines) if words}


def served_hosts(words: Iterable[str], groups: WordsByName, everyone: set[str]) -> set[str]:
    """Returns the hosts in a list like "big/+2 n7 others ~n3". `groups` hold no other groups."""
    included: set[str] = set()
    excluded: set[str] = set()
    for word in words:
        name = re.sub(r"/?!?(\+\d+)?$", "", word.lstrip("~"))
        if name in groups:
            members = served_hosts(groups[name], {}, everyone)
        else:
            members = everyone if name in ("all", "others") else {name}
        (excluded if word.startswith("~") else included).update(members)
    return included - excluded


def to_nodes(
    hosts: Sequence[BhostsRecord],
    queues: WordsByName,
    groups: WordsByName,
    hardware: WordsByName,
    load: WordsByName,
    reserved: Counter[str],
    notes: list[str],
) -> list[Node]:
    """Returns the hosts that have slots. One that cannot be read is left out, with a note.

    `queues` holds each queue's HOSTS. `hardware` is from lshosts, and `load` from lsload.
    """
    everyone = {host.host_name for host in hosts}
    served = {name: served_hosts(words, groups, everyone) for name, words in queues.items()}
    nodes, unreadable = [], 0
    for host in hosts:
        name = host.host_name
        try:
            total, unused = _amounts(host, hardware, load, reserved[name])
        except ValueError:
            unreadable += 1
            continue
        if total.cpus:  # the management host has none
            partitions = tuple(queue for queue, members in served.items() if name in members)
            usable = host.status in ("ok", "closed_Full")
            nodes.append(
                Node(name=name, partitions=partitions, total=total, unused=unused, usable=usable)
            )
    if unreadable and not nodes:
        raise ValueError("no host can be read")
    if unreadable:
        notes.append(f"capacity leaves out {unreadable} host(s) whose sizes cannot be read")
    return nodes


def _amounts(
    host: BhostsRecord, hardware: WordsByName, load: WordsByName, reserved_mb: int
) -> tuple[Resources, Resources]:
    """Returns what a host has, and what of that is unused."""
    processors, memory = hardware.get(host.host_name, ["-"] * 5)[3:5]
    slots = parse_count(processors if host.max == "-" else host.max)
    total = Resources(slots, int(parse_megabytes(memory)), parse_count(host.ngpus))
    _, *measured = load.get(host.host_name, ["unavail"])
    free_memory = [int(parse_megabytes(text.lstrip("*"))) for text in measured]
    return total, Resources(
        max(0, slots - parse_count(host.njobs)),
        max(0, min([total.memory_mb - reserved_mb, *free_memory])),
        max(0, total.gpus - parse_count(host.ngpus_alloc)),
    )
