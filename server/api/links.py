"""The server's TCP connections: how many fit, who holds each, and which one gives way.

A link is *seated* while it is a known caller's WebSocket, or carries such a caller's request. All
others are *guests*: strangers, idle keep-alives, and callers for whom no seat was left. Guests are
served too, but the oldest is closed when its descriptor is needed. A site's WebSocket gets a seat
or a refusal, since as a guest it would be closed and come back without a pause.
"""

import time
from typing import Any

from tornado.httputil import HTTPServerRequest
from tornado.iostream import IOStream, SSLIOStream

from glideway.common.errors import RpcError
from glideway.common.messages.calls import ErrorCode
from glideway.server.auth.caller import Caller
from glideway.server.auth.share import Share

WRITE_SECONDS = 30  # for which a peer may read nothing of an answer
GRACE_SECONDS = 0.5  # for which a guest is safe
MAX_PER_TOKEN = 256
_RESERVED = 128  # descriptors for databases, sinks and child processes
_CALM_SECONDS = 60  # without a shortage, after which it counts as over


class Links:
    """All open links, within a limit of so many descriptors."""

    def __init__(self, descriptors: int) -> None:
        self._descriptors = descriptors
        self.room = descriptors - min(_RESERVED, descriptors // 2)
        self.seats = self.room - self.room // 8
        self.per_token = min(MAX_PER_TOKEN, max(1, self.room // 8))
        self.seated: set[Link] = set()
        self.guests: dict[Link, float] = {}  # with the time since when, the oldest first
        self.shortage: str | None = None  # for `status` and the log
        self._short_at = 0.0

    def is_full(self) -> bool:
        return len(self.seated) + len(self.guests) >= self.room

    def make_room(self) -> bool:
        """Closes the oldest guest, or returns False if all are still safe."""
        self.note_shortage()
        for link, since in self.guests.items():
            if time.monotonic() - since >= GRACE_SECONDS:
                link.close()
                return True
            break
        return False

    def note_shortage(self) -> None:
        self._short_at = time.monotonic()
        self.shortage = (
            f"the server's limit of {self._descriptors:,} open files is too low for its "
            f"connections: up to {self.seats:,} stay open, and the others are refused or "
            "soon closed; raise the hard limit (`LimitNOFILE`, or `ulimit -Hn`) and restart it"
        )

    def sweep(self, now: float) -> None:
        """Closes the links whose peer has stopped reading, and notes the end of a shortage."""
        for link in [*self.seated, *self.guests]:
            if link.unread and now - link.progress_at > WRITE_SECONDS:
                link.close()
        if now - self._short_at > _CALM_SECONDS and len(self.seated) < self.seats:
            self.shortage = None


class Link(IOStream):
    """One connection. It counts the bytes that its peer has yet to read."""

    def __init__(self, socket: Any, links: Links) -> None:
        super().__init__(socket)
        self.unread, self.progress_at = 0, 0.0
        self._links = links
        self._share: Share | None = None
        links.guests[self] = time.monotonic()

    def hold(self, share: Share, *, needs_seat: bool) -> None:
        """Counts the link against a share, and seats it if it can. Raises RpcError."""
        links = self._links
        if self.closed():
            return
        self._leave_share()
        if len(share.links) >= links.per_token:
            problem = f"a token can use {links.per_token} connections at once; close some"
            raise RpcError(ErrorCode.TOO_FAST, problem)
        if len(links.seated) < links.seats:
            links.guests.pop(self, None)
            links.seated.add(self)
        else:
            links.note_shortage()
            if needs_seat:
                problem = "the server has no room for another WebSocket; tell its operator"
                raise RpcError(ErrorCode.UNAVAILABLE, problem)
        self._share = share
        share.links.add(self)

    def release(self) -> None:
        """Makes the link a guest again, once its request is answered."""
        if self._share:
            self._leave()
            self._links.guests[self] = time.monotonic()

    def write(self, data: bytes | memoryview) -> Any:
        if not self.unread:
            self.progress_at = time.monotonic()
        self.unread += len(data)
        return super().write(data)

    def write_to_fd(self, data: memoryview) -> int:
        if written := super().write_to_fd(data):
            self.unread -= written
            if self.unread:
                self.progress_at = time.monotonic()
        return written

    def close_fd(self) -> None:
        self._leave()
        super().close_fd()

    def _leave(self) -> None:
        self._leave_share()
        self._links.seated.discard(self)
        self._links.guests.pop(self, None)

    def _leave_share(self) -> None:
        if self._share:
            self._share.links.discard(self)
            self._share = None


class TlsLink(Link, SSLIOStream):
    """A link over TLS."""


def hold(request: HTTPServerRequest, caller: Caller) -> None:
    """Counts the request's connection against its caller's share. Raises RpcError to refuse it."""
    if isinstance(link := getattr(request.connection, "stream", None), Link):
        link.hold(caller.share, needs_seat=caller.role == "site" and "Upgrade" in request.headers)
