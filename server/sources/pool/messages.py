"""What the server and its child processes tell each other about the pool."""

from collections.abc import Iterable

from msgspec import Struct

from glideway.common.messages.glideins import MAX_SHAPES, FreeSlot, Need, Shape


class Location(Struct):
    name: str
    address: str
    version: str


class Question(Struct):
    """Asks a schedd for its Queue, or else the collector for its Census."""

    collector: str | None = None
    schedd: Location | None = None
    constraint: str = "true"


class PoolState(Struct):
    schedds: list[Location] = []
    free_slots: list[FreeSlot] = []
    joined: dict[str, int] = {}
    claimed: set[str] = set()


class Queue(Struct):
    needs: list[Need]
    notes: list[str] = []


def merge(needs: Iterable[Need]) -> tuple[list[Need], list[str]]:
    """One need a shape, the most jobs first, and a note if there were too many shapes."""
    by_shape: dict[Shape, Need] = {}
    for need in needs:
        total = by_shape.setdefault(need.shape, Need(need.shape, 0))
        total.count += need.count
        total.age = max(total.age, need.age)
    ranked = sorted(by_shape.values(), key=lambda need: (-need.count, -need.age, need.shape))
    kept, rest = ranked[:MAX_SHAPES], ranked[MAX_SHAPES:]
    if not rest:
        return kept, []
    jobs = sum(need.count for need in rest)
    return kept, [
        f"{jobs} jobs of the rarest shapes are left out; the limit is {MAX_SHAPES} shapes"
    ]
