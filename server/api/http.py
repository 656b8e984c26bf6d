"""The base of the HTTP handlers that need a token, and JSON-RPC by POST."""

import asyncio
import logging
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

import msgspec
from tornado.http1connection import HTTP1Connection
from tornado.web import HTTPError, RequestHandler, stream_request_body

from glideway.common.errors import RpcError, StateError
from glideway.common.messages.calls import MAX_MESSAGE_BYTES, ErrorCode
from glideway.server.api import jsonrpc, links
from glideway.server.auth.authenticator import Authenticator
from glideway.server.auth.caller import Caller
from glideway.server.auth.share import Share
from glideway.server.settings import Network

log = logging.getLogger(__name__)
BODY_SECONDS = 60
_HTTP_STATUS: dict[int, int] = {
    ErrorCode.UNAUTHORIZED: 401,
    ErrorCode.FORBIDDEN: 403,
    ErrorCode.INVALID_REQUEST: 413,
    ErrorCode.INVALID_PARAMS: 422,
    ErrorCode.TOO_FAST: 429,
    ErrorCode.INTERNAL_ERROR: 500,
    ErrorCode.UNAVAILABLE: 503,
}


class MeteredHandler(RequestHandler):
    """A handler whose work is charged to a share. Unlike calls, several can be in work at once."""

    _metered: tuple[Share, float] | None = None

    async def meter(self, share: Share) -> None:
        """Waits until the share allows more work, or raises RpcError. Charges it from then on."""
        began = await share.begin()
        share.check()
        self._metered = share, began

    def on_finish(self) -> None:
        if self._metered:
            share, began = self._metered
            share.charge(began)


class GuardedHandler(MeteredHandler):
    """A handler that identifies its caller first. A subclass refuses by raising RpcError."""

    auth: Authenticator
    caller: Caller
    takes_turns = False  # whether the handler does its work by `Share.in_turn`

    def initialize(self, **parts: object) -> None:
        """Sets the attributes that a subclass declares, from the values given in routes.py."""
        vars(self).update(parts)

    async def prepare(self) -> None:
        self.caller = await self.auth.identify(self.request, self.caller_without_token)
        links.hold(self.request, self.caller)
        if not self.takes_turns:
            await self.meter(self.caller.share)

    def caller_without_token(self, address: str) -> Caller | None:
        """Returns the caller that this route lets in by its address alone, if there is one."""
        return None

    def write_error(self, status_code: int, **details: Any) -> None:
        """Sends a refusal as a JSON-RPC error. A caller is never told our paths or exceptions."""
        error = details.get("exc_info", (None, None))[1]
        if error is None or isinstance(error, HTTPError):
            super().write_error(status_code, **details)
            return
        if isinstance(error, StateError):
            error = RpcError(ErrorCode.UNAVAILABLE, jsonrpc.NO_DISK)
        elif not isinstance(error, RpcError):
            error = RpcError(ErrorCode.INTERNAL_ERROR, jsonrpc.SEE_LOG)
        self.set_status(_HTTP_STATUS[error.code])
        if error.code == ErrorCode.UNAUTHORIZED:
            self.set_header("WWW-Authenticate", "Bearer")
        self.send_json(msgspec.json.encode(jsonrpc.error_reply(error.code, str(error))))

    def log_exception(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        # Tornado's own would log the URL, in which a careless caller may have put a secret.
        # A call is cancelled when the server stops.
        if not isinstance(error, RpcError | StateError | HTTPError | asyncio.CancelledError):
            log.error("a request failed", exc_info=error)

    def send_json(self, json: bytes) -> None:
        self.set_header("Content-Type", "application/json")
        self.finish(json)


@stream_request_body
class GuardedPost(GuardedHandler):
    """A POST handler. It refuses an unknown caller or too large a body before reading the body."""

    takes_turns = True
    body: bytearray | None = None  # None until the caller is let in

    def set_default_headers(self) -> None:
        self.clear_header("Server")  # a caller has no use for Tornado's version

    async def prepare(self) -> None:
        await super().prepare()
        length = self.request.headers.get("Content-Length", "")
        if length.isdecimal() and float(length) > MAX_MESSAGE_BYTES:
            raise RpcError(ErrorCode.INVALID_REQUEST, "a message is limited to 1 MiB")
        connection = self.request.connection
        assert isinstance(connection, HTTP1Connection)
        connection.set_max_body_size(MAX_MESSAGE_BYTES)
        connection.set_body_timeout(BODY_SECONDS)
        self.body = bytearray()

    def data_received(self, chunk: bytes) -> None:
        if self.body is not None:
            self.body += chunk

    def write_error(self, status_code: int, **details: Any) -> None:
        if self.body is None:  # with the body unread, the connection cannot be used again
            self.set_header("Connection", "close")
        super().write_error(status_code, **details)


class RpcPost(GuardedPost):
    """JSON-RPC by POST, for pyglidein's clients and for sites whose proxy blocks WebSockets."""

    methods: jsonrpc.Methods
    without_token: jsonrpc.Methods
    networks: Sequence[Network]  # from which pyglidein's clients call

    def caller_without_token(self, address: str) -> Caller | None:
        if caller := self.auth.by_address(address, self.networks, "site", "pyglidein"):
            caller.pyglidein_only = True
        return caller

    async def post(self) -> None:
        if not self.caller.digest:
            self.caller.address = self.request.remote_ip or ""
        methods = self.without_token if self.caller.pyglidein_only else self.methods
        if reply := await jsonrpc.respond(methods, self.caller, bytes(self.body or b"")):
            self.send_json(reply)
        else:
            self.set_status(HTTPStatus.NO_CONTENT)
