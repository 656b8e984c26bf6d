"""Sockets to statsd, Carbon and Logstash. These never reply: they only close a connection."""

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
    """Turns a socket's error into a SinkError that names the service and its setting."""
    try:
        yield
    except (OSError, UnicodeError) as error:  # the second is for a malformed host name
        cause = getattr(error, "strerror", None) or error
        raise SinkError(
            f"cannot reach {service} at {address} ({cause}); "
            f"check that it is running, and that the `{service.lower()}` setting is right"
        ) from None


def accepts_tcp(address: Address) -> bool:
    try:
        socket.create_connection(address, timeout=3).close()
    except OSError:
        return False
    return True


def connect(address: Address, timeout: float) -> socket.socket:
    """Returns a TCP connection with keep-alive, so that `check_open` notices a dead host."""
    connection = socket.create_connection(address, timeout)
    connection.settimeout(TIMEOUT_SECONDS)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        if hasattr(socket, option):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    return connection


def deliver(address: tuple[str, int], data: bytes) -> None:
    """Sends data on a new connection, and waits for the close that shows the peer has read it."""
    with socket.create_connection(address, TIMEOUT_SECONDS) as connection:
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        if connection.recv(1):
            raise ConnectionError("it answered, which a plain TCP input never does")


def check_open(connection: socket.socket, wait: float = 0) -> None:
    """Raises OSError if the peer has closed a stream, or has refused a datagram."""
    with selectors.DefaultSelector() as selector:  # select() fails past 1,024 open files
        selector.register(connection, selectors.EVENT_READ)
        if selector.select(wait) and not connection.recv(4096):
            raise ConnectionError("it closed the connection")
