"""A connection to one site's queue on RabbitMQ."""

import contextlib
import importlib
import os
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

from glideway.common.checks import Advice
from glideway.common.config.pulsar import NEEDS_EXTRA, TLS_FILES, TLS_PREFIX, Broker
from glideway.common.config.units import is_loopback
from glideway.common.errors import ConfigError, LinkError

_CLOSE_SECONDS = 1
_PERSISTENT = 2
_importing = threading.Lock()


class Delivery(NamedTuple):
    """A message taken from the queue. `tag` is what acknowledges it."""

    body: bytes
    tag: int
    behind: int  # how many messages are still in the queue


def import_kombu() -> ModuleType:
    """Returns the kombu module, or raises ConfigError if it is not installed.

    Only one thread imports at a time: kombu replaces its own module while it loads, and a second
    thread would get the replaced one.
    """
    try:
        with _importing:
            kombu = importlib.import_module("kombu")
            for part in ("connection", "messaging", "transport.pyamqp"):
                importlib.import_module(f"kombu.{part}")
    except ImportError:
        raise ConfigError(NEEDS_EXTRA) from None
    return kombu


class SiteQueue:
    """An open connection to a site's queue, for one thread at a time.

    Methods block for up to the timeout. After a LinkError the connection is closed.
    """

    def __init__(self, broker: Broker, timeout: float) -> None:
        kombu = import_kombu()
        _check_tls_files(broker)
        self.broker, self._timeout = broker, timeout
        self._connection = kombu.Connection(
            hostname=str(broker.address).rpartition(":")[0],
            port=broker.address.port,
            userid=broker.user,
            password=broker.password,
            virtual_host=broker.virtual_host,
            login_method=broker.login_method,
            ssl=broker.tls is not None and (dict(broker.tls) or True),
            transport="pyamqp",
            transport_options={"confirm_publish": True},
            connect_timeout=timeout,
        )
        # Durable and without arguments, as Galaxy's scripts declare them: the broker refuses
        # a declaration that differs.
        exchange = kombu.Exchange(f"{broker.stem}-condor-exchange", "direct")
        self._queue = kombu.Queue(f"{broker.stem}-condor-stats", exchange, f"{broker.stem}-condor")
        with self._explained():
            self._connection.ensure_connection(max_retries=0, reraise_as_library_errors=False)
            self._connection.connection.sock.settimeout(timeout)  # else replies have no limit
            self._channel = self._connection.channel()
            self._channel.auto_decode = False
            self._queue(self._channel).declare()
            self._producer = kombu.Producer(self._channel, exchange, self._queue.routing_key)

    def publish(self, body: bytes) -> None:
        """Returns once the message is in the queue, on the broker's disk."""
        with self._explained():
            self._producer.publish(
                body,
                content_type="application/json",
                content_encoding="utf-8",
                delivery_mode=_PERSISTENT,
                mandatory=True,  # else the broker confirms a message that reached no queue
            )

    def take(self) -> Delivery | None:
        """Returns the oldest message, if any. It goes back to the queue unless acknowledged."""
        with self._explained():
            # Not kombu's `get`, which would unpack a compressed body of any size.
            if (message := self._channel.basic_get(self._queue.name)) is None:
                return None
            behind = message.delivery_info["message_count"]
            return Delivery(bytes(message.body or b""), message.delivery_tag, behind)

    def acknowledge(self, delivery: Delivery) -> None:
        with self._explained():
            self._channel.basic_ack(delivery.tag)

    def close(self) -> None:
        with contextlib.suppress(Exception):
            if self._connection.connected:
                self._connection.connection.sock.settimeout(_CLOSE_SECONDS)
                self._connection.connection.close()
        with contextlib.suppress(Exception):
            self._connection.collect()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Turns any error into a LinkError, and closes the connection."""
        try:
            yield
        except Exception as error:  # py-amqp's errors on a broken connection share no base
            self.close()
            raise LinkError(f"{self.broker}: {self._cause(error)}") from None

    def _cause(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return f"no answer in {self._timeout:g} s"
        text = getattr(error, "strerror", None) or getattr(error, "reply_text", None)
        return str(text or error) or type(error).__name__


def check_queue(broker: Broker, timeout: float) -> str:
    """Checks a broker for `glideway doctor`, and returns a summary.

    Declaring the queue tests the user's permissions. No message is sent or taken.
    """
    SiteQueue(broker, timeout).close()
    summary = f"{broker} has the queue of {broker.site}"
    if broker.tls is None and not is_loopback(broker.address.host):
        raise Advice(f"{summary}, but the password travels unencrypted; turn on TLS")
    return summary


def _check_tls_files(broker: Broker) -> None:
    for name in TLS_FILES:
        if (file := (broker.tls or {}).get(name)) and not os.access(file, os.R_OK):
            raise ConfigError(f"cannot read {file}, which `{TLS_PREFIX}{name}` names")
