"""The server's accounting: stores records, answers queries, and prunes, each off the event loop."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence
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
from glideway.common.usage import queries
from glideway.common.usage.amounts import day_of
from glideway.common.usage.booking import Booking, prune
from glideway.server.settings import ServerSettings
from glideway.server.sites.state import state_of
from glideway.server.storage.store import SiteRecord, Store
from glideway.server.usage import gaps
from glideway.server.usage.paging import page_of
from glideway.server.usage.totals import Totals
from glideway.server.usage.turns import Turns

log = logging.getLogger(__name__)
T = TypeVar("T")
_TIDY_SECONDS = 10


class Accounting:
    """The owner of the usage tables.

    Writing and reading each have a thread and a connection, so that neither a long query nor a
    backlog of records holds up the reports.
    """

    def __init__(
        self, settings: ServerSettings, store: Store, sites: Mapping[str, SiteRecord]
    ) -> None:
        self._retention, self._sites = settings.retention, sites
        self.totals = _read(store, Totals)
        self._writer = Turns(Store.open(settings))
        self._reader = Turns(Store.open(settings))

    async def add(
        self, site: str, records: Sequence[GlideinRecord], clock_offset: float = 0
    ) -> list[str]:
        """Returns once the records are on disk, with notes on those that were not taken whole."""

        def add(store: Store) -> list[str]:
            now = time.time()
            return self._book(store, lambda new: new.add(site, records, clock_offset), now).notes

        return await self._writer.run(site, add)

    async def purge(self, site: str, since: float) -> None:
        """Deletes a site's usage from the day of `since` on."""

        def purge(store: Store) -> None:
            with store.lasting_transaction() as database:
                UsageTables(database).purge(site, day_of(since))
            _read(store, lambda tables: self.totals.reload(tables, site))

        await self._writer.run(site, purge)

    async def usage(self, caller: str, query: UsageQuery) -> UsageTable:
        """Returns the part of a table that the query asks for, and that fits one message."""
        return await asyncio.to_thread(page_of, await self.whole_usage(caller, query), query)

    async def whole_usage(self, caller: str, query: UsageQuery) -> UsageTable:
        silent = self._silent(time.time())

        def read(tables: UsageTables) -> UsageTable:
            return queries.usage_table(tables, query, time.time(), silent)

        table = await self._reader.run(caller, lambda store: _read(store, read))
        table.notes += self._notes(query, table.until)
        return table

    async def records(self, caller: str, query: RecordsQuery) -> RecordsPage:
        def read(tables: UsageTables) -> RecordsPage:
            return queries.records_page(tables, query, time.time())

        page = await self._reader.run(caller, lambda store: _read(store, read))
        page.notes += self._notes(query, page.until)
        return page

    async def run(self, clock: Callable[[], float]) -> None:
        """Closes overdue glideins, and prunes the records that are past `retention`."""
        error = ErrorLatch(log, "old records are pruned again")
        while True:
            try:
                more = await self._writer.thread.run(lambda store: self._tidy(store, clock()))
                error.update(None)
            except StateError as cause:
                more = False
                error.update(str(cause))
            await asyncio.sleep(0.05 if more else min(_TIDY_SECONDS, self._retention))

    def close(self) -> None:
        self._reader.thread.close()
        self._writer.thread.close()

    def _silent(self, now: float) -> set[str]:
        """Returns the sites that would not have told us if a glidein had ended."""
        states = ((name, state_of(site.latest, now)[0]) for name, site in self._sites.items())
        return {name for name, state in states if state != "online"}

    def _notes(self, query: UsageQuery | RecordsQuery, until: float) -> list[str]:
        """Returns what the answer lacks, or only estimates."""
        site, silent = query.site, self._silent(time.time())
        if site is not None and site not in self._sites and site not in self.totals.sites():
            return [f"no site named {site!r} has reported, or has run a glidein"]
        reports = {name: each.latest for name, each in self._sites.items() if site in (None, name)}
        unended = [name for name in silent & reports.keys() if self.totals.runs_before(name, until)]
        return gaps.notes(reports, unended, query.since)

    def _tidy(self, store: Store, now: float) -> bool:
        """Does a batch of the work, and says whether there may be more."""
        closed = self._book(store, Booking.close_overdue, now)
        with store.lasting_transaction() as database:
            return bool(prune(UsageTables(database), now, self._retention) or closed.rows)

    def _book(self, store: Store, enter: Callable[[Booking], None], now: float) -> Booking:
        with store.transaction() as database:
            enter(booking := Booking(UsageTables(database), now))
        if booking.rows:
            with store.lasting_transaction():
                booking.save()
            self.totals.update(booking)
        return booking


def _read(store: Store, work: Callable[[UsageTables], T]) -> T:
    with store.transaction() as database:
        return work(UsageTables(database))
