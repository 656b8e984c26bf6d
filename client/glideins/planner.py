"""Turns the server's grants into decisions that stay within the site's own limits."""

from collections import Counter

from glideway.client.glidein_settings import GlideinSettings
from glideway.client.glideins.backoff import BackoffRules
from glideway.client.glideins.ledger import Ledger
from glideway.client.glideins.limits.caps import Caps
from glideway.client.glideins.supply import KindAndShape
from glideway.common.allocation.sizing import allows, by_priority
from glideway.common.messages.fields import MAX_TEXT
from glideway.common.messages.glideins import DEMAND, Allocation, Decision, Grant


def plan(
    ledger: Ledger,
    settings: GlideinSettings,
    caps: Caps,
    backoff: BackoffRules,
    allocation: Allocation,
) -> list[Decision]:
    """Decides what to cancel and to start, with at least one decision for each kind.

    The glideins to start are counted in `caps`, so it cannot be used for a second plan.
    """
    waiting: Counter[KindAndShape] = Counter()
    in_queue: Counter[KindAndShape] = Counter()  # only those seen in the queue can be cancelled
    for entry in ledger.entries.values():
        waiting[entry.kind, entry.shape] += entry.waiting - entry.held
        in_queue[entry.kind, entry.shape] += (entry.waiting - entry.held) * entry.seen
    grants = {(grant.kind, grant.shape): grant for grant in allocation.grants}
    decisions = _cancellations(settings, caps, backoff, +in_queue, grants)
    shrinking = {(decision.kind, decision.shape) for decision in decisions}
    for name, fit in caps.fits.items():
        kind = fit.kind
        wanted = [g for key, g in grants.items() if key[0] == name and key not in shrinking]
        for grant in sorted(wanted, key=lambda g: by_priority(kind.priorities, g.shape)):
            if grant.start and not allows(kind.sizing, grant.shape):
                limit = "the kind's settings do not allow a glidein of this size"
                decisions.append(Decision(name, grant.shape, limit, grant.start, backing_off=False))
            elif grant.start or grant.demand_age:
                decisions.append(_start(grant, caps, backoff, waiting[name, grant.shape]))
        if not any(decision.kind == name for decision in decisions):
            limit, room = caps.tightest(name)
            if room > 0 or allocation.pause:
                limit = DEMAND
            decisions.append(Decision(name, None, limit, backing_off=False))
    for decision in decisions:
        decision.counted = allocation.counted.get(decision.kind)
        if decision.limit == DEMAND and not decision.start and allocation.pause:
            decision.limit = allocation.pause[:MAX_TEXT]
    return decisions


def _start(grant: Grant, caps: Caps, backoff: BackoffRules, waiting: int) -> Decision:
    """Starts as many of the granted glideins as the tightest limit allows."""
    limits, backoff_limit = {}, None
    if (allowed := backoff.allowed(grant.kind, grant.shape)) is not None:
        backoff_limit = backoff.explain(grant.kind, grant.shape)
        limits[backoff_limit] = allowed - waiting
    # On a tie the cap is named, not the demand: the server had cut its grant to fit that cap.
    limits |= caps.limits(grant.kind, grant.shape) | {DEMAND: grant.start}
    limit = min(limits, key=lambda name: max(0, limits[name]))
    count = max(0, limits[limit])
    caps.take(grant.kind, grant.shape, count)
    return Decision(
        grant.kind, grant.shape, limit, grant.start, count, backing_off=limit == backoff_limit
    )


def _cancellations(
    settings: GlideinSettings,
    caps: Caps,
    backoff: BackoffRules,
    waiting: dict[KindAndShape, int],
    grants: dict[KindAndShape, Grant],
) -> list[Decision]:
    """Decides which waiting glideins exceed the grant, a back-off or a cap, or cannot start.

    The room that this frees is not used in the same cycle, because a glidein may start just before
    it would be cancelled.
    """
    decisions = []
    after = caps.copy()
    for (kind, shape), count in waiting.items():
        surplus = {DEMAND: count - grants[kind, shape].keep if (kind, shape) in grants else 0}
        backoff_limit = None
        if (allowed := backoff.allowed(kind, shape)) is not None:
            backoff_limit = backoff.explain(kind, shape)
            surplus = {backoff_limit: count - allowed} | surplus
        if kind in settings.partitions:  # caps may have been lowered
            surplus |= {name: -room for name, room in after.limits(kind, shape).items()}
            if obstacle := caps.fits[kind].obstacle(shape):
                surplus = {obstacle: count}
        limit = max(surplus, key=lambda name: surplus[name])
        if (cancel := min(count, surplus[limit])) > 0:
            after.give_back(kind, shape, cancel)
            decisions.append(
                Decision(kind, shape, limit, cancel=cancel, backing_off=limit == backoff_limit)
            )
    return decisions
