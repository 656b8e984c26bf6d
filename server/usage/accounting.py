"""The server's accounting: stores records, answers queries, and prunes, each off the event loop."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from glideway.common.errors import StateError
from glideway.common.messages.usage import (
    GlideinRecord,
    RecordsPage,
    RecordsQuery,
    UsageQuery,
    UsageTable,
)
from glideway.common.retry import ErrorLatch
from glideway.common.storage.usage import UsageTables
from glideway.common.usage import booking, queries
from glideway.server.settings import ServerSettings
from glideway.server.storage.store import Store, StoreThread
from glideway.server.usage.paging import page_of
from glideway.server.usage.totals import Totals

log = logging.getLogger(__name__)
T = TypeVar("T")
_TIDY_SECONDS = 10


class Accounting:
    """The owner of the usage tables.

    Writing and reading each have a thread and a connection, so that neither a long query nor a
    backlog of records holds up the reports.
    """

    def __init__(self, settings: ServerSettings, store: Store) -> None:
        self._retention = settings.retention
        self.totals = _within(store, Totals)
        self._writer = StoreThread(Store(settings.state_dir))
        self._reader = StoreThread(Store(settings.state_dir))

    async def add(
        self, site: str, records: Sequence[GlideinRecord], clock_offset: float
    ) -> list[str]:
        """Returns once the records are on disk, with notes on those that were not taken whole."""

        def add(tables: UsageTables) -> booking.Booking:
            return booking.add_records(tables, site, records, time.time(), clock_offset)

        return (await self._writer.run(lambda store: self._book(store, add))).notes

    async def usage(self, query: UsageQuery) -> UsageTable:
        def read(tables: UsageTables) -> UsageTable:
            return page_of(queries.usage_table(tables, query, time.time()), query)

        return await self._reader.run(lambda store: _within(store, read))

    async def records(self, query: RecordsQuery) -> RecordsPage:
        def read(tables: UsageTables) -> RecordsPage:
            return queries.records_page(tables, query, time.time())

        return await self._reader.run(lambda store: _within(store, read))

    async def run(self) -> None:
        """Closes overdue glideins, and prunes the records that are past `retention`."""
        error = ErrorLatch(log, "old records are pruned again")
        while True:
            try:
                more = await self._writer.run(self._tidy)
                error.update(None)
            except StateError as cause:
                more = False
                error.update(str(cause))
            await asyncio.sleep(0.05 if more else min(_TIDY_SECONDS, self._retention))

    def close(self) -> None:
        self._reader.close()
        self._writer.close()

    def _tidy(self, store: Store) -> bool:
        now = time.time()
        closed = self._book(store, lambda tables: booking.close_overdue(tables, now))
        pruned = _within(store, lambda tables: booking.prune(tables, now, self._retention))
        return bool(closed.rows or pruned)

    def _book(
        self, store: Store, work: Callable[[UsageTables], booking.Booking]
    ) -> booking.Booking:
        done = _within(store, work)
        self.totals.update(done)
        return done


def _within(store: Store, work: Callable[[UsageTables], T]) -> T:
    with store.transaction() as database:
        return work(UsageTables(database))
