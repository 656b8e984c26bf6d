"""Parses the output of qconf, qstat, qhost and qacct. Bad text raises ValueError."""

import functools
import io
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import NamedTuple
from xml.etree.ElementTree import Element, ParseError

from defusedxml.ElementTree import iterparse
from msgspec import Struct

from glideway.client.snapshot import Job, State
from glideway.common.messages.report import Resources

_FACTORS = {
    **{unit: 1000**power for power, unit in enumerate("kmgt", 1)},
    **{unit: 1024**power for power, unit in enumerate("KMGT", 1)},
    "": 1,
}
_AMOUNT = re.compile(r"(\d{1,20}(?:\.\d*)?|\.\d+)([kmgtKMGT]?)")
_TIME_FORMS = ("%a %b %d %H:%M:%S %Y", "%m/%d/%Y %H:%M:%S.%f", "%m/%d/%Y %H:%M:%S")
MEGABYTE = 1024**2


def parse_tasks(text: str) -> list[range]:
    """Returns the task numbers in a list such as "1-40:3,50"."""
    ranges = []
    for part in text.split(","):
        match = re.fullmatch(r"(\d{1,10})(?:-(\d{1,10})(?::([1-9]\d*))?)?", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError("not a task list")
        ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1)))
    return ranges


@functools.lru_cache(maxsize=1024)
def parse_time(text: str) -> float:
    """Returns the seconds since 1970 of a date in UTC, in the form of qstat or any fork's qacct."""
    if text[:4].isdecimal():
        return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()
    for form in _TIME_FORMS:
        try:
            return datetime.strptime(text, form).replace(tzinfo=UTC).timestamp()
        except ValueError:
            continue
    raise ValueError("not a time")


def parse_amount(text: str) -> float:
    """Returns the value of "2G" or "1.5". Users write these, so other text is 0, not an error."""
    match = _AMOUNT.match(text)
    return float(match[1]) * _FACTORS[match[2]] if match else 0


def parse_seconds(text: str) -> int:
    """Returns the seconds in "[[hours:]minutes:]seconds"."""
    parts = reversed(text.split(":")[-3:])
    return int(sum(parse_amount(part) * 60**place for place, part in enumerate(parts)))


def parse_complexes(table: str) -> dict[str, list[str]]:
    """Returns the columns of each line of `qconf -sc`, by the resource's name."""
    rows = {row[0]: row for row in map(str.split, table.splitlines()) if len(row) >= 8}
    if "slots" not in rows or not table.endswith("\n"):
        raise ValueError("the table is cut off")
    return rows


class Complex(NamedTuple):
    """A resource as the site has defined it. Grid Engine calls that a complex."""

    name: str
    per: str  # what a request is multiplied by: "slot", "host" or "job"
    default: float = 0

    def amount(self, requests: Mapping[str, str], slots: int, hosts: int) -> float:
        """Returns how much of the resource a job holds, over all its slots and hosts."""
        each = parse_amount(requests[self.name]) if self.name in requests else self.default
        return each * {"slot": slots, "host": hosts, "job": 1}[self.per]


class Complexes(NamedTuple):
    """The two resources that stand for memory and GPUs at this site."""

    memory: Complex
    gpus: Complex

    @classmethod
    def assumed(cls, memory: str, gpus: str) -> "Complexes":
        """Returns the usual definitions: memory is counted per slot, and GPUs per job."""
        return cls(Complex(memory, "slot"), Complex(gpus, "job"))

    def as_defined(self, table: str) -> "Complexes":
        """Returns the definitions in the output of `qconf -sc`, for those that are consumable."""
        rows = parse_complexes(table)

        def defined(assumed: Complex) -> Complex:
            row = rows.get(assumed.name)
            per = row and {"YES": "slot", "HOST": "host", "JOB": "job"}.get(row[5])
            return Complex(assumed.name, per, parse_amount(row[6])) if row and per else assumed

        return Complexes(defined(self.memory), defined(self.gpus))

    def size(self, requests: Mapping[str, str], slots: int, hosts: int = 1) -> Resources:
        """Returns the size of a job with these `-l` requests."""
        memory, gpus = (each.amount(requests, slots, hosts) for each in self)
        return Resources(slots, round(memory / MEGABYTE), round(gpus))


