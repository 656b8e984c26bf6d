"""Reads and writes demand in pyglidein's format: a JSON list with a row for each shape."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

import msgspec

from glideway.common.config.loader import read_text
from glideway.common.errors import ConfigError
from glideway.common.messages.fields import Count, Text
from glideway.common.messages.glideins import MAX_SHAPES, Need, Shape
from glideway.common.messages.why import ServedClass

_MAX_BYTES = 128 << 20  # each of thousands of classes may name hundreds of sites
_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e12)]


class DemandRow(msgspec.Struct, kw_only=True):
    """The idle jobs of one shape. Memory and disk are in MB."""

    cpus: _Amount = 1
    memory: _Amount = 0
    disk: _Amount = 0
    gpus: _Amount = 0
    os: Text | None = None
    walltime: _Amount = 0  # seconds; Glideway's addition, which pyglidein ignores
    count: Count


class ClassRow(DemandRow, kw_only=True):
    """The idle jobs of one class. Those who read a file of demand ignore these further keys."""

    sites: list[str]
    undecided: bool
    users: dict[str, int]
    example: str | None


def to_class_rows(classes: Sequence[ServedClass]) -> list[ClassRow]:
    return [
        ClassRow(
            **msgspec.structs.asdict(row),
            sites=each.sites,
            undecided=each.undecided,
            users=each.users,
            example=each.example or None,
        )
        for each, row in zip(classes, to_rows(each.need for each in classes), strict=True)
    ]


def to_rows(needs: Iterable[Need]) -> list[DemandRow]:
    return [
        DemandRow(
            cpus=need.shape.cpus,
            memory=need.shape.memory_mb,
            disk=need.shape.disk_mb,
            gpus=need.shape.gpus,
            os=need.shape.os or None,
            walltime=need.shape.walltime,
            count=need.count,
        )
        for need in needs
    ]


def read_needs(file: Path) -> list[Need]:
    """Reads a file of demand. Raises ConfigError if it is unreadable or malformed."""
    try:
        text = read_text(file, _MAX_BYTES)
        rows = msgspec.json.decode(text, type=list[DemandRow], strict=False)
    except (ValueError, RecursionError) as error:
        example = '[{"cpus": 1, "memory": 2000, "count": 10}]'
        raise ConfigError(f"{file} is not a list of demand ({error}); expected {example}") from None
    if len(rows) > MAX_SHAPES:
        raise ConfigError(f"{file} has more than {MAX_SHAPES} shapes; merge some")
    return [Need(_shape(row), row.count) for row in rows if row.count]


def _shape(row: DemandRow) -> Shape:
    cpus, memory, disk, gpus, walltime = map(
        math.ceil, (row.cpus, row.memory, row.disk, row.gpus, row.walltime)
    )
    return Shape(max(1, cpus), memory, disk, gpus, walltime, row.os or "")
