"""Turns the output of PBS and Torque into attributes, and reads their values.

Bad output raises ValueError or KeyError. Users write some of the amounts, so an amount that makes
no sense counts as zero and is no error.
"""

import calendar
import functools
import io
import math
import re
from collections.abc import Iterator, Mapping
from email.utils import parsedate
from typing import Any
from xml.etree.ElementTree import Element, ParseError

import msgspec
from defusedxml.ElementTree import iterparse

from glideway.common.errors import SchedulerError

Attributes = Mapping[str, Any]  # of a job, node, queue or server; lists of resources are nested
QueueAttributes = Mapping[str, Attributes]  # by name

_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?)([kmgtp]?)([bw]?)")
_WORD_BYTES = 8


def number(value: object, default: int = 0) -> int:
    """Returns a whole number, or `default` for any other value."""
    text = str(value)
    return int(text) if text.isdecimal() and len(text) < 16 else default


def is_amount(value: object) -> bool:
    """Returns whether a value is a number or a size."""
    return bool(_SIZE.fullmatch(str(value).lower()))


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
    return _date(text)


@functools.lru_cache(maxsize=64)  # a job's dates are often equal, and so are an array's
def _date(text: str) -> int:
    if not (date := parsedate(text)):
        raise ValueError("not a date")
    return calendar.timegm(date)


def is_true(value: object) -> bool:
    return str(value).lower() == "true"


def text_at(attributes: Attributes, path: str) -> str:
    """Returns the value of an attribute such as "project" or "Resource_List.software"."""
    if "." in path and path in attributes:  # text output is not nested
        return str(attributes[path])
    name, _, resource = path.partition(".")
    value = attributes.get(name, "")
    if resource:
        value = value.get(resource, "") if isinstance(value, dict) else ""
    return "" if isinstance(value, dict) else str(value)


def chunk(text: str) -> tuple[int, dict[str, str]]:
    """Returns the count and the resources of a chunk such as "2:ncpus=4:mem=1gb"."""
    parts = text.split(":")
    return number(parts[0], 1), dict(part.partition("=")[::2] for part in parts)


def is_execution(queue: Attributes) -> bool:
    """Returns whether a queue runs jobs. Any other routes them."""
    return text_at(queue, "queue_type")[:1] in ("E", "e")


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
    """Returns the records of `qstat -f` or `pbs_rstat -f` by name. A tab continues a line."""
    output = output.replace("\r\n", "\n")
    _, *records = re.split(rf"(?m)^{heading}: ", output.replace("\n\t", ""))
    if not records or not output.endswith("\n\n"):
        raise ValueError("the output is cut off")
    return {
        record.partition("\n")[0]: dict(re.findall(r"(?m)^ *(\S+) = (.*)", record))
        for record in records
    }