_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")  # users' text may hold these
_DETAIL = re.compile(r"<JB_(job_number|submission_time|ja_task_concurrency)>(\d+)<")


class QstatRow(Struct, gc=False):
    """One row of qstat: a job's waiting tasks, or one task's slots in one queue instance."""

    number: str
    tasks: str  # empty outside arrays
    name: str
    owner: str
    state: str
    instance: str  # queue@host; empty while it waits
    slots: int
    parallel_slots: int  # granted on all hosts, or else the fewest asked for; 0 if not parallel
    submitted_at: float
    started_at: float
    requests: dict[str, str]
    wanted_queues: tuple[str, ...]

    @property
    def id(self) -> str:
        return f"{self.number}.{self.tasks}" if self.tasks else self.number

    @property
    def waits(self) -> bool:
        return "q" in self.state


class QueueInstance(NamedTuple):
    """One queue on one host."""

    queue: str
    host: str
    state: str  # empty when all is well
    slots: int
    used: int
    reserved: int
    values: dict[str, tuple[str, float]]  # by resource: its source, such as "hc", and amount


class QstatListing(NamedTuple):
    """The jobs and queue instances in the output of `qstat -xml`."""

    rows: list[QstatRow]
    instances: list[QueueInstance]


class JobDetails(NamedTuple):
    """What only `qstat -j` tells of a job."""

    submitted_at: float = 0
    throttle: int = 0


def parse_listing(output: str) -> QstatListing:
    """Reads the output of `qstat -xml`."""
    listing, instance = QstatListing([], []), ""
    seen: Counter[str] = Counter()
    for element in _elements(output):
        if element.tag == "name":
            instance = element.text or ""
        elif element.tag == "job_list":
            listing.rows.append(_row(element, instance))
            element.clear()
        elif element.tag == "Queue-List":
            listing.instances.append(_instance(element))
            instance = ""
            element.clear()
        elif element.tag in ("queue_info", "job_info"):
            seen[element.tag] += 1
    if seen != {"queue_info": 1, "job_info": 2}:
        raise ValueError("not a list of jobs")
    return listing


def parse_details(output: str) -> dict[str, JobDetails]:
    """Returns the details by job number, from `qstat -xml -j`.

    That output is not always well-formed XML, so it is searched as text. This is safe because
    users' text in it holds no "<".
    """
    if not output.rstrip().endswith(("</detailed_job_info>", "</unknown_jobs>")):
        raise ValueError("the output is cut off")
    details: dict[str, JobDetails] = {}
    number = ""
    for field, value in _DETAIL.findall(output):
        known = details.get(number, JobDetails())
        if field == "job_number":
            number = value
        elif field == "submission_time":  # later forks count milliseconds or microseconds
            details[number] = known._replace(submitted_at=int(value[:10]))
        else:
            details[number] = known._replace(throttle=int(value))
    return details


def parse_slot_limits(output: str) -> dict[str, float]:
    """Returns each host's limit on slots, from `qhost -xml -q -F slots`."""
    limits = {}
    for host in (element for element in _elements(output) if element.tag == "host"):
        if left := host.findtext("resourcevalue[@name='slots'][@dominance='hc']"):
            used = host.findall("queue/queuevalue[@name='slots_used']")
            limits[host.get("name", "")] = float(left) + sum(int(each.text or "") for each in used)
    return limits


def _elements(output: str) -> Iterator[Element]:
    try:
        for _, element in iterparse(io.BytesIO(_NOT_XML.sub("?", output).encode())):
            yield element
    except ParseError:
        raise ValueError("not XML") from None


