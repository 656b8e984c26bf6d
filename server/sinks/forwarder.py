"""Feeds one sink from the server's log of reports.

The log is the sink's backlog. A cursor in the database records how far the sink has confirmed it.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator
from typing import Self

import msgspec

from glideway.common.errors import GlidewayError
from glideway.common.messages.status import SinkStatus
from glideway.common.retry import Backoff
from glideway.server.sinks.base import Sink
from glideway.server.sinks.batches import batches
from glideway.server.sinks.demand import DemandMetrics
from glideway.server.sinks.poison import PoisonFilter
from glideway.server.sinks.usage import UsageFeed
from glideway.server.storage.store import LoggedReport, Store
from glideway.server.usage.totals import Totals

log = logging.getLogger(__name__)

BATCH_REPORTS = 100
BATCH_BYTES = 512 * 1024  # as JSON; the cursor and the demand wait for one batch at most
FIRST_RETRY_SECONDS = 1.0  # at most; Backoff shortens each pause by up to half
LONGEST_RETRY_SECONDS = 15.0
DEMAND_SECONDS = 5.0  # half of Graphite's finest step, so that each step gets a point
USAGE_SECONDS = 50.0  # so that each step of a minute gets a point
_USAGE_SHARE = 0.02  # the most of our time that sending usage may take
_GATHER_SECONDS = 0.1  # so that a busy server sends batches, not single reports
_IDLE_SECONDS = 1.0
_STOP_SECONDS = 2.0


class Forwarder:
    """A thread that sends the stored reports to one sink. It closes the sink and the store."""

    def __init__(self, name: str, sink: Sink, store: Store, totals: Totals | None = None) -> None:
        self.name = name
        self.is_tried = False  # whether the sink has taken a report or failed, since the start
        self._sink = sink
        self._store = store
        self._sent = self._confirmed = store.cursor(name)
        self._last = store.last_position()
        self._batches: Iterator[list[LoggedReport]] = iter(())  # read, but not yet sent
        self._filter = PoisonFilter(name, sink, store)
        self._error: str | None = None
        self._had_warning = False
        self._backoff = Backoff(FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS)
        self._retry_at = 0.0
        self._demand: DemandMetrics | None = None
        self._demand_due = 0.0
        self._totals = totals
        self._usage: UsageFeed | None = None
        self._usage_due = 0.0
        self._woken = threading.Event()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"sink-{name}", daemon=True)

    def start(self) -> Self:
        self._thread.start()
        return self

    def wake(self) -> None:
        """Tells the thread that new reports are stored."""
        self._woken.set()

    def set_standby(self, standby: bool) -> None:
        self._sink.standby = standby

    def set_demand(self, demand: DemandMetrics | None) -> None:
        """Sets the demand that is sent from now on. None leaves a gap."""
        self._demand = demand

    def status(self) -> SinkStatus:
        backlog = max(0, self._last - self._sent)
        return SinkStatus(
            self.name, self._error or self._sink.warning or self._filter.warning, backlog
        )

    def stop(self) -> None:
        """Waits briefly for the thread. If the sink hangs, the next start sends the rest."""
        self._stopping.set()
        self._woken.set()
        self._thread.join(_STOP_SECONDS)

    def _run(self) -> None:
        with contextlib.closing(self._store):
            while not self._stopping.is_set():
                self._woken.clear()
                if not self._attempt():
                    self._stopping.wait(_GATHER_SECONDS)
                    self._woken.wait(0 if self._stopping.is_set() else _IDLE_SECONDS)
            self._attempt()  # so that the latest reports need not wait for the next start
            self._close_sink()

    def _attempt(self) -> bool:
        """Sends a batch, unless it is too early to retry. Returns whether more reports wait."""
        try:
            self._last = self._store.last_position()
            if time.monotonic() < self._retry_at:
                return False
            more = self._send_batch()
            self._save_confirmed()
            self._send_demand()
            self._send_usage()
        except Exception as error:  # even a bug must show in the status, and be retried
            self._fail(error)
            return False
        if self._error:
            log.info("%s takes reports again", self.name)
        has_warning = bool(self._sink.warning)
        if self._had_warning and not has_warning:
            log.info("%s works normally again", self.name)
        self._error, self._had_warning = None, has_warning
        self._backoff.reset()
        return more

    def _send_batch(self) -> bool:
        if not (reports := next(self._batches, None) or self._read_batches()):
            return False
        self._filter.send(reports)
        self.is_tried = True
        if pruned := reports[-1].position - self._sent - len(reports):  # gaps may be anywhere
            log.warning(
                "%d reports were pruned before %s took them; "
                "raise `retention` or `history_limit` to outlast longer outages",
                pruned,
                self.name,
            )
        self._sent = reports[-1].position
        return self._sent < self._last

    def _read_batches(self) -> list[LoggedReport]:
        """Reads the next reports, and returns their first batch."""
        reports = self._store.reports_after(self._sent, BATCH_REPORTS)
        self._batches = batches(reports, BATCH_BYTES, lambda x: len(msgspec.json.encode(x)))
        return next(self._batches, [])

    def _send_demand(self) -> None:
        demand = self._demand
        if demand and not self._sink.standby and time.monotonic() >= self._demand_due:
            self._sink.send_demand(demand, time.time())
            self._demand_due = time.monotonic() + DEMAND_SECONDS

    def _send_usage(self) -> None:
        began, now = time.monotonic(), time.time()
        if began < self._usage_due or not self._totals:
            return
        if self._totals.sites() and not self._sink.standby:
            self._usage = self._usage or UsageFeed(self._store, self._totals)
            self._usage_due = began + USAGE_SECONDS  # if it fails, the reports go on meanwhile
            self._sink.send_usage(self._usage.updates(now), now)
            took = time.monotonic() - began
            self._usage_due = began + max(USAGE_SECONDS, took / _USAGE_SHARE)

    def _save_confirmed(self) -> None:
        position = self._sink.confirm(self._sent)
        if position > self._confirmed:
            self._store.save_cursor(self.name, position)
            self._confirmed = position

    def _fail(self, error: Exception) -> None:
        expected = isinstance(error, GlidewayError)
        cause = str(error) if expected else f"internal error: {error!r}"
        if cause != self._error:
            log.warning(
                "%s: %s; reports are kept, and will be sent again",
                self.name,
                cause,
                exc_info=not expected,
            )
        self._close_sink()
        self._sent, self._error = self._confirmed, cause
        self.is_tried = True
        self._batches = iter(())
        self._usage = None  # what it sent last may be lost
        self._retry_at = time.monotonic() + self._backoff.pause()

    def _close_sink(self) -> None:
        try:
            self._sink.close()
        except Exception as error:  # closing a broken connection may fail too
            log.warning("%s could not be closed: %r", self.name, error)
