"""Calls by POST: JSON-RPC, and the TPV metascheduler's route.

They bypass Tornado's RequestHandler, which costs as much as storing a report.
"""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from functools import lru_cache
from http import HTTPStatus
from typing import Any

import msgspec
from tornado import httputil

from glideway.common.errors import RpcError, StateError
from glideway.common.messages.calls import MAX_MESSAGE_BYTES, ErrorCode
from glideway.server.api import handler, jsonrpc
from glideway.server.api.tpv import sorted_destinations
from glideway.server.auth.caller import Caller
from glideway.server.service import Service

log = logging.getLogger(__name__)
BODY_SECONDS = 60
_http_date = lru_cache(maxsize=1)(httputil.format_timestamp)


class Post(httputil.HTTPMessageDelegate, ABC):
    """One request. A stranger is refused before the body is read."""

    def __init__(self, service: Service, request: httputil.HTTPServerRequest) -> None:
        self.service, self.request = service, request
        self._connection: Any = request.connection
        self._body = bytearray()
        self._deadline: asyncio.TimerHandle | None = None

    @abstractmethod
    def by_address(self, address: str) -> Caller | None:
        """The caller without a token that this route lets in, if any."""

    @abstractmethod
    async def answer(self, caller: Caller, body: bytes) -> bytes | None:
        """The JSON to send, if any. Raises RpcError to refuse the request."""

    async def headers_received(self, *_: Any, **__: Any) -> None:
        try:
            self._caller = await handler.identify(self.request, self.service, self.by_address)
            length = self.request.headers.get("Content-Length", "")
            if length.isdecimal() and float(length) > MAX_MESSAGE_BYTES:
                raise RpcError(ErrorCode.INVALID_REQUEST, "a message is limited to 1 MiB")
        except (RpcError, StateError) as error:
            status, headers, json = handler.refusal(error)
            self._send(status, {**headers, "Connection": "close"}, json)  # the body stays unread
            return
        self._connection.set_max_body_size(MAX_MESSAGE_BYTES)
        self._connection.set_body_timeout(None)  # Tornado's own would start a task
        self._deadline = asyncio.get_running_loop().call_later(BODY_SECONDS, self._connection.close)

    def data_received(self, chunk: bytes) -> None:
        self._body += chunk

    def finish(self) -> None:
        self.on_connection_close()
        self._task = asyncio.create_task(self._reply())

    def on_connection_close(self) -> None:
        if self._deadline:
            self._deadline.cancel()

    async def _reply(self) -> None:
        try:
            reply = await self.answer(self._caller, bytes(self._body))
        except RpcError as error:
            self._send(*handler.refusal(error))
        except Exception:
            log.exception("a request failed")
            self._send(*handler.refusal(RpcError(ErrorCode.INTERNAL_ERROR, jsonrpc.SEE_LOG)))
        else:
            self._send(HTTPStatus.OK if reply else HTTPStatus.NO_CONTENT, {}, reply)

    def _send(self, status: HTTPStatus, more: dict[str, str], json: bytes | None) -> None:
        headers = httputil.HTTPHeaders()
        headers["Date"] = _http_date(int(time.time()))
        if json:
            headers["Content-Type"], headers["Content-Length"] = "application/json", str(len(json))
        for name, value in more.items():
            headers[name] = value
        start = httputil.ResponseStartLine("", status.value, status.phrase)
        self._connection.write_headers(start, headers, json)
        self._connection.finish()


class RpcPost(Post):
    def by_address(self, address: str) -> Caller | None:
        rate = self.service.gate.rate_of_network(address, self.service.settings.pyglidein_addresses)
        return Caller("site", "pyglidein", rate, pyglidein_only=True) if rate else None

    async def answer(self, caller: Caller, body: bytes) -> bytes | None:
        methods = self.service.pyglidein_methods if caller.pyglidein_only else self.service.methods
        return await jsonrpc.respond(methods, caller, body)


class ProcessDataPost(Post):
    def by_address(self, address: str) -> Caller | None:
        rate = self.service.gate.rate_of_network(address, self.service.settings.router_addresses)
        return Caller("reader", "router", rate) if rate else None

    async def answer(self, caller: Caller, body: bytes) -> bytes:
        caller.require_reader()
        caller.spend(jsonrpc.COSTS["rank"])
        try:
            names = sorted_destinations(self.service.router, body)
        except (ValueError, RecursionError) as error:
            raise RpcError(ErrorCode.INVALID_PARAMS, str(error)) from None
        return msgspec.json.encode({"sorted_destinations": names})


POSTS: dict[str, type[Post]] = {"jsonrpc": RpcPost, "process_data": ProcessDataPost}
