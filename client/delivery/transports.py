"""The two ways to carry a JSON-RPC message to the server: WebSocket and POST."""

import asyncio
import contextlib
import socket
import ssl
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol, Self
from urllib.parse import urlsplit

import msgspec
from tornado.httpclient import HTTPClientError, HTTPRequest
from tornado.iostream import StreamClosedError
from tornado.netutil import Resolver
from tornado.websocket import WebSocketClientConnection, WebSocketError, websocket_connect

from glideway.client.settings import ClientSettings
from glideway.common.config.loader import read_secret
from glideway.common.config.units import is_loopback
from glideway.common.errors import LinkError
from glideway.common.eventloop import in_daemon_thread
from glideway.common.http import HttpClient, HttpError, environment_proxy, tls_context

MAX_REPLY_BYTES = 256 * 1024 * 1024  # enough for the status of ten thousand sites
Message = dict[str, Any]
_TLS_LOCK = threading.Lock()


class ServerDownError(LinkError):
    """The connection was refused, so trying another transport would not help."""


class Transport(Protocol):
    """Carries a JSON-RPC request to the server and returns the reply, or raises LinkError."""

    name: str

    async def exchange(self, request: Message) -> Message: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Endpoint:
    """A server's WebSocket URL, with what is needed to connect to it."""

    url: str
    headers: dict[str, str]
    tls: ssl.SSLContext | None
    timeout: float

    @classmethod
    def read(cls, settings: ClientSettings, url: str) -> Self:
        """Returns the endpoint. It reads the token and the CA anew, so both can be replaced."""
        headers = {"Content-Type": "application/json"}
        if settings.token_file:
            headers["Authorization"] = f"Bearer {read_secret(settings.token_file)}"
        tls = _shared_tls(settings.ca_file) if url.startswith("wss:") else None
        return cls(url, headers, tls, settings.network_timeout)

    @property
    def http_url(self) -> str:
        return "http" + self.url.removeprefix("ws")

    @property
    def exposes_token(self) -> bool:
        """Whether the token would cross the network unencrypted."""
        return "Authorization" in self.headers and not self.tls and not self._is_loopback

    @property
    def _is_loopback(self) -> bool:
        return is_loopback(urlsplit(self.url).hostname or "")

    @property
    def proxy(self) -> str | None:
        """The environment's proxy for this URL. Plain text to loopback never goes through one."""
        return None if self._is_loopback and not self.tls else environment_proxy(self.http_url)

    def failure(self, error: BaseException | str) -> LinkError:
        """Returns the error to raise for a failed call, with the likely fix."""
        cause = getattr(error, "real_error", None) or error  # Tornado wraps the socket's error
        if isinstance(cause, OSError) and not isinstance(cause, StreamClosedError):
            cause = HttpError(cause)
        if isinstance(cause, HttpError) and cause.untrusted:
            return LinkError(
                f"the certificate of {self.url} is not trusted ({cause}); "
                "check the host name, or name the server's CA in `ca_file`"
            )
        if isinstance(cause, HttpError) and cause.refused:
            return ServerDownError(
                f"cannot reach {self.url}: connection refused; is the server running?"
            )
        return LinkError(f"cannot reach {self.url}: {str(cause) or 'the connection was closed'}")

    def decode(self, body: str | bytes) -> Message:
        try:
            return msgspec.json.decode(body, type=Message)
        except (ValueError, RecursionError):
            raise self.failure("its answer is not JSON-RPC; check the URL") from None


def _shared_tls(ca_file: Path | None) -> ssl.SSLContext:
    """Returns one context for all who connect in a minute, since each takes about a megabyte."""
    content = None
    with contextlib.suppress(OSError):  # `tls_context` explains it
        content = ca_file and ca_file.read_bytes()
    with _TLS_LOCK:
        return _kept_tls(ca_file, (content, time.monotonic() // 60))


@lru_cache(maxsize=1)
def _kept_tls(ca_file: Path | None, _version: object) -> ssl.SSLContext:
    return tls_context(ca_file)


class _Resolver(Resolver):
    """Looks names up in a daemon thread. With Tornado's own, a hung look-up delays our exit."""

    async def resolve(
        self, host: str, port: int, family: socket.AddressFamily = socket.AF_UNSPEC
    ) -> list[tuple[int, Any]]:
        found = await in_daemon_thread(
            lambda: socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)
        )
        return [(each[0], each[4]) for each in found]


class WebSocketTransport:
    """A lasting connection, over which the server can also push notifications."""

    name = "WebSocket"

    def __init__(
        self,
        endpoint: Endpoint,
        on_notification: Callable[[Message], None],
        on_close: Callable[[], None],
    ) -> None:
        self._endpoint, self._on_notification, self._on_close = endpoint, on_notification, on_close
        self._socket: WebSocketClientConnection | None = None
        self._replies: asyncio.Queue[Message | None] = asyncio.Queue()

    async def open(self) -> Self:
        endpoint = self._endpoint
        request = HTTPRequest(
            endpoint.url,
            headers=dict(endpoint.headers),
            ssl_options=endpoint.tls,
            connect_timeout=endpoint.timeout,
            request_timeout=endpoint.timeout,
        )
        try:
            self._socket = await websocket_connect(
                request,
                on_message_callback=self._receive,
                ping_interval=endpoint.timeout,
                ping_timeout=endpoint.timeout,
                max_message_size=MAX_REPLY_BYTES,
                resolver=_Resolver(),
            )
        except (OSError, ValueError, HTTPClientError, WebSocketError) as error:
            raise endpoint.failure(error) from None
        return self

    async def exchange(self, request: Message) -> Message:
        try:
            async with asyncio.timeout(self._endpoint.timeout):
                if self._socket:
                    await self._socket.write_message(msgspec.json.encode(request))
                    if (reply := await self._replies.get()) is not None:
                        return reply
        except (TimeoutError, StreamClosedError, WebSocketError) as error:
            raise self._endpoint.failure(error) from None
        raise self._endpoint.failure("the connection was closed")

    def close(self) -> None:
        connection, self._socket = self._socket, None
        if connection:
            connection.close()

    def _receive(self, text: str | bytes | None) -> None:
        try:
            message = None if text is None else self._endpoint.decode(text)
        except LinkError:
            message = {}
        if message and "method" in message:
            self._on_notification(message)
        elif self._replies.empty():  # at most one call waits for a reply
            self._replies.put_nowait(message)
        if text is None and self._socket:
            self._on_close()


class PostTransport:
    """Sends each call as an HTTP POST, which also works through a proxy."""

    name = "POST"

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._client = HttpClient(
            timeout=endpoint.timeout,
            max_reply_bytes=MAX_REPLY_BYTES,
            tls=endpoint.tls,
            proxy=endpoint.proxy,
        )

    async def exchange(self, request: Message) -> Message:
        endpoint = self._endpoint
        try:
            reply = await self._client.request_async(
                "POST", endpoint.http_url, msgspec.json.encode(request), endpoint.headers
            )
        except HttpError as error:
            raise endpoint.failure(error) from None
        # When our own server refuses a call, it sends a JSON-RPC error whatever the status.
        if reply.status // 100 != 2 and reply.content_type != "application/json":
            raise endpoint.failure(f"HTTP {reply.status}; check the URL")
        return endpoint.decode(reply.body)

    def close(self) -> None:
        """Does nothing: each call has a connection of its own."""
