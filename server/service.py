"""Joins the server's parts, and passes a site's report on to each that needs it."""

import asyncio
import logging
import time

from jsonrpcserver.methods import Methods

from glideway.common import VERSION
from glideway.common.errors import RpcError, StateError
from glideway.common.messages.calls import (
    PROTOCOL,
    ErrorCode,
    Hello,
    NoParameters,
    Receipt,
    ReportCall,
    SiteCall,
    Welcome,
)
from glideway.common.messages.ranking import RankCall
from glideway.common.messages.status import SinkStatus
from glideway.common.retry import ErrorLatch
from glideway.server.allocation import downtimes
from glideway.server.allocation.coordinator import Coordinator
from glideway.server.api import pyglidein
from glideway.server.api.connections import Connections
from glideway.server.api.glideins import GlideinMethods, check_site
from glideway.server.api.jsonrpc import typed
from glideway.server.api.status import StatusMethods
from glideway.server.auth.authenticator import Authenticator
from glideway.server.auth.caller import Caller
from glideway.server.ranking.predictors import Predictors
from glideway.server.ranking.router import Router
from glideway.server.settings import ServerSettings
from glideway.server.sinks import start_forwarders
from glideway.server.sites.intake import Intake
from glideway.server.sources.pool.demand import Pool
from glideway.server.sources.pulsar.consumer import PulsarQueues
from glideway.server.sources.pulsar.galaxy import read_job_conf
from glideway.server.standby import Standby
from glideway.server.statistics.methods import StatisticsMethods
from glideway.server.statistics.store import StatisticsStore
from glideway.server.storage.store import Store, StoreThread

log = logging.getLogger(__name__)


