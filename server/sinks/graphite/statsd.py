"""Sends gauges to statsd: over TCP if statsd offers it, and otherwise over paced UDP."""

import socket
import time
from collections.abc import Callable, Sequence

from statsd import StatsClient

from glideway.common.config.units import Address
from glideway.server.sinks import sockets

HANG_SECONDS = 3.0
PROBE_SECONDS = 1.0  # between probes
_CONNECT_SECONDS = 1.5
_REFUSAL_SECONDS = 0.1  # how long to wait for the refusal from a closed UDP port
_STREAM_BYTES = 16384
_DATAGRAM_BYTES = 1400
_BURST_GAUGES = 500  # statsd loses most of a larger burst over UDP
_BURST_SECONDS = 0.02


class _Client(StatsClient):  # type: ignore[misc]
    """The statsd package's client, handing its packets to a function of ours.

    The package's UDP client ignores all errors. Its TCP client loses a send before it notices a
    dead connection, and does not show its socket. So we override `_send`, which is not public.
    This is the only such place, and setup.py bounds the package's version for it.
    """

    def __init__(self, write: Callable[[bytes], None], packet_bytes: int) -> None:
        super().__init__("127.0.0.1", maxudpsize=packet_bytes)
        self.close()  # its own socket, which is never used
        self._write = write

    def _send(self, data: str) -> None:
        self._write(f"{data}\n".encode("ascii"))


class Statsd:
    """A client of statsd, on which a failed delivery raises SinkError.

    statsd never answers, but over TCP it closes a connection once it has read it. Its flushes run
    in the same event loop. So it has flushed a gauge if it has read it, has gone on closing probes
    for longer than the time between flushes, and is still the same process, which an idle
    connection shows. Over UDP nothing shows more than that the port is open.
    """

    def __init__(self, address: Address, *, had_tcp: bool = False) -> None:
        self._address = address
        with sockets.explained("statsd", address):
            self._socket = _connect(address, had_tcp)
        self.uses_tcp = self._socket.type == socket.SOCK_STREAM
        self._probe_at = 0.0

    def send(self, gauges: Sequence[tuple[str, float]]) -> None:
        with sockets.explained("statsd", self._address):
            if self.uses_tcp:
                sockets.deliver(self._address, _packets(gauges, _STREAM_BYTES))
                return
            for start in range(0, len(gauges), _BURST_GAUGES):
                for packet in _packets(gauges[start : start + _BURST_GAUGES], _DATAGRAM_BYTES):
                    self._socket.sendall(packet)
                time.sleep(_BURST_SECONDS)

    def check(self) -> None:
        """Raises SinkError if statsd hangs, has closed the connection or has refused a datagram."""
        with sockets.explained("statsd", self._address):
            if not self.uses_tcp:
                self._socket.send(b"")  # statsd ignores it, and a closed port refuses it
            elif time.monotonic() >= self._probe_at:
                sockets.probe(self._address, HANG_SECONDS)
                self._probe_at = time.monotonic() + PROBE_SECONDS
            sockets.check_open(self._socket)

    def close(self) -> None:
        self._socket.close()


def _packets(gauges: Sequence[tuple[str, float]], packet_bytes: int) -> list[bytes]:
    packets: list[bytes] = []
    with _Client(packets.append, packet_bytes).pipeline() as pipeline:
        for path, value in gauges:
            pipeline.gauge(path, value)
    return packets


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
