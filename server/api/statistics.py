"""The RPC methods that feed and read the statistics."""

import time
from collections.abc import Iterator, Mapping
from itertools import islice

from glideway.common.errors import RpcError
from glideway.common.messages.calls import ErrorCode
from glideway.common.messages.names import PYGLIDEIN_SITE
from glideway.common.messages.statistics import (
    MAX_IMPORTED_DESTINATIONS,
    DestinationState,
    JobsCall,
    JobsReceipt,
    QueueImport,
    Stats,
    StatsQuery,
    StatsRow,
    TimesImport,
)
from glideway.server.auth.caller import Caller
from glideway.server.settings import ServerSettings
from glideway.server.sites.registry import Sites
from glideway.server.statistics.index import ALL
from glideway.server.statistics.rules import place_of, state_of
from glideway.server.statistics.store import StatisticsStore
from glideway.server.statistics.tables import Tables
from glideway.server.storage.store import SiteRecord, Store, StoreThread


class StatisticsMethods:
    def __init__(
        self,
        settings: ServerSettings,
        statistics: StatisticsStore,
        store: StoreThread,
        sites: Sites,
    ) -> None:
        self._settings, self._statistics = settings, statistics
        self._store, self._sites = store, sites
        self._upload: TimesImport | None = None  # the rows so far

    async def stats(self, caller: Caller, query: StatsQuery) -> Stats:
        if caller.pyglidein_only or not self._may_read(caller, query.destination):
            raise RpcError(ErrorCode.FORBIDDEN, "a site's token reads only its own destinations")
        records = self._sites.copy()
        return await self._store.run(lambda store: self._page(store, caller, query, records))

    async def add_jobs(self, caller: Caller, call: JobsCall) -> JobsReceipt:
        if caller.role != "site" or caller.pyglidein_only:
            caller.require_admin()
        for name in {job.destination for job in call.jobs}:
            if not self._may_read(caller, name):
                problem = f"{name!r} is no destination of the site `{caller.name}`"
                raise RpcError(ErrorCode.FORBIDDEN, f"{problem}; see the server's `destinations`")

        def add(store: Store) -> JobsReceipt:
            with self._statistics.editing(store, time.time()) as edit:
                return edit.add_jobs(call.jobs)

        return await self._store.run(add)

    async def import_times(self, caller: Caller, part: TimesImport) -> bool:
        """Says whether the import is complete."""
        caller.require_admin()
        upload = self._upload = self._continued(part)
        if len(upload.rows) < upload.total:
            return False
        self._upload = None
        await self._store.run(lambda store: self._import(store, upload))
        return True

    async def import_queue(self, caller: Caller, call: QueueImport) -> None:
        caller.require_admin()
        await self._store.run(lambda store: self._statistics.import_queue(store, call, time.time()))

    def _continued(self, part: TimesImport) -> TimesImport:
        if part.offset + len(part.rows) > part.total:
            raise RpcError(ErrorCode.INVALID_PARAMS, "there are more rows than `total`")
        if part.offset == 0:
            return part
        upload = self._upload
        if not upload or (upload.id, len(upload.rows)) != (part.id, part.offset):
            problem = "the rows before these are missing, as after a restart or another import"
            raise RpcError(ErrorCode.INVALID_PARAMS, f"{problem}; import the file again")
        upload.rows += part.rows
        return upload

    def _import(self, store: Store, upload: TimesImport) -> None:
        rows = {(row.destination, row.tool): row for row in upload.rows}
        if len({destination for destination, _ in rows}) > MAX_IMPORTED_DESTINATIONS:
            problem = f"an import holds at most {MAX_IMPORTED_DESTINATIONS:,} destinations"
            raise RpcError(ErrorCode.INVALID_PARAMS, problem)
        self._statistics.import_times(store, rows.values(), time.time())

    def _may_read(self, caller: Caller, destination: str | None) -> bool:
        if destination is None:
            return True
        return caller.may_read(place_of(destination, self._settings.destinations)[0])

    def _page(
        self, store: Store, caller: Caller, query: StatsQuery, records: Mapping[str, SiteRecord]
    ) -> Stats:
        page = Stats(time.time(), self._settings.statistics_window, [], [])
        with store.transaction() as database:
            tables = Tables(database)
            sites = (site for site in records if not site.startswith(PYGLIDEIN_SITE))
            queues = self._statistics.statistics.queues
            known = {*tables.destinations(), *sites, *self._settings.destinations, *queues}
            names = {
                name
                for name in known
                if query.destination in (None, name) and self._may_read(caller, name)
            }
            entries = self._entries(tables, sorted(names), query, records, page.time)
            for entry in islice(entries, query.limit):
                if isinstance(entry, StatsRow):
                    page.tools.append(entry)
                else:
                    page.destinations.append(entry)
                page.next = entry.destination, entry.tool if isinstance(entry, StatsRow) else ALL
            if next(entries, None) is None:
                page.next = None
            if query.after is None:
                page.notes = [text for at, text in tables.notes() if at == ALL or at in names]
        return page

    def _entries(
        self,
        tables: Tables,
        names: list[str],
        query: StatsQuery,
        records: Mapping[str, SiteRecord],
        now: float,
    ) -> Iterator[DestinationState | StatsRow]:
        """Each destination, and then its tools. With a tool, only the destinations that ran it."""
        last_name, last_tool = query.after or (ALL, ALL)
        for name in names:
            if name == last_name:
                yield from tables.tools(name, last_tool, query.tool)
            elif name > last_name and (not query.tool or any(tables.tools(name, ALL, query.tool))):
                site, partition = place_of(name, self._settings.destinations)
                imported = self._statistics.statistics.imported_queue(name)
                state = state_of(name, records.get(site), partition, imported, now)
                state.all_tools = tables.all_tools(name)
                yield state
                yield from tables.tools(name, ALL, query.tool)
