"""Connections to services that never answer, where a close is the only sign of trouble."""

import selectors
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from glideway.common.config.units import Address
from glideway.common.errors import SinkError

TIMEOUT_SECONDS = 10.0
_KEEPALIVE = {"TCP_KEEPIDLE": 1, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 3}  # a dead host shows in 4 s


@contextmanager
def explained(service: str, address: Address) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:  # the second is for a malformed host name
        cause = getattr(error, "strerror", None) or error
        raise SinkError(
            f"cannot reach {service} at {address} ({cause}); "
            f"check that it runs, and the `{service.lower()}` setting"
        ) from None


def connect(address: Address, timeout: float) -> socket.socket:
    connection = socket.create_connection(address, timeout)
    connection.settimeout(TIMEOUT_SECONDS)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        if hasattr(socket, option):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    return connection


def deliver(address: tuple[str, int], data: bytes) -> None:
    """The peer closes its side once it has read ours to the end: the only receipt there is."""
    with socket.create_connection(address, TIMEOUT_SECONDS) as connection:
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        if connection.recv(1):
            raise ConnectionError("it answered, which a plain TCP input never does")


def check_open(connection: socket.socket, wait: float = 0) -> None:
    """Raises OSError if the peer has closed a stream, or has refused a datagram."""
    with selectors.DefaultSelector() as selector:  # select() fails beside 1,024 clients
        selector.register(connection, selectors.EVENT_READ)
        if selector.select(wait) and not connection.recv(4096):
            raise ConnectionError("it closed the connection")
