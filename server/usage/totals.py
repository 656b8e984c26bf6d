"""What each site's kinds have used since the beginning, kept in memory for the metrics."""

import threading
from collections.abc import Iterable
from typing import NamedTuple

from glideway.common.messages.usage import UsageRow
from glideway.common.storage.usage import RecordRow, UsageTables
from glideway.common.usage import records
from glideway.common.usage.amounts import (
    CHARGED,
    ESTIMATED,
    GLIDEINS,
    GPU,
    OTHER,
    TICKS,
    UNKNOWN,
    Amounts,
    add_to,
    as_row,
    nothing,
)
from glideway.common.usage.booking import Booking

MAX_TOTAL_KINDS = 256  # of one site; each becomes series in the metrics
_ALL_DAYS = 0, 10**7


class _Running(NamedTuple):
    kind: str
    started: float
    deadline: float
    cpus: int
    gpus: int
    estimate: bool


class Totals:
    """The sums by site and kind, and the running glideins. It is safe from any thread.

    A total can fall a little: a running glidein counts up to now, until its end is reported.
    """

    def __init__(self, tables: UsageTables) -> None:
        self._lock = threading.Lock()
        self._ended: dict[str, dict[str, Amounts]] = {}
        self._running: dict[str, dict[int, _Running]] = {}
        self.reload(tables, None)

    def reload(self, tables: UsageTables, only: str | None) -> None:
        """Reads one site, or at the start all. A site left empty stays, so that sinks get zeros."""
        sums = list(tables.sums(["site", "kind"], *_ALL_DAYS, only))
        running = list(tables.running(only))
        with self._lock:
            if only:
                self._ended[only], self._running[only] = {}, {}
            for site, kind, _, _, *amounts in sums:
                self._add(site, kind, map(int, amounts))
            for row in running:
                self._follow(row)

    def update(self, booking: Booking) -> None:
        """Takes up a booking that has been committed."""
        with self._lock:
            for (site, kind), amounts in booking.added.items():
                self._add(site, kind, amounts)
            for row in booking.rows.values():
                self._follow(row)

    def sites(self) -> list[str]:
        with self._lock:
            return sorted(self._ended)

    def runs_before(self, site: str, time: float) -> bool:
        """Says whether a glidein of the site started before this time, and counts as running."""
        with self._lock:
            return any(each.started < time for each in self._running.get(site, {}).values())

    def of_site(self, site: str, now: float) -> list[UsageRow]:
        """Returns a row for each of the site's kinds, in the order of their names."""
        with self._lock:
            kinds = {kind: list(amounts) for kind, amounts in self._ended.get(site, {}).items()}
            running = list(self._running.get(site, {}).values())
        for kind, started, deadline, cpus, gpus, estimate in running:
            if now > started:
                amounts, ticks = kinds[kind], (min(now, deadline) - started) * TICKS
                charged = round(cpus * ticks)
                amounts[GLIDEINS] += 1
                amounts[CHARGED] += charged
                amounts[UNKNOWN] += charged
                amounts[ESTIMATED] += charged * (estimate or now > deadline)
                amounts[GPU] += round(gpus * ticks)
        return [as_row(amounts, site=site, kind=kind) for kind, amounts in sorted(kinds.items())]

    def _add(self, site: str, kind: str, amounts: Iterable[int]) -> str:
        """Adds to a kind, and returns the name under which it is counted."""
        kinds = self._ended.setdefault(site, {})
        name = kind if kind in kinds or len(kinds) < MAX_TOTAL_KINDS else OTHER
        add_to(kinds, name, amounts)
        return name

    def _follow(self, row: RecordRow) -> None:
        running = self._running.setdefault(row.site, {})
        running.pop(row.digest, None)
        if row.running:
            record = records.from_row(row).sent
            kind = self._add(row.site, record.kind, nothing())
            running[row.digest] = _Running(
                kind, row.started, row.ended, record.cpus, record.gpus, record.estimate
            )
