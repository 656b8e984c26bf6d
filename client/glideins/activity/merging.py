"""Merges a glidein's work into few rows, without losing a core-second or a job."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from glideway.common.messages.usage import Fate


class Row(NamedTuple):
    """Jobs of one user and group that ended alike, and ran between `start` and `end`."""

    fate: Fate
    user: str
    group: str
    start: float
    end: float
    core_seconds: float
    jobs: int


def merge(rows: list[Row], limit: int, *, same_end: bool = False) -> list[Row]:
    """At most `limit` rows, which must be 3 or more, with the same sums for each fate.

    Rows are merged if they start and end in the same periods, and the period doubles until they are
    few enough. Only if there are too many users do the smallest lose their names. With `same_end`,
    a merged row keeps the sum of the cores, so its end can be moved later on.
    """
    rows = _name_only_largest(rows, limit)
    period = max((row.end for row in rows), default=0) // 256 + 1
    while len(rows) > limit:
        alike = defaultdict(list)
        for row in rows:
            alike[row[:3], row.start // period, row.end // period].append(row)
        rows, period = [_joined(each, same_end) for each in alike.values()], period * 2
    return sorted(rows, key=lambda row: (row.start, row.end, row))


def _name_only_largest(rows: list[Row], limit: int) -> list[Row]:
    sizes: dict[object, float] = defaultdict(float)
    for row in rows:
        sizes[row[:3]] += row.core_seconds
    if len(sizes) <= limit:
        return rows
    fates = {row.fate for row in rows}
    named = set(sorted(sizes, key=lambda key: -sizes[key])[: limit - len(fates)])
    return [row if row[:3] in named else row._replace(user="", group="") for row in rows]


def _joined(rows: list[Row], same_end: bool) -> Row:
    start, end = min(row.start for row in rows), max(row.end for row in rows)
    core_seconds = sum(row.core_seconds for row in rows)
    if same_end and (cores := sum(_cores(rows))):
        start = max(start, end - core_seconds / cores)
    jobs = sum(row.jobs for row in rows)
    return rows[0]._replace(start=start, end=end, core_seconds=core_seconds, jobs=jobs)


def _cores(rows: list[Row]) -> Iterable[float]:
    return (row.core_seconds / (row.end - row.start) for row in rows if row.end > row.start)
