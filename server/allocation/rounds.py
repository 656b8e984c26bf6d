"""What the last round of allocation found, for calls that cannot wait for the next."""

import time
from dataclasses import dataclass, field

from msgspec.structs import replace

from glideway.common.messages.glideins import Allocation, Supply

# A call waits for up to two rounds and a rest. With slower rounds its site might give up first.
SLOW_SECONDS = 3.0


@dataclass
class Round:
    took: float = 0
    ended_at: float = 0  # monotonic
    supplies: dict[str, Supply] = field(default_factory=dict)  # as it saw them
    unused: dict[str, Allocation] = field(default_factory=dict)

    @property
    def was_slow(self) -> bool:
        return self.took > SLOW_SECONDS

    def take(self, site: str, supply: Supply) -> Allocation | None:
        """The site's allocation, if that still holds. One that starts glideins is given once."""
        found = self.unused.get(site)
        if not found or (found.ledger, found.serial) != (supply.ledger, supply.serial):
            return None
        left = found.valid_for - (time.monotonic() - self.ended_at)
        if left <= 0 or _more_wait(supply, self.supplies[site]):
            return None
        if any(grant.start for grant in found.grants):
            del self.unused[site]
        return replace(found, valid_for=left)


def _more_wait(now: Supply, before: Supply) -> bool:
    """As when a hold was released. The round did not keep those, so they would be cancelled."""
    seen = {(cohort.kind, cohort.shape): cohort.waiting_count for cohort in before.cohorts}
    return any(each.waiting_count > seen.get((each.kind, each.shape), 0) for each in now.cohorts)
