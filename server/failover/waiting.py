"""What a server answers while it is not active.

It reads nothing from the database, so it knows no site and can check no token. It therefore tells
every caller the same: that it waits, and why. That reveals no more than `/ready` does.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any

import msgspec
from tornado.http1connection import HTTP1Connection
from tornado.web import Application, RequestHandler, stream_request_body
from tornado.websocket import WebSocketClosedError, WebSocketHandler

from glideway.common.messages.calls import MAX_MESSAGE_BYTES, PROTOCOL, ErrorCode, Welcome
from glideway.common.messages.problems import Problem
from glideway.common.messages.status import SinkStatus, Status
from glideway.server.api import jsonrpc
from glideway.server.api.connections import GOING_AWAY
from glideway.server.api.routes import PostTo
from glideway.server.standby import NO_PROMOTION

Why = Callable[[], Problem]
_MAX_BYTES = 16384  # that are kept of a POST, since anyone may send one
_SOCKET_SECONDS = 5


class _Call(msgspec.Struct):
    method: str
    id: str | int | float | None = None


def reply_to(message: str | bytes, why: Problem) -> dict[str, Any]:
    """Answers `hello` and `status`, and refuses all else. Clients keep what is refused so."""
    try:
        call = msgspec.json.decode(message, type=_Call)
    except (ValueError, RecursionError):
        call = _Call("")
    result: Welcome | Status
    if call.method == "hello":
        result = Welcome(PROTOCOL, time.time(), "", standby=True, shared=True)
    elif call.method == "status":  # commands of the last release show only the sinks' errors
        result = Status(time.time(), [], [SinkStatus("database", why.message, 0)], None, [why])
    elif call.method == "promote":
        return jsonrpc.error_reply(ErrorCode.FORBIDDEN, f"{NO_PROMOTION}; {why.message}", call.id)
    else:
        return jsonrpc.error_reply(ErrorCode.UNAVAILABLE, why.message, call.id)
    return {"jsonrpc": "2.0", "result": result, "id": call.id}


class _Refusal(RequestHandler):
    """The pages and `/metrics`: status 503, with the cause as text."""

    def initialize(self, why: Why) -> None:
        self.why = why
        self.set_header("Cache-Control", "no-store")

    def get(self) -> None:
        self.set_status(503)
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        self.set_header("Refresh", "5")
        self.finish(f"Glideway: {self.why().message}.\n")

    head = post = get


class _Health(_Refusal):
    def get(self) -> None:
        self.finish({"role": "standby"})

    head = get


class _Ready(_Refusal):
    def get(self) -> None:
        self.set_status(503)
        self.finish({"ready": False, "cause": self.why().message})

    head = get


@stream_request_body
class _Post(_Refusal):
    """A call by POST. Of a large one it keeps nothing, and the refusal then has no id."""

    def prepare(self) -> None:
        assert isinstance(self.request.connection, HTTP1Connection)
        self.request.connection.set_max_body_size(MAX_MESSAGE_BYTES)
        self._body = b""

    def data_received(self, chunk: bytes) -> None:
        self._body += chunk[: _MAX_BYTES - len(self._body)]

    def post(self) -> None:
        reply = reply_to(self._body, self.why())
        self.set_status(503 if "error" in reply else 200)
        self.set_header("Content-Type", "application/json")
        self.finish(msgspec.json.encode(reply))


class _Socket(WebSocketHandler):
    """A WebSocket that lasts for a few calls, so that no client stays with a waiting server."""

    def initialize(self, why: Why) -> None:
        self.why = why

    def open(self, *_: Any, **__: Any) -> None:
        asyncio.get_running_loop().call_later(_SOCKET_SECONDS, self.close, GOING_AWAY)

    async def on_message(self, message: str | bytes) -> None:
        with contextlib.suppress(WebSocketClosedError):
            await self.write_message(msgspec.json.encode(reply_to(message, self.why())))


def application(why: Why) -> Application:
    """Returns the routes of a waiting server. `why` gives the present cause."""
    routes: list[Any] = [
        (PostTo("/+(?:jsonrpc|process_data)/*"), _Post),
        ("/jsonrpc/?", _Socket),
        ("/health", _Health),
        ("/ready", _Ready),
        (".*", _Refusal),
    ]
    return Application(
        [(path, handler, {"why": why}) for path, handler in routes],
        websocket_max_message_size=MAX_MESSAGE_BYTES,
        log_function=lambda _: None,
    )
