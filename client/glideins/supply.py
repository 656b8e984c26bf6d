"""Builds a site's supply: what it can start, and which glideins it already has."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import msgspec

from glideway.client.glidein_settings import GlideinSettings
from glideway.client.glideins.backoff import BackoffRules
from glideway.client.glideins.ledger import Entry, Ledger
from glideway.client.glideins.limits.caps import Caps
from glideway.client.glideins.limits.fitting import Fit
from glideway.client.glideins.tracking import is_missing, start_delay
from glideway.client.glideins.worker.profile import profile
from glideway.common.errors import ConfigError
from glideway.common.messages.calls import MAX_MESSAGE_BYTES
from glideway.common.messages.glideins import (
    MAX_COHORTS,
    Cohort,
    Offer,
    Shape,
    Starting,
    Supply,
    WorkerProfile,
)

KindAndShape = tuple[str, Shape]
# The rest of a message is for the cohorts, and for the other parts of a report.
_MAX_WORKERS_BYTES = MAX_MESSAGE_BYTES // 4


def describe_workers(
    settings: GlideinSettings, site: str, fits: Mapping[str, Fit] | None = None
) -> dict[str, WorkerProfile]:
    """Each kind's worker profile. Raises ConfigError if they would not fit in a message."""
    kinds = {name: fit.kind for name, fit in fits.items()} if fits else settings.partitions
    workers = {name: profile(settings, site, name, int(k.walltime)) for name, k in kinds.items()}
    if (size := len(msgspec.json.encode(workers))) > _MAX_WORKERS_BYTES:
        raise ConfigError(
            f"the `attributes` and `start` of all kinds add up to {size >> 10} KB, and the server "
            f"takes {_MAX_WORKERS_BYTES >> 10} KB; shorten them, or use fewer kinds"
        )
    return workers


def _by_kind_and_shape(ledger: Ledger) -> dict[KindAndShape, dict[str, Entry]]:
    """The ledger's entries by kind and shape, and then by tag.

    A kind and shape that is backing off is listed even if it has no glideins, so that the server
    learns of the back-off.
    """
    groups: dict[KindAndShape, dict[str, Entry]] = defaultdict(dict)
    for state in ledger.health:
        groups[state.kind, state.shape] = {}
    for tag, entry in ledger.entries.items():
        groups[entry.kind, entry.shape][tag] = entry
    return dict(groups)


def describe_supply(
    ledger: Ledger,
    settings: GlideinSettings,
    caps: Caps,
    backoff: BackoffRules,
    interval: float,
    workers: Mapping[str, WorkerProfile] | None = None,
) -> Supply:
    """The supply to send to the server, cut to the size that the protocol allows."""
    offers = []
    for name, fit in caps.fits.items():
        if not fit.offered:
            continue
        own, (cap, room) = fit.kind, caps.tightest(name)
        offers.append(
            Offer(
                name,
                own.sizing,
                room=max(0, room),
                start_delay=start_delay(ledger, name),
                priorities=tuple(own.priorities),
                worker=workers[name] if workers else None,
                cap=cap,
                cut_by=fit.cut_by,
                budget_room=caps.budget_room(name),
            )
        )
    now, lately = ledger.time, ledger.time - settings.join_timeout
    described, starting_left = [], MAX_COHORTS
    for (kind, shape), entries in list(_by_kind_and_shape(ledger).items())[:MAX_COHORTS]:
        allowed = backoff.allowed(kind, shape)
        # The server says which of these tags run a job, and that may end a back-off at any time.
        starting = tuple(
            Starting(tag, recent, len(entry.started))
            for tag, entry in entries.items()
            if (recent := sum(at > lately for at in entry.started))
            or (entry.started and allowed is not None)
        )[:starting_left]
        starting_left -= len(starting)
        waiting = _by_age(list(entries.values()), now)
        described.append(Cohort(kind, shape, waiting, starting, allowed))
    return Supply(
        ledger=ledger.id,
        serial=ledger.serial,
        interval=interval,
        room=caps.room(),
        offers=offers,
        cohorts=described,
        ended={
            tag: len(ledger.entries[tag].started) if tag in ledger.entries else 0
            for tag in list(ledger.ended)[-MAX_COHORTS:]
        },
    )


def _by_age(entries: list[Entry], now: float) -> tuple[tuple[float, int], ...]:
    """(oldest age, count) for each band of waiting time.

    Each band is twice as wide as the one before, which keeps the list short. Glideins that are on
    hold, or that were accepted and then dropped, are left out.
    """
    counts: Counter[int] = Counter()
    oldest: dict[int, float] = {}
    for entry in entries:
        if entry.accepted_as and is_missing(entry):
            continue
        age = min(max(0, round(now - entry.submitted_at)), 2**30)
        counts[age.bit_length()] += entry.waiting - entry.held
        if entry.waiting > entry.held:
            oldest[age.bit_length()] = max(age, oldest.get(age.bit_length(), 0))
    return tuple((age, counts[width]) for width, age in sorted(oldest.items()))
