"""Sends gauges to statsd: over TCP if statsd offers it, and otherwise over paced UDP."""

import socket
import time
from collections.abc import Sequence

from statsd import StatsClient

from glideway.common.config.units import Address
from glideway.server.sinks import sockets

_CONNECT_SECONDS = 1.5
_REFUSAL_SECONDS = 0.1  # how long to wait for the refusal from a closed UDP port
_STREAM_BYTES = 16384
_DATAGRAM_BYTES = 1400
_BURST_GAUGES = 500  # statsd loses most of a larger burst over UDP
_BURST_SECONDS = 0.02


class _Client(StatsClient):  # type: ignore[misc]
    """The statsd package's client, writing to a socket that we can watch.

    The package's UDP client ignores all errors. Its TCP client loses a send before it notices a
    dead connection, and does not show its socket. So we override `_send`, which is not public.
    This is the only such place, and setup.py bounds the package's version for it.
    """

    def __init__(self, connection: socket.socket, packet_bytes: int) -> None:
        super().__init__("127.0.0.1", maxudpsize=packet_bytes)
        self.close()  # its own socket, which is never used
        self._connection = connection

    def _send(self, data: str) -> None:
        self._connection.sendall(f"{data}\n".encode("ascii"))


class Statsd:
    """A connection to statsd, on which a failed delivery raises SinkError."""

    def __init__(self, address: Address, *, had_tcp: bool = False) -> None:
        self._address = address
        with sockets.explained("statsd", address):
            self._socket = _connect(address, had_tcp)
        self.uses_tcp = self._socket.type == socket.SOCK_STREAM
        self._client = _Client(self._socket, _STREAM_BYTES if self.uses_tcp else _DATAGRAM_BYTES)

    def send(self, gauges: Sequence[tuple[str, float]]) -> None:
        with sockets.explained("statsd", self._address):
            for start in range(0, len(gauges), _BURST_GAUGES):
                with self._client.pipeline() as pipeline:
                    for path, value in gauges[start : start + _BURST_GAUGES]:
                        pipeline.gauge(path, value)
                if not self.uses_tcp:
                    time.sleep(_BURST_SECONDS)

    def check(self) -> None:
        """Raises SinkError if statsd has closed the connection or has refused a datagram."""
        with sockets.explained("statsd", self._address):
            if not self.uses_tcp:
                self._socket.send(b"")  # statsd ignores it, and a closed port refuses it
            sockets.check_open(self._socket)

    def close(self) -> None:
        self._socket.close()


def _connect(address: Address, had_tcp: bool) -> socket.socket:
    try:
        return sockets.connect(address, _CONNECT_SECONDS)
    except OSError as error:
        # No answer may mean a firewall that lets only UDP pass. But if TCP has worked before, it
        # means a dead host, which UDP would hide.
        if had_tcp and not isinstance(error, ConnectionRefusedError):
            raise
    return _connect_udp(address)


def _connect_udp(address: Address) -> socket.socket:
    choices = socket.getaddrinfo(*address, type=socket.SOCK_DGRAM)
    # By default statsd listens only on IPv4, though `localhost` may resolve to ::1 first.
    family, kind, _, _, target = min(choices, key=lambda choice: choice[0] != socket.AF_INET)
    connection = socket.socket(family, kind)
    try:
        connection.settimeout(sockets.TIMEOUT_SECONDS)
        connection.connect(target)
        connection.send(b"")
        sockets.check_open(connection, _REFUSAL_SECONDS)
    except OSError:
        connection.close()
        raise
    return connection
