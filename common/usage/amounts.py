"""What accounting adds up, and the days and months by which it does.

Time is counted in whole core-milliseconds. Sums are therefore the same in any order, and a
correction takes back exactly what was added.
"""

from collections.abc import Hashable, Iterable
from datetime import date, timedelta
from functools import lru_cache
from typing import TypeVar

from glideway.common.messages.usage import UsageRow

K = TypeVar("K", bound=Hashable)
Amounts = list[int]  # indexed by the names below, which are in the order of the table's columns
(
    GLIDEINS,
    CHARGED,
    GPU,
    ESTIMATED,
    COMPLETED,
    KILLED,
    STARTING,
    UNKNOWN,
    COMPLETED_JOBS,
    KILLED_JOBS,
) = range(10)
Owner = tuple[str, str]  # an accounting group and a user
NOBODY: Owner = ("", "")
OTHER = "(other)"  # stands for the kinds, groups and users past a limit

DAY = 86400
TICKS = 1000  # in a second
_TICKS_AN_HOUR = 3600 * TICKS


def nothing() -> Amounts:
    return [0] * (KILLED_JOBS + 1)


def add_to(sums: dict[K, Amounts], key: K, amounts: Iterable[int], sign: int = 1) -> None:
    """Adds amounts to those of a key. With a `sign` of -1, it takes them away."""
    before = sums.get(key) or nothing()
    sums[key] = [old + sign * new for old, new in zip(before, amounts, strict=True)]


def day_of(time: float) -> int:
    """Returns the number of the UTC day, counted from 1970."""
    return int(time // DAY)


def date_of(day: int) -> date:
    return date(1970, 1, 1) + timedelta(days=day)


@lru_cache(maxsize=4096)
def month_of(day: int) -> int:
    """Returns a day's month as a number such as 202701."""
    return date_of(day).year * 100 + date_of(day).month


def as_row(amounts: Amounts, **keys: str | None) -> UsageRow:
    """Returns the amounts in hours. Rounding can leave a few ticks below zero, which show as 0."""
    hours = [max(0, ticks) / _TICKS_AN_HOUR for ticks in amounts]
    busy = amounts[COMPLETED] + amounts[KILLED]
    idle = amounts[CHARGED] - amounts[STARTING] - amounts[UNKNOWN] - busy
    return UsageRow(
        **keys,
        glideins=amounts[GLIDEINS],
        charged_core_hours=hours[CHARGED],
        charged_gpu_hours=hours[GPU],
        estimated_core_hours=hours[ESTIMATED],
        busy_core_hours=max(0, busy) / _TICKS_AN_HOUR,
        completed_core_hours=hours[COMPLETED],
        killed_core_hours=hours[KILLED],
        starting_core_hours=hours[STARTING],
        idle_core_hours=max(0, idle) / _TICKS_AN_HOUR,
        unknown_core_hours=hours[UNKNOWN],
        completed_jobs=amounts[COMPLETED_JOBS],
        killed_jobs=amounts[KILLED_JOBS],
    )
