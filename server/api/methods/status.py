"""The RPC methods that read the state of the sites and the server. They change nothing."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from msgspec import Raw

from glideway.common.errors import RpcError
from glideway.common.messages.calls import ErrorCode, HistoryQuery, NoParameters, StatusQuery
from glideway.common.messages.status import DemandStatus, SinkStatus, SiteStatus, Status
from glideway.server.allocation import downtimes
from glideway.server.allocation.coordinator import Coordinator
from glideway.server.api.connections import Connections
from glideway.server.api.methods.pyglidein import drop_placeholders
from glideway.server.auth.caller import Caller
from glideway.server.sites.registry import Sites
from glideway.server.sites.state import status_of
from glideway.server.sources.pool.demand import Pool
from glideway.server.storage.store import StoreThread


@dataclass
class StatusMethods:
    """The handlers of `status`, `demand` and `history`. The pages and `/metrics` use them too."""

    store: StoreThread
    sites: Sites
    connections: Connections
    sinks: Callable[[], list[SinkStatus]]
    coordinator: Coordinator
    pool: Pool | None

    async def status(self, caller: Caller, query: StatusQuery) -> Status:
        now, connected = time.time(), self.connections.sites()
        names = self.sites.known()
        listed = [
            self._site(name, name in connected, now)
            for name in sorted(names if query.site is None else names & {query.site})
            if caller.may_read(name)
        ]
        sinks = [] if caller.role == "site" else self.sinks()
        demand = await self.demand(caller, NoParameters())
        return Status(now, listed, sinks, demand if self.pool or self.coordinator.demand else None)

    async def demand(self, caller: Caller, _: NoParameters) -> DemandStatus:
        problems = [self.pool.problem] if self.pool and self.pool.problem else []
        if not (demand := self.coordinator.demand):
            return DemandStatus(None, True, [], problems)
        too_old = self.coordinator.current_demand() is None
        notes = [] if caller.role == "site" else problems + demand.notes
        return DemandStatus(round(time.time() - demand.time, 1), too_old, demand.needs, notes)

    async def history(self, caller: Caller, query: HistoryQuery) -> list[Raw]:
        if not caller.may_read(query.site):
            raise RpcError(ErrorCode.FORBIDDEN, "a site's token reads only that site")
        return await self.store.run(lambda s: s.history(query.site, query.since, query.limit))

    def _site(self, name: str, connected: bool, now: float) -> SiteStatus:
        if record := self.sites.get(name):
            site = status_of(record, now, connected)
            drop_placeholders(site)
        else:
            site = SiteStatus(site=name, state="offline", cause="has never reported")
        if plans := self.coordinator.downtimes.get(name):
            site.downtimes = downtimes.upcoming(plans, now)
        return site
