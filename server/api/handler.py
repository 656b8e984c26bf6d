"""What is checked before a request is served: its origin and its token."""

import contextlib
from collections.abc import Callable
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

import msgspec
from tornado.httputil import HTTPServerRequest
from tornado.web import RequestHandler

from glideway.common.config.units import is_loopback
from glideway.common.errors import RpcError, StateError
from glideway.common.messages.calls import ErrorCode
from glideway.server.api import jsonrpc
from glideway.server.auth.caller import Caller
from glideway.server.service import Service
from glideway.server.settings import ServerSettings

_HTTP_STATUS: dict[int, int] = {
    ErrorCode.UNAUTHORIZED: 401,
    ErrorCode.FORBIDDEN: 403,
    ErrorCode.INVALID_REQUEST: 413,
    ErrorCode.INVALID_PARAMS: 422,
    ErrorCode.TOO_FAST: 429,
    ErrorCode.INTERNAL_ERROR: 500,
    ErrorCode.UNAVAILABLE: 503,
}


def check_origin(request: HTTPServerRequest, settings: ServerSettings) -> None:
    """Keeps other people's web pages from using a visitor's browser against us."""
    if settings.no_auth and not is_loopback(request.host_name):  # DNS rebinding
        raise RpcError(ErrorCode.FORBIDDEN, "under --no-auth, call localhost or 127.0.0.1")
    origin = request.headers.get("Origin", "").lower()
    if not origin or origin in (each.lower().rstrip("/") for each in settings.allowed_origins):
        return
    with contextlib.suppress(ValueError):
        if urlsplit(origin).netloc == request.host.lower():
            return
    raise RpcError(ErrorCode.FORBIDDEN, "this origin is not in the server's `allowed_origins`")


async def identify(
    request: HTTPServerRequest,
    service: Service,
    by_address: Callable[[str], Caller | None] = lambda _: None,
) -> Caller:
    """Raises RpcError or StateError. `by_address` may let in a caller without a token."""
    check_origin(request, service.settings)
    headers, address = request.headers, request.remote_ip or ""
    if service.settings.no_auth:
        return service.gate.anyone(None if "Upgrade" in headers else address)
    if "Authorization" not in headers and (caller := by_address(address)):
        return caller
    return await service.gate.admit(headers.get("Authorization", ""))


def refusal(error: RpcError | StateError) -> tuple[HTTPStatus, dict[str, str], bytes]:
    """The status, the headers and the JSON of the reply."""
    if isinstance(error, StateError):
        error = RpcError(ErrorCode.UNAVAILABLE, jsonrpc.NO_DISK)
    headers = {"WWW-Authenticate": "Bearer"} if error.code == ErrorCode.UNAUTHORIZED else {}
    json = msgspec.json.encode(jsonrpc.error_reply(error.code, str(error)))
    return HTTPStatus(_HTTP_STATUS[error.code]), headers, json


class GuardedHandler(RequestHandler):
    """For a GET that needs a token. A subclass refuses a request by raising RpcError."""

    caller: Caller

    def initialize(self, service: Service) -> None:
        self.service = service

    async def prepare(self) -> None:
        self.caller = await identify(self.request, self.service)

    def write_error(self, status_code: int, **details: Any) -> None:
        error = details.get("exc_info", (None, None))[1]
        if not isinstance(error, RpcError | StateError):
            super().write_error(status_code, **details)
            return
        status, headers, json = refusal(error)
        self.set_status(status.value)
        for name, value in {"Content-Type": "application/json", **headers}.items():
            self.set_header(name, value)
        self.finish(json)

    def log_exception(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        if not isinstance(error, RpcError | StateError):
            super().log_exception(kind, error, trace)
