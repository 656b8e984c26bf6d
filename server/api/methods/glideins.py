"""The RPC methods for glideins: allocation, demand and downtimes."""

import time
from dataclasses import dataclass

from glideway.common.errors import RpcError
from glideway.common.messages.calls import DemandCall, DrainCall, ErrorCode, SiteCall
from glideway.common.messages.glideins import Allocation, AllocationCall, Downtime
from glideway.server.allocation import downtimes
from glideway.server.allocation.coordinator import Coordinator
from glideway.server.api.methods.pyglidein import require_drainable
from glideway.server.api.methods.sites import require_known
from glideway.server.auth.authenticator import Authenticator
from glideway.server.auth.caller import Caller
from glideway.server.history.clock import PruningClock
from glideway.server.settings import ServerSettings
from glideway.server.sites.registry import Sites
from glideway.server.storage.store import Store, StoreThread
from glideway.server.storage.tables import allocation as saved


@dataclass
class GlideinMethods:
    """The handlers of `allocation`, `set_demand`, `drain` and `undrain`."""

    settings: ServerSettings
    coordinator: Coordinator
    store: StoreThread
    sites: Sites
    auth: Authenticator
    clock: PruningClock

    async def allocation(self, caller: Caller, call: AllocationCall) -> Allocation:
        caller.require_site(call.site)
        if self.auth.is_revoked(caller):  # as for the rest of a batch
            raise RpcError(ErrorCode.UNAUTHORIZED, "the token was revoked")
        answer = self.coordinator.dry_run if call.dry_run else self.coordinator.ask
        return await answer(call.site, call.supply)

    async def set_demand(self, caller: Caller, call: DemandCall) -> None:
        caller.require_admin()
        if self.settings.collector:
            problem = "this server takes its demand from its `collector`, so it cannot be set"
            raise RpcError(ErrorCode.FORBIDDEN, problem)
        demand = self.coordinator.set_needs(call.needs, call.note)

        def save(store: Store) -> None:
            with store.transaction() as database:
                saved.save_demand(database, demand)

        await self.store.run(save)

    async def drain(self, caller: Caller, call: DrainCall) -> list[Downtime]:
        caller.require_admin()
        require_known(self.sites, self.auth, call.site)
        require_drainable(self.sites, call, time.time())
        if call.retire and call.site in self.sites and not self.sites[call.site].latest.can_retire:
            problem = (
                f"the client of {call.site} cannot retire glideins: it is too old, has a "
                "`demand_file`, or runs none; upgrade it, or drain without --retire"
            )
            raise RpcError(ErrorCode.INVALID_PARAMS, problem)
        now, plan = time.time(), Downtime(call.start, call.end, call.reason, call.retire)
        if plan.end is not None and plan.end <= max(now, plan.start):
            problem = "the end must be after the start, and in the future"
            raise RpcError(ErrorCode.INVALID_PARAMS, problem)
        plans = downtimes.upcoming(self.coordinator.downtimes.get(call.site, []), self.clock.now())
        plans = [each for each in plans if (each.start, each.end) != (plan.start, plan.end)]
        if len(plans) >= downtimes.MAX_PER_SITE:
            problem = f"a site can have at most {len(plans)} downtimes"
            raise RpcError(ErrorCode.INVALID_PARAMS, f"{problem}; `glideway undrain` removes them")
        return await self._plan(call.site, [*plans, plan])

    async def undrain(self, caller: Caller, call: SiteCall) -> list[Downtime]:
        caller.require_admin()
        require_known(self.sites, self.auth, call.site)
        return await self._plan(call.site, [])

    async def _plan(self, site: str, plans: list[Downtime]) -> list[Downtime]:
        await self.store.run(lambda store: downtimes.save(store, site, plans))
        self.coordinator.set_downtimes(site, plans)
        return plans
