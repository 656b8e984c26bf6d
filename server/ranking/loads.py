"""Remembers the jobs that answers have sent somewhere, until a report can show them."""

from glideway.server.ranking.predictors import Place
from glideway.server.ranking.rule import Load

_MAX_PLACES = 50_000


class Loads:
    def __init__(self) -> None:
        self._by_place: dict[Place, tuple[float, Load]] = {}  # each with when it began

    def since(self, place: Place, reported: float) -> Load | None:
        began, load = self._by_place.get(place, (0, None))
        return load if began >= reported else None

    def begin(self, place: Place, now: float) -> Load:
        if len(self._by_place) >= _MAX_PLACES:
            self._by_place.clear()
        self._by_place[place] = now, Load()
        return self._by_place[place][1]
