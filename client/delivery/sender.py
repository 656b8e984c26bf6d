"""Moves reports and records from the spool to the server, oldest first."""

import asyncio
import logging

from glideway.client.delivery.amqp import BrokerClient
from glideway.client.delivery.record_sender import RecordSender
from glideway.client.delivery.rpc_client import RpcClient
from glideway.client.delivery.spool import Spool
from glideway.client.settings import ClientSettings
from glideway.common.errors import BusyError, GlidewayError, RpcError
from glideway.common.messages.calls import ErrorCode
from glideway.common.messages.report import Report
from glideway.common.retry import Backoff, ErrorLatch

log = logging.getLogger(__name__)
_BATCH = 100


class Sender:
    """Delivers spooled reports, and retries with growing pauses while that fails."""

    def __init__(self, settings: ClientSettings, spool: Spool) -> None:
        self._spool = spool
        self._work = asyncio.Event()
        kind = BrokerClient if settings.pulsar_config else RpcClient
        self.rpc_client = kind(settings, on_close=self.wake)
        self.records = RecordSender(settings, spool, self.rpc_client)
        self._sends_records = settings.sends_records
        self._backoff = Backoff(first=1, longest=min(60, max(5, settings.interval)))
        self.failure = ErrorLatch(log, "reports reach the server again")
        self._server_notes = ErrorLatch(log, "the server has no more warnings about our reports")
        self._connected_by: str | None = None

    def wake(self) -> None:
        """Tells `run` that there is a new report, or that the connection was closed."""
        self._work.set()

    async def run(self) -> None:
        while True:
            self._work.clear()
            try:
                await self.deliver()
            except BusyError:
                raise
            except GlidewayError as error:
                self.failure.update(f"{error} (reports wait in the spool)")
                self.rpc_client.close()
            else:
                self._backoff.reset()
                await self._work.wait()
            if not self.rpc_client.transport_name:
                await asyncio.sleep(self._backoff.pause())

    async def deliver(self) -> None:
        """Sends all reports and records. Reports go first, and again after each batch."""
        await self._deliver_reports()
        while self._sends_records and await self.records.send_batch():
            await self._deliver_reports()

    async def _deliver_reports(self) -> None:
        """Sends reports until none is left. The server ignores one that it already has."""
        await self.rpc_client.connect()
        if self.rpc_client.transport_name != self._connected_by:
            self._connected_by = self.rpc_client.transport_name
            log.info("connected by %s", self._connected_by)
        while batch := await asyncio.to_thread(self._spool.oldest, _BATCH):
            delivered = 0
            try:
                for position, report in batch:
                    await self._send(report)
                    delivered = position
            finally:
                if delivered:
                    await asyncio.to_thread(self._spool.remove_through, delivered)
        self.failure.update(None)

    async def _send(self, report: Report) -> None:
        backoff = Backoff(first=1, longest=2)
        while True:
            try:
                receipt = await self.rpc_client.send(report)
            except RpcError as error:
                if error.code == ErrorCode.TOO_FAST:
                    await asyncio.sleep(backoff.pause())
                    continue
                if error.code != ErrorCode.INVALID_PARAMS:
                    raise
                log.error("dropped report %s, which would block the spool: %s", report.id, error)
            else:
                self._server_notes.update("; ".join(receipt.notes) or None)
            return