class Service:
    def __init__(self, settings: ServerSettings) -> None:
        galaxy = read_job_conf(settings.galaxy_job_conf)
        self.settings = settings = galaxy.with_destinations(settings)
        self.standby = Standby(settings.standby_for, self._follow_role)
        self.pulsar = PulsarQueues(galaxy, settings, self.accept, self.standby.active)
        self.pool = Pool(settings) if settings.collector else None
        self.connections = Connections()

        store = Store(settings.state_dir)
        self.store = StoreThread(store)
        # Connections of their own, so that neither a commit nor a chart delays the others.
        self._token_store = StoreThread(Store(settings.state_dir))
        self.page_store = StoreThread(Store(settings.state_dir))
        self.archive_store = StoreThread(Store(settings.state_dir))  # for days and months
        self.gate = Authenticator(self._token_store, settings.max_calls_per_second)
        self.keeper = StatisticsStore(settings, store)
        self.statistics = self.keeper.statistics
        self.intake = Intake(
            settings, self.store, store.sites(), self.keeper, self._wake_forwarders
        )
        self.watched_jobs, records = self.intake.watched_jobs, self.intake.records

        plans = downtimes.load(store)
        self.coordinator = Coordinator(
            settings.demand_max_age, plans, self.connections.push, self._pyglidein_waiting
        )
        self.predictors = Predictors(store, settings.destinations)
        self.router = Router(
            settings, records, plans, self.statistics, self.predictors, self.expected_sites
        )
        for name, record in records.items():
            self.coordinator.reported(name, record.latest.supply, record.latest.time)
            self.predictors.observe(name, record.latest)  # it may have come after they were saved
        self.forwarders = start_forwarders(settings)
        self._follow_role()

        self.reading = StatusMethods(
            self.store,
            records,
            self.expected_sites,
            self.connections,
            self._sinks,
            self.coordinator,
            self.pool,
        )
        self.pyglidein_methods = pyglidein.methods(
            self.intake, settings, self.coordinator.demand_to_serve
        )
        self.methods: Methods = {
            "hello": typed(self.hello, Hello),
            "report": typed(self.report, ReportCall),
            "forget": typed(self.forget, SiteCall),
            "rank": typed(self.router.rank, RankCall),
            "promote": typed(self.standby.promote, NoParameters),
            **self.reading.table,
            **GlideinMethods(settings, self.coordinator, self.store, self.intake, self.gate).table,
            **StatisticsMethods(settings, self.keeper, self.store, records).table,
            **self.pyglidein_methods,
        }

    async def run(self) -> None:
        tasks = [
            self.intake.run(),
            self.coordinator.run(),
            self.keeper.run(self.store),
            self.predictors.keep_saved(self.store),
            self.pulsar.run(),
            self.standby.run(),
            self.connections.close_dead(),
            self._keep_house(),
        ]
        if self.pool:
            tasks.append(self.pool.watch(self.coordinator.set_demand))
        await asyncio.gather(*tasks)

    def close(self) -> None:
        self.connections.close_all("the server is stopping")
        for forwarder in self.forwarders:
            forwarder.stop()
        self._token_store.close()
        self.page_store.close()
        self.archive_store.close()
        self.store.close(self.predictors.save_rest)

    async def hello(self, caller: Caller, hello: Hello) -> Welcome:
        if hello.site is not None:
            caller.require_site(hello.site)
        return Welcome(PROTOCOL, time.time(), VERSION, standby=bool(self.standby.pause))

    async def report(self, caller: Caller, call: ReportCall) -> Receipt:
        caller.require_site(call.site)
        return await self.accept(call)

    async def accept(self, call: ReportCall) -> Receipt:
        """Stores a report whose sender may speak for its site, however it came."""
        if call.protocol > PROTOCOL:
            raise RpcError(ErrorCode.UNSUPPORTED, f"this server speaks protocol {PROTOCOL}")
        if call.report.total is None and call.report.error is None:
            raise RpcError(ErrorCode.INVALID_PARAMS, "a report needs `total` or `error`")
        if (supply := call.report.supply) and self.coordinator.is_duplicate_client(
            call.site, supply
        ):
            call.report.supply = None
        receipt = await self.intake.accept(call)
        if not receipt.duplicate and (record := self.intake.records.get(call.site)):
            self.coordinator.reported(call.site, record.latest.supply, record.latest.time)
            if record.latest.id == call.report.id:
                self.predictors.observe(call.site, record.latest)
        return receipt

    async def forget(self, caller: Caller, call: SiteCall) -> None:
        check_site(caller, call.site, self.gate, self.intake)
        await self.store.run(lambda store: store.forget(call.site))
        self.intake.records.pop(call.site, None)
        self.coordinator.forget(call.site)
        self.predictors.forget(call.site)

    def expected_sites(self) -> set[str]:
        """Those with a token or a queue, whether or not they have reported."""
        return self.gate.site_names() | self.pulsar.sites

    def _sinks(self) -> list[SinkStatus]:
        return [each.status() for each in self.forwarders] + self.pulsar.status()

    def _follow_role(self) -> None:
        self.coordinator.pause = self.standby.pause
        self.coordinator.wake()
        for forwarder in self.forwarders:
            forwarder.set_standby(bool(self.standby.pause))
        if self.standby.pause:
            self.connections.close_all("another server is active")

    def _pyglidein_waiting(self, now: float) -> list[tuple[float, int]]:
        return pyglidein.waiting_glideins(self.intake.records.values(), now)

    def _wake_forwarders(self) -> None:
        for forwarder in self.forwarders:
            forwarder.wake()

    async def _keep_house(self) -> None:
        trouble = ErrorLatch(log, "the database works again")
        while True:
            try:
                await self.gate.refresh()
                self.connections.close_revoked(self.gate)
                more_to_prune = await self.store.run(self._prune)
                trouble.update(None)
            except StateError as error:
                more_to_prune = 0
                trouble.update(str(error))
            await asyncio.sleep(0.05 if more_to_prune else 0.5)

    def _prune(self, store: Store) -> int:
        self.watched_jobs.prune(store, time.time())
        return store.prune(time.time() - self.settings.retention, self.settings.history_limit << 20)
