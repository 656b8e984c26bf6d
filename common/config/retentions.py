"""Graphite's `retentions`, as they are written in Carbon's storage-schemas.conf."""

import re
from itertools import pairwise
from typing import NamedTuple

_UNITS = {
    "seconds": 1,
    "minutes": 60,
    "hours": 3600,
    "days": 86400,
    "weeks": 7 * 86400,
    "years": 365 * 86400,
}
_ARCHIVE = re.compile(r"([1-9][0-9]{0,9})([a-z]*):([1-9][0-9]{0,9})([a-z]*)")


class Archive(NamedTuple):
    """One resolution of a Whisper file, in seconds."""

    step: int
    keeps: int


def parse_retentions(text: str) -> list[Archive]:
    """Returns the archives, the finest first, or raises ValueError."""
    archives = sorted(_archive(part.strip()) for part in text.lower().split(","))
    for finer, coarser in pairwise(archives):
        if coarser.step % finer.step or coarser.step == finer.step or coarser.keeps <= finer.keeps:
            raise ValueError("each step must be a multiple of the one before, and be kept longer")
    return archives


def _archive(text: str) -> Archive:
    if not (found := _ARCHIVE.fullmatch(text)):
        raise ValueError(f"{text!r} is not a step and how long it is kept, such as 10s:6h")
    step = int(found[1]) * _seconds(found[2])
    points = int(found[3]) * _seconds(found[4]) // step if found[4] else int(found[3])
    return Archive(step, points * step)


def _seconds(unit: str) -> int:
    for name, seconds in _UNITS.items():
        if name.startswith(unit):
            return seconds
    raise ValueError(f"{unit!r} is not one of the units s, m, h, d, w and y")
