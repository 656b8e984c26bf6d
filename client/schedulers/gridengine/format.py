"""Grid Engine's notations for tasks, times and resources. Bad text raises ValueError."""

import functools
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import NamedTuple

from glideway.client.schedulers.gridengine.settings import GridEngineSettings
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
    """From a list such as "1-40:3,50"."""
    ranges = []
    for part in text.split(","):
        match = re.fullmatch(r"(\d{1,10})(?:-(\d{1,10})(?::([1-9]\d*))?)?", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError("not a task list")
        ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1)))
    return ranges


@functools.lru_cache(maxsize=1024)
def parse_time(text: str) -> float:
    """Every command runs with TZ set to UTC. Of the forks, each has its own form for qacct."""
    if text[:4].isdecimal():
        return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()
    for form in _TIME_FORMS:
        try:
            return datetime.strptime(text, form).replace(tzinfo=UTC).timestamp()
        except ValueError:
            continue
    raise ValueError("not a time")


def parse_amount(text: str) -> float:
    """Users write these, so what is no number, such as "INFINITY", is 0 and no error."""
    match = _AMOUNT.match(text)
    return float(match[1]) * _FACTORS[match[2]] if match else 0


def parse_seconds(text: str) -> int:
    parts = reversed(text.split(":")[-3:])
    return int(sum(parse_amount(part) * 60**place for place, part in enumerate(parts)))


class Complex(NamedTuple):
    """A resource, as the site defined it."""

    name: str
    per: str  # what a request is multiplied by: "slot", "host" or "job"
    default: float = 0

    def amount(self, requests: Mapping[str, str], slots: int, hosts: int) -> float:
        each = parse_amount(requests[self.name]) if self.name in requests else self.default
        return each * {"slot": slots, "host": hosts, "job": 1}[self.per]


class Complexes(NamedTuple):
    memory: Complex
    gpus: Complex

    @classmethod
    def assumed(cls, settings: GridEngineSettings) -> "Complexes":
        return cls(Complex(settings.memory_resource, "slot"), Complex(settings.gpu_resource, "job"))

    def as_defined(self, table: str) -> "Complexes":
        """With what `qconf -sc` says of those that are consumable."""
        rows = {row[0]: row for row in map(str.split, table.splitlines()) if len(row) >= 8}
        if "slots" not in rows or not table.endswith("\n"):
            raise ValueError("the table is cut off")

        def defined(assumed: Complex) -> Complex:
            row = rows.get(assumed.name)
            per = row and {"YES": "slot", "HOST": "host", "JOB": "job"}.get(row[5])
            return Complex(assumed.name, per, parse_amount(row[6])) if row and per else assumed

        return Complexes(defined(self.memory), defined(self.gpus))

    def size(self, requests: Mapping[str, str], slots: int, hosts: int = 1) -> Resources:
        memory, gpus = (each.amount(requests, slots, hosts) for each in self)
        return Resources(slots, round(memory / MEGABYTE), round(gpus))
