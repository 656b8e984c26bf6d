"""The server's wiring: makes its parts, connects them, and runs their background tasks."""

import asyncio
import logging
import time

from tornado.web import Application

from glideway.common.errors import StateError
from glideway.common.eventloop import until_one_fails
from glideway.common.messages.calls import MAX_MESSAGE_BYTES
from glideway.common.messages.problems import Problem
from glideway.common.messages.status import SinkStatus
from glideway.common.retry import ErrorLatch
from glideway.server.allocation import downtimes
from glideway.server.allocation.coordinator import Coordinator
from glideway.server.allocation.takeover import Takeover
from glideway.server.api.connections import Connections
from glideway.server.api.methods.all_methods import method_table
from glideway.server.api.methods.glideins import GlideinMethods
from glideway.server.api.methods.pyglidein import PyglideinMethods, waiting_glideins
from glideway.server.api.methods.ranking import RankMethods
from glideway.server.api.methods.sites import SiteMethods
from glideway.server.api.methods.statistics import StatisticsMethods
from glideway.server.api.methods.status import StatusMethods
from glideway.server.api.methods.usage import UsageMethods
from glideway.server.api.methods.why import WhyMethods
from glideway.server.api.routes import api_routes
from glideway.server.auth.authenticator import Authenticator
from glideway.server.dashboard.base import Dashboard
from glideway.server.dashboard.routes import page_routes
from glideway.server.history import demand as demand_history
from glideway.server.history.keeper import Keeper
from glideway.server.jobwatch.watched_jobs import WatchedJobs
from glideway.server.matching.matchmaker import Matchmaker
from glideway.server.matching.seen_workers import SeenWorkers
from glideway.server.prediction.by_site import Predictors
from glideway.server.problems import rules
from glideway.server.problems.changes import ProblemLog
from glideway.server.problems.finder import SiteProblems
from glideway.server.ranking.router import Router
from glideway.server.settings import ServerSettings
from glideway.server.sinks import start_forwarders
from glideway.server.sites.registry import Sites
from glideway.server.sites.state import state_of
from glideway.server.sources.pool.demand import Pool
from glideway.server.sources.pulsar.consumer import PulsarQueues
from glideway.server.sources.pulsar.galaxy import read_job_conf
from glideway.server.standby import Standby
from glideway.server.statistics.store import StatisticsStore
from glideway.server.storage.dialects.term import term_of
from glideway.server.storage.store import Store, StoreThread
from glideway.server.storage.tables.demand_history import Levels
from glideway.server.usage.accounting import Accounting

log = logging.getLogger(__name__)

_WATCH_SECONDS = 1.0
_WATCH_SHARE = 0.02  # the most of our time that looking for problems may take


