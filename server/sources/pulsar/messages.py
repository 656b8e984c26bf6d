"""Reads a queue's message: our client's report, or the line of Galaxy's producer script."""

import hashlib
import re
from collections.abc import Mapping

import msgspec

from glideway.common.errors import GlidewayError
from glideway.common.messages.calls import MAX_MESSAGE_BYTES, ReportCall
from glideway.common.messages.fields import MAX_COUNT
from glideway.common.messages.report import Amount, Capacity, Report, Section

_MEASUREMENT = "htcondor_cluster_usage"
_LIFETIME = 600  # seconds, as in the consumer script; each site's cron has its own interval
_NO_MACHINES = "the producer saw no machines; check `condor_status` at the site"
_AMOUNTS = [  # total, claimed and free, in the order of Capacity
    ("total_detected_cpus", "claimed_cpus", "unclaimed_cpus"),
    ("total_memory", "claimed_memory", "unclaimed_memory"),
    ("total_gpu_slots", "claimed_gpus", "unclaimed_gpus"),
]


class BadMessageError(GlidewayError):
    """No retry can mend it."""


class _Envelope(msgspec.Struct):
    condor_metrics: str | None = None


def read_message(body: bytes, site: str, stem: str) -> ReportCall:
    """`site` is the queue's own. `stem` is how the producer script spells it."""
    if len(body) > MAX_MESSAGE_BYTES:
        raise BadMessageError(f"it has {len(body)} bytes; the limit is {MAX_MESSAGE_BYTES}")
    try:
        if (line := msgspec.json.decode(body, type=_Envelope).condor_metrics) is None:
            call = msgspec.json.decode(body, type=ReportCall)
        else:
            call = _from_line(line.strip(), stem)
    except (ValueError, RecursionError) as error:
        raise BadMessageError(f"it is no report: {str(error)[:200]}") from None
    if call.site != (site if line is None else stem):
        raise BadMessageError(f"it speaks for {call.site[:200]!r}, in the queue of {site!r}")
    call.site = site
    call.report.supply = None  # no allocation can reach this site, so it gets no share
    return call


def _from_line(line: str, stem: str) -> ReportCall:
    """Not by InfluxDB's rules, which the line breaks with empty values and unquoted text."""
    series, _, rest = line.partition(" ")
    if series.partition(",")[0] != _MEASUREMENT:
        raise ValueError(f"the measurement is not {_MEASUREMENT}")
    pairs = (pair.partition("=") for pair in f"{series},{rest}".split(","))
    fields = {name: value.strip().strip("\"'") for name, _, value in pairs}
    if not (time := _number(fields, "querytime", most=1e11)):
        raise ValueError("`querytime` is empty")
    capacity = Capacity(*(_amount(fields, *names) for names in _AMOUNTS))
    report = Report(
        id=hashlib.sha256(line.encode()).hexdigest()[:24],  # `querytime` tells readings apart
        time=time,
        lifetime=_LIFETIME,
        scheduler="htcondor",
        total=Section(capacity=capacity) if capacity.cpus.total else None,
        error=None if capacity.cpus.total else _NO_MACHINES,
    )
    return ReportCall(fields.get("destinationd_id", fields.get("destination_id", stem)), report)


def _amount(fields: Mapping[str, str], *names: str) -> Amount:
    total, claimed, free = (int(_number(fields, name, most=MAX_COUNT // 2)) for name in names)
    return Amount(max(total, claimed + free), free)  # the script's totals skip static slots


def _number(fields: Mapping[str, str], name: str, most: float) -> float:
    if name not in fields:
        raise ValueError(f"`{name}` is missing")
    text = fields[name].removesuffix("i") or "0"  # the script's sum over no slots is empty
    if not re.fullmatch(r"\d+(\.\d*)?|\.\d+", text, re.ASCII) or float(text) > most:
        raise ValueError(f"`{name}` is not a number from 0 to {most:g}")
    return float(text)
