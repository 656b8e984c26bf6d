"""Parses the output of qconf, qstat, qhost and qacct. Bad text raises ValueError."""

import contextlib
import functools
import io
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from typing import NamedTuple
from xml.etree.ElementTree import Element, ParseError

from defusedxml.ElementTree import iterparse
from msgspec import Struct

from glideway.common.messages.report import Resources

_FACTORS = {
    **{unit: 1000**power for power, unit in enumerate("kmgt", 1)},
    **{unit: 1024**power for power, unit in enumerate("KMGT", 1)},
    "": 1,
}
_AMOUNT = re.compile(
    r"\s*([-+]?)(?:(0[xX][\da-fA-F]+)|(0[0-7]+(?![\d.]))|((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?))"
    r"([kmgtKMGT]?)"
)
_LARGEST = 2.0**63  # Grid Engine takes more for infinity
_TIME_FORMS = ("%a %b %d %H:%M:%S %Y", "%m/%d/%Y %H:%M:%S.%f", "%m/%d/%Y %H:%M:%S")
MEGABYTE = 1024**2
Values = dict[str, tuple[str, float]]  # by resource: its source, such as "hc", and amount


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


@functools.lru_cache(maxsize=1024)
def parse_bound(text: str) -> float:
    """Returns the value of "2G", "0x10" or "1:30:00". Other text, as "INFINITY", is infinite."""
    if ":" in text:  # qstat puts days first
        parts = zip(reversed(text.split(":")), (1, 60, 3600, 86400), strict=False)
        return sum(_number(part.lstrip("0") or "0") * seconds for part, seconds in parts)
    return _number(text)


def _number(text: str) -> float:
    if not (match := _AMOUNT.match(text[:100])):
        return math.inf
    sign, hexadecimal, octal, decimal, unit = match.groups()
    amount = float(int(octal, 8)) if octal else float(decimal or int(hexadecimal, 16))
    amount *= _FACTORS[unit]
    return math.inf if amount >= _LARGEST else -amount if sign == "-" else amount


def parse_amount(text: str) -> float:
    """Returns the value of a request. Users write these, so odd text is 0, not an error."""
    amount = parse_bound(text)
    return amount if 0 < amount < math.inf else 0


def parse_seconds(text: str) -> int:
    """Returns the seconds in "[[hours:]minutes:]seconds"."""
    return int(parse_amount(text))


def is_wanted(patterns: Sequence[str], queue: str, host: str = "") -> bool:
    """Returns whether a job's `-q` patterns may match a queue, or its instance on a host."""
    for pattern in patterns or ["*"]:
        queues, _, hosts = pattern.partition("@")
        on_host = not host or "@" in hosts or matches(hosts.lower(), host.lower())
        if matches(queues, queue) and (on_host or matches(hosts, host.partition(".")[0])):
            return True
    return False


def matches(expression: str, name: str) -> bool:
    """Evaluates an expression such as "a*&!ab|c". One that has parentheses matches any name."""
    return "(" in expression or any(
        all(fnmatchcase(name, p.lstrip("!") or "*") != p.startswith("!") for p in part.split("&"))
        for part in expression.split("|")
    )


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
    consumable: bool = False  # known to be one

    def amount(self, requests: Mapping[str, str], slots: int, hosts: int) -> float:
        """Returns how much of the resource a job holds, over all its slots and hosts."""
        each = parse_amount(requests[self.name]) if self.name in requests else self.default
        return each * {"slot": slots, "host": hosts, "job": 1}[self.per]


class Complexes(NamedTuple):
    """The resources that stand for memory and GPUs at this site, and those with special rules."""

    memory: Complex
    gpus: Complex
    exclusive: tuple[tuple[str, str], ...] = (("exclusive", "exclusive"),)  # names and shortcuts
    forced: frozenset[str] = frozenset()

    @property
    def sizes(self) -> tuple[Complex, Complex]:
        return self.memory, self.gpus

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
            if not row or not per:
                return assumed._replace(default=0, consumable=False)
            return Complex(assumed.name, per, parse_amount(row[6]), consumable=True)

        return Complexes(
            defined(self.memory),
            defined(self.gpus),
            tuple((name, row[1]) for name, row in rows.items() if row[3] == "EXCL"),
            frozenset(name for name, row in rows.items() if row[4] == "FORCED"),
        )

    def amounts(self, requests: Mapping[str, str], slots: int, hosts: int = 1) -> list[float]:
        """Returns the slots, bytes and GPUs of a job with these `-l` requests."""
        return [slots, *(each.amount(requests, slots, hosts) for each in self.sizes)]

    def size(self, requests: Mapping[str, str], slots: int, hosts: int = 1) -> Resources:
        """Returns the size of a job with these `-l` requests."""
        _, memory, gpus = self.amounts(requests, slots, hosts)
        return Resources(slots, round(memory / MEGABYTE), round(gpus))

    def exclusive_in(self, requests: Mapping[str, str]) -> set[str]:
        """Returns the exclusive resources that are among these requests."""
        return {
            name
            for name, shortcut in self.exclusive
            if requests.get(name, requests.get(shortcut, "")).lower() in ("true", "1")
        }


