"""Sends gauges to statsd: over TCP if statsd offers it, and otherwise over paced UDP."""

import math
import socket
import time
from collections.abc import Sequence

from statsd import StatsClient, TCPStatsClient

from glideway.common.config.units import Address
from glideway.server.sinks import sockets

_CONNECT_SECONDS = 1.5
_REFUSAL_SECONDS = 0.1  # how long to wait for the refusal from a closed UDP port
_IDLE_SECONDS = 1.0  # a TCP connection that was idle for longer is not used again
_DATAGRAM_BYTES = 1400
_BURST_GAUGES = 500  # statsd loses most of a larger burst over UDP
_BURST_SECONDS = 0.02


class Statsd:
    """Wraps the statsd package's clients so that a failed delivery raises SinkError.

    The UDP client ignores all errors. The TCP client does not notice that its connection is dead
    until one send has been lost. Neither exposes its socket, so we watch statsd through a socket
    of our own, to the same address.
    """

    def __init__(self, address: Address, *, had_tcp: bool = False) -> None:
        self._address = address
        self._sent_at = -math.inf
        with sockets.explained("statsd", address):
            self._watch = _connect(address, had_tcp)
            self.uses_tcp = self._watch.type == socket.SOCK_STREAM
            host, _ = socket.getnameinfo(
                self._watch.getpeername(), socket.NI_NUMERICHOST | socket.NI_NUMERICSERV
            )
            target = {
                "host": host,
                "port": address.port,
                "ipv6": self._watch.family == socket.AF_INET6,
            }
            if self.uses_tcp:
                self._client = TCPStatsClient(**target, timeout=sockets.TIMEOUT_SECONDS)
            else:
                self._client = StatsClient(**target, maxudpsize=_DATAGRAM_BYTES)

    def send(self, gauges: Sequence[tuple[str, float]]) -> None:
        with sockets.explained("statsd", self._address):
            for start in range(0, len(gauges), _BURST_GAUGES):
                self._send_burst(gauges[start : start + _BURST_GAUGES])

    def check(self) -> None:
        """Raises SinkError if statsd has closed the connection or has refused a datagram."""
        with sockets.explained("statsd", self._address):
            if not self.uses_tcp:
                self._watch.send(b"")  # statsd ignores it, and a closed port refuses it
            sockets.check_open(self._watch)

    def close(self) -> None:
        self._client.close()
        self._watch.close()

    def _send_burst(self, gauges: Sequence[tuple[str, float]]) -> None:
        if self.uses_tcp and time.monotonic() - self._sent_at > _IDLE_SECONDS:
            self._client.reconnect()  # it has no keep-alive, so a firewall may have dropped it
        with self._client.pipeline() as pipeline:
            for path, value in gauges:
                pipeline.gauge(path, value)
        self._sent_at = time.monotonic()
        if not self.uses_tcp:
            self.check()  # meets the same error that the client has just ignored, if any
            time.sleep(_BURST_SECONDS)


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
