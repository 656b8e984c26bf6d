"""Turns the output of PBS and Torque into attributes, and those into jobs and nodes.

Bad output raises ValueError or KeyError. Users write some of the amounts, so an amount that makes
no sense counts as zero and is no error.
"""

import calendar
import io
import math
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from email.utils import parsedate
from typing import Any
from xml.etree.ElementTree import Element, ParseError

import msgspec
from defusedxml.ElementTree import iterparse

from glideway.client.snapshot import Job, Node, State
from glideway.common.errors import SchedulerError
from glideway.common.messages.report import Resources

Attributes = Mapping[str, Any]  # of a job, node, queue or server; lists of resources are nested

_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?)([kmgtp]?)([bw]?)")
_WORD_BYTES = 8


def number(value: object, default: int = 0) -> int:
    """Returns a whole number, or `default` for any other value."""
    text = str(value)
    return int(text) if text.isdecimal() and len(text) < 16 else default


def megabytes(value: object) -> int:
    """Returns the megabytes in a size such as "4gb" or "512mw". A bare number is bytes."""
    if not (match := _SIZE.fullmatch(str(value).lower())):
        return 0
    scale = 1 << 10 * " kmgtp".index(match[2] or " ")
    return math.ceil(float(match[1]) * scale * (_WORD_BYTES if match[3] == "w" else 1) / 2**20)


def seconds(value: object) -> int:
    """Returns the seconds in "[[hours:]minutes:]seconds[.fraction]"."""
    parts = str(value).partition(".")[0].split(":")[-3:]
    return sum(number(part) * 60**place for place, part in enumerate(reversed(parts)))


def moment(value: object) -> int:
    """Returns seconds since 1970, from those or from a UTC date like "Tue Apr 9 15:01:47 2013"."""
    if (text := str(value or 0)).isdecimal():
        return int(text)
    if not (date := parsedate(text)):
        raise ValueError("not a date")
    return calendar.timegm(date)


def is_true(value: object) -> bool:
    return str(value).lower() == "true"


def text_at(attributes: Attributes, path: str) -> str:
    """Returns the value of an attribute such as "project" or "Resource_List.software"."""
    name, _, resource = path.partition(".")
    value = attributes.get(name, "")
    if resource:
        value = value.get(resource, "") if isinstance(value, dict) else ""
    return "" if isinstance(value, dict) else str(value)


_JSON_VARIABLES = re.compile(r'(\n[ \t]++)"Variable_List":[ \t]*\{(?=\n)(?s:.*?)(?:\1\}|\Z)')
_STRING = r'"(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u00[0-9a-f]{2})*+"'
_SOUND = rf"(?:{_STRING}|0|-?[1-9][0-9]{{0,17}}|\{{\}}?|\[.*),?\n"
_UNSOUND_LINE = re.compile(rf'(\n[ \t]*+"[^"\n]*+":[ \t]*+)(?!{_SOUND})(.*)')
_JOB_HEADING = re.compile(r'\n([ \t]++)"(\d++(?:\[\d*+\])?\.[^"\n]++)":[ \t]*+\{')
_NOT_FOR_XML = re.compile(
    r"<Variable_List>.*?(?:</Variable_List>|\Z)|[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]", re.DOTALL
)


class PbsDocument(msgspec.Struct):
    """Any of PBS's JSON documents. An empty one has only its heading."""

    timestamp: int
    jobs: dict[str, msgspec.Raw] = msgspec.field(name="Jobs", default={})
    queues: dict[str, dict[str, Any]] = msgspec.field(name="Queue", default={})
    servers: dict[str, dict[str, Any]] = msgspec.field(name="Server", default={})
    nodes: dict[str, dict[str, Any]] = {}

    def each_job(self) -> Iterator[tuple[str, Attributes]]:
        """Yields each job's id and attributes, decoding one at a time to save memory."""
        decoder = msgspec.json.Decoder(dict[str, Any])
        return ((job_id, decoder.decode(raw)) for job_id, raw in self.jobs.items())


def from_json(output: str) -> PbsDocument:
    """Reads the output of a command with `-F json`."""
    return msgspec.json.decode(_repaired(output), type=PbsDocument)


