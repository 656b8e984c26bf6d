"""Pure functions that decide where jobs count, and which figures are shown."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import TypeVar

from msgspec.structs import replace

from glideway.common.messages.statistics import (
    DestinationState,
    ImportedQueue,
    ImportedRow,
    Spread,
    StatsRow,
    Summary,
)
from glideway.server.settings import Destination
from glideway.server.statistics.index import ALL
from glideway.server.storage.store import SiteRecord

Figures = TypeVar("Figures", StatsRow, Summary)
ENOUGH_JOBS = 100  # with so many successful jobs reported, imported figures are not used
MAX_JOB_SECONDS = 366 * 86400
INCREDIBLE = "jobs that waited or ran for over a year are refused; check the scheduler's times"


def is_credible(*durations: float) -> bool:
    """Whether a real job could have these times. 56 years is what a start time of 0 gives."""
    return max(durations) <= MAX_JOB_SECONDS


def place_of(name: str, destinations: Mapping[str, Destination]) -> tuple[str, str | None]:
    """Returns the site and partition that a destination stands for."""
    mapped = destinations.get(name)
    return (mapped.site or name, mapped.partition) if mapped else (name, None)


def destinations_of(site: str, destinations: Mapping[str, Destination]) -> dict[str, str | None]:
    """Returns the destinations under which a site's jobs count, each with its partition."""
    places = {name: place_of(name, destinations) for name in (site, *destinations)}
    return {name: partition for name, (owner, partition) in places.items() if owner == site}


def choose(reported: Figures | None, imported: Figures | None) -> Figures | None:
    """Returns the reported figures if they cover enough jobs, and otherwise the imported ones.

    They are never combined, because quantiles cannot be added and both may cover the same jobs.
    """
    if reported is None or imported is None:
        return reported or imported
    succeeded = reported.count - getattr(reported, "failed", 0)
    if succeeded >= min(imported.count, ENOUGH_JOBS):
        return reported
    return replace(imported, dataset_bytes=reported.dataset_bytes)


def summarize(row: StatsRow) -> Summary | None:
    """Returns the figures that ranking needs, or None if no job succeeded."""
    wait, run = row.queue_time, row.run_time
    if run is None:
        return None
    count = row.count - row.failed
    return Summary(count, wait.median, wait.p95, run.median, run.p95, row.dataset_bytes)


def with_totals(imported: Iterable[ImportedRow]) -> list[StatsRow]:
    """Returns the imported rows, with an estimated total for each destination."""
    groups: defaultdict[tuple[str, str], list[ImportedRow]] = defaultdict(list)
    for row in imported:
        groups[row.destination, ALL].append(row)
        if row.tool != ALL:
            groups[row.destination, row.tool] = [row]
    return [_blend_rows(*key, rows) for key, rows in groups.items()]


def _blend_rows(destination: str, tool: str, rows: Sequence[ImportedRow]) -> StatsRow:
    waits = _blend([(row.queue_time, row.count) for row in rows])
    runs = _blend([(row.run_time, row.count) for row in rows])
    return StatsRow(
        destination, tool, sum(row.count for row in rows), waits, runs, source="gxadmin"
    )


def _blend(parts: Sequence[tuple[Spread, int]]) -> Spread:
    """Combines spreads, each given with its number of jobs.

    The mean and the extremes are exact. A quantile is estimated as the median of the parts'
    quantiles, weighted by their jobs.
    """
    if len(parts) == 1:
        return parts[0][0]

    def middle(figure: str) -> float:
        ordered = sorted((float(getattr(spread, figure)), count) for spread, count in parts)
        ends = list(accumulate(count for _, count in ordered))
        return ordered[bisect_left(ends, ends[-1] / 2)][0]

    mean = sum(spread.avg * count for spread, count in parts) / sum(count for _, count in parts)
    least, most = min(each.min for each, _ in parts), max(each.max for each, _ in parts)
    return Spread(round(mean, 6), least, middle("median"), middle("p95"), middle("p99"), most)


def state_of(
    name: str,
    record: SiteRecord | None,
    partition: str | None,
    imported: ImportedQueue | None,
    now: float,
) -> DestinationState:
    """Returns a destination's capacity, and its queue from the report or import that is newer."""
    state = DestinationState(name)
    if record:
        report = record.latest
        if section := report.total if partition is None else report.partitions.get(partition):
            age = round(max(0, now - report.time), 1)
            if section.capacity:
                state.capacity, state.capacity_age = section.capacity, age
            if section.jobs:
                state.source, state.age = "reported", age
                state.queued, state.running = section.jobs.idle, section.jobs.running
    if imported:
        age = round(max(0, now - imported.time), 1)
        if state.age is None or age < state.age:
            state.queued, state.running = imported.queued, imported.running
            state.source, state.age = "gxadmin", age
    return state
