"""Round ticks for the axes. Times are in UTC."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime

from glideway.server.dashboard.charts.units import Unit

_DAY = 86400
_WEEK = 7 * _DAY
_MONTH = 30.44 * _DAY
_FIRST_MONDAY = 4 * _DAY  # in Unix time
_MOST_VALUE_STEPS = 4
_ROUND_STEPS = (
    *(1, 2, 5, 10, 15, 30),
    *(60 * minutes for minutes in (1, 2, 5, 10, 15, 30)),
    *(3600 * hours for hours in (1, 2, 3, 6, 12)),
    *(_DAY * days for days in (1, 2, 3, 7, 14)),
)
_ROUND_MONTHS = (1, 2, 3, 6, 12, 24, 60, 120)


def value_ticks(values: Sequence[float], unit: Unit) -> list[float]:
    """Returns the rising ticks of an axis that holds zero and all the values."""
    low, high = min([0, *values]), max([0, *values])
    if low == high:
        return [0, 1]
    is_whole = all(value == int(value) for value in values)
    step = next(
        step
        for step in unit.round_steps()
        if (step >= 1 or not is_whole)
        and math.ceil(high / step) - math.floor(low / step) <= _MOST_VALUE_STEPS
    )
    return [step * n for n in range(math.floor(low / step), math.ceil(high / step) + 1)]


def time_ticks(since: float, until: float, most: int) -> list[tuple[float, str]]:
    """Returns at most that many round times of the period, each with its label."""
    shortest = (until - since) / (most - 0.01)
    if step := next((step for step in _ROUND_STEPS if step >= shortest), None):
        first = since + ((_FIRST_MONDAY if step >= _WEEK else 0) - since) % step
        times = range(round(first), math.floor(until) + 1, step)
        clock = "%T" if step < 60 else "%R"
        return [(at, f"{utc(at):{clock}}" if at % _DAY else day_of(at)) for at in times]
    start, end = utc(since), utc(until)
    months = next((n for n in _ROUND_MONTHS if n * _MONTH >= shortest), 12 * (end.year // most))
    numbers = range(12 * start.year, 12 * end.year + end.month)
    firsts = [datetime(n // 12, n % 12 + 1, 1, tzinfo=UTC) for n in numbers if n % months == 0]
    return [(d.timestamp(), f"{d:%b}" if d.month > 1 else f"{d:%Y}") for d in firsts if d >= start]


def utc(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def day_of(seconds: float) -> str:
    return f"{utc(seconds).day} {utc(seconds):%b}"
