"""Which sites could run each class of the demand, whatever their caps allow just now."""

from collections.abc import Iterator, Mapping

from glideway.common.allocation.sizing import size_for
from glideway.common.messages.glideins import Demand, Supply
from glideway.server.matching.matchmaker import Matched

# Jobs that wait for a kind's first probe count as unservable only after this many seconds.
PROBE_GRACE = 600


def count_unservable(
    demand: Demand, supplies: Mapping[str, Supply], matched: Matched | None
) -> int:
    """The idle jobs that no offered kind is known to run. Without `matched`, only size counts."""
    if not supplies:  # the pool's glideins come from elsewhere
        return 0
    needs = demand.needs
    young = sum(1 << index for index, need in enumerate(needs) if need.age < PROBE_GRACE)
    left = (1 << len(needs)) - 1
    for site, supply in supplies.items():
        for offer in supply.offers:
            yes, unknown = matched.outlook(site, offer) if matched else (left, 0)
            for index in members(left & (yes | unknown & young)):
                if size_for(offer.sizing, needs[index].shape):
                    left ^= 1 << index
    return sum(needs[index].count for index in members(left))


def members(classes: int) -> Iterator[int]:
    """The indexes in a set of classes."""
    while classes:
        yield (index := classes.bit_length() - 1)
        classes ^= 1 << index
