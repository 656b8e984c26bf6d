"""Reads the rank form's fields, and says in words what was read."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from glideway.common.config.units import parse_duration, parse_size
from glideway.common.messages.fields import MAX_TOOL
from glideway.common.messages.ranking import Dataset, JobQuery
from glideway.common.text import counted


def _count(text: str) -> int:
    if not text.isdecimal() or len(text) > 9:
        raise ValueError(f"{text!r} is not a whole number")
    return int(text)


class Field(NamedTuple):
    """A box of the form. Its example shows while it is empty."""

    label: str
    example: str
    parse: Callable[[str], Any]


FIELDS = {
    "tool": Field("Tool", "any", lambda text: text[:MAX_TOOL]),
    "cpus": Field("CPUs", "1", _count),
    "memory": Field("Memory", "such as 8 GB", parse_size),
    "gpus": Field("GPUs", "0", _count),
    "walltime": Field("Walltime", "such as 2h", parse_duration),
    "data": Field("Input size", "such as 20 GB", parse_size),
}
# The unit of a bare number, a larger one, and the value below which that may have been meant.
_UNITS = {parse_size: ("megabytes", " GB", 1000), parse_duration: ("seconds", "h", 200)}


class BareNumber(NamedTuple):
    """A small number without a unit, and how to write it with the larger one."""

    name: str
    label: str
    text: str
    unit: str
    larger: str


@dataclass
class Form:
    """What was typed, as values by field. A field that is empty or wrong has none."""

    values: dict[str, Any]
    errors: dict[str, str]
    bare: list[BareNumber]
    store: str | None

    def job(self) -> JobQuery:
        get = self.values.get
        datasets = [Dataset(self.store, data << 20)] if (data := get("data")) else None
        return JobQuery(
            get("tool"), get("cpus"), get("memory"), get("gpus"), get("walltime"), datasets
        )

    def in_words(self, stores: Collection[str]) -> Iterator[str]:
        """Yields each part of the job as it is ranked, with its unit and without rounding."""
        get = self.values.get
        yield counted(get("cpus") or 1, "CPU")
        yield f"{_exact_size(size)} of memory" if (size := get("memory")) else "any memory"
        yield counted(gpus, "GPU") if (gpus := get("gpus")) else "no GPU"
        yield f"walltime {_exact_duration(time)}" if (time := get("walltime")) else "no walltime"
        if tool := get("tool"):
            yield f"tool {tool}"
        if size := get("data"):
            place = self.store if self.store in stores else "an unknown store, so with no transfer"
            yield f"{_exact_size(size)} of input from {place}"


def read_form(given: Mapping[str, str]) -> Form:
    form = Form({}, {}, [], given.get("store") or None)
    for name, (label, _, parse) in FIELDS.items():
        if not (text := given.get(name)):
            continue
        try:
            form.values[name] = value = parse(text[:MAX_TOOL])
        except ValueError as error:
            form.errors[name] = f"{label}: {error}"
            continue
        if re.fullmatch(r"[\d.]+", text) and parse in _UNITS:
            unit, larger, doubtful_below = _UNITS[parse]
            if 0 < value < doubtful_below:
                form.bare.append(BareNumber(name, label, text, unit, text + larger))
    return form


def _exact_size(megabytes: int) -> str:
    return f"{megabytes:,} MB" if megabytes % 1024 else f"{megabytes // 1024:,} GB"


def _exact_duration(seconds: float) -> str:
    parts, rest = [], math.ceil(seconds)
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60), ("second", 1)):
        count, rest = divmod(rest, length)
        parts += [counted(count, unit)] * bool(count)
    return " ".join(parts)