_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")  # users' text may hold these
_DETAIL = re.compile(r"<JB_(job_number|submission_time|ja_task_concurrency|ar)>(\d+)<")
UNREAD = "?"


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
    environment: str = ""  # the parallel environment that it asked for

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
    values: Values  # without those that are infinite
    kinds: str = "BIP"  # the jobs that it runs: batch, interactive, parallel

    @property
    def name(self) -> str:
        return f"{self.queue}@{self.host}"


class QstatListing(NamedTuple):
    """The jobs and queue instances in the output of `qstat -xml`."""

    rows: list[QstatRow]
    instances: list[QueueInstance]
    unread_instances: int = 0


class JobDetails(NamedTuple):
    """What only `qstat -j` tells of a job."""

    submitted_at: float = 0
    throttle: int = 0
    in_reservation: bool = False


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
            try:
                listing.instances.append(_instance(element))
            except ValueError:
                listing = listing._replace(unread_instances=listing.unread_instances + 1)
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
        elif field == "ar":
            details[number] = known._replace(in_reservation=int(value) > 0)
        else:
            details[number] = known._replace(throttle=int(value))
    return details


def parse_host_values(output: str) -> dict[str, Values]:
    """Returns each host's own resources, from `qhost -xml -F`."""
    return {
        host.get("name", ""): _values(host.findall("resourcevalue"), "dominance")
        for host in _elements(output)
        if host.tag == "host"
    }


def _values(resources: list[Element], source: str) -> Values:
    found = {e.get("name", ""): (e.get(source, ""), parse_bound(e.text or "")) for e in resources}
    return {name: value for name, value in found.items() if value[1] < math.inf}


def _elements(output: str) -> Iterator[Element]:
    try:
        for _, element in iterparse(io.BytesIO(_NOT_XML.sub("?", output).encode())):
            yield element
    except ParseError:
        raise ValueError("not XML") from None


def _row(job: Element, instance: str) -> QstatRow:
    """Returns a job's row. One that cannot be read is a single job in the state UNREAD."""
    text = {child.tag: child.text or "" for child in job}
    if not text.get("JB_job_number", "").isdecimal():
        raise ValueError("not a job")
    asked = job.find("requested_pe")
    row = QstatRow(
        number=text["JB_job_number"],
        tasks="",
        name=text.get("full_job_name") or text.get("JB_name", ""),
        owner=text.get("JB_owner", ""),
        state=UNREAD,
        instance=instance or text.get("queue_name", ""),
        slots=int(parse_amount(text.get("slots", ""))) or 1,
        parallel_slots=int(parse_amount(text.get("granted_pe") or text.get("requested_pe", ""))),
        submitted_at=0,
        started_at=0,
        requests={each.get("name", ""): each.text or "" for each in job.findall("hard_request")},
        wanted_queues=tuple(each.text or "" for each in job.findall("hard_req_queue")),
        environment="" if asked is None else asked.get("name", "*"),
    )
    submitted, started = text.get("JB_submission_time"), text.get("JAT_start_time")
    with contextlib.suppress(ValueError):
        if (tasks := text.get("tasks", "")) and parse_tasks(tasks):
            row.tasks = tasks
        row.submitted_at = parse_time(submitted) if submitted else 0
        row.started_at = parse_time(started) if started else 0
        row.state = text.get("state") or UNREAD
    return row


def _instance(element: Element) -> QueueInstance:
    queue, _, host = element.findtext("name", "").partition("@")
    return QueueInstance(
        queue=queue,
        host=host,
        state=element.findtext("state", ""),
        slots=int(element.findtext("slots_total", "")),
        used=int(element.findtext("slots_used", "")),
        reserved=int(element.findtext("slots_resv", "0")),
        values=_values(element.findall("resource"), "type"),
        kinds=element.findtext("qtype") or "BIP",
    )