class Service:
    """A whole server. No part knows this class: each is handed the others that it needs."""

    def __init__(self, settings: ServerSettings) -> None:
        galaxy = read_job_conf(settings.galaxy_job_conf)
        self.settings = settings = galaxy.with_destinations(settings)
        self._term = term_of(settings.database)
        self.standby = Standby(settings.standby_for, self._follow_role, shared=bool(self._term))
        self.pulsar = PulsarQueues(
            galaxy, settings, lambda call: self.sites.accept(call), self.standby.active
        )
        self.pool = Pool(settings) if settings.collector else None
        self.connections = Connections()

        store = Store.open(settings)  # used directly only here, before any task runs
        self.store = StoreThread(store)
        # Each has its own database connection, so commits, token checks and charts do not queue
        # behind each other.
        self._token_store = StoreThread(Store.open(settings))
        self._page_store = StoreThread(Store.open(settings))
        self._archive_store = StoreThread(Store.open(settings))

        self._database_error = ErrorLatch(log, "the database works again")
        self.history = Keeper(settings, store)
        self.clock = self.history.clock
        self.auth = Authenticator(settings, self._token_store)
        self.statistics_store = StatisticsStore(settings, store)
        self.statistics = self.statistics_store.statistics
        self.watched_jobs = WatchedJobs(settings.retention)
        self.sites = Sites(
            settings,
            self.store,
            store.sites(),
            self.statistics_store,
            self.watched_jobs,
            expected=lambda: self.auth.site_names() | self.pulsar.sites,
        )
        self.sites.revoke(self.auth.revoked_since(store, self.sites, self.pulsar.sites))
        self.accounting = Accounting(settings, store, self.sites)
        self.matchmaker = (
            Matchmaker(self.pool, self.store, SeenWorkers(store.seen_workers()))
            if self.pool
            else None
        )
        self.coordinator: Coordinator = Coordinator(
            settings.demand_max_age,
            downtimes.load(store),
            push=self.connections.push,
            other_waiting=lambda now: waiting_glideins(self.sites, now, self.coordinator.downtimes),
            matchmaker=self.matchmaker,
            credit=settings.credit,
        )
        self.coordinator.restore(store, self.sites.values())
        self.predictors = Predictors(store, settings.destinations)
        self.router = Router(
            settings, self.sites, self.coordinator.downtimes, self.statistics, self.predictors
        )
        self.forwarders = start_forwarders(settings, self.accounting.totals)
        self._subscribe()
        self._follow_role()
        self._takeover = Takeover(self.coordinator) if self._term else None
        self.coordinator.confirm_lease = self._confirm_lease if self._term else None

        sources = [self.matchmaker.problems] if self.matchmaker else []
        self.problems = SiteProblems(self.sites, self.coordinator.downtimes, sources)
        self._status = StatusMethods(
            self.store,
            self.sites,
            self.connections,
            self._sink_status,
            self.coordinator,
            self.pool,
            self.problems,
            self._storage_problems,
        )
        self._why = WhyMethods(settings, self.sites, self.coordinator, self.problems)
        self.methods = method_table(
            SiteMethods(self.sites, self.auth, self.standby),
            self._status,
            self._why,
            GlideinMethods(
                settings, self.coordinator, self.store, self.sites, self.auth, self.clock
            ),
            RankMethods(self.router),
            StatisticsMethods(settings, self.statistics_store, self.store, self.sites),
            UsageMethods(self.accounting),
            PyglideinMethods(settings, self.sites, self.coordinator),
            self.standby,
        )

    def application(self) -> Application:
        """Returns the Tornado application that serves the API and the pages."""
        api = api_routes(
            settings=self.settings,
            auth=self.auth,
            methods=self.methods,
            connections=self.connections,
            router=self.router,
            status=self._status,
            standby=self.standby,
            usage=self.accounting.totals,
            store=self.store,
        )
        dashboard = Dashboard(
            settings=self.settings,
            auth=self.auth,
            status=self._status,
            why=self._why,
            accounting=self.accounting,
            sites=self.sites,
            router=self.router,
            watched_jobs=self.watched_jobs,
            page_store=self._page_store,
            archive_store=self._archive_store,
            unchecked=self._unchecked,
        )
        return Application(
            [*api, *page_routes(dashboard)],
            websocket_max_message_size=MAX_MESSAGE_BYTES,
            log_function=lambda _: None,  # a careless caller may put a secret in a URL
        )

    async def run(self) -> None:
        """Runs the background tasks until one of them fails."""
        tasks = [
            self.sites.run(),
            self.coordinator.run(),
            self.statistics_store.run(self.store, self.clock.now),
            self.coordinator.keep_saved(self.store),
            self.predictors.keep_saved(self.store),
            self.accounting.run(self.clock.now),
            demand_history.keep(self.store, self._demand_levels, self.clock.now),
            self.pulsar.run(),
            self.standby.run(),
            self.connections.close_dead(),
            self._maintain(),
            self._watch_server(),
            self._watch_sites(),
        ]
        if self.matchmaker:
            tasks.append(self.matchmaker.run(self.coordinator.set_matched))
        if self._takeover:
            tasks.append(self._takeover.run())
        await until_one_fails(*tasks)  # none may outlive this server's time as the active one

    def close(self) -> None:
        self.connections.close_all("the server is stopping")
        for forwarder in self.forwarders:
            forwarder.stop()
        self._token_store.close()
        self._page_store.close()
        self._archive_store.close()
        self.accounting.close()
        self.store.close(self.predictors.save_rest)

    def _subscribe(self) -> None:
        sites = self.sites
        sites.arriving.subscribe(self.coordinator.drop_duplicate_supply)
        sites.reported.subscribe(self.coordinator.on_report)
        sites.reported.subscribe(self.predictors.on_report)
        sites.forgotten.subscribe(self.coordinator.forget)
        sites.forgotten.subscribe(self.predictors.forget)
        sites.revoked.subscribe(self.coordinator.drop_supply)
        sites.replay()
        if self.matchmaker:
            sites.reported.subscribe(self.matchmaker.on_report)
            sites.forgotten.subscribe(self.matchmaker.forget)
        # The forwarders need no replay, since they resume from their own cursors.
        sites.reported.subscribe(lambda *_: self._wake_forwarders())

    def _wake_forwarders(self) -> None:
        for forwarder in self.forwarders:
            forwarder.wake()

    def _sink_status(self) -> list[SinkStatus]:
        return [each.status() for each in self.forwarders] + self.pulsar.status()

    def _unchecked(self) -> list[str]:
        """Returns what may be wrong without a problem to show it, as it has not been tried yet."""
        sinks = [each.name for each in self.forwarders if not each.is_tried] + self.pulsar.untried()
        found = [f"whether the sink {name} works" for name in sinks]
        if self.coordinator.demand and not self.coordinator.has_counted:
            found.append("whether all idle jobs fit a site")
        return found

    def _storage_problems(self) -> list[Problem]:
        error = self.sites.disk_error.problem or self._database_error.problem
        return rules.of_storage(error, self.history.cut_short)

    def _demand_levels(self) -> Levels | None:
        """Returns None on a standby, and on a server that has never had a demand."""
        if self.standby.pause or not (self.pool or self.coordinator.demand):
            return None
        demand, now = self.coordinator.current_demand(), time.time()
        idle = sum(need.count for need in demand.needs) if demand else None
        reports = (record.latest for record in self.sites.values())
        online = (each for each in reports if state_of(each, now)[0] == "online")
        # Jobs are compared with the sites only while some site offers glideins.
        unservable = self.coordinator.unservable if self.coordinator.live_supplies() else None
        return demand_history.levels_of(idle, unservable, online)

    async def _confirm_lease(self) -> bool:
        term = self._term
        assert term
        try:
            await self._token_store.run(lambda store: term.confirm(store.database))
        except StateError:
            return False
        return term.holds()  # also if we were frozen since the database answered

    def _follow_role(self) -> None:
        """Tells the parts that the server has become active, or a standby."""
        self.coordinator.pause = self.standby.pause
        self.coordinator.wake()
        for forwarder in self.forwarders:
            forwarder.set_standby(bool(self.standby.pause))
        if self.standby.pause:
            self.connections.close_all("another server is active")
        else:
            self.coordinator.excuse_if_away()

    async def _watch_server(self) -> None:
        """Logs the server's own problems as they come and go, and gives the sinks the demand."""
        changes = ProblemLog()
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            status, demand = await self._status.of_server()
            changes.update_server(status.problems)
            for forwarder in self.forwarders:
                forwarder.set_demand(demand)

    async def _watch_sites(self) -> None:
        """Logs the sites' problems. It polls, since time alone brings some and ends others."""
        changes, took = ProblemLog(), 0.0
        while True:
            await asyncio.sleep(max(_WATCH_SECONDS, took / _WATCH_SHARE))
            if not self.standby.pause:  # sites do not report to a standby
                began = time.monotonic()
                await asyncio.to_thread(changes.update_sites, self.problems.of_all(time.time()))
                took = time.monotonic() - began

    async def _maintain(self) -> None:
        """Takes up changed tokens, and deletes the history that is past its limits."""
        database_error = self._database_error
        while True:
            try:
                await self.auth.refresh()
                self.connections.close_revoked(self.auth)
                self.sites.revoke(self.auth.take_revoked_sites())
                more_to_prune = await self.store.run(self._prune)
                database_error.update(None)
            except StateError as error:
                more_to_prune = False
                database_error.update(str(error))
            await asyncio.sleep(0.05 if more_to_prune else 0.5)

    def _prune(self, store: Store) -> bool:
        more = self.history.step(store)  # first, since it may have to make room on the disk
        self.watched_jobs.prune(store, self.clock.now())
        return more
