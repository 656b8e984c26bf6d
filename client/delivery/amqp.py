"""Sends reports through Pulsar's broker, for a site that cannot reach the server."""

import time
from collections.abc import Callable

import msgspec

from glideway.client.delivery.rpc_client import RpcClient
from glideway.client.settings import ClientSettings
from glideway.common.amqp import SiteQueue, import_kombu
from glideway.common.config.pulsar import Broker, read_pulsar_config
from glideway.common.errors import ConfigError
from glideway.common.eventloop import in_daemon_thread
from glideway.common.messages.calls import Receipt, ReportCall
from glideway.common.messages.report import Report


def broker_of(settings: ClientSettings) -> Broker:
    """Returns the site's broker. It reads the file anew, so a new password needs no restart."""
    assert settings.pulsar_config
    import_kombu()
    broker = read_pulsar_config(settings.pulsar_config, settings.pulsar_manager)
    if broker.site != settings.site:  # the server would reject every report
        problem = f"{broker} takes reports only of the site {broker.site!r}, not {settings.site!r}"
        raise ConfigError(f"{problem}; remove the `site` setting")
    return broker


class BrokerClient(RpcClient):
    """Publishes reports to the broker, in place of calling the server.

    The server cannot answer this way, so a receipt only means that the broker stored the report.
    """

    _queue: SiteQueue | None = None

    @property
    def transport_name(self) -> str | None:
        return "AMQP" if self._queue else None

    async def connect(self) -> None:
        await self._use_queue(lambda _: None)

    async def send(self, report: Report) -> Receipt:
        call = msgspec.structs.asdict(ReportCall(self._settings.required_site(), report))

        def publish(queue: SiteQueue) -> None:
            queue.publish(msgspec.json.encode(call | {"manager": queue.broker.manager}))

        await self._use_queue(publish)
        return Receipt(time.time())

    def close(self) -> None:
        queue, self._queue = self._queue, None
        if queue:
            queue.close()

    async def _use_queue(self, work: Callable[[SiteQueue], None]) -> None:
        """Runs `work` in a thread, connecting first if needed.

        The thread has the connection to itself, and hands it back only if `work` succeeds.
        """

        def run(queue: SiteQueue | None) -> SiteQueue:
            queue = queue or SiteQueue(broker_of(self._settings), self._settings.network_timeout)
            work(queue)
            return queue

        async with self._call_lock:
            queue, self._queue = self._queue, None
            self._queue = await in_daemon_thread(lambda: run(queue))
