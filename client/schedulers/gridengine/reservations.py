"""Reads advance reservations with qrstat. Bad text raises ValueError."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from glideway.client.schedulers.command import IDS_PER_CALL
from glideway.client.schedulers.gridengine.parse import Complexes, parse_time
from glideway.client.snapshot import Outage


class Reservation(NamedTuple):
    """Slots and resources that only jobs submitted with `-ar` may use for a while."""

    start: float
    end: float
    requests: Mapping[str, str]
    slots: Mapping[str, int]  # by host


def read_reservations(run: Callable[..., str]) -> list[Reservation]:
    """Lists the reservations and, if there are any, asks where they lie.

    qrstat's output is not always well-formed XML, so it is searched as text.
    """
    ids = re.findall(r"<id>(\d+)</id>", _whole(run("qrstat", "-u", "*", "-xml")))
    if not ids:
        return []
    output = _whole(run("qrstat", "-xml", "-ar", ",".join(ids[:IDS_PER_CALL])))
    return list(map(_reservation, re.findall("<ar_summary>(.*?)</ar_summary>", output, re.DOTALL)))


def outages(on_host: Sequence[Reservation], host: str, slots: int, kinds: Complexes) -> set[Outage]:
    """Returns the periods in which reservations leave a host none of its `slots`."""
    found = set()
    for start in {each.start for each in on_host}:
        active = [each for each in on_host if each.start <= start < each.end]
        is_exclusive = any(kinds.exclusive_in(each.requests) for each in active)
        if active and (is_exclusive or sum(each.slots[host] for each in active) >= slots):
            found.add(Outage(start, min(each.end for each in active)))
    return found


def _whole(output: str) -> str:
    if not output.rstrip().endswith("</qrstat>"):
        raise ValueError("the output is cut off")
    return output


def _reservation(text: str) -> Reservation:
    start, end = map(parse_time, re.findall("<(?:start|end)_time>([^<]*)<", text))
    slots: Counter[str] = Counter()
    for host, count in re.findall(r'queue_instance="[^"@]*@([^"]*)"\s+slots="(\d+)"', text):
        slots[host] += int(count)
    requests = dict(re.findall(r'<resource name="([^"]*)" type="([^"]*)"', text))
    return Reservation(start, end, requests, slots)
