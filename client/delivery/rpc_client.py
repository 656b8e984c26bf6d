"""Calls the server's JSON-RPC methods. It chooses the server, and WebSocket or POST."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from typing import TypeVar

import jsonrpcclient
import msgspec

from glideway.client.delivery.transports import (
    Endpoint,
    Message,
    PostTransport,
    ServerDownError,
    Transport,
    WebSocketTransport,
)
from glideway.client.settings import ClientSettings
from glideway.common.errors import LinkError, RpcError
from glideway.common.eventloop import in_daemon_thread
from glideway.common.messages.calls import ErrorCode, Hello, Receipt, ReportCall, Welcome
from glideway.common.messages.glideins import Allocation
from glideway.common.messages.report import Report
from glideway.common.retry import ErrorLatch

log = logging.getLogger(__name__)
T = TypeVar("T")
_RETRY_WEBSOCKET_AFTER = 900
_CHOOSE_AGAIN_AFTER = 5  # intervals


class RpcClient:
    """A connection to the server that makes one call at a time.

    It connects when first used, and again after a LinkError. `on_close` is called when the server
    closes the connection.
    """

    def __init__(self, settings: ClientSettings, on_close: Callable[[], None] = lambda: None):
        self._settings, self._on_close = settings, on_close
        self._transport: Transport | None = None
        self._url, self.standby = settings.servers[0], False  # of the last connection
        self._shared = False  # the last active server shares its database with the others
        self._last_active = 0  # its place in the list
        self._failover = ErrorLatch(log, "back at the active server")
        self._opened = 0.0
        self._call_lock = asyncio.Lock()
        self._pushed: tuple[Allocation, float] | None = None
        # The server's time minus our monotonic clock, so a jump of our clock shows at once.
        self._server_epoch = time.time() - time.monotonic()

    @property
    def transport_name(self) -> str | None:
        """The name of the transport in use, or None while not connected."""
        return self._transport.name if self._transport else None

    @property
    def url(self) -> str:
        """The server of the last connection."""
        return self._url

    @property
    def clock_offset(self) -> float:
        """The seconds by which this host's clock is ahead of the server's."""
        return round(time.time() - time.monotonic() - self._server_epoch, 3)

    async def call(self, method: str, params: object, result: type[T]) -> T:
        """Returns a method's result. Raises LinkError, or RpcError if the server refuses."""
        async with self._call_lock:
            return await self._call(await self._connected(), method, params, result)

    async def connect(self) -> None:
        async with self._call_lock:
            await self._connected()

    async def send(self, report: Report) -> Receipt:
        """Sends one report, and compares the clocks again."""
        async with self._call_lock:
            transport = await self._connected()
            params = ReportCall(self._settings.required_site(), report, self.clock_offset)
            asked = time.time()
            receipt = await self._call(transport, "report", params, Receipt)
            self._compare_clocks(asked, receipt.time)
            return receipt

    def take_pushed(self) -> Allocation | None:
        """Returns the allocation that the server last pushed, once, with its remaining time."""
        pushed, self._pushed = self._pushed, None
        if not pushed:
            return None
        allocation, received = pushed
        allocation.valid_for -= time.monotonic() - received
        return allocation

    def close(self) -> None:
        transport, self._transport, self._pushed = self._transport, None, None
        if transport:
            transport.close()

    async def _connected(self) -> Transport:
        """Returns the transport. A fallback is dropped now and then to try the first choice."""
        age = time.monotonic() - self._opened
        if age > _RETRY_WEBSOCKET_AFTER and isinstance(self._transport, PostTransport):
            self.close()
            return await self._choose(self._last_active)
        first_choice = self._url == self._settings.servers[0] and not self.standby
        # A server that becomes a standby closes its WebSockets; over POST we have to ask.
        settled = first_choice and isinstance(self._transport, WebSocketTransport)
        # Of servers that share a database, one that is not active refuses our next report.
        settled |= self._shared and not self.standby
        has_choice = len(self._settings.servers) > 1
        if has_choice and not settled and age > _CHOOSE_AGAIN_AFTER * self._settings.interval:
            self.close()
        return self._transport or await self._choose(self._last_active + 1)

    async def _choose(self, first: int) -> Transport:
        """Connects to the first server that answers as active, or else to the first standby.

        Servers that share a database are equals, so among them it begins at the place `first`. The
        one that has just failed, and may be silent, can then be tried last.
        """
        servers = self._settings.servers
        if len(servers) == 1:
            return await self._connect_to(servers[0])
        standbys, problems = [], []
        first = first if self._shared else 0
        for url in (*servers[first:], *servers[:first]):
            try:
                transport = await self._connect_to(url)
            except (LinkError, RpcError) as error:
                problems.append(f"{url}: {error}" if isinstance(error, RpcError) else str(error))
                continue
            if not self.standby:
                self._last_active = servers.index(url)
                self._failover.update("; ".join([f"using {url}", *problems]) if problems else None)
                return transport
            self.close()
            standbys.append(url)
        if not standbys:
            raise LinkError("; ".join(problems))
        choice = "no server is active" if self._shared else f"using the standby {standbys[0]}"
        self._failover.update("; ".join([choice, *problems]))
        return await self._connect_to(standbys[0])

    async def _connect_to(self, url: str) -> Transport:
        self._url = url
        transport = await self._open()
        try:
            asked = time.time()
            welcome = await self._call(transport, "hello", Hello(self._settings.site), Welcome)
        except BaseException:
            transport.close()
            raise
        self._compare_clocks(asked, welcome.time)
        self._transport, self._opened, self.standby = transport, time.monotonic(), welcome.standby
        if not welcome.standby:
            self._shared = welcome.shared
        return transport

    async def _open(self) -> Transport:
        endpoint = await in_daemon_thread(lambda: Endpoint.read(self._settings, self._url))
        wanted = self._settings.transport
        if wanted == "none":
            raise LinkError('`transport` is "none", so no server is called')
        if wanted == "websocket" or (wanted == "auto" and not endpoint.proxy):
            try:
                return await WebSocketTransport(
                    endpoint, self._on_notification, self._closed_by_peer
                ).open()
            except LinkError as error:
                if wanted == "websocket" or isinstance(error, ServerDownError):
                    raise
        return PostTransport(endpoint)

    def _on_notification(self, message: Message) -> None:
        if message["method"] == "allocation":  # a newer server may send other notifications
            self._pushed = None
            with contextlib.suppress(msgspec.ValidationError):
                self._pushed = msgspec.convert(message.get("params"), Allocation), time.monotonic()

    def _closed_by_peer(self) -> None:
        self._transport = self._pushed = None
        self._on_close()

    async def _call(self, transport: Transport, method: str, params: object, result: type[T]) -> T:
        request = jsonrpcclient.request(method, msgspec.to_builtins(params))
        try:
            reply = jsonrpcclient.parse(await transport.exchange(request))
            if isinstance(reply, jsonrpcclient.Error):
                if reply.code == ErrorCode.UNAUTHORIZED:
                    self.close()  # the next call reads the token's file again
                cause = reply.data if isinstance(reply.data, str) else reply.message
                raise RpcError(reply.code, f"the server refused `{method}`: {cause}")
            if not isinstance(reply, jsonrpcclient.Ok) or reply.id != request["id"]:
                raise KeyError("id")
            return msgspec.convert(reply.result, result)
        except (KeyError, TypeError, msgspec.ValidationError):
            self.close()
            problem = f"{self._url} gave an answer that is not Glideway's"
            raise LinkError(f"{problem}; check the URL") from None
        except (LinkError, asyncio.CancelledError):  # the next call would get a late reply
            self.close()
            raise

    def _compare_clocks(self, asked: float, server_time: float) -> None:
        """Updates the clock offset from a time that the server read during a call.

        It may have read it at any instant of the call, so we take the smallest offset that fits.
        """
        now = time.time()
        offset = min(max(0.0, asked - server_time), now - server_time)
        self._server_epoch = now - offset - time.monotonic()


def call(settings: ClientSettings, method: str, params: object, result: type[T]) -> T:
    """Makes one call on a connection of its own, for code without an event loop."""

    async def once() -> T:
        with contextlib.closing(RpcClient(settings)) as client:
            return await client.call(method, params, result)

    return asyncio.run(once())
