"""Takes the reports of Pulsar sites from their queues, each on a connection of its own."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from glideway.common.amqp import SiteQueue, check_queue, import_kombu
from glideway.common.checks import Finding, examine
from glideway.common.config.pulsar import Broker
from glideway.common.errors import ConfigError, GlidewayError, RpcError
from glideway.common.eventloop import in_daemon_thread, until_one_fails
from glideway.common.messages.calls import Receipt, ReportCall
from glideway.common.messages.status import SinkStatus
from glideway.common.retry import Backoff, ErrorLatch
from glideway.server.settings import ServerSettings
from glideway.server.sources.pulsar.galaxy import JobConf, read_job_conf
from glideway.server.sources.pulsar.messages import BadMessageError, BadMessageStore, read_message

log = logging.getLogger(__name__)
Accept = Callable[[ReportCall], Awaitable[Receipt]]
TIMEOUT_SECONDS = 10
_IDLE_SECONDS = 1


class PulsarQueues:
    """Passes the reports in every site's queue to `accept`, while `active` is set."""

    def __init__(
        self, conf: JobConf, settings: ServerSettings, accept: Accept, active: asyncio.Event
    ) -> None:
        self._active = active
        if conf.brokers:
            import_kombu()
        self.sites = {site for sites in conf.managers.values() for site in sites.values()}
        self._consumers = [
            _Consumer(broker, conf.managers.get(queue, {}), settings, accept)
            for queue, broker in conf.brokers.items()
        ]
        self._left_out = [
            SinkStatus(f"runner:{name}", why, 0) for name, why in conf.problems.items()
        ]

    async def run(self) -> None:
        await until_one_fails(*(consumer.run(self._active) for consumer in self._consumers))

    def status(self) -> list[SinkStatus]:
        return [consumer.status() for consumer in self._consumers] + self._left_out

    def untried(self) -> list[str]:
        """Returns the queues that have neither been read nor failed since the server started."""
        waiting = (each.status() for each in self._consumers if not each.was_read)
        return [status.name for status in waiting if not status.error]


def findings(settings: ServerSettings) -> Iterator[Finding]:
    """For `glideway doctor server`: checks Galaxy's job_conf.yml and each queue in it."""

    def check(broker: Broker) -> Finding:
        return examine(f"amqp:{broker.site}", lambda: check_queue(broker, TIMEOUT_SECONDS))

    try:
        conf = read_job_conf(settings.galaxy_job_conf)
    except ConfigError as error:
        yield Finding("amqp", "failed", str(error))
        return
    yield from (Finding(f"runner:{name}", "failed", why) for name, why in conf.problems.items())
    with ThreadPoolExecutor(32) as threads:
        yield from threads.map(check, conf.brokers.values())


class _Consumer:
    """Reads one queue, a message at a time, which bounds memory and shows that the broker is up."""

    def __init__(
        self, broker: Broker, managers: dict[str, str], settings: ServerSettings, accept: Accept
    ) -> None:
        self._broker, self._managers, self._accept = broker, managers, accept
        self._pace = 1 / settings.max_calls_per_second
        self._bad_messages = BadMessageStore(settings.state_dir, broker.site)
        self._backoff = Backoff(first=1, longest=15)
        self._errors = ErrorLatch(log, f"{broker} can be read again")
        self._bad_message_note = ErrorLatch(
            log, f"nothing is set aside in {self._bad_messages.folder} any more"
        )
        self._backlog = 0
        self.was_read = False

    def status(self) -> SinkStatus:
        problem = self._errors.problem or self._bad_message_note.problem
        return SinkStatus(f"amqp:{self._broker.site}", problem, self._backlog)

    async def run(self, active: asyncio.Event) -> None:
        while await active.wait():
            try:
                await self._consume(active)
            except GlidewayError as error:
                self._errors.update(str(error))
            except Exception as error:  # a bug that one queue meets must not stop the server
                log.exception("reading from %s failed", self._broker)
                self._errors.update(f"internal error: {error!r}")
            await asyncio.sleep(self._backoff.pause())

    async def _consume(self, active: asyncio.Event) -> None:
        queue = await in_daemon_thread(lambda: SiteQueue(self._broker, TIMEOUT_SECONDS))
        try:
            while active.is_set():
                await asyncio.sleep(self._pace if await self._step(queue) else _IDLE_SECONDS)
        finally:
            await in_daemon_thread(queue.close)  # hands back what we did not acknowledge

    async def _step(self, queue: SiteQueue) -> bool:
        """Takes, stores and acknowledges one message. Returns False if the queue was empty."""
        delivery = await in_daemon_thread(queue.take)
        if delivery:
            self._backlog = delivery.behind + 1
            await self._store(delivery.body)
            await in_daemon_thread(partial(queue.acknowledge, delivery))
        self._backlog = delivery.behind if delivery else 0
        self._bad_message_note.update(await in_daemon_thread(self._bad_messages.summary))
        self._errors.update(None)
        self.was_read = True
        self._backoff.reset()
        return delivery is not None

    async def _store(self, body: bytes) -> None:
        read = partial(read_message, body, self._broker.site, self._broker.stem, self._managers)
        try:
            await self._accept(await in_daemon_thread(read))
        except (BadMessageError, RpcError) as error:
            await in_daemon_thread(partial(self._bad_messages.add, body, str(error)))
