"""One kind of glidein at one site, as the allocator sees it."""

from dataclasses import dataclass, field

from glideway.common.allocation.job_classes import ClassSet
from glideway.common.messages.glideins import Cohort, Headroom, Match, Offer, Shape


@dataclass(slots=True, eq=False)
class KindState:
    """A kind's offer, and its grants so far."""

    site: str
    offer: Offer
    match: Match | None  # None if every job matches
    runs: ClassSet  # the classes that it has a size for, and that its workers would run
    room: int
    site_room: Headroom  # shared by the site's kinds
    delay: float  # how long a new glidein is expected to wait in the site's queue
    tier: int  # 0 for the quickest; each tier takes twice as long to start a glidein
    weight: float  # how much each of its glideins counts against the demand
    rate: float  # how often a second each place in its queue yields a running glidein
    cohorts: dict[Shape, Cohort]
    start: dict[Shape, int] = field(default_factory=dict)
    kept: dict[Shape, int] = field(default_factory=dict)
    probe: bool = False  # one glidein of `start` or `kept` is a probe
    too_slow_for: ClassSet = 0  # the classes whose open jobs other sites will start sooner
    budget_room: Headroom | None = None

    def has_room(self) -> bool:
        return min(self.room, self.site_room.glideins, self.site_room.cpus) > 0

    def room_for(self, shape: Shape) -> int:
        most = min(self.room, _how_many(self.site_room, shape))
        return min(most, _how_many(self.budget_room, shape)) if self.budget_room else most

    def grant(self, shape: Shape, count: int) -> None:
        self.start[shape] = self.start.get(shape, 0) + count
        self.room -= count
        for room in filter(None, (self.site_room, self.budget_room)):
            room.glideins -= count
            room.cpus -= count * shape.cpus
            room.gpus -= count * shape.gpus

    def allowed(self, shape: Shape) -> int | None:
        """How many glideins of a shape may wait while it backs off, or None if it does not."""
        return self.cohorts[shape].allowed if shape in self.cohorts else None


def _how_many(room: Headroom, shape: Shape) -> int:
    most = min(room.glideins, room.cpus // shape.cpus)
    return min(most, room.gpus // shape.gpus) if shape.gpus else most
