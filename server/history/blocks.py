"""Roll-ups: slots at three steps, stored in blocks of neighbouring steps. Pure functions."""

import zlib
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from glideway.server.history.points import Charted, Slot, merge, slots_of

DAY = 86400


class Tier(NamedTuple):
    """One resolution of the roll-ups. All are seconds, and the first two are part of the format."""

    step: int
    block: int  # the time that one row of the database covers
    kept: int


# Each step is a multiple of the one before. The last is what a year's chart shows.
TIERS = (
    Tier(600, DAY // 4, 31 * DAY),
    Tier(7200, 2 * DAY, 366 * DAY),
    Tier(2 * DAY, 64 * DAY, 5 * 366 * DAY),
)

Block = dict[int, Slot]  # by the number of the step within the block
BlockKey = tuple[int, int, str]  # the step, the block's start and the partition

_decode = msgspec.json.Decoder(Block).decode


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
        block[number] = slot = merge(block.get(number), slot)
        for point in filter(None, (slot.jobs, slot.glideins)):  # a sum's last digits are noise
            point.sum_avg_idle_time = round(point.sum_avg_idle_time, 3)
    return zlib.compress(msgspec.json.encode(block), 4)


def unpack(stored: bytes) -> Block:
    try:
        return _decode(zlib.decompress(stored))
    except zlib.error as error:
        raise msgspec.DecodeError(f"a roll-up is garbled: {error}") from None
