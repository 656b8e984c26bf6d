"""The part of bench_server.py that times one allocation as the sites and jobs grow tenfold."""

import random
import statistics
import time

from msgspec.structs import replace
from server_rig import verdict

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

MAX_GROWTH = 10  # for ten times the sites
TURNS = 3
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


def seconds(demand: Demand, supplies: dict[str, Supply]) -> float:
    rounds, start = 10_000 // len(supplies), time.process_time()
    for _ in range(rounds):
        allocate(demand, supplies)
    return (time.process_time() - start) / rounds


def with_grants_waiting(demand: Demand, supplies: dict[str, Supply]) -> dict[str, Supply]:
    return {
        site: replace(
            supplies[site], cohorts=[Cohort(g.kind, g.shape, ((60, g.start),)) for g in grants]
        )
        for site, grants in allocate(demand, supplies).items()
    }


def measure(sites: int, shapes: int) -> float:
    """With empty queues, then with the granted glideins waiting."""
    demand, supplies = make_pool(sites, shapes)
    busy = with_grants_waiting(demand, supplies)
    first, second = seconds(demand, supplies), seconds(demand, busy)
    cohorts = sum(len(supply.cohorts) for supply in busy.values())
    print(
        f"{sites:>6,} sites, {20 * sites:>7,} jobs, {shapes:>5,} shapes: {1000 * first:>7.1f} ms;"
        f" {1000 * second:>7.1f} ms with {cohorts:,} cohorts waiting",
        flush=True,
    )
    return first + second


def grows_linearly() -> bool:
    measure(20, 4)
    # In turns and equally long, so that both meet the same machine.
    growth = statistics.median(measure(10_000, 1000) / measure(1000, 1000) for _ in range(TURNS))
    text = f"ten times the sites cost {growth:.1f} times as much (goal: {MAX_GROWTH})"
    return verdict(text, growth <= MAX_GROWTH)
