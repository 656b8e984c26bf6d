"""The RPC methods that feed and read the statistics."""

import time
from collections.abc import Mapping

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
    TimesImport,
)
from glideway.server.auth.caller import Caller
from glideway.server.settings import ServerSettings
from glideway.server.sites.registry import Sites
from glideway.server.statistics.paging import read_page
from glideway.server.statistics.rules import place_of, state_of
from glideway.server.statistics.store import StatisticsStore
from glideway.server.statistics.tables import Tables
from glideway.server.storage.store import SiteRecord, Store, StoreThread


class StatisticsMethods:
    """The handlers of `stats`, `add_jobs`, `import_times` and `import_queue`."""

    def __init__(
        self,
        settings: ServerSettings,
        statistics: StatisticsStore,
        store: StoreThread,
        sites: Sites,
    ) -> None:
        self._settings, self._statistics = settings, statistics
        self._store, self._sites = store, sites
        self._upload: TimesImport | None = None  # the import whose parts are still arriving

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
                problem = f"{name!r} is not a destination of the site `{caller.name}`"
                raise RpcError(ErrorCode.FORBIDDEN, f"{problem}; see the server's `destinations`")

        def add(store: Store) -> JobsReceipt:
            with self._statistics.editing(store, time.time()) as edit:
                return edit.add_jobs(call.jobs, caller.name if caller.role == "site" else "")

        return await self._store.run(add)

    async def import_times(self, caller: Caller, part: TimesImport) -> bool:
        """Takes one part of an import. Once all are here, stores them and returns True."""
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
        """Returns the import so far with this part added. Refuses a part that is out of order."""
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
        now, settings, statistics = time.time(), self._settings, self._statistics.statistics

        def describe(name: str) -> DestinationState:
            site, partition = place_of(name, settings.destinations)
            imported = statistics.imported_queue(name)
            return state_of(name, records.get(site), partition, imported, now)

        with store.transaction() as database:
            tables = Tables(database)
            sites = (site for site in records if not site.startswith(PYGLIDEIN_SITE))
            known = {*tables.destinations(), *sites, *settings.destinations, *statistics.queues}
            readable = [name for name in known if self._may_read(caller, name)]
            return read_page(tables, query, readable, describe, now, settings.statistics_window)
