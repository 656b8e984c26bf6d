"""Lists the classes of the demand, each with the sites that can serve it."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from glideway.common.allocation.job_classes import ClassSet, JobClasses
from glideway.common.messages.glideins import Need, Offer
from glideway.common.messages.why import ServedClass
from glideway.server.allocation.servable import members
from glideway.server.matching.matchmaker import Matched
from glideway.server.why.sites import OpenSite


class KindReach(NamedTuple):
    """Which classes a kind of glidein reaches. The sets are as in `server/matching/verdicts.py`."""

    site: OpenSite
    offer: Offer
    fitting: int  # by size
    served: int
    undecided: int


def reaches(
    needs: Sequence[Need], sites: Sequence[OpenSite], matched: Matched | None
) -> Iterator[KindReach]:
    """One for each open kind, site by site. Without `matched`, only size counts."""
    index = JobClasses(needs, ())

    @cache
    def renumbered(classes: ClassSet) -> int:
        return sum(1 << place for place in index.places(classes))

    for site in sites:
        for offer in site.open_offers:
            fit = renumbered(index.served_by(offer.sizing))
            yes, unknown = matched.outlook(site.name, offer) if matched else (fit, 0)
            yield KindReach(site, offer, fit, yes & fit, unknown & fit)


def served_classes(
    needs: Sequence[Need], sites: Sequence[OpenSite], matched: Matched | None
) -> list[ServedClass]:
    """A row for each need."""
    return classes_served_by(needs, reaches(needs, sites, matched), matched)


def classes_served_by(
    needs: Sequence[Need], kinds: Iterable[KindReach], matched: Matched | None
) -> list[ServedClass]:
    rows, undecided, by_site = [ServedClass(need, []) for need in needs], 0, dict[str, int]()
    for kind in kinds:
        by_site[kind.site.name] = by_site.get(kind.site.name, 0) | kind.served
        undecided |= kind.undecided
    for site, served in by_site.items():
        for index in members(served):
            rows[index].sites.append(site)
    for index in members(undecided):
        rows[index].undecided = True
    if matched:
        for row, jobs in zip(rows, matched.reading.classes, strict=True):
            row.users, row.example = jobs.users, jobs.example
    return rows
