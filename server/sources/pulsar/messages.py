"""Reads the messages of a Pulsar site's queue, and keeps those that cannot be used.

A message is our client's report, or a line from Galaxy's producer script.
"""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

import msgspec

from glideway.common.errors import GlidewayError, StateError
from glideway.common.messages.calls import MAX_MESSAGE_BYTES, ReportCall
from glideway.common.messages.fields import MAX_COUNT
from glideway.common.messages.names import escape
from glideway.common.messages.report import Amount, Capacity, Report, Section
from glideway.common.storage.sqlite import sync
from glideway.common.text import printable

KEPT = 50  # bad messages of each queue

_MEASUREMENT = "htcondor_cluster_usage"
_LIFETIME = 600  # seconds, as in Galaxy's consumer script; the line names no interval
_NO_MACHINES = "the producer saw no machines; check `condor_status` at the site"
_AMOUNTS = [  # total, claimed and free, in the order of Capacity
    ("total_detected_cpus", "claimed_cpus", "unclaimed_cpus"),
    ("total_memory", "claimed_memory", "unclaimed_memory"),
    ("total_gpu_slots", "claimed_gpus", "unclaimed_gpus"),
]


class BadMessageError(GlidewayError):
    """A message that can never be used, however often it is delivered."""


class _Envelope(msgspec.Struct):
    condor_metrics: str | None = None
    manager: str = ""  # beside our client's report


def read_message(body: bytes, site: str, stem: str, managers: Mapping[str, str]) -> ReportCall:
    """The report in a message from `site`'s queue. The producer script calls that site `stem`.

    `managers` gives the site of each Pulsar manager that shares the queue.
    """
    if len(body) > MAX_MESSAGE_BYTES:
        raise BadMessageError(f"it has {len(body)} bytes; the limit is {MAX_MESSAGE_BYTES}")
    try:
        envelope = msgspec.json.decode(body, type=_Envelope)
        if (line := envelope.condor_metrics) is None:
            call = msgspec.json.decode(body, type=ReportCall)
        else:
            call = _from_line(line.strip(), stem)
    except (ValueError, RecursionError) as error:
        raise BadMessageError(f"it is not a report: {str(error)[:200]}") from None
    if call.site != (site if line is None else stem):
        raise BadMessageError(
            f"it names the site {call.site[:200]!r}, but was in the queue of {site!r}"
        )
    call.site = managers.get(envelope.manager, site)
    call.report.supply = None  # no allocation can reach this site, so it gets no share
    return call


def _from_line(line: str, stem: str) -> ReportCall:
    """Parses the producer's line, whose empty values and unquoted text break InfluxDB's rules."""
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


class BadMessageStore:
    """Keeps a queue's latest bad messages, each in a file that begins with a line on the cause.

    Methods block.
    """

    def __init__(self, state_dir: Path, site: str) -> None:
        self.folder = state_dir / "set-aside" / escape(site)

    def add(self, body: bytes, cause: str) -> None:
        """Saves a message, and returns once it is on disk. One that comes twice is kept once."""
        file = self.folder / f"{hashlib.sha256(body).hexdigest()[:24]}.txt"
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            file.write_bytes(f"{printable(cause)}\n".encode() + body[:MAX_MESSAGE_BYTES])
            for old in [each for each in self._oldest_first() if each != file][: 1 - KEPT]:
                old.unlink(missing_ok=True)
            sync(file, *file.parents[:3])
        except OSError as error:
            raise StateError(f"cannot write in {self.folder}: {error.strerror}") from None

    def summary(self) -> str | None:
        """A sentence on the kept messages for `glideway status`, or None if there are none."""
        try:
            files = self._oldest_first()
            with files[-1].open(encoding="utf-8", errors="replace") as latest:
                cause = latest.readline(1000).strip()
        except (IndexError, OSError):
            return None
        return f"{len(files)} set aside in {self.folder}, the latest because {cause}"

    def _oldest_first(self) -> list[Path]:
        return sorted(self.folder.glob("*.txt"), key=lambda file: file.stat().st_mtime_ns)
