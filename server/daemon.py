"""The server's process: opens its sockets, serves until a signal, and stops."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import socket
import ssl
import sys
from collections.abc import Iterator

from tornado.httpserver import HTTPServer
from tornado.netutil import bind_sockets
from tornado.routing import Router

from glideway.common.config.units import Address, is_loopback
from glideway.common.errors import ConfigError
from glideway.common.eventloop import until_signalled
from glideway.common.storage.lock import FolderLock
from glideway.server.api.links import Links
from glideway.server.api.listener import Listener
from glideway.server.service import Service
from glideway.server.settings import ServerSettings
from glideway.server.storage import reserve
from glideway.server.storage.dialects.choice import require_psycopg

log = logging.getLogger(__name__)
_UNAUTHENTICATED_BODY_BYTES = 16384  # a POST raises the limit once it knows its caller
_THREAD_SWITCH_SECONDS = 0.0005  # with Python's 5 ms, a busy thread would delay each call
_GC_THRESHOLD = 10_000  # with Python's 700, the collector keeps scanning the calls in progress
_DECIDE_SECONDS = 10  # after which a server that is still opening its database says so


def run(settings: ServerSettings) -> None:
    """Runs the server until it is told to stop. Only one server can use a state folder."""
    tls = tls_context(settings)
    gc.freeze()  # the collector need not scan what the imports made
    gc.set_threshold(_GC_THRESHOLD)
    sys.setswitchinterval(_THREAD_SWITCH_SECONDS)
    reserve.make_room_to_start(settings.state_dir)
    with FolderLock(settings.state_dir):
        asyncio.run(_serve(settings, listen(settings.listen), tls))


def listen(address: Address) -> list[socket.socket]:
    try:
        return bind_sockets(address.port, address.host, backlog=4096)
    except OSError as error:
        raise ConfigError(
            f"cannot listen on {address}: {error.strerror}; choose another with --listen"
        ) from None


def tls_context(settings: ServerSettings) -> ssl.SSLContext | None:
    """Returns the TLS context for the configured certificate, or None if there is none."""
    if not settings.tls_cert:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password=b"")
    except OSError as error:
        raise ConfigError(
            f"cannot use `tls_cert` {settings.tls_cert} with its key ({error.strerror}); "
            "both must be readable PEM files that belong together, without a passphrase"
        ) from None
    return context


async def _serve(
    settings: ServerSettings, sockets: list[socket.socket], tls: ssl.SSLContext | None
) -> None:
    _allow_many_sockets()
    links = Links(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
    if settings.database:
        require_psycopg()
        from glideway.server.failover.election import Election  # it imports psycopg

        election = Election(settings, settings.database, links)
        with _http_server(election, settings, tls) as server:
            accepting = _accept(server, links, settings, sockets, election.decided)
            await until_signalled(election.run(server), accepting)
    else:
        with (
            contextlib.closing(Service(settings)) as service,
            _http_server(service.application(), settings, tls) as server,
        ):
            service.connections.links = links
            await until_signalled(service.run(), _accept(server, links, settings, sockets))


@contextlib.contextmanager
def _http_server(
    routes: Router, settings: ServerSettings, tls: ssl.SSLContext | None
) -> Iterator[Listener]:
    server = Listener(
        routes,
        ssl_options=tls,
        max_body_size=_UNAUTHENTICATED_BODY_BYTES,
        idle_connection_timeout=60,
        body_timeout=60,
    )
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, _renew_tls, server, settings)
    try:
        yield server
    finally:
        server.stop()


async def _accept(
    server: Listener,
    links: Links,
    settings: ServerSettings,
    sockets: list[socket.socket],
    decided: asyncio.Event | None = None,
) -> None:
    """Takes connections until it is cancelled. The first wait until our role is `decided`."""
    if decided:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DECIDE_SECONDS):
                await decided.wait()
    server.accept_on(sockets, links)
    address = Address(settings.listen.host, sockets[0].getsockname()[1])
    log.info("listening on %s://%s/jsonrpc", "wss" if server.ssl_options else "ws", address)
    if not server.ssl_options and not is_loopback(address.host):
        log.warning("tokens travel unencrypted; set `tls_cert`, or put a TLS proxy in front")
    await asyncio.Event().wait()


def _renew_tls(server: HTTPServer, settings: ServerSettings) -> None:
    """Reads the certificate again, on SIGHUP."""
    try:
        server.ssl_options = tls_context(settings)
    except ConfigError as error:
        log.error("%s; the old certificate stays in use", error)


def _allow_many_sockets() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
