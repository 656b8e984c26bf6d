"""Decides who gives up room when the history is over its limit. A pure function."""

from collections.abc import Mapping
from typing import TypeVar

Owner = TypeVar("Owner")


def cuts(sizes: Mapping[Owner, int], excess: int) -> list[tuple[Owner, int]]:
    """Returns how much each site is to lose, the largest site first.

    The largest are cut down to one level, so no site loses anything while another has more.
    """
    if excess <= 0:
        return []
    largest = sorted(sizes, key=sizes.__getitem__, reverse=True)
    total = level = 0
    for count, site in enumerate(largest, 1):
        total += sizes[site]
        level = max(0, (total - excess) // count)
        if count == len(largest) or level >= sizes[largest[count]]:
            break
    return [(site, sizes[site] - level) for site in largest if sizes[site] > level]
