"""Drains and planned downtimes: which kinds of glidein they stop, and how they are stored."""

from collections.abc import Sequence

import msgspec

from glideway.common.allocation.wording import describe_downtime
from glideway.common.messages.glideins import Downtime, Supply
from glideway.server.storage.store import Store
from glideway.server.storage.tables import downtimes as table

MAX_PER_SITE = 20


def upcoming(plans: Sequence[Downtime], now: float) -> list[Downtime]:
    """Returns the downtimes that have not ended, including those that have begun."""
    return [plan for plan in plans if plan.end is None or plan.end > now]


def has_begun(plans: Sequence[Downtime], now: float) -> bool:
    """Returns whether the site is drained, or in a downtime."""
    return any(plan.start <= now for plan in upcoming(plans, now))


def retires(plans: Sequence[Downtime], now: float) -> bool:
    """Returns whether a downtime has begun in which running glideins take no more jobs."""
    return any(plan.retire and plan.start <= now for plan in upcoming(plans, now))


def apply(supply: Supply, plans: Sequence[Downtime], now: float) -> tuple[Supply, str | None]:
    """Returns the supply without the kinds whose glideins would run into a downtime.

    If it leaves any out, the second value describes the downtime.
    """
    if not (first := min(upcoming(plans, now), key=lambda plan: plan.start, default=None)):
        return supply, None
    offers = [each for each in supply.offers if now + each.sizing.largest.walltime <= first.start]
    reason = describe_downtime(first) if len(offers) < len(supply.offers) else None
    return msgspec.structs.replace(supply, offers=offers), reason


def load(store: Store) -> dict[str, list[Downtime]]:
    with store.transaction() as database:
        return table.load(database)


def save(store: Store, site: str, plans: list[Downtime]) -> None:
    with store.transaction() as database:
        table.save(database, site, plans)
