"""Lists the classes of the demand, each with the sites that can serve it."""

from collections.abc import Sequence
from functools import cache

from glideway.common.allocation.sizing import size_for
from glideway.common.messages.glideins import Need, Shape, Sizing
from glideway.common.messages.why import ServedClass
from glideway.server.allocation.servable import members
from glideway.server.matching.matchmaker import Matched
from glideway.server.why.sites import OpenSite


def served_classes(
    needs: Sequence[Need], sites: Sequence[OpenSite], matched: Matched | None
) -> list[ServedClass]:
    """A row for each need. Without `matched`, only size counts."""
    by_shape: dict[Shape, int] = {}
    for index, need in enumerate(needs):
        by_shape[need.shape] = by_shape.get(need.shape, 0) | 1 << index

    @cache
    def fitting(sizing: Sizing) -> int:
        return sum(classes for shape, classes in by_shape.items() if size_for(sizing, shape))

    rows, undecided = [ServedClass(need, []) for need in needs], 0
    for site in sites:
        served = 0
        for offer in site.open_offers:
            fit = fitting(offer.sizing)
            yes, unknown = matched.outlook(site.name, offer) if matched else (fit, 0)
            served, undecided = served | yes & fit, undecided | unknown & fit
        for index in members(served):
            rows[index].sites.append(site.name)
    for index in members(undecided):
        rows[index].undecided = True
    if matched:
        for row, jobs in zip(rows, matched.reading.classes, strict=True):
            row.users, row.example = jobs.users, jobs.example
    return rows
