"""Cuts a kind down to the glideins that its budgets can still pay for.

The server then grants only what the site will start, and the last hours of a budget get used.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from msgspec import structs

from glideway.client.glidein_settings import Kind
from glideway.client.glideins.budgets.balances import Balances, with_amount
from glideway.client.glideins.limits import maintenance
from glideway.client.glideins.limits.fitting import Fit, asks_for, smallest_glidein
from glideway.common.messages.glideins import Shape

_SIZES = {"max_cpus": "cpus", "max_memory": "memory_mb", "max_gpus": "gpus"}
_SHORTEST_SETTING = 10  # seconds; the least that `walltime` may be


def walltimes(kind: Kind) -> Iterator[int]:
    """The kind's walltime and then shorter ones, in a few large steps."""
    walltime = int(kind.walltime)
    shortest = max(_SHORTEST_SETTING, min(maintenance.SHORTEST, walltime // 4))
    yield walltime
    while walltime > shortest and asks_for(kind, "walltime"):
        walltime = walltime * 3 // 4
        walltime = max(shortest, walltime // 60 * 60 or walltime)
        yield walltime


def cut_down(name: str, fit: Fit, balances: Balances, usual: Shape | None) -> Fit:
    """The fit with only the sizes and the walltime that the budgets allow.

    The walltime is the longest at which they pay for the `usual` size, or else for the smallest.
    If they pay for nothing, the fit stays as it is, and its offer has no room.

    `balances` must not count the kind's own waiting glideins. The server would find no use for
    those if the offer shrank below them.
    """
    kind, smallest = fit.kind, smallest_glidein(fit.kind)
    shapes = [
        structs.replace(size, walltime=walltime)
        for size in filter(None, [usual, smallest])
        for walltime in walltimes(kind)
    ]
    position = next((i for i, shape in enumerate(shapes) if balances.room(name, shape) > 0), None)
    if position is None:
        return fit
    changes: dict[str, Any] = {}
    causes = {}
    least = structs.replace(smallest, walltime=shapes[position].walltime)
    if least.walltime < smallest.walltime:
        changes["walltime"] = least.walltime
        causes["walltime"] = _tightest(balances, name, shapes[position - 1])
    for setting, amount in () if kind.sizing.fixed else _SIZES.items():
        largest = getattr(kind.sizing.largest, amount)
        if (most := balances.most(name, least, amount, largest)) < largest:
            changes[setting] = most
            causes[setting] = _tightest(balances, name, with_amount(least, amount, most + 1))
    if not changes:
        return fit
    return replace(fit, kind=replace(kind, **changes), cut_by=fit.cut_by | causes)


def _tightest(balances: Balances, name: str, shape: Shape) -> str:
    return min(balances.limits(name, shape).items(), key=lambda item: item[1])[0]
