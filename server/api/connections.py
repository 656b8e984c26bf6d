"""The open WebSockets: pushing to them, and closing them."""

import asyncio
import logging
import time
from typing import Protocol

from glideway.common.messages.glideins import Allocation
from glideway.common.messages.problems import Code, Problem, problem
from glideway.server.api.jsonrpc import notification
from glideway.server.api.links import Links
from glideway.server.auth.authenticator import Authenticator
from glideway.server.auth.caller import Caller

log = logging.getLogger(__name__)
POLICY_VIOLATION, GOING_AWAY = 1008, 1001  # WebSocket close codes
SILENCE_SECONDS = 30


class Connection(Protocol):
    """What `Connections` needs of an open WebSocket."""

    caller: Caller
    heard_at: float  # by time.monotonic()

    def probe(self) -> None: ...

    def notify(self, message: bytes) -> None: ...

    def close(self, code: int | None = None, reason: str | None = None) -> None: ...


class Connections(set[Connection]):
    """The set of open WebSockets."""

    links: Links | None = None  # all TCP connections, once the server listens
    _checked_tokens: object = None

    def sites(self) -> set[str | None]:
        """Returns the sites that are connected."""
        return {connection.caller.site for connection in self}

    def problems(self) -> list[Problem]:
        shortage = self.links.shortage if self.links else None
        return [problem(Code.OPEN_FILES, shortage)] if shortage else []

    def push(self, allocations: dict[str, Allocation]) -> None:
        """Sends each allocation to the connections of its site."""
        for connection in list(self) if allocations else ():
            if allocation := allocations.get(connection.caller.site or ""):
                connection.notify(notification("allocation", allocation))

    def close_all(self, reason: str) -> None:
        for connection in list(self):
            connection.close(GOING_AWAY, reason)

    async def close_dead(self) -> None:
        """Pings the connections that have been silent, and closes those that do not answer.

        Tornado's own pings would go to all connections, although our clients ping us anyway.
        """
        while True:
            began = time.monotonic()
            silent = [each for each in self if began - each.heard_at > SILENCE_SECONDS]
            for connection in silent:
                connection.probe()
            await asyncio.sleep(SILENCE_SECONDS / 2)
            for connection in (each for each in silent if each.heard_at < began):
                connection.close(GOING_AWAY, "a ping went unanswered")

    def close_revoked(self, auth: Authenticator) -> None:
        """Closes the connections whose token has been revoked since the last call."""
        if auth.tokens is self._checked_tokens:  # each change makes a new dict
            return
        self._checked_tokens = auth.tokens
        for connection in [each for each in self if auth.is_revoked(each.caller)]:
            log.info("closing a connection of the revoked token %s", connection.caller.name)
            self.discard(connection)
            connection.close(POLICY_VIOLATION, "the token was revoked")
        auth.end_revoked_shares()
