"""Decides whether this server is active or a standby.

Only the active server grants glideins and reads from the message brokers.
"""

import asyncio
import logging
import ssl
from collections.abc import Callable
from typing import Literal

import msgspec

from glideway.common.errors import RpcError
from glideway.common.http import HttpClient, HttpError
from glideway.common.messages.calls import ErrorCode, NoParameters
from glideway.common.retry import ErrorLatch
from glideway.server.auth.caller import Caller

log = logging.getLogger(__name__)
PAUSE = "the server is a standby"
NO_PROMOTION = (
    "servers on PostgreSQL need no promotion: when the active one stops, another takes over"
)
_ASK_SECONDS, _TIMEOUT_SECONDS = 1, 5


class Health(msgspec.Struct):
    """The reply to `/health`."""

    role: Literal["active", "standby"]


class Standby:
    """This server's role. Without a `primary`, it is always active.

    With one, it is a standby, except from the time that an admin promotes it until the primary is
    back. `on_change` is called after each change of role.

    A server that has `shared` its database runs its service only while it is active.
    """

    def __init__(
        self, primary: str | None, on_change: Callable[[], None], *, shared: bool = False
    ) -> None:
        self.shared = shared
        self._primary, self._on_change = primary, on_change
        self.active = asyncio.Event()
        if not primary:
            self.active.set()

    @property
    def pause(self) -> str | None:
        """Why no glideins are granted, or None while the server is active."""
        return None if self.active.is_set() else PAUSE

    async def promote(self, caller: Caller, _: NoParameters) -> None:
        caller.require_admin()
        if self.shared:
            raise RpcError(ErrorCode.FORBIDDEN, NO_PROMOTION)
        if not self._primary:
            problem = "this server is not a standby; give the standby's URL with --server"
            raise RpcError(ErrorCode.FORBIDDEN, problem)
        if await role_of(self._primary) == "active":
            raise RpcError(ErrorCode.FORBIDDEN, f"{self._primary} is active; stop it first")
        log.warning(
            "promoted by %s; this server is active until %s is back", caller.name, self._primary
        )
        self.active.set()
        self._on_change()

    async def run(self) -> None:
        """Watches the primary, and becomes a standby again once that is active."""
        primary_error = ErrorLatch(log, f"{self._primary} is active")
        while self._primary:
            is_active = await role_of(self._primary) == "active"
            primary_error.update(
                None if is_active else f"{self._primary} does not answer as active"
            )
            if is_active and self.active.is_set():
                log.warning("%s is back, so this server is a standby again", self._primary)
                self.active.clear()
                self._on_change()
            await asyncio.sleep(_ASK_SECONDS)


async def role_of(server: str) -> str | None:
    """Returns the role of the server at a URL, or None if no Glideway server answers there."""
    url = server.rstrip("/").removesuffix("/jsonrpc") + "/health"
    # We send no secret, and an answer can only make us a standby. If certificates were checked,
    # an expired one would make a live server look dead, and both would allocate.
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    client = HttpClient(timeout=_TIMEOUT_SECONDS, max_reply_bytes=4096, tls=tls)
    try:
        reply = await client.request_async("GET", url)
        return msgspec.json.decode(reply.body, type=Health).role if reply.status == 200 else None
    except (HttpError, ValueError, RecursionError):
        return None
