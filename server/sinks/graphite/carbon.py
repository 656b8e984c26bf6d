"""Points that carry their own time, sent to Carbon's plain-text port."""

from collections.abc import Iterable

import graphyte

from glideway.common.config.units import Address
from glideway.server.settings import STATSD_NAMESPACE
from glideway.server.sinks import sockets

Point = tuple[str, float, float]  # path, value, time


class _Sender(graphyte.Sender):  # type: ignore[misc]
    def send_message(self, message: bytes) -> None:
        sockets.deliver((self.host, self.port), message)


class Carbon:
    """Holds an idle connection, whose close shows even a short restart."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._sender = _Sender(*address, raise_send_errors=True)
        with sockets.explained("Carbon", address):
            self._watch = sockets.connect(address, sockets.TIMEOUT_SECONDS)

    def send(self, points: Iterable[Point], root: str = f"{STATSD_NAMESPACE}.") -> None:
        """Returns once Carbon has read them. With no points, it shows that Carbon is not hung."""
        build = self._sender.build_message  # it would round a time up into the next step
        lines = b"".join(build(root + path, value, int(time)) for path, value, time in points)
        with sockets.explained("Carbon", self._address):
            self._sender.send_socket(lines)

    def check(self) -> None:
        with sockets.explained("Carbon", self._address):
            sockets.check_open(self._watch)

    def close(self) -> None:
        self._watch.close()
