"""Reads what the commands print into attributes. Bad output raises ValueError."""

import io
import re
from collections.abc import Iterator
from typing import Any
from xml.etree.ElementTree import Element, ParseError

import msgspec
from defusedxml.ElementTree import iterparse

from glideway.client.schedulers.pbs.values import Attributes
from glideway.common.errors import SchedulerError

_JSON_VARIABLES = re.compile(r'(\n[ \t]++)"Variable_List":[ \t]*\{(?=\n)(?s:.*?)(?:\1\}|\Z)')
_STRING = r'"(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u00[0-9a-f]{2})*+"'
_SOUND = rf"(?:{_STRING}|0|-?[1-9][0-9]{{0,17}}|\{{\}}?|\[.*),?\n"
_UNSOUND_LINE = re.compile(rf'(\n[ \t]*+"[^"\n]*+":[ \t]*+)(?!{_SOUND})(.*)')
_JOB_HEADING = re.compile(r'\n([ \t]++)"(\d++(?:\[\d*+\])?\.[^"\n]++)":[ \t]*+\{')
_NOT_FOR_XML = re.compile(
    r"<Variable_List>.*?(?:</Variable_List>|\Z)|[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]", re.DOTALL
)


class Listing(msgspec.Struct):
    """Any of PBS's JSON documents. An empty one has only its heading."""

    timestamp: int
    jobs: dict[str, msgspec.Raw] = msgspec.field(name="Jobs", default={})
    queues: dict[str, dict[str, Any]] = msgspec.field(name="Queue", default={})
    servers: dict[str, dict[str, Any]] = msgspec.field(name="Server", default={})
    nodes: dict[str, dict[str, Any]] = {}

    def each_job(self) -> Iterator[tuple[str, Attributes]]:
        decoder = msgspec.json.Decoder(dict[str, Any])
        return ((job_id, decoder.decode(raw)) for job_id, raw in self.jobs.items())


def from_json(output: str) -> Listing:
    return msgspec.json.decode(_mended(output), type=Listing)


def queue_from_json(output: str) -> Listing:
    """Line breaks in a user's variables can imitate records, but cannot take a real heading away.

    So each job must have been printed once, and be decoded from the text under that heading.
    """
    text = _mended(output)
    listing = msgspec.json.decode(text, type=Listing)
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
    """Each job's id, and where its record starts. They are all indented like the first."""
    indent = None
    for heading in _JOB_HEADING.finditer(text):
        indent = indent or heading[1]
        if heading[1] == indent:
            yield heading[2], heading.end() - 1


def _mended(output: str) -> str:
    """PBS leaves quotes and backslashes unescaped, and prints 007 or nan bare.

    It does put each value on a line of its own. Lines are mended even if the whole would decode,
    since a quote in a user's text can also make valid JSON that says something else.
    """
    output = _JSON_VARIABLES.sub(r'\1"Variable_List":{}', output.replace("\r\n", "\n"))
    return _UNSOUND_LINE.sub(_as_string, output)


def _as_string(line: re.Match[str]) -> str:
    value = line[2].removesuffix(",")
    text = value.removeprefix('"').removesuffix('"')
    return line[1] + msgspec.json.encode(text).decode() + line[2][len(value) :]


def from_xml(output: str, tag: str) -> Iterator[Attributes]:
    """Torque's <Job> or <Node> elements, one at a time."""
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
    """The records of `qstat -f`, by name. Long values go on in lines that begin with a tab."""
    output = output.replace("\r\n", "\n")
    _, *records = re.split(rf"(?m)^{heading}: ", output.replace("\n\t", ""))
    if not records or not output.endswith("\n\n"):
        raise ValueError("the output is cut off")
    return {
        record.partition("\n")[0]: dict(re.findall(r"(?m)^ +(\S+) = (.*)", record))
        for record in records
    }
