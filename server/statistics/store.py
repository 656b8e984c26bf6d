"""Keeps the statistics in the database and their copy in memory in step."""

import asyncio
import logging
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from glideway.common.errors import StateError
from glideway.common.messages.statistics import (
    MAX_IMPORTED_DESTINATIONS,
    ImportedQueue,
    ImportedRow,
    QueueImport,
    Summary,
)
from glideway.common.retry import ErrorLatch
from glideway.server.settings import ServerSettings
from glideway.server.statistics.index import Statistics
from glideway.server.statistics.limits import Limits
from glideway.server.statistics.rules import choose, destinations_of, with_totals
from glideway.server.statistics.tables import Tables
from glideway.server.statistics.transaction import Transaction
from glideway.server.storage.store import Store, StoreThread

log = logging.getLogger(__name__)
_ByTool = defaultdict[str, dict[str, Summary | None]]
_HOUR = 3600


class StatisticsStore:
    """Makes every change to the statistics. `statistics` is the copy that ranking reads.

    A method that takes a Store must be called in that store's thread.
    """

    def __init__(self, settings: ServerSettings, store: Store) -> None:
        self._settings = settings
        self._limits = Limits()
        self.statistics = Statistics()
        self._load(store)

    async def run(self, thread: StoreThread, clock: Callable[[], float]) -> None:
        """Drops old statistics at the start, and then every hour."""
        errors = ErrorLatch(log, "old statistics can be dropped again")
        while True:
            try:
                await self.slide(thread, clock())
                errors.update(None)
            except StateError as error:
                errors.update(str(error))
            await asyncio.sleep(_HOUR - time.time() % _HOUR)

    async def slide(self, thread: StoreThread, now: float) -> None:
        """Drops what is older than `statistics_window`, in steps so that reports need not wait."""

        def drop_some(store: Store, day: int, destination: str | None) -> bool:
            with self.editing(store, now) as transaction:
                return transaction.drop_some_before(day, destination)

        def later_first_days(store: Store) -> dict[str, int]:
            with self.editing(store, now) as transaction:
                return transaction.later_first_days()

        async def drop(day: int, destination: str | None = None) -> None:
            while await thread.run(partial(drop_some, day=day, destination=destination)):
                await asyncio.sleep(0.01)

        await drop(await thread.run(partial(self._begin_slide, now=now)))
        for destination, day in (await thread.run(later_first_days)).items():
            await drop(day, destination)

    async def forget(self, thread: StoreThread, site: str) -> None:
        """Drops the jobs reported at a site's destinations. What an admin imported stays."""

        def drop_some(store: Store, name: str) -> bool:
            with self.editing(store, time.time()) as transaction:
                return transaction.drop_some_of(name)

        for name in destinations_of(site, self._settings.destinations):
            while await thread.run(partial(drop_some, name=name)):
                await asyncio.sleep(0.01)

    @contextmanager
    def editing(self, store: Store, now: float) -> Iterator[Transaction]:
        """Opens a transaction. Ranking sees its changes once they are on disk."""
        changes: _ByTool = defaultdict(dict)
        with store.transaction() as database:
            transaction = Transaction(Tables(database), self._settings, self._limits, now)
            yield transaction
            for destination, tool in transaction.changed:
                changes[tool][sys.intern(destination)] = transaction.tables.summary(
                    (destination, tool)
                )
        self._limits = transaction.limits
        for tool, summaries in changes.items():
            self.statistics.update(tool, summaries)

    def import_times(self, store: Store, rows: Iterable[ImportedRow], now: float) -> None:
        """Replaces the queue and run times that were imported from gxadmin."""
        with store.transaction() as database:
            Tables(database).replace_imported(with_totals(rows), now)
        self._load(store)

    def import_queue(self, store: Store, call: QueueImport, now: float) -> None:
        """Replaces the queues that were imported from gxadmin.

        gxadmin leaves out a destination without jobs, so a known one that is missing gets zeros.
        """
        at = max(0, now - call.age)
        queues = {row.destination: ImportedQueue(row.queued, row.running, at) for row in call.rows}
        for name in self.statistics.queues:
            if len(queues) < MAX_IMPORTED_DESTINATIONS:
                queues.setdefault(name, ImportedQueue(0, 0, at))
        with store.transaction() as database:
            Tables(database).save_queues(queues, now)
        self.statistics.queues = queues

    def _begin_slide(self, store: Store, now: float) -> int:
        with self.editing(store, now) as transaction:
            expired = transaction.tables.drop_imports_before(now - self._settings.statistics_window)
            day = transaction.first_day_to_keep()
        if expired:
            self._load(store)
        return day

    def _load(self, store: Store) -> None:
        limits = Limits()
        tools: _ByTool = defaultdict(dict)
        with store.transaction() as database:
            tables = Tables(database)
            for destination, tool, summary in tables.summaries("reported"):
                tools[tool][sys.intern(destination)] = summary
                limits.count((destination, tool), 1)
            for destination, tool, summary in tables.summaries("gxadmin"):
                tools[tool][sys.intern(destination)] = choose(tools[tool].get(destination), summary)
            self.statistics.queues = tables.queues()
        self._limits = limits
        self.statistics.replace(tools)
