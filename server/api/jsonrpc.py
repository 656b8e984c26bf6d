"""JSON-RPC 2.0 on top of jsonrpcserver.

On its own, that library fails a whole batch for one bad member, accepts NaN and shows callers
the text of our exceptions. So decoding and checking happen here, and it only dispatches.
"""

import asyncio
import functools
import inspect
import logging
from collections.abc import Awaitable, Callable
from typing import Any, Literal, TypeVar

import jsonrpcserver
import msgspec
from jsonrpcserver import Result

from glideway.common.errors import RpcError, StateError
from glideway.common.messages.calls import ErrorCode
from glideway.common.retry import ErrorLatch
from glideway.server.auth.caller import Caller

log = logging.getLogger(__name__)
P = TypeVar("P", bound=msgspec.Struct)
Method = Callable[..., Awaitable[Result]]
Methods = dict[str, Method]
MAX_DEPTH = 32
MAX_BATCH = 100
MAX_BATCH_BYTES = 4 << 20  # of answers, after which the rest of a batch is refused
COSTS = {"rank": 1 / 50}  # against the rate limit, in calls; a router calls once for every job
NO_DISK = "the server cannot use its disk or its database; try later"  # it names no path of ours
SEE_LOG = "the server's log has the cause"
_TOO_DEEP = f"nesting is limited to {MAX_DEPTH} levels"
_BATCH_FULL = f"this batch's answers have reached {MAX_BATCH_BYTES >> 20} MiB; send this call again"
_CONTAINERS = frozenset((dict, list))
_TITLES = {
    ErrorCode.PARSE_ERROR: "Parse error",
    ErrorCode.INVALID_REQUEST: "Invalid Request",
    ErrorCode.METHOD_NOT_FOUND: "Method not found",
    ErrorCode.INVALID_PARAMS: "Invalid params",
    ErrorCode.INTERNAL_ERROR: "Internal error",
    ErrorCode.UNAUTHORIZED: "Unauthorized",
    ErrorCode.FORBIDDEN: "Forbidden",
    ErrorCode.TOO_FAST: "Too many calls",
    ErrorCode.UNAVAILABLE: "Unavailable",
    ErrorCode.UNSUPPORTED: "Unsupported protocol",
}


class _Request(msgspec.Struct):
    jsonrpc: Literal["2.0"]
    method: str
    params: list[Any] | dict[str, Any] | msgspec.UnsetType = msgspec.UNSET
    id: str | int | float | None = None


def error_reply(code: int, cause: str, request_id: object = None) -> dict[str, Any]:
    """Returns a JSON-RPC error, with the code's title as `message` and the cause as `data`."""
    error = {"code": code, "message": _TITLES[ErrorCode(code)], "data": cause}
    return {"jsonrpc": "2.0", "error": error, "id": request_id}


def notification(method: str, params: object) -> bytes:
    """Returns the JSON of a call that expects no reply."""
    return msgspec.json.encode({"jsonrpc": "2.0", "method": method, "params": params})


def typed(handler: Callable[[Caller, P], Awaitable[object]], params: type[P]) -> Method:
    """Wraps a handler as a JSON-RPC method.

    The wrapper checks the parameters against `params`, and turns exceptions into error replies.
    """
    names = params.__struct_fields__
    disk = ErrorLatch(log, "")  # logs a cause once, however many calls it fails

    async def method(caller: Caller, /, *by_position: Any, **by_name: Any) -> Result:
        try:
            if len(by_position) > len(names):
                raise msgspec.ValidationError(f"the parameters are {', '.join(names)}")
            given = msgspec.convert(by_name or dict(zip(names, by_position, strict=False)), params)
        except msgspec.ValidationError as error:
            return _failure(ErrorCode.INVALID_PARAMS, str(error))
        try:
            return jsonrpcserver.Success(await handler(caller, given))
        except RpcError as error:
            return _failure(error.code, str(error))
        except StateError as error:
            disk.update(str(error))
            return _failure(ErrorCode.UNAVAILABLE, NO_DISK)
        except Exception:
            log.exception("a method failed")
            return _failure(ErrorCode.INTERNAL_ERROR, SEE_LOG)

    vars(method)["__signature__"] = inspect.signature(method)  # or each call computes it
    return method


def refusal(code: ErrorCode, cause: str) -> Method:
    """Returns a method that refuses every call, whatever its parameters."""

    async def method(*_: Any, **__: Any) -> Result:
        return _failure(code, cause)

    return method


async def respond(methods: Methods, caller: Caller, message: str | bytes) -> bytes | None:
    """Returns the reply to one message, or None if the message held only notifications."""
    try:
        return await caller.share.in_turn(functools.partial(_respond, methods, caller, message))
    except RpcError as error:
        caller.rate.allows()  # bad messages use up the allowance too
        return msgspec.json.encode(error_reply(error.code, str(error)))


async def _respond(methods: Methods, caller: Caller, message: str | bytes) -> bytes | None:
    if not isinstance(content := _decode(message), list):
        reply = await _answer(methods, caller, content)
        return msgspec.json.encode(reply) if reply else None
    replies, size = [], 0
    for request in content:
        began = await caller.share.begin()
        if reply := await _answer(methods, caller, request, is_full=size >= MAX_BATCH_BYTES):
            replies.append(msgspec.json.encode(reply))
            size += len(replies[-1])
        caller.share.charge(began)
        await asyncio.sleep(0)  # many methods never wait, and others' calls go in between
    return b"[%b]" % b",".join(replies) if replies else None


def _decode(message: str | bytes) -> Any:
    """Parses a message, and refuses one that is nested too deeply or is too large a batch."""
    try:
        content = msgspec.json.decode(message)
    except RecursionError:
        raise RpcError(ErrorCode.INVALID_REQUEST, _TOO_DEEP) from None
    except ValueError as error:
        raise RpcError(ErrorCode.PARSE_ERROR, str(error)) from None
    if isinstance(content, list) and not 0 < len(content) <= MAX_BATCH:
        raise RpcError(ErrorCode.INVALID_REQUEST, f"a batch holds 1 to {MAX_BATCH} calls")
    text = message.encode() if isinstance(message, str) else message
    if text.count(b"{") + text.count(b"[") <= MAX_DEPTH:
        return content
    level: list[Any] = [[content]]
    for _ in range(MAX_DEPTH + 1):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if type(child) in _CONTAINERS
        ]
        if not level:
            return content
    raise RpcError(ErrorCode.INVALID_REQUEST, _TOO_DEEP)


async def _answer(methods: Methods, caller: Caller, request: Any, is_full: bool = False) -> object:
    """Checks one call, counts it against the rate limit, and returns its reply, if any."""
    try:
        checked = msgspec.convert(request, _Request)
    except msgspec.ValidationError as error:
        caller.rate.allows()
        return error_reply(ErrorCode.INVALID_REQUEST, str(error))
    try:
        if is_full:
            raise RpcError(ErrorCode.TOO_FAST, _BATCH_FULL)
        caller.spend(COSTS.get(checked.method, 1))
    except RpcError as error:
        return error_reply(error.code, str(error), checked.id) if "id" in request else None
    return await jsonrpcserver.async_dispatch_to_serializable(
        request, methods, context=caller, deserializer=_as_it_is, validator=_as_it_is
    )


def _as_it_is(request: Any) -> Any:
    """Replaces the library's parsing and checking, which have been done already."""
    return request


def _failure(code: int, cause: str) -> Result:
    return jsonrpcserver.Error(code, _TITLES[ErrorCode(code)], cause)
