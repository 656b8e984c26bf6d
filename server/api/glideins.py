"""The RPC methods of the glidein loop."""

import time

from jsonrpcserver.methods import Methods

from glideway.common.config.loader import suggest
from glideway.common.errors import RpcError
from glideway.common.messages.calls import DemandCall, DrainCall, ErrorCode, SiteCall
from glideway.common.messages.glideins import Allocation, AllocationCall, Downtime
from glideway.server.allocation import downtimes
from glideway.server.allocation.coordinator import Coordinator
from glideway.server.api.jsonrpc import typed
from glideway.server.auth.authenticator import Authenticator
from glideway.server.auth.caller import Caller
from glideway.server.settings import ServerSettings
from glideway.server.sites.intake import Intake
from glideway.server.storage.store import StoreThread


class GlideinMethods:
    def __init__(
        self,
        settings: ServerSettings,
        coordinator: Coordinator,
        store: StoreThread,
        intake: Intake,
        gate: Authenticator,
    ) -> None:
        self._settings, self._coordinator = settings, coordinator
        self._store, self._intake, self._gate = store, intake, gate
        self.table: Methods = {
            "allocation": typed(self.allocation, AllocationCall),
            "set_demand": typed(self.set_demand, DemandCall),
            "drain": typed(self.drain, DrainCall),
            "undrain": typed(self.undrain, SiteCall),
        }

    async def allocation(self, caller: Caller, call: AllocationCall) -> Allocation:
        caller.require_site(call.site)
        answer = self._coordinator.dry_run if call.dry_run else self._coordinator.ask
        return await answer(call.site, call.supply)

    async def set_demand(self, caller: Caller, call: DemandCall) -> None:
        caller.require_admin()
        if self._settings.collector:
            raise RpcError(ErrorCode.FORBIDDEN, "this server takes its demand from its `collector`")
        self._coordinator.set_needs(call.needs)

    async def drain(self, caller: Caller, call: DrainCall) -> list[Downtime]:
        check_site(caller, call.site, self._gate, self._intake)
        now, plan = time.time(), Downtime(call.start, call.end, call.reason)
        if plan.end is not None and plan.end <= max(now, plan.start):
            raise RpcError(ErrorCode.INVALID_PARAMS, "the end must lie after the start, and ahead")
        plans = downtimes.upcoming(self._coordinator.downtimes.get(call.site, []), now)
        plans = [each for each in plans if (each.start, each.end) != (plan.start, plan.end)]
        if len(plans) >= downtimes.MAX_PER_SITE:
            raise RpcError(ErrorCode.INVALID_PARAMS, f"a site has at most {len(plans)} downtimes")
        return await self._plan(call.site, [*plans, plan])

    async def undrain(self, caller: Caller, call: SiteCall) -> list[Downtime]:
        check_site(caller, call.site, self._gate, self._intake)
        return await self._plan(call.site, [])

    async def _plan(self, site: str, plans: list[Downtime]) -> list[Downtime]:
        await self._store.run(lambda store: downtimes.save(store, site, plans))
        self._coordinator.downtimes[site] = plans
        self._coordinator.wake()
        return plans


def check_site(caller: Caller, site: str, gate: Authenticator, intake: Intake) -> None:
    """For the methods by which an admin manages one site."""
    caller.require_admin()
    if site not in (known := gate.site_names() | intake.records.keys()):
        hint = suggest(site, known) if 0 < len(known) < 100 else "see `glideway status`"
        raise RpcError(ErrorCode.INVALID_PARAMS, f"no site is named {site!r}; {hint}")
