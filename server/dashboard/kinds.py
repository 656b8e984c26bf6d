"""A site's kinds of glideins, for its page. Their template is kinds.html."""

from collections.abc import Iterator
from dataclasses import dataclass

from glideway.common.allocation.site_lists import SITE_LISTS
from glideway.common.allocation.sizing import largest_job
from glideway.common.htcondor.expressions import Ad, clauses, names_in, to_literal
from glideway.common.messages.glideins import DEMAND_FILE, Offer, Supply
from glideway.common.messages.names import PYGLIDEIN_SITE
from glideway.common.messages.status import SiteStatus
from glideway.server.api.methods.status import StatusMethods
from glideway.server.dashboard.charts import duration, number, size
from glideway.server.matching.seen_workers import SeenKind
from glideway.server.matching.verdicts import is_taken_on_trust
from glideway.server.why.sites import OF_GLIDEINS, withheld

_OF_NODES = {"arch": "Arch", "opsysandver": "OpSysAndVer", "microarch": "Microarch"}
_OF_EVERY_WORKER = {clause for each in SITE_LISTS for clause in clauses(each)}
_MAX_VALUE = 200  # characters


@dataclass(frozen=True)
class KindRow:
    """An offered kind, in words."""

    name: str
    size: list[str]
    walltime: str
    for_jobs: str  # the part of the walltime that jobs can use
    cuts: list[str]  # why it is smaller than its settings say
    waiting: int
    room: str
    source: str  # where the knowledge of its workers is from
    nodes: list[str]  # what real workers have shown of the nodes
    attributes: list[str]  # this and `policy` are empty for a visitor, as they may name users
    policy: list[str]


@dataclass(frozen=True)
class Kinds:
    """All that a site's page says of its kinds."""

    rows: list[KindRow]
    withheld: dict[str, str]  # the kinds that are not offered, each with the cause
    remark: str


def of_site(site: SiteStatus, status: StatusMethods, now: float, *, trusted: bool) -> Kinds:
    coordinator, record = status.coordinator, status.sites.get(site.site)
    reported = record.latest.supply if record else None
    supply = reported or coordinator.known_supplies().get(site.site)
    if not supply:
        return Kinds([], {}, _why_none(site))
    seen = coordinator.matched.seen if coordinator.matched else None
    rows = [
        _row(offer, supply, seen.of(site.site, offer) if seen else None, now, trusted)
        for offer in supply.offers
    ]
    absent, remark = withheld(supply, site.problems), ""
    if not reported or site.state != "online":
        remark = "The site offers no glideins just now. These are the kinds that it last offered."
    if not rows and not absent:
        remark = "The site offers no glideins just now."
    return Kinds(rows, absent, remark)


def _why_none(site: SiteStatus) -> str:
    ours = site.total and site.total.glideins
    if site.site.startswith(PYGLIDEIN_SITE):
        return "This site runs pyglidein's client, which does not tell the server its kinds."
    if site.decisions or any(each.code in OF_GLIDEINS for each in site.problems):
        return "The site offers no glideins just now."
    if not site.total:
        return "It is not known whether this site runs glideins, as it has not reported its queue."
    if ours and (ours.running or ours.idle):
        return "This site's client starts no glideins. Those in its queue come from elsewhere."
    return "This site runs no glideins. It only reports its queue."


def _row(offer: Offer, supply: Supply, seen: SeenKind | None, now: float, trusted: bool) -> KindRow:
    ads = [variant.ad for variant in seen.variants] if seen else []
    return KindRow(
        name=offer.kind,
        size=list(_sizes(offer)),
        walltime=duration(offer.sizing.largest.walltime or None),
        for_jobs=duration(largest_job(offer.sizing).walltime or None),
        cuts=[f"{setting}: {cause}" for setting, cause in offer.cut_by.items()],
        waiting=sum(each.waiting_count for each in supply.cohorts if each.kind == offer.kind),
        room=_room(offer),
        source=_source(offer, seen, now),
        nodes=_seen_values(ads, _OF_NODES),
        attributes=_attributes(offer, ads) if trusted else [],
        policy=_policy(offer) if trusted else [],
    )


def _sizes(offer: Offer) -> Iterator[str]:
    sizing = offer.sizing
    amounts = [("cpus", "CPU"), ("memory_mb", "memory"), ("disk_mb", "disk"), ("gpus", "GPU")]
    for name, noun in amounts:
        least, most = getattr(sizing.smallest, name), getattr(sizing.largest, name)
        show = size if name.endswith("_mb") else number
        start = "" if sizing.fixed or least == most else f"{show(least)} to " if least else "up to "
        if most:
            yield f"{start}{show(most)} {noun}{'s' * (show is number and most != 1)}"
    if sizing.memory_per_core and not sizing.fixed:
        yield f"{size(sizing.memory_per_core)} a core"
    if sizing.largest.os:
        yield sizing.largest.os


def _room(offer: Offer) -> str:
    if offer.cap == DEMAND_FILE:
        return "started by the site's demand_file"
    if offer.budget_room and offer.budget_room.glideins < offer.room:
        return f"the budget allows {number(offer.budget_room.glideins)} more"
    return f"{offer.cap or 'a cap'} allows {number(offer.room) if offer.room else 'no'} more"


def _source(offer: Offer, seen: SeenKind | None, now: float) -> str:
    if seen and seen.variants:
        ago = duration(max(0, now - max(each.seen_at for each in seen.variants)))
        return f"Learnt from real workers, last seen {ago} ago."
    if seen and is_taken_on_trust(offer, seen, now):
        return "Taken on trust, as its workers do not show in the pool as this site's."
    origin = "From its settings only." if offer.worker else "Its client does not say."
    return f"{origin} {'No worker has been seen yet.' if seen else 'No pool has been read.'}"


def _attributes(offer: Offer, ads: list[Ad]) -> list[str]:
    """The attributes of the settings, and those of real workers that say what a node has."""
    own = offer.worker.attributes if offer.worker else {}
    stated = [
        f"{name} = {to_literal(value)[:_MAX_VALUE]}"
        for name, value in own.items()
        if not name.startswith("Glideway")
    ]
    names = {name for ad in ads for name in ad if name.startswith(("has", "gpus_"))}
    names -= {name.lower() for name in own}
    return stated + _seen_values(ads, {name: name for name in sorted(names)})


def _seen_values(ads: list[Ad], names: dict[str, str]) -> list[str]:
    """Each attribute that a worker has, with all of its values. `names` has their spellings."""
    found = {
        shown: dict.fromkeys(ad.get(name, "undefined")[:_MAX_VALUE] for ad in ads)
        for name, shown in names.items()
        if any(name in ad for ad in ads)
    }
    return [f"{name} = {' or '.join(values)}" for name, values in found.items()]


def _policy(offer: Offer) -> list[str]:
    """The clauses of START, without those that the client gives to every worker."""
    return [
        clause
        for clause in clauses(offer.worker.start if offer.worker else "true")
        if names_in(clause)
        and clause not in _OF_EVERY_WORKER
        and not any(name.startswith(("glideway", "glidein_toretire")) for name in names_in(clause))
    ]
