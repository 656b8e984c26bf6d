"""How far the allocator believes each site, from what it was granted and what reached the pool.

A site's supply is only its own word. docs/operator/allocation.md gives the rules and their reasons.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from glideway.common.allocation.tags import tag_prefix
from glideway.common.messages.glideins import Demand, Grant, Supply

FIRST_CREDIT = 100  # jobs, for a site that has delivered nothing yet
GROWTH = 2  # a site's credit grows by this many jobs for each slot that it has had in the pool
UNGRANTED_CPUS = 32  # that any site may claim beyond its grants, as after a crash of the server
TIME_TO_SHOW = 300  # seconds that a site may cover jobs before a glidein of it has to join
_DELIVERED_HALF_LIFE = 7 * 86400
_GRANTED_HALF_LIFE = 3600  # of grants that a site has not used
_RECOVERY = 1 / 4  # seconds of `quiet` that are forgiven in each second without covering jobs
_SITE_IN_TAG = len(tag_prefix(""))


class Trust(NamedTuple):
    """What one allocation takes on a site's word. The default takes everything."""

    credit: float = math.inf  # the jobs that it covers ahead of other sites' new glideins
    least_delay: float = 0  # seconds; none of its kinds counts as quicker
    proven: bool = True  # it has delivered, so its promised starts may make others too slow
    granted: bool = True  # all the glideins that it claims were granted to it
    believed: bool = True  # if not, its glideins count against no other site


class Standing(Struct, array_like=True, gc=False):
    """What the server has seen of one site. It is stored in this form."""

    delivered: float = 0  # the most slots that it has had in the pool at once, fading with time
    granted: float = 0  # the most CPUs that its grants let it have waiting or starting
    quiet: float = 0  # seconds for which it has covered jobs since a glidein of it last arrived

    def trust(self, supply: Supply, least_credit: int = 0) -> Trust:
        ungranted = claimed_cpus(supply) - self.granted
        return Trust(
            credit=max(least_credit, FIRST_CREDIT + GROWTH * round(self.delivered)),
            least_delay=max(0, self.quiet - TIME_TO_SHOW),
            proven=self.delivered >= 0.5,
            granted=ungranted <= 0,
            # A glidein that has run goes back into the queue if it is preempted.
            believed=ungranted <= UNGRANTED_CPUS + self.delivered,
        )


def claimed_cpus(supply: Supply) -> int:
    """Returns the CPUs of the glideins that a site says are waiting or starting."""
    return sum(
        cohort.shape.cpus * (cohort.waiting_count + sum(each.recent for each in cohort.starting))
        for cohort in supply.cohorts
    )


class Standings:
    """Every site's standing, and the changes that readings of the pool and rounds make to it."""

    def __init__(self, by_site: dict[str, Standing]) -> None:
        self.by_site = by_site
        self.excused: set[str] = set()  # the sites whose next claim counts as granted
        self._joined: Mapping[str, int] | None = None  # in the previous reading
        self._starting: dict[str, dict[str, int]] = {}  # by site and tag, in the previous round

    def of(self, site: str) -> Standing:
        return self.by_site.get(site) or Standing()

    def forget(self, site: str) -> None:
        self.by_site.pop(site, None)
        self._starting.pop(site, None)
        self.excused.discard(site)

    def note_claim(self, site: str, supply: Supply) -> None:
        """Counts the glideins of an excused site as granted, once."""
        if site in self.excused:
            self.excused.remove(site)
            standing = self.by_site.setdefault(site, Standing())
            standing.granted = max(standing.granted, claimed_cpus(supply))

    def note_pool(self, demand: Demand) -> None:
        """Credits the sites with their workers in a reading of the pool."""
        slots: Counter[str] = Counter()
        arrived, before = set(), demand.joined if self._joined is None else self._joined
        for tag, glideins in demand.joined.items():
            slots[tag[:_SITE_IN_TAG]] += demand.slots.get(tag, glideins)
            if glideins > before.get(tag, 0):
                arrived.add(tag[:_SITE_IN_TAG])
        self._joined = demand.joined
        for site, standing in self.by_site.items() if slots else ():
            standing.delivered = max(standing.delivered, slots[prefix := tag_prefix(site)])
            if prefix in arrived:
                standing.quiet = 0

    def note_round(
        self, site: str, supply: Supply, grants: Sequence[Grant], covers: int, seconds: float
    ) -> None:
        """Takes in a site's part of a round, `seconds` after the previous one."""
        standing, claimed = self.by_site.setdefault(site, Standing()), claimed_cpus(supply)
        unused = max(0, standing.granted - claimed) * 0.5 ** (seconds / _GRANTED_HALF_LIFE)
        new = sum(grant.start * grant.shape.cpus for grant in grants)
        standing.granted = min(standing.granted, claimed) + max(unused, new)
        standing.delivered *= 0.5 ** (seconds / _DELIVERED_HALF_LIFE)
        standing.quiet = max(0, standing.quiet + (seconds if covers else -seconds * _RECOVERY))

    def take_word(self, site: str, supply: Supply) -> None:
        """Counts the starts that a site reports as arrivals, where no pool can show its workers.

        That earns it no credit, and a site that has earned some gets no such favour.
        """
        before = self._starting.get(site, {})
        after = {each.tag: each.running for cohort in supply.cohorts for each in cohort.starting}
        self._starting[site], standing = after, self.of(site)
        if standing.delivered < 0.5 and any(n > before.get(tag, 0) for tag, n in after.items()):
            standing.quiet = 0
