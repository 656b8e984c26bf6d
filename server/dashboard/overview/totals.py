"""The sums at the top of the overview."""

from collections.abc import Sequence
from typing import NamedTuple

from glideway.common.messages.status import SiteStatus


class Total(NamedTuple):
    """A sum over the sites that tell the number. It is None if none does."""

    value: int | None
    sites: int


def totals(sites: list[SiteStatus]) -> dict[str, Total]:
    """Returns the sums over the sites that are online. The others' numbers are out of date."""
    live = [site.total for site in sites if site.state == "online" and site.total]
    jobs = [each.jobs for each in live if each.jobs]
    glideins = [each.glideins for each in live if each.glideins]
    cpus = [each.capacity.cpus for each in live if each.capacity]
    return {
        "running": _total([each.running for each in jobs]),
        "idle": _total([each.idle for each in jobs]),
        "free_cpus": _total([each.free for each in cpus]),
        "cpus": _total([each.total for each in cpus]),
        "glideins_running": _total([each.running for each in glideins]),
        "glideins_idle": _total([each.idle for each in glideins]),
    }


def _total(numbers: Sequence[int]) -> Total:
    return Total(sum(numbers) if numbers else None, len(numbers))
