"""Runs the whole service while this server holds the lease, and waits the rest of the time.

Each term begins with a new `Service`, which reads all of its state from the database. Nothing that
an earlier term kept in memory survives, since another server may have been active in between.
"""

import asyncio
import contextlib
import gc
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from tornado.httpserver import HTTPServer
from tornado.httputil import HTTPMessageDelegate, HTTPServerRequest
from tornado.routing import Router
from tornado.web import Application

from glideway.common.config.postgres_url import PostgresUrl
from glideway.common.errors import StateError
from glideway.common.eventloop import in_daemon_thread
from glideway.common.messages.problems import Code, Problem
from glideway.common.retry import ErrorLatch
from glideway.server import sinks
from glideway.server.api.links import Links
from glideway.server.failover import waiting
from glideway.server.failover.calls import GONE, Calls
from glideway.server.service import Service
from glideway.server.settings import ServerSettings
from glideway.server.sources.pulsar.galaxy import read_job_conf
from glideway.server.storage.dialects.term import Term, TermUrl
from glideway.server.storage.lease import Lease

log = logging.getLogger(__name__)
T = TypeVar("T")
_TRY_SECONDS, _RENEW_SECONDS = 0.5, 1.0
_ANSWER_SECONDS = 10  # for the database, while we wait
_FINISH_SECONDS = 8  # for the calls that are under way when a term ends
_PARTING_SECONDS = 2  # for each step of giving the lease up
_REST_SECONDS = 5  # after the service has failed, so that another server gets its turn

# Anyone may read these, so they name no host and quote no error.
_SPOOLS = "Reports wait in the sites' spools, and the server's log has the cause"
UNREACHABLE = Problem(
    Code.DATABASE.value, f"the server cannot reach its database, or is refused by it. {_SPOOLS}"
)
UNUSABLE = Problem(
    Code.DATABASE.value, f"the server reaches its database, but cannot use the data. {_SPOOLS}"
)
OTHER_ACTIVE = Problem(
    Code.NOT_ACTIVE.value,
    "this server is not active, because another holds the database's lease. "
    "Use the server whose /ready answers 200; this one takes over if that one fails",
)
STARTING = Problem(
    Code.NOT_ACTIVE.value, "this server is not active yet: it is opening its database; try again"
)
LOST = Problem(
    Code.NOT_ACTIVE.value,
    "this server has just lost the database's lease; use the server whose /ready answers 200",
)
STOPPING = Problem(Code.NOT_ACTIVE.value, "this server is stopping; use another one")


class Election(Router):
    """Competes for the lease, and hands each request to the service or to the waiting routes."""

    def __init__(self, settings: ServerSettings, url: PostgresUrl, links: Links) -> None:
        # A wrong setting must show now, and not on the day when this server has to take over.
        sinks.check(read_job_conf(settings.galaxy_job_conf).with_destinations(settings))
        self._settings, self._url, self._links = settings, url, links
        self._lease = Lease(url, settings.state_dir)
        self.decided = asyncio.Event()  # the first try has made this server active, or has failed
        self._why = STARTING
        self._waiting = waiting.application(lambda: self._why)
        self._serving: tuple[Term, Application] | None = None
        self._error = ErrorLatch(log, "the database answers again")

    def find_handler(self, request: HTTPServerRequest, **_: Any) -> HTTPMessageDelegate | None:
        if self._serving and self._serving[0].holds():
            return self._serving[1].find_handler(request)
        return self._waiting.find_handler(request)

    async def run(self, server: HTTPServer) -> None:
        """Runs until it is cancelled, and then hands the lease over."""
        while True:
            term = await self._win()
            self._why = STARTING
            renewing = asyncio.create_task(self._renew(term))
            try:
                await self._serve(term, server, renewing)
            except StateError as error:
                if term.holds():  # or else the lost lease is the cause
                    log.error("cannot become active: %s", error)
                    self._why = UNUSABLE
            finally:
                renewing.cancel()
                await self._give_up(term)
            self.decided.set()
            await asyncio.to_thread(gc.collect)  # the old service is full of cycles
            await asyncio.sleep(_REST_SECONDS if self._why is UNUSABLE else 0)

    async def _win(self) -> Term:
        """Returns once the lease is ours."""
        while True:
            try:
                term = await self._ask(self._lease.take, _ANSWER_SECONDS)
            except StateError as error:
                self._error.update(f"{error}; this server waits for it")
                self._why = UNREACHABLE
            else:
                self._error.update(None)
                if term:
                    return term
                if self._why is not OTHER_ACTIVE:
                    log.info("waiting, because %s holds the lease", self._lease.holder)
                self._why = OTHER_ACTIVE
            self.decided.set()
            await asyncio.sleep(_TRY_SECONDS)

    async def _serve(self, term: Term, server: HTTPServer, renewing: asyncio.Task[None]) -> None:
        """Runs a service until the term ends. A thread opens it, as a migration may take long."""
        settings = replace(self._settings, database=TermUrl(self._url, term))
        service = await in_daemon_thread(lambda: Service(settings))
        service.connections.links = self._links
        calls, running = Calls(service.methods), asyncio.create_task(service.run())
        try:
            self._serving, self._why = (term, service.application()), LOST  # once the term ends
            log.info("this server is active")
            self.decided.set()
            await asyncio.wait([running, renewing], return_when=asyncio.FIRST_COMPLETED)
            if running.done():
                running.result()
        finally:
            self._serving = None
            if term.holds():
                self._why = STOPPING
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_FINISH_SECONDS):
                    await calls.finish()
            service.connections.close_all(GONE)
            service.connections.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PARTING_SECONDS):
                    await server.close_all_connections()
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)
            await in_daemon_thread(service.close)

    async def _renew(self, term: Term) -> None:
        """Renews the lease, and ends the term as soon as that fails or is late."""
        renew = partial(self._lease.renew, term)
        try:
            while term.holds() and await self._ask(renew, term.seconds_left()):
                await asyncio.sleep(_RENEW_SECONDS)
            term.end()
        except StateError as error:
            term.end(str(error))
            self._why = UNREACHABLE
        log.warning("this server is no longer active: %s", term.ended_by)

    async def _give_up(self, term: Term) -> None:
        """Ends the term, and lets another server take the lease at once."""
        if term.holds():
            with contextlib.suppress(StateError):  # then it runs out by itself
                await self._ask(lambda: self._lease.release(term), _PARTING_SECONDS)

    async def _ask(self, work: Callable[[], T], seconds: float) -> T:
        try:
            async with asyncio.timeout(seconds):
                return await in_daemon_thread(work)
        except TimeoutError:
            raise StateError("the database has not confirmed the lease in time") from None
