"""JSON-RPC over a WebSocket."""

import asyncio
import contextlib
import math
import time
from typing import Any

from tornado.iostream import StreamClosedError
from tornado.websocket import WebSocketClosedError, WebSocketHandler

from glideway.server.api import jsonrpc
from glideway.server.api.connections import Connections
from glideway.server.api.http import GuardedHandler


class RpcSocket(GuardedHandler, WebSocketHandler):
    """One open connection, over which a caller sends calls and a site is pushed allocations."""

    methods: jsonrpc.Methods
    connections: Connections
    takes_turns = True
    _notice: asyncio.Future[None] | None = None

    def check_origin(self, origin: str) -> bool:
        return True  # prepare() has checked it already

    def open(self, *_: Any, **__: Any) -> None:
        self.set_nodelay(True)
        self._note_life()
        self.connections.add(self)
        if self.auth.is_revoked(self.caller):  # during the handshake, where close_revoked missed it
            self.close()

    async def on_message(self, message: str | bytes) -> None:
        # Tornado reads on only when this returns, so a peer that does not read stalls itself.
        if self.auth.is_revoked(self.caller):
            return
        self.heard_at = math.inf  # pongs are not read during a call, so this is no silence
        reply = await jsonrpc.respond(self.methods, self.caller, message)
        self._note_life()
        if reply:
            with contextlib.suppress(WebSocketClosedError):
                await self.write_message(reply)
        else:
            await asyncio.sleep(0)  # or a stream of notifications would keep the event loop

    def on_ping(self, data: bytes) -> None:
        self._note_life()

    def on_pong(self, data: bytes) -> None:
        self._note_life()

    def probe(self) -> None:
        with contextlib.suppress(WebSocketClosedError, StreamClosedError):
            self.ping()

    def notify(self, message: bytes) -> None:
        if self._notice and not self._notice.done():  # the peer has not read the previous one
            self.close()
            return
        with contextlib.suppress(WebSocketClosedError):
            self._notice = self.write_message(message)
            self._notice.add_done_callback(lambda sent: sent.cancelled() or sent.exception())

    def on_close(self) -> None:
        self.connections.discard(self)

    def _note_life(self) -> None:
        self.heard_at = time.monotonic()
