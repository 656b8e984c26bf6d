"""What the server and its child processes tell each other about the pool."""

from collections.abc import Iterable

from msgspec import Struct

from glideway.common.messages.glideins import MAX_SHAPES, FreeSlot, Need, Shape


class ScheddAddress(Struct):
    """How to reach a schedd, as the collector lists it."""

    name: str
    address: str
    version: str


class PoolRequest(Struct):
    """Asks `schedd` for its ScheddDemand or, without one, the collector for the PoolState."""

    collector: str | None = None
    schedd: ScheddAddress | None = None
    constraint: str = "true"


class PoolState(Struct):
    """What the collector knows: the schedds, the free slots and our glideins."""

    schedds: list[ScheddAddress] = []
    free_slots: list[FreeSlot] = []
    joined: dict[str, int] = {}  # glideins in the pool, by tag
    claimed: set[str] = set()  # the tags with a glidein that runs a job


class ScheddDemand(Struct):
    """The idle jobs of one schedd, by shape."""

    needs: list[Need]
    notes: list[str] = []


def merge_needs(needs: Iterable[Need]) -> tuple[list[Need], list[str]]:
    """Adds up needs by shape, most jobs first. Also returns a note if shapes were left out."""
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
