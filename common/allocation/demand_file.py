"""Reads and writes demand in pyglidein's format: a JSON list with a row for each shape."""

import difflib
import logging
import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

import msgspec

from glideway.common.config.loader import field_name, read_text
from glideway.common.errors import ConfigError
from glideway.common.messages.fields import Count, Text
from glideway.common.messages.glideins import MAX_SHAPES, Need, Shape
from glideway.common.messages.why import ServedClass
from glideway.common.text import printable, some_of

log = logging.getLogger(__name__)
_MAX_BYTES = 128 << 20  # each of thousands of classes may name hundreds of sites
_SIZES = ("cpus", "memory", "disk", "gpus", "walltime")
_OTHER_NAMES = {"memory_mb": "memory", "disk_mb": "disk"}  # as in our other messages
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
        given = msgspec.json.decode(read_text(file, _MAX_BYTES), type=list[dict[str, Any]])
        if len(given) > MAX_SHAPES:
            raise ConfigError(f"{file} has more than {MAX_SHAPES} shapes; merge some")
        renamed = [_with_our_keys(row, file) for row in given]
        rows = msgspec.convert(renamed, list[DemandRow], strict=False)
    except (ValueError, RecursionError) as error:
        example = '[{"cpus": 1, "memory": 2000, "count": 10}]'
        raise ConfigError(f"{file} is not a list of demand ({error}); expected {example}") from None
    if unknown := {key for row in renamed for key in row}.difference(ClassRow.__struct_fields__):
        _warn_once(file, printable(f"{some_of(sorted(unknown)):.200}"))
    return [Need(_shape(row), row.count) for row in rows if row.count]


def _with_our_keys(row: dict[str, Any], file: Path) -> dict[str, Any]:
    """The row with its keys in our spelling. Refuses a key that may stand for a missing size."""
    renamed: dict[str, Any] = {}
    for key, value in row.items():
        name = field_name(key.strip())
        name = _OTHER_NAMES.get(name, name)
        if renamed.setdefault(name, value) != value:
            raise ConfigError(f"{file}: a row gives `{name:.50}` twice; remove one")
    missing = set(_SIZES) - renamed.keys()
    for key in renamed.keys() - ClassRow.__struct_fields__:
        if meant := sorted(_resembled(key[:50]) & missing):
            raise ConfigError(
                f"{file}: the key {key[:50]!r} is unknown; did you mean `{meant[0]}`?"
            )
    return renamed


@lru_cache(maxsize=1024)
def _resembled(key: str) -> set[str]:
    """The sizes that a key looks like: misspelt, or with more words, as in `request_cpus`."""
    within = {name for name in _SIZES if name.removesuffix("s") in key}
    return within or set(difflib.get_close_matches(key, _SIZES, n=1, cutoff=0.65))


@lru_cache(maxsize=1)  # a client reads its file in every cycle
def _warn_once(file: Path, keys: str) -> None:
    known = ", ".join(DemandRow.__struct_fields__)
    log.warning("%s: unknown keys are ignored: %s; the known ones are %s", file, keys, known)


def _shape(row: DemandRow) -> Shape:
    cpus, memory, disk, gpus, walltime = map(
        math.ceil, (row.cpus, row.memory, row.disk, row.gpus, row.walltime)
    )
    return Shape(max(1, cpus), memory, disk, gpus, walltime, row.os or "")
