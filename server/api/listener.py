"""Accepts connections, but never more than the descriptors allow.

Tornado's own loop accepts until none is left for the database, and then fails without a pause.
"""

import asyncio
import contextlib
import errno
import itertools
import socket
import ssl
import time
from collections.abc import Iterable, Sequence
from typing import Any

from tornado.httpserver import HTTPServer
from tornado.httputil import HTTPConnection, HTTPMessageDelegate

from glideway.server.api.links import Link, Links, TlsLink

_PAUSE_SECONDS, _SWEEP_SECONDS = 0.05, 5
_BURST = 128  # connections that are accepted together, so that their reports share a commit
_EXHAUSTED = (errno.EMFILE, errno.ENFILE)


class Listener(HTTPServer):
    """An HTTP server whose connections are `Link`s."""

    _tasks: Sequence[asyncio.Task[None]] = ()

    def accept_on(self, sockets: Iterable[socket.socket], links: Links) -> None:
        """Serves these listening sockets until `stop`, which closes them."""
        self._links = links
        accepting = [asyncio.create_task(self._accept(each)) for each in sockets]
        self._tasks = [*accepting, asyncio.create_task(self._sweep())]

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()

    def start_request(
        self, server_conn: object, request_conn: HTTPConnection
    ) -> HTTPMessageDelegate:
        """Tornado calls this when a connection begins to wait for its next request."""
        if isinstance(link := getattr(server_conn, "stream", None), Link):
            link.release()
        return super().start_request(server_conn, request_conn)

    async def _accept(self, listening: socket.socket) -> None:
        links = self._links
        with listening:
            for count in itertools.count(1):
                try:
                    connection, address = await _next_connection(listening)
                except OSError as error:
                    if error.errno in _EXHAUSTED:  # something else has used up the reserve
                        links.make_room()
                    if error.errno != errno.ECONNABORTED:
                        await asyncio.sleep(_PAUSE_SECONDS)
                    continue
                while links.is_full() and not links.make_room():
                    await asyncio.sleep(_PAUSE_SECONDS)
                self._serve(connection, address)
                if count % _BURST == 0:  # accepting does not yield while more are waiting
                    await asyncio.sleep(0)

    def _serve(self, connection: socket.socket, address: Any) -> None:
        if not isinstance(tls := self.ssl_options, ssl.SSLContext):
            self.handle_stream(Link(connection, self._links), address)
            return
        try:
            wrapped = tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
        except OSError:  # the peer has left already
            connection.close()
        else:
            self.handle_stream(TlsLink(wrapped, self._links), address)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            self._links.sweep(time.monotonic())


async def _next_connection(listening: socket.socket) -> tuple[socket.socket, Any]:
    """Like `loop.sock_accept`, which logs an error if it is cancelled just as a peer connects."""
    loop = asyncio.get_running_loop()
    while True:
        with contextlib.suppress(BlockingIOError):
            return listening.accept()
        waiting = asyncio.Event()
        loop.add_reader(listening, waiting.set)
        try:
            await waiting.wait()
        finally:
            loop.remove_reader(listening)