def queue_from_json(output: str) -> PbsDocument:
    """Reads a listing of jobs, and raises SchedulerError if a user has forged records in it.

    Line breaks in a job's variables can imitate records, but cannot remove a real job's heading. So
    each job must be printed once, and be decoded from the text under its heading.
    """
    text = _repaired(output)
    listing = msgspec.json.decode(text, type=PbsDocument)
    printed, starts = [job_id for job_id, _ in _headings(output)], dict(_headings(text))
    # To qdel, "7.head" and "07.head.example.org" are one job.
    distinct = {tuple(job_id.lower().lstrip("0").split(".")[:2]) for job_id in printed}
    if not (
        printed == list(starts) == list(listing.jobs)
        and len(distinct) == len(printed)
        and all(text.startswith(str(job, "utf-8"), starts[id]) for id, job in listing.jobs.items())
    ):
        raise SchedulerError(
            "qstat printed a job twice or inside another; ask the PBS admin to look for a job "
            "whose variables imitate job records, and check any wrapper"
        )
    return listing


def _headings(text: str) -> Iterator[tuple[str, int]]:
    """Yields each job's id and where its record starts. All are indented like the first."""
    indent = None
    for heading in _JOB_HEADING.finditer(text):
        indent = indent or heading[1]
        if heading[1] == indent:
            yield heading[2], heading.end() - 1


def _repaired(output: str) -> str:
    """Returns valid JSON. PBS does not escape quotes or backslashes, and prints 007 or nan bare.

    Each value is on a line of its own, so it is repaired line by line. That is done even if the
    whole would decode, since a quote in a user's text can make valid JSON with another meaning.
    """
    output = _JSON_VARIABLES.sub(r'\1"Variable_List":{}', output.replace("\r\n", "\n"))
    return _UNSOUND_LINE.sub(_as_string, output)


def _as_string(line: re.Match[str]) -> str:
    value = line[2].removesuffix(",")
    text = value.removeprefix('"').removesuffix('"')
    return line[1] + msgspec.json.encode(text).decode() + line[2][len(value) :]


def from_xml(output: str, tag: str) -> Iterator[Attributes]:
    """Yields the attributes of Torque's <Job> or <Node> elements, one at a time."""
    source = io.BytesIO(_NOT_FOR_XML.sub("", output).encode())
    try:
        events = iterparse(source, ("start", "end"), forbid_dtd=True)
        _, root = next(events)
        if root.tag != "Data":
            raise ValueError("not Torque's XML")
        for event, element in events:
            if event == "end" and element.tag == tag and len(element):
                yield _children(element)
                root.clear()
    except ParseError:
        raise ValueError("not XML") from None


def _children(element: Element) -> Attributes:
    return {c.tag: _children(c) if len(c) else (c.text or "").strip() for c in element}


def from_text(output: str, heading: str) -> dict[str, dict[str, str]]:
    """Returns the records of `qstat -f` by name. Continuation lines begin with a tab."""
    output = output.replace("\r\n", "\n")
    _, *records = re.split(rf"(?m)^{heading}: ", output.replace("\n\t", ""))
    if not records or not output.endswith("\n\n"):
        raise ValueError("the output is cut off")
    return {
        record.partition("\n")[0]: dict(re.findall(r"(?m)^ +(\S+) = (.*)", record))
        for record in records
    }


Records = Iterable[tuple[str, Attributes]]  # by job id
JOB_ID = re.compile(r"(\d+)(?:\[(\d*)\])?([.@][\w.@:-]+)?", re.ASCII)
_LETTERS = {State.RUNNING: "RE", State.IDLE: "QT", State.HELD: "HWSU", State.ENDED: "CFXM"}
_STATES = {letter: state for state, letters in _LETTERS.items() for letter in letters}
_ON_A_NODE = frozenset("RESU")
_TAG_AS_NAME = re.compile(r"glideway(_[a-z0-9]+){3}")


def name_for(tag: str) -> str:
    """Returns the job name for a tag. Older releases of PBS allow no dot in a name."""
    return tag.replace(".", "_")


def select_request(wanted: Attributes) -> Resources:
    """Returns a PBS job's size: the server's totals, or else the sum of its `select` chunks."""
    cpus = memory = gpus = 0
    for chunk in str(wanted.get("select", 1)).split("+"):
        count, each = _chunk(chunk)
        cpus += count * number(each.get("ncpus"), 1)
        memory += count * megabytes(each.get("mem"))
        gpus += count * number(each.get("ngpus"))
    memory = megabytes(wanted.get("mem")) or memory
    return Resources(number(wanted.get("ncpus"), cpus), memory, number(wanted.get("ngpus"), gpus))


