"""The RPC methods that read the state of the sites and the server. They change nothing."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec import Raw
from msgspec.structs import astuple

from glideway.common.errors import RpcError
from glideway.common.messages.calls import ErrorCode, HistoryQuery, StatusQuery
from glideway.common.messages.glideins import Need, Shape
from glideway.common.messages.problems import Problem
from glideway.common.messages.status import DemandStatus, SinkStatus, SiteStatus, Status
from glideway.common.messages.why import DemandByClass, DemandQuery
from glideway.server.allocation import downtimes
from glideway.server.allocation.coordinator import Coordinator
from glideway.server.api.connections import Connections
from glideway.server.api.methods.pyglidein import drop_placeholders
from glideway.server.auth.caller import Caller
from glideway.server.auth.rate_limit import RateLimit
from glideway.server.problems import rules
from glideway.server.problems.finder import SiteProblems
from glideway.server.sinks.demand import DemandMetrics, demand_metrics
from glideway.server.sites.registry import Sites
from glideway.server.sites.state import NEVER_REPORTED, status_of
from glideway.server.sources.pool.demand import Pool
from glideway.server.storage.store import StoreThread
from glideway.server.why.classes import served_classes
from glideway.server.why.sites import surveyor

_SERVER = Caller("reader", "the server", RateLimit(1))  # calls handlers directly, so never limited
_NO_SITE = StatusQuery("")  # matches none: listing thousands would hold up the event loop


@dataclass
class StatusMethods:
    """The handlers of `status`, `demand` and `history`. The pages and `/metrics` use them too."""

    store: StoreThread
    sites: Sites
    connections: Connections
    sinks: Callable[[], list[SinkStatus]]
    coordinator: Coordinator
    pool: Pool | None
    problems: SiteProblems
    storage_problems: Callable[[], list[Problem]]
    _listing: asyncio.Lock = field(default_factory=asyncio.Lock)  # one list of classes at a time

    async def status(self, caller: Caller, query: StatusQuery) -> Status:
        now, connected = time.time(), self.connections.sites()
        names = set() if query is _NO_SITE else self.sites.known()
        listed = [
            self._site(name, name in connected, now)
            for name in sorted(names if query.site is None else names & {query.site})
            if caller.may_read(name)
        ]
        sinks = [] if caller.role == "site" else self.sinks()
        demand = await self.demand(caller, DemandQuery())
        problems = rules.of_sinks(sinks) + self.connections.problems()
        problems += [] if caller.role == "site" else self.storage_problems()
        if not self.pool and not self.coordinator.demand:
            return Status(now, listed, sinks, None, problems)
        pool = None if caller.role == "site" else self.pool  # its errors name the pool's hosts
        read_error, unread = (self._read_error(), pool.unread_schedds()) if pool else (None, [])
        problems += rules.of_demand(demand, read_error, unread, has_pool=bool(self.pool))
        return Status(now, listed, sinks, demand, problems)

    async def of_server(self) -> tuple[Status, DemandMetrics | None]:
        """Returns the status without the sites, and the demand's totals if it is current."""
        status, demand = await self.status(_SERVER, _NO_SITE), self.coordinator.demand
        slots = demand.free_slots if demand and self.pool else None
        return status, demand_metrics(status.demand, slots)

    async def demand(self, caller: Caller, query: DemandQuery) -> DemandStatus:
        if not query.by_class or caller.role == "site":  # classes name users and other sites
            return self._demand_by_shape(caller)
        async with self._listing:
            totals, coordinator = self._demand_by_shape(caller), self.coordinator
            if not (demand := coordinator.current_demand()):
                return totals
            survey = surveyor(self.sites, coordinator, self.problems, time.time())
            matched = coordinator.matched
            rows = await asyncio.to_thread(
                lambda: served_classes(demand.needs, survey().open, matched)
            )
        answer = DemandByClass(*astuple(totals))
        answer.classes = rows
        return answer

    def _demand_by_shape(self, caller: Caller) -> DemandStatus:
        problems = [error] if (error := self._read_error()) else []
        if problems and caller.role == "site":  # the error names the pool's hosts
            problems = ["the server cannot read the pool; its operator can see why"]
        if not (demand := self.coordinator.demand):
            return DemandStatus(None, True, [], problems)
        too_old = self.coordinator.current_demand() is None
        notes = [] if caller.role == "site" else problems + demand.notes
        age, unservable = round(time.time() - demand.time, 1), self.coordinator.unservable
        return DemandStatus(age, too_old, _by_shape(demand.needs), notes, unservable)

    async def history(self, caller: Caller, query: HistoryQuery) -> list[Raw]:
        if not caller.may_read(query.site):
            raise RpcError(ErrorCode.FORBIDDEN, "a site's token reads only that site")
        return await self.store.run(lambda s: s.history(query.site, query.since, query.limit))

    def _read_error(self) -> str | None:
        """Why the pool could not be read, or its jobs matched, the last time."""
        matchmaker = self.coordinator.matchmaker
        of_matching = matchmaker.problem if matchmaker else None
        return (self.pool.problem or of_matching) if self.pool else None

    def _site(self, name: str, connected: bool, now: float) -> SiteStatus:
        if record := self.sites.get(name):
            site = status_of(record, now, connected)
            drop_placeholders(site)
        else:
            site = SiteStatus(site=name, state="offline", cause=NEVER_REPORTED)
        if plans := self.coordinator.downtimes.get(name):
            site.downtimes = downtimes.upcoming(plans, now)
        site.problems = self.problems.of(name, now)
        site.cover = cover = self.coordinator.cover_of(name)
        if cover and not cover.believed:
            site.notes.append(
                f"it claims {cover.claimed_cpus:,} CPUs of waiting and starting glideins, which is "
                "more than it was granted, so they count against no other site"
            )
        return site


def _by_shape(needs: list[Need]) -> list[Need]:
    """Adds up the classes of each shape."""
    totals: dict[Shape, Need] = {}
    for need in needs:
        total = totals.setdefault(need.shape, Need(need.shape, 0))
        total.count, total.age = total.count + need.count, max(total.age, need.age)
    return list(totals.values())
