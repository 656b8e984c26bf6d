"""The client's main loop: at each interval, read the queue, manage glideins, spool a report."""

import asyncio
import contextlib
import logging
import time

from glideway.client.delivery.amqp import broker_of
from glideway.client.delivery.sender import Sender
from glideway.client.delivery.size_limit import enforce_limits
from glideway.client.delivery.spool import Spool
from glideway.client.delivery.transports import Endpoint
from glideway.client.glideins.cycle import GlideinCycle
from glideway.client.jobwatch.collector import Collector
from glideway.client.reader import Reader
from glideway.client.settings import ClientSettings
from glideway.common.errors import BusyError, GlidewayError, LinkError, SchedulerError, StateError
from glideway.common.eventloop import until_signalled
from glideway.common.messages.report import Report
from glideway.common.retry import ErrorLatch
from glideway.common.storage.lock import FolderLock

log = logging.getLogger(__name__)


def run(settings: ClientSettings, *, once: bool = False) -> None:
    """Runs the client until it gets a signal or, with `once`, for one cycle."""
    site = settings.required_site()
    target = broker_of(settings) if settings.pulsar_config else " or ".join(settings.servers)
    urls = () if settings.pulsar_config else settings.servers
    if any(Endpoint.read(settings, url).exposes_token for url in urls):
        log.warning("the token travels unencrypted; use a wss:// URL")
    reader = Reader(settings)
    with FolderLock(settings.state_dir) as lock:
        spool = Spool(settings.state_dir, lock, settings.spool_limit << 20)
        with contextlib.closing(spool):
            spool.claim(site)
            spool.tally()  # a damaged file is reported now, not at each cycle
            log.info("site %s: reading %s for %s", site, reader.scheduler_name, target)
            asyncio.run(_Client(reader, spool, lock).run(once))


class _Client:
    def __init__(self, reader: Reader, spool: Spool, lock: FolderLock) -> None:
        self._reader, self._spool, self._settings = reader, spool, reader.settings
        self._has_server = self._settings.transport != "none"
        self._sender = Sender(self._settings, spool)
        self._samples = self._settings.jobwatch_dir and Collector(self._settings.jobwatch_dir)
        self._glideins = self._settings.glideins and GlideinCycle(
            reader.scheduler, self._sender.rpc_client, lock.check
        )

    async def run(self, once: bool) -> None:
        tasks = [self._report_once()] if once else [self._report_forever(), self._upload_forever()]
        if self._has_server and not once:
            tasks.append(self._sender.run())
        try:
            await until_signalled(*tasks)
        finally:
            self._reader.runner.stop()
            self._sender.rpc_client.close()

    async def _report_once(self) -> None:
        report = await self._cycle()
        if self._glideins:
            await self._glideins.upload_logs()
        try:
            if self._has_server:
                await self._sender.deliver()
        except LinkError as error:
            raise LinkError(f"{error} (the report waits in the spool)") from None
        if report.error:
            raise SchedulerError(f"the queue is unreadable: {report.error}")

    async def _report_forever(self) -> None:
        interval, started = self._settings.interval, time.monotonic()
        queue = ErrorLatch(log, "the queue is readable again")
        disk = ErrorLatch(log, "the spool works again")
        while True:
            try:
                report = await self._cycle()
            except BusyError:
                raise
            except StateError as error:
                disk.update(str(error))
                await self._tell_server(error)
            else:
                disk.update(None)
                queue.update(report.error and f"the queue is unreadable: {report.error}")
                self._sender.wake()
            # After a slow cycle, wait for the next multiple of the interval; never catch up.
            await asyncio.sleep(interval - (time.monotonic() - started) % interval)

    async def _upload_forever(self) -> None:
        while True:
            await asyncio.sleep(self._settings.interval)
            if self._glideins:
                await self._glideins.upload_logs()

    async def _cycle(self) -> Report:
        before = await asyncio.to_thread(self._spool.tally)
        report, tally, snapshot = await asyncio.to_thread(self._reader.next_report, before)
        if snapshot and self._glideins:
            await self._glideins.cycle(snapshot, report, may_call=not self._sender.failure.problem)
        if self._has_server:
            if self._samples:
                await asyncio.to_thread(self._samples.fill, report, snapshot)
            enforce_limits(report)
            await asyncio.to_thread(self._spool.add, report, tally)
            if self._samples:
                await asyncio.to_thread(self._samples.clear)
        return report

    async def _tell_server(self, error: StateError) -> None:
        """Reports the spool's failure to the server directly, since it cannot be spooled."""
        with contextlib.suppress(GlidewayError):
            await self._sender.rpc_client.send(self._reader.blank_report(str(error)))
