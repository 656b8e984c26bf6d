"""Sockets to statsd, Carbon and Logstash. These never reply: they only close a connection."""

import selectors
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from glideway.common.config.units import Address
from glideway.common.errors import SinkError
from glideway.server.sinks.batches import batches

TIMEOUT_SECONDS = 10.0
PIECE_BYTES = 64 * 1024  # what a service must read within the time-out
_KEEPALIVE = {"TCP_KEEPIDLE": 1, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 3}  # a dead host shows in 4 s


class _HangError(TimeoutError):
    """The peer's host took a connection, but the program did not read it."""


@contextmanager
def explained(service: str, address: Address) -> Iterator[None]:
    """Turns a socket's error into a SinkError that names the service and its setting."""
    try:
        yield
    except _HangError as error:
        raise SinkError(
            f"{service} at {address} hangs ({error}); "
            "check that it is not stopped or overloaded, or restart it"
        ) from None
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


def deliver(address: Address, lines: Iterable[bytes]) -> None:
    """Returns once the peer has read the lines, however long that takes while it makes progress.

    They go in small pieces, since the kernel's buffers would hide megabytes of progress.
    """
    for piece in batches(lines, PIECE_BYTES, len):
        _hand_over(address, b"".join(piece), TIMEOUT_SECONDS)


def probe(address: Address, timeout: float | None = None) -> None:
    """Raises OSError unless the program runs. The kernel accepts even for a frozen one."""
    _hand_over(address, b"", timeout or TIMEOUT_SECONDS)


def _hand_over(address: Address, data: bytes, timeout: float) -> None:
    """Sends data on a new connection, and waits for the close that shows the peer has read it."""
    with socket.create_connection(address, timeout) as connection:
        try:
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
            answer = connection.recv(1)
        except TimeoutError:
            raise _HangError(f"it takes connections, but timed out after {timeout:g} s") from None
        if answer:
            raise ConnectionError("it answered, which a plain TCP input never does")


def check_open(connection: socket.socket, wait: float = 0) -> None:
    """Raises OSError if the peer has closed a stream, or has refused a datagram."""
    with selectors.DefaultSelector() as selector:  # select() fails past 1,024 open files
        selector.register(connection, selectors.EVENT_READ)
        if selector.select(wait) and not connection.recv(4096):
            raise ConnectionError("it closed the connection")