def nodes_request(wanted: Attributes) -> Resources:
    """Returns a Torque job's size. "1:ppn=2+2:ppn=3" is 8 CPUs, and `pmem` is for each CPU."""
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
    """Returns a job for each record. An array's own record only limits how many tasks may run."""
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
    """Marks the tasks of a held or throttled array as held. PBS shows them as queued."""
    taken = Counter(job.array_id for job in jobs if job.state is State.RUNNING)
    for job in jobs:
        if job.state is State.IDLE and job.array_id in limits:
            taken[job.array_id] += 1
            if taken[job.array_id] > limits[job.array_id]:
                job.state = State.HELD


QueueAttributes = Mapping[str, Attributes]
_IN_SERVICE = {"free", "job-busy", "job-exclusive", "job-sharing"}
_RESERVATION = re.compile(r"[RSM]\d+")
_SLOTS = re.compile(r"([\d,-]+)/([^,\s]+),?")


def pbs_nodes(vnodes: Mapping[str, Attributes], queues: QueueAttributes) -> Iterator[Node]:
    """Yields a node for each of PBS's vnodes."""
    executing = {name: q for name, q in _executing(queues) if not _RESERVATION.fullmatch(name)}
    for name, vnode in vnodes.items():
        served = [queue for queue, rules in executing.items() if _serves(vnode, queue, rules)]
        total, used = (_amounts(vnode, f"resources_{key}") for key in ("available", "assigned"))
        yield _node(name, vnode, served, total, [used])


def _amounts(vnode: Attributes, key: str) -> Resources:
    has = vnode.get(key, {})
    return Resources(number(has.get("ncpus")), megabytes(has.get("mem")), number(has.get("ngpus")))


def _serves(vnode: Attributes, name: str, queue: Attributes) -> bool:
    if "queue" in vnode or is_true(queue.get("hasnodes")):
        return str(vnode.get("queue")) == name
    needed, offered = _qlist(queue, "default_chunk"), _qlist(vnode, "resources_available")
    return needed <= offered and vnode.get("partition") == queue.get("partition")


def _qlist(attributes: Attributes, key: str) -> set[str]:
    """Returns the values of Qlist, a custom resource that many sites use to tie nodes to queues."""
    lists = (value for name, value in attributes.get(key, {}).items() if name.lower() == "qlist")
    return {entry for value in lists for entry in str(value).split(",")}


def torque_nodes(
    nodes: Iterable[Attributes], queues: QueueAttributes, jobs: list[Job]
) -> Iterator[Node]:
    """Yields Torque's nodes. What is in use on each is worked out from `jobs`."""
    by_number = {job.id.partition(".")[0]: job for job in jobs}
    needs = {name: q.get("resources_default.neednodes", "") for name, q in _executing(queues)}
    for node in nodes:
        properties = {"", *node.get("properties", "").split(",")}
        served = [name for name, need in needs.items() if properties.issuperset(need.split(":"))]
        memory = re.search(r"\bphysmem=(\w+)", node.get("status", ""))
        total = Resources(
            int(node["np"]), megabytes(memory and memory[1]), number(node.get("gpus"))
        )
        slots = _slots(node.get("jobs", "")).items()
        used = [_share(by_number.get(job), count, total) for job, count in slots]
        yield _node(node["name"], node, served, total, used)


def _slots(listed: str) -> Counter[str]:
    """Returns how many cores each job has, from a list such as "1/136.host,0,2-3/138.host"."""
    slots: Counter[str] = Counter()
    for cores, job_id in _SLOTS.findall(listed):
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", cores):
            slots[job_id.partition(".")[0]] += int(last or first) - int(first) + 1
    return slots


def _share(job: Job | None, cores: int, node: Resources) -> Resources:
    """Returns what a job holds on a node where it has this many cores.

    Torque reports only the cores, so memory and GPUs are shared out in proportion. A job that we
    cannot see is assumed to have the node's own proportions.
    """
    whole = job or node
    memory, gpus = (math.ceil(n * cores / (whole.cpus or 1)) for n in (whole.memory_mb, whole.gpus))
    return Resources(cores, memory, gpus)


def _executing(queues: QueueAttributes) -> list[tuple[str, Attributes]]:
    return [(name, q) for name, q in queues.items() if q.get("queue_type", "")[:1] in ("E", "e")]


def _node(
    name: str, attributes: Attributes, served: list[str], total: Resources, used: list[Resources]
) -> Node:
    states = set(attributes["state"].split(","))
    left = (
        max(0, getattr(total, resource) - sum(getattr(part, resource) for part in used))
        for resource in Resources.__struct_fields__
    )
    return Node(
        name=name,
        partitions=tuple(served),
        total=total,
        unused=Resources() if "job-exclusive" in states else Resources(*left),
        usable=states <= _IN_SERVICE and attributes.get("power_state", "Running") == "Running",
    )
