"""Roll-ups: slots at three steps, stored in blocks of neighbouring steps. Pure functions."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate
from operator import sub
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import astuple

from glideway.server.history.points import Charted, Point, Slot, merge, slots_of

DAY = 86400


class Tier(NamedTuple):
    """One resolution of the roll-ups. All are seconds, and the first two are part of the format."""

    step: int
    block: int  # the time that one row of the database covers
    kept: int


# Each step is a multiple of the one before. The last is what a year's chart shows.
# A block of over 2 kB would leave the rest of its page in SQLite empty.
TIERS = (
    Tier(600, 18 * 600, 31 * DAY),
    Tier(7200, 18 * 7200, 366 * DAY),
    Tier(2 * DAY, 64 * DAY, 366 * DAY),
)

Block = dict[int, Slot]  # by the number of the step within the block
BlockKey = tuple[int, int, str]  # the step, the block's start and the partition

_Columns = tuple[list[int], list[Sequence[Any]]]  # the steps' numbers, and each field's values
_TIMES = [Point.__struct_fields__.index(name) for name in ("first", "due")]  # kept as differences


class _Stored(msgspec.Struct, array_like=True):
    """A block field by field, since like values compress best side by side."""

    numbers: list[int]
    waits: list[list[int] | None]
    jobs: _Columns
    glideins: _Columns


_decode = msgspec.json.Decoder(_Stored).decode


def roll_up(reports: Iterable[Charted]) -> dict[BlockKey, Block]:
    """Returns the blocks that one site's reports make, in every tier."""
    finest = TIERS[0].step
    slots: dict[tuple[str, int], Slot] = {}
    for report in reports:
        start = int(report.time // finest) * finest
        for partition, slot in slots_of(report):
            slots[partition, start] = merge(slots.get((partition, start)), slot)
    blocks: defaultdict[BlockKey, Block] = defaultdict(dict)
    for (partition, start), slot in slots.items():
        for tier in TIERS:
            within = start % tier.block
            block, number = blocks[tier.step, start - within, partition], within // tier.step
            block[number] = merge(block.get(number), slot)
    return blocks


def add_to(stored: bytes | None, added: Block) -> bytes:
    """Returns the stored form of a block with more slots merged into it."""
    block = unpack(stored) if stored else {}
    for number, slot in added.items():
        block[number] = merge(block.get(number), slot)
    return pack(block)


def pack(block: Block) -> bytes:
    numbers = sorted(block)
    jobs = {number: point for number in numbers if (point := block[number].jobs)}
    glideins = {number: point for number in numbers if (point := block[number].glideins)}
    waits = [block[number].waits for number in numbers]
    stored = _Stored(numbers, waits, _to_columns(jobs), _to_columns(glideins))
    return zlib.compress(msgspec.json.encode(stored))


def unpack(body: bytes) -> Block:
    try:
        stored = _decode(zlib.decompress(body))
    except zlib.error as error:
        raise msgspec.DecodeError(f"a roll-up is garbled: {error}") from None
    jobs, glideins = _from_columns(stored.jobs), _from_columns(stored.glideins)
    return {
        number: Slot(jobs.get(number), glideins.get(number), waits)
        for number, waits in zip(stored.numbers, stored.waits, strict=True)
    }


def _to_columns(points: dict[int, Point]) -> _Columns:
    columns: list[Sequence[Any]] = list(zip(*map(astuple, points.values()), strict=True))
    for index in _TIMES if columns else ():
        columns[index] = list(map(sub, columns[index], (0, *columns[index])))
    return list(points), columns


def _from_columns(stored: _Columns) -> dict[int, Point]:
    numbers, columns = stored
    if not numbers:
        return {}
    for index in _TIMES:
        columns[index] = list(accumulate(columns[index]))
    return dict(zip(numbers, map(Point, *columns), strict=True))
