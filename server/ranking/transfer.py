"""How long a job's data takes to reach a destination."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache

from glideway.common.messages.ranking import Dataset
from glideway.server.settings import Location

Point = tuple[float, float]  # latitude and longitude

SAME_PLACE_KM = 10
HALF_RATE_KM = 1000  # the distance at which the rate halves, as round trips grow longer
_MAX_SOURCES = 20
_EARTH_KM = 6371


def point(location: Location | None) -> Point | None:
    """Returns a location's coordinates, or None if they are unknown."""
    if location is None or location.latitude is None or location.longitude is None:
        return None
    return location.latitude, location.longitude


def sources(datasets: Iterable[Dataset], stores: Mapping[str, Location]) -> list[tuple[Point, int]]:
    """Returns how many bytes of the job's data lie at each place, the largest first.

    Data at an unknown place is left out, since it favours no destination.
    """
    sizes: Counter[Point] = Counter()
    for dataset in datasets:
        if at := point(stores.get(dataset.object_store_id or "")):
            sizes[at] += round(max(1, dataset.size or 0))  # 1 byte at least, so nearer wins
    return sizes.most_common(_MAX_SOURCES)


def seconds(data: list[tuple[Point, int]], to: Point, megabytes_a_second: float) -> float:
    """Returns the transfer time: the sum of `size / (rate / (1 + km / 1000))` over the sources."""
    return sum(size * _slowness(at, to) for at, size in data) / (megabytes_a_second * 2**20)


@lru_cache(maxsize=1 << 16)
def _slowness(one: Point, other: Point) -> float:
    """Returns `1 + km / HALF_RATE_KM` for the great-circle distance, or 0 for the same place."""
    lat1, lon1, lat2, lon2 = map(math.radians, (*one, *other))
    across = math.cos(lat1) * math.cos(lat2) * math.sin((lon2 - lon1) / 2) ** 2
    km = 2 * _EARTH_KM * math.asin(min(1, math.sqrt(math.sin((lat2 - lat1) / 2) ** 2 + across)))
    return 0 if km < SAME_PLACE_KM else 1 + km / HALF_RATE_KM
