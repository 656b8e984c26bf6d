"""Sends points, each with its own time, to Carbon's plain-text port."""

from collections.abc import Iterable

import graphyte

from glideway.common.config.units import Address
from glideway.server.settings import STATSD_NAMESPACE
from glideway.server.sinks import sockets
from glideway.server.sinks.graphite.series import Point


class Carbon:
    """A client of Carbon. It keeps an idle connection, whose close shows even a short restart."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._sender = graphyte.Sender(*address)  # only for its lines: it hides a hung Carbon
        with sockets.explained("Carbon", address):
            self._watch = sockets.connect(address, sockets.TIMEOUT_SECONDS)

    def send(self, points: Iterable[Point], root: str = f"{STATSD_NAMESPACE}.") -> None:
        """Returns once Carbon has read the points."""
        build = self._sender.build_message
        # Times are rounded down here, since graphyte could round one up into the next step.
        lines = (build(root + path, value, int(time)) for path, value, time in points)
        with sockets.explained("Carbon", self._address):
            sockets.deliver(self._address, lines)

    def probe(self) -> None:
        """Raises SinkError if Carbon hangs."""
        with sockets.explained("Carbon", self._address):
            sockets.probe(self._address)

    def check(self) -> None:
        """Raises SinkError if Carbon has stopped since we connected."""
        with sockets.explained("Carbon", self._address):
            sockets.check_open(self._watch)

    def close(self) -> None:
        self._watch.close()
