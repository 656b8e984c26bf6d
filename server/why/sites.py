"""The sites that run glideins, each with what it offers or with why it is out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from glideway.common.messages.glideins import Counted, Downtime, Offer, Supply
from glideway.common.messages.names import PYGLIDEIN_SITE
from glideway.common.messages.problems import Code, Problem
from glideway.server.allocation import downtimes
from glideway.server.allocation.coordinator import Coordinator
from glideway.server.problems.finder import SiteProblems
from glideway.server.sites.registry import Sites

OF_GLIDEINS = {Code.STOPPED, Code.RETIRING, Code.POOL_TOKEN, Code.MISSING_FILE, Code.GLIDEIN_ERROR}
_OF_ANY_SITE = {Code.OFFLINE, Code.STALE, Code.UNREADABLE, Code.CLOSED}
_OF_WITHHELD_KINDS = {
    *(Code.NEVER_STARTS, Code.MAINTENANCE, Code.GLIDEIN_ERROR),
    *(Code.GATEWAY_DOWN, Code.GATEWAY_TOKEN),
}
_PYGLIDEIN = "it runs pyglidein's client, which does not tell the server what it can run"


@dataclass(frozen=True)
class OpenSite:
    """A site that can start glideins."""

    name: str
    supply: Supply
    problems: Sequence[Problem] = ()
    closed: Mapping[str, str] = field(default_factory=dict)  # kinds, each with its downtime
    counted: Mapping[str, Counted] = field(default_factory=dict)  # by kind, in the last round

    @property
    def open_offers(self) -> Iterator[Offer]:
        return (offer for offer in self.supply.offers if offer.kind not in self.closed)


def withheld(supply: Supply, problems: Sequence[Problem]) -> dict[str, str]:
    """The kinds that a site has but does not offer, each with the cause."""
    offered = {offer.kind for offer in supply.offers}
    return {
        each.kind: each.message
        for each in reversed(problems)  # so that the first of a kind wins
        if each.kind and each.kind not in offered and each.code in _OF_WITHHELD_KINDS
    }


@dataclass(frozen=True)
class Survey:
    """The sites that run glideins, in the order of their names."""

    open: list[OpenSite]
    out: dict[str, str]  # each with the cause


def surveyor(
    sites: Sites, coordinator: Coordinator, problems: SiteProblems, now: float
) -> Callable[[], Survey]:
    """Copies the server's state, and returns a function that surveys it in any thread."""
    records, supplies, counted = sites.copy(), coordinator.known_supplies(), coordinator.counted
    plans, live = dict(coordinator.downtimes), coordinator.live_supplies()

    def survey() -> Survey:
        found = Survey([], {})
        for name in sorted(records.keys() | supplies.keys()):
            reported = records[name].latest.supply if name in records else None
            own = problems.of(name, now) if name in records else []
            if name.startswith(PYGLIDEIN_SITE):
                found.out[name] = _PYGLIDEIN
            elif not (supply := supplies.get(name, reported)):
                if causes := [each.message for each in own if each.code in OF_GLIDEINS]:
                    found.out[name] = causes[0]
            elif cause := _why_out(own, plans.get(name, ()), now):
                found.out[name] = cause
            elif name not in live or not (supply.offers or withheld(supply, own)):
                found.out[name] = "it has offered no glideins lately; see `glideway status`"
            else:
                allowed, downtime = downtimes.apply(supply, plans.get(name, ()), now)
                kinds = {each.kind for each in supply.offers} - {o.kind for o in allowed.offers}
                closed = dict.fromkeys(kinds, downtime or "")
                supply = _with_reported_room(supply, reported)
                found.open.append(OpenSite(name, supply, own, closed, counted.get(name, {})))
        return found

    return survey


def _why_out(problems: Sequence[Problem], plans: Sequence[Downtime], now: float) -> str:
    codes = _OF_ANY_SITE | OF_GLIDEINS
    if any(plan.start <= now for plan in downtimes.upcoming(plans, now)):
        codes.add(Code.DRAINED)
    return "; ".join(
        f"{each.message} [{each.code}]" for each in problems if each.code in codes and not each.kind
    )


def _with_reported_room(supply: Supply, reported: Supply | None) -> Supply:
    """The supply with its caps' real room. The coordinator's copy has none after a grant."""
    rooms = {offer.kind: offer.room for offer in reported.offers} if reported else {}
    offers = [replace(each, room=each.room or rooms.get(each.kind, 0)) for each in supply.offers]
    return replace(supply, offers=offers)
