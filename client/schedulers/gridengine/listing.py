"""Reads the XML of `qstat` and `qhost`. Bad text raises ValueError."""

import io
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple
from xml.etree.ElementTree import Element, ParseError

from defusedxml.ElementTree import iterparse
from msgspec import Struct

from glideway.client.schedulers.gridengine.format import parse_amount, parse_time

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")  # users' text may hold these
_DETAIL = re.compile(r"<JB_(job_number|submission_time|ja_task_concurrency)>(\d+)<")


class Row(Struct, gc=False):
    """Some waiting tasks of a job, or the slots that one task holds in one queue instance."""

    number: str
    tasks: str  # empty outside arrays
    name: str
    owner: str
    state: str
    instance: str  # queue@host; empty while it waits
    slots: int
    parallel_slots: int  # over all hosts: those granted, or the fewest that it would take; or 0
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


class Instance(NamedTuple):
    """One queue on one host."""

    queue: str
    host: str
    state: str  # empty when all is well
    slots: int
    used: int
    reserved: int
    values: dict[str, tuple[str, float]]  # by resource: its source, such as "hc", and amount


class Listing(NamedTuple):
    rows: list[Row]
    instances: list[Instance]


class Details(NamedTuple):
    submitted_at: float = 0
    throttle: int = 0


def parse_listing(output: str) -> Listing:
    listing, instance = Listing([], []), ""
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


def parse_details(output: str) -> dict[str, Details]:
    """From `qstat -xml -j`, which is not always well-formed. Users' text holds no "<" there."""
    if not output.rstrip().endswith(("</detailed_job_info>", "</unknown_jobs>")):
        raise ValueError("the output is cut off")
    details: dict[str, Details] = {}
    number = ""
    for field, value in _DETAIL.findall(output):
        known = details.get(number, Details())
        if field == "job_number":
            number = value
        elif field == "submission_time":  # later forks count milliseconds or microseconds
            details[number] = known._replace(submitted_at=int(value[:10]))
        else:
            details[number] = known._replace(throttle=int(value))
    return details


def parse_slot_limits(output: str) -> dict[str, float]:
    """The hosts' `slots` consumables, from `qhost -xml -q -F slots`: what is left, and in use."""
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


def _row(job: Element, instance: str) -> Row:
    text = {child.tag: child.text or "" for child in job}
    if not (text.get("JB_job_number", "").isdecimal() and text.get("state")):
        raise ValueError("not a job")
    submitted, started = text.get("JB_submission_time"), text.get("JAT_start_time")
    return Row(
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


def _instance(element: Element) -> Instance:
    queue, _, host = element.findtext("name", "").partition("@")
    return Instance(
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