def _row(job: Element, instance: str) -> QstatRow:
    text = {child.tag: child.text or "" for child in job}
    if not (text.get("JB_job_number", "").isdecimal() and text.get("state")):
        raise ValueError("not a job")
    submitted, started = text.get("JB_submission_time"), text.get("JAT_start_time")
    return QstatRow(
        number=text["JB_job_number"],
        tasks=text.get("tasks", ""),
        name=text.get("full_job_name") or text.get("JB_name", ""),
        owner=text.get("JB_owner", ""),
        state=text["state"],
        instance=instance or text.get("queue_name", ""),
        slots=int(text.get("slots", "")),
        parallel_slots=int(parse_amount(text.get("granted_pe") or text.get("requested_pe", ""))),
        submitted_at=parse_time(submitted) if submitted else 0,
        started_at=parse_time(started) if started else 0,
        requests={each.get("name", ""): each.text or "" for each in job.findall("hard_request")},
        wanted_queues=tuple(each.text or "" for each in job.findall("hard_req_queue")),
    )


def _instance(element: Element) -> QueueInstance:
    queue, _, host = element.findtext("name", "").partition("@")
    return QueueInstance(
        queue=queue,
        host=host,
        state=element.findtext("state", ""),
        slots=int(element.findtext("slots_total", "")),
        used=int(element.findtext("slots_used", "")),
        reserved=int(element.findtext("slots_resv", "0")),
        values={
            each.get("name", ""): (each.get("type", ""), parse_amount(each.text or ""))
            for each in element.findall("resource")
        },
    )


_FIELD = re.compile(r"^(\w+) +(.*)|^={20,}$", re.MULTILINE)
_NEEDED = {"qname", "owner", "jobname", "jobnumber", "qsub_time", "start_time", "end_time"}
_NEEDED |= {"taskid", "slots", "failed", "exit_status"}


def parse_finished(output: str, complexes: Complexes, user: str, tool: str | None) -> list[Job]:
    """Returns the jobs in the output of `qacct -j`. Of several runs, the last one counts."""
    if not output.endswith("\n"):
        raise ValueError("the output is cut off")
    ran = (record for record in _records(output) if _is_a_run(record))
    jobs = (_to_job(record, complexes, user, tool) for record in ran)
    return list({job.id: job for job in jobs}.values())


def _records(output: str) -> Iterator[dict[str, str]]:
    record: dict[str, str] = {}
    for match in _FIELD.finditer(output):
        if match[1]:
            record.setdefault(match[1], match[2].strip())
        elif record:
            yield record
            record = {}
    yield record


def _is_a_run(record: dict[str, str]) -> bool:
    """Whether it is a job's run, and not the summary, a failed start or part of a parallel job."""
    if "qname" not in record:
        return False
    if not record.keys() >= _NEEDED:
        raise ValueError("a field is missing")
    return record["start_time"] != "-/-" and record.get("pe_taskid", "NONE") == "NONE"


def _to_job(record: dict[str, str], complexes: Complexes, user: str, tool: str | None) -> Job:
    number, task, own = record["jobnumber"], record["taskid"], record["owner"] == user
    requests = dict(re.findall(r"(\w+)=([^,\s]*)", record.get("category", "")))
    size = complexes.size(requests, int(record["slots"]))
    tool_text = record.get("jobname" if tool == "name" else tool or "", "")
    return Job(
        id=f"{number}.{task}" if task.isdecimal() else number,
        array_id=number if task.isdecimal() else "",
        state=State.ENDED,
        partitions=(record["qname"],),
        cpus=size.cpus,
        memory_mb=size.memory_mb,
        gpus=size.gpus,
        submitted_at=parse_time(record["qsub_time"]),
        started_at=parse_time(record["start_time"]),
        ended_at=parse_time(record["end_time"]),
        succeeded=record["failed"] == record["exit_status"] == "0",
        walltime=parse_seconds(requests.get("h_rt", "")),
        tool_text="" if tool_text == "NONE" else tool_text,
        own=own,
        label=record["jobname"] if own else "",
    )
