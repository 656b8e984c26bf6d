"""How values are written, and which of them are round."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count

from glideway.common.config.units import format_duration

_DAY = 86400
_ROUND_DURATIONS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1200, 1800)
_ROUND_HOURS = (1, 2, 3, 6, 12)


def number(value: float | None) -> str:
    if value is None:
        return "?"
    return f"{value:,.0f}" if abs(value) >= 10 or value == int(value) else f"{value:.1f}"


def share(value: float | None) -> str:
    return "?" if value is None else f"{value:.0%}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "?"
    text = format_duration(seconds)
    return text.partition(" 00")[0].replace(" ", "\N{NO-BREAK SPACE}")


def size(megabytes: float | None) -> str:
    if megabytes is None:
        return "?"
    if 0 < megabytes < 1:
        return f"{number(round(megabytes * 1024, 1))}\N{NO-BREAK SPACE}kB"
    power = min(3, int(math.log(max(1, megabytes), 1024)))
    return f"{number(round(megabytes / 1024**power, 1))}\N{NO-BREAK SPACE}{'MGTP'[power]}B"


def _short_number(value: float) -> str:
    for factor, letter in (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"):
        if abs(value) >= factor:
            return f"{value / factor:g}{letter}"
    return f"{value:g}"


def _round_numbers() -> Iterator[float]:
    return (digit * 10.0**power for power in count(-1) for digit in (1, 2, 5))


def _round_durations() -> Iterator[float]:
    yield from _ROUND_DURATIONS
    yield from (3600 * hours for hours in _ROUND_HOURS)
    yield from (_DAY * days for days in _round_numbers() if days >= 1)


def _round_sizes() -> Iterator[float]:
    return (2.0**power for power in count(-10))


@dataclass(frozen=True)
class Unit:
    """What a chart's values are."""

    format: Callable[[float], str]  # for the readout and the headline
    format_tick: Callable[[float], str]  # at most about six characters
    round_steps: Callable[[], Iterator[float]]  # the distances of ticks, rising without end
    name: str = ""  # for the header of the CSV


NUMBER = Unit(number, _short_number, _round_numbers)
DURATION = Unit(duration, duration, _round_durations, "seconds")
SIZE = Unit(size, size, _round_sizes, "MB")
