"""The pool's demand as a fixed set of numbers, for the sinks and for Prometheus."""

from collections.abc import Sequence

from msgspec import Struct

from glideway.common.messages.glideins import FreeSlot
from glideway.common.messages.status import DemandStatus


class DemandMetrics(Struct, frozen=True, kw_only=True):
    """The totals of the demand. The fields' names are those of the series. None is unknown."""

    idle_jobs: int
    idle_cpus: int
    idle_gpus: int
    max_idle_time: float
    unservable_jobs: int
    free_cpus: int | None
    free_gpus: int | None


def demand_metrics(
    demand: DemandStatus | None, slots: Sequence[FreeSlot] | None
) -> DemandMetrics | None:
    """Returns the totals, or None if the demand is unknown or too old.

    `slots` is None on a server without a pool, which cannot know them.
    """
    if not demand or demand.too_old:
        return None
    needs = demand.needs
    return DemandMetrics(
        idle_jobs=sum(need.count for need in needs),
        idle_cpus=sum(need.count * need.shape.cpus for need in needs),
        idle_gpus=sum(need.count * need.shape.gpus for need in needs),
        max_idle_time=round(max((need.age for need in needs if need.count), default=0), 1),
        unservable_jobs=demand.unservable,
        free_cpus=None if slots is None else sum(slot.count * slot.shape.cpus for slot in slots),
        free_gpus=None if slots is None else sum(slot.count * slot.shape.gpus for slot in slots),
    )
