"""Live gauges, sent to statsd over TCP where it offers that, and else over paced UDP."""

import socket
import time
from collections.abc import Sequence

from statsd import StatsClient

from glideway.common.config.units import Address
from glideway.server.sinks import sockets

_CONNECT_SECONDS = 1.5
_REFUSAL_SECONDS = 0.1  # for word of a closed UDP port to come back
_DATAGRAM_BYTES = 1400
_STREAM_BYTES = 16384
_BURST_GAUGES = 500  # statsd loses most of a larger burst of UDP
_BURST_SECONDS = 0.02


class _Client(StatsClient):  # type: ignore[misc]
    """Writes to our socket, since the package's own clients hide errors."""

    def __init__(self, connection: socket.socket, packet_bytes: int) -> None:
        self._sock, self._prefix, self._maxudpsize = connection, None, packet_bytes

    def _send(self, data: str) -> None:
        self._sock.sendall(f"{data}\n".encode("ascii"))


class Statsd:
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
        # Silence may be a firewall that lets only UDP pass. After TCP has worked it is a dead
        # host, which UDP would hide.
        if had_tcp and not isinstance(error, ConnectionRefusedError):
            raise
    return _connect_udp(address)


def _connect_udp(address: Address) -> socket.socket:
    choices = socket.getaddrinfo(*address, type=socket.SOCK_DGRAM)
    # A stock statsd listens on IPv4 alone, though `localhost` may name ::1 first.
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
