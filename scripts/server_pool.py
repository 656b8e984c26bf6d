"""A made-up demand, and the supplies of many sites, for the crowd of bench_server.py."""

import random

from msgspec.structs import replace

from glideway.common.allocation.allocator import allocate
from glideway.common.messages.glideins import (
    Cohort,
    Demand,
    FreeSlot,
    Headroom,
    Need,
    Offer,
    Shape,
    Sizing,
    Supply,
)

SIZINGS = [
    Sizing(Shape(0), Shape(16, 65_536, 102_400, 1, 72_000)),
    Sizing(Shape(0), Shape(8, 32_768, 102_400, 0, 36_000), memory_per_core=4096),
    Sizing(Shape(0), Shape(32, 131_072, 409_600, 0, 72_000), fixed=True),
]


def make_pool(sites: int, shapes: int) -> tuple[Demand, dict[str, Supply]]:
    """20 idle jobs a site, and a free slot at every tenth."""
    chance = random.Random(1)
    needs = [
        Need(Shape(1 + n % 4, 256 * (1 + n // 8), 1024 * (1 + n // 4 % 2)), 20 * sites // shapes)
        for n in range(shapes)
    ]
    slots = [
        FreeSlot(Shape(2, chance.randrange(8192), 4096, 0, chance.randrange(1, 72_000)))
        for _ in range(sites // 10)
    ]
    supplies = {}
    for number in range(sites):
        sizing = chance.choices(SIZINGS, [8, 1, 1])[0]
        offer = Offer("main", sizing, 20, 60 * 240 ** chance.random(), ("gpus", "memory"))
        room = Headroom(1000, 10_000, 100)
        supplies[f"site{number}"] = Supply(ledger="l", serial=0, room=room, offers=[offer])
    return Demand(0, needs, slots), supplies


def with_grants_waiting(demand: Demand, supplies: dict[str, Supply]) -> dict[str, Supply]:
    return {
        site: replace(
            supplies[site], cohorts=[Cohort(g.kind, g.shape, ((60, g.start),)) for g in grants]
        )
        for site, grants in allocate(demand, supplies).grants.items()
    }
