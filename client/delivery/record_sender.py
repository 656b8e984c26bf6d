"""Moves glideins' records from the spool to the server."""

import asyncio
import logging
import time

from glideway.client.delivery.rpc_client import RpcClient
from glideway.client.delivery.spool import Spool
from glideway.client.settings import ClientSettings
from glideway.common.errors import BusyError, GlidewayError, RpcError
from glideway.common.messages.calls import ErrorCode
from glideway.common.messages.usage import RecordsCall, RecordsReceipt
from glideway.common.retry import ErrorLatch
from glideway.common.text import printable

log = logging.getLogger(__name__)
_REST = 5  # intervals from a failure to the next try
_PAUSE = 0.1  # seconds between calls, which leaves most of the rate limit to reports and grants


class RecordSender:
    """Sends records in batches. Its failures are its own, and never hold up a report.

    The server counts each id once, so a batch whose receipt was lost is simply sent again.
    """

    def __init__(self, settings: ClientSettings, spool: Spool, rpc_client: RpcClient) -> None:
        self._settings, self._spool, self._rpc = settings, spool, rpc_client
        self.failure = ErrorLatch(log, "records reach the server again")
        self._resume_at = 0.0
        self._told_too_old = False

    async def send_batch(self) -> bool:
        """Makes at most one call. Returns whether more records may be ready to go."""
        if time.monotonic() < self._resume_at:
            return False
        try:
            sent = await self._send()
        except BusyError:
            raise
        except GlidewayError as error:
            self._note(error)
            self._resume_at = time.monotonic() + _REST * self._settings.interval
            return False
        self.failure.update(None)
        return sent

    async def _send(self) -> bool:
        server, servers = self._rpc.url, self._settings.servers
        records, position = await asyncio.to_thread(self._spool.unsent_records, server, servers)
        if not records:
            return False
        call = RecordsCall(self._settings.required_site(), records, self._rpc.clock_offset)
        receipt = await self._rpc.call("add_records", call, RecordsReceipt)
        if notes := receipt.notes:
            more = f" (and {len(notes) - 1} more)" if notes[1:] else ""
            log.warning("the server says: %s%s", printable(notes[0]), more)
        if self._rpc.url == server:  # the call may have chosen another
            await asyncio.to_thread(self._spool.mark_sent, server, position)
        await asyncio.sleep(_PAUSE)
        return True

    def _note(self, error: GlidewayError) -> None:
        code = error.code if isinstance(error, RpcError) else None
        if code == ErrorCode.METHOD_NOT_FOUND:
            if not self._told_too_old:
                log.info("glideins' records wait in the spool until the server is upgraded")
            self._told_too_old = True
        elif code != ErrorCode.TOO_FAST:
            self.failure.update(f"glideins' records wait in the spool: {error}")
