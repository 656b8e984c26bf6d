"""The glidein part of a client's cycle, and what it adds to the report and the log."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

from glideway.client.delivery.rpc_client import RpcClient
from glideway.client.glideins.allocations import Allocations
from glideway.client.glideins.factory import Factory
from glideway.client.glideins.s3 import LogStore
from glideway.client.schedulers.base import Scheduler
from glideway.client.schedulers.launch import Launch
from glideway.client.snapshot import Snapshot
from glideway.common.allocation.wording import describe_decision, describe_failure
from glideway.common.errors import BusyError, GlidewayError, SinkError
from glideway.common.eventloop import in_daemon_thread
from glideway.common.messages.glideins import MAX_EVENTS, Allocation, Decision
from glideway.common.messages.report import Report
from glideway.common.retry import ErrorLatch
from glideway.common.text import printable

log = logging.getLogger(__name__)


class GlideinCycle:
    def __init__(self, scheduler: Scheduler, uplink: RpcClient, check_lock: Callable[[], None]):
        settings = scheduler.settings
        self._factory = Factory(scheduler, check_lock)
        self._allocations = Allocations(settings, uplink)
        s3 = settings.glideins and settings.glideins.s3
        self._store = s3 and LogStore(s3, settings.required_site(), settings.network_timeout)
        self._trouble = ErrorLatch(log, "glideins are managed again")
        self._upload_trouble = ErrorLatch(log, "logs are uploaded again")
        self._logged: list[str] = []

    async def cycle(self, snapshot: Snapshot, report: Report, *, may_call: bool) -> None:
        factory, decisions = self._factory, []
        try:
            await asyncio.to_thread(factory.observe, snapshot)
            allocation = await self._allocations.obtain(factory.supply(), may_call=may_call)
            deadline = time.monotonic() + allocation.valid_for
            decisions = factory.decide(allocation)
            await asyncio.to_thread(factory.act, decisions, deadline)
        except BusyError:
            raise
        except GlidewayError as error:
            self._trouble.update(f"glideins: {error}")
            report.add_note(f"glideins: {error}")
        else:
            self._trouble.update(None)
        self._add_to(report, decisions, clock_gap=report.time - snapshot.time)

    async def upload_logs(self) -> None:
        if store := self._store:
            try:
                await in_daemon_thread(lambda: self._factory.logs.upload(store.upload))
                self._upload_trouble.update(None)
            except SinkError as error:
                self._upload_trouble.update(str(error))

    def _add_to(self, report: Report, decisions: list[Decision], clock_gap: float) -> None:
        ledger = self._factory.ledger
        report.supply = self._allocations.reported = self._factory.supply()
        report.decisions = sorted(decisions, key=lambda d: not (d.start or d.cancel))[:MAX_EVENTS]
        report.failures, self._factory.failures = self._factory.failures[:MAX_EVENTS], []
        if problem := self._upload_trouble.problem:
            report.add_note(problem)
        if report.total and report.total.glideins and ledger.spent_seconds >= 1:
            report.total.glideins.useful_share = round(
                ledger.busy_seconds / ledger.spent_seconds, 3
            )
        for failure in report.failures:
            failure.time += clock_gap
            log.warning(printable(describe_failure(failure)))
        lines = list(map(describe_decision, decisions))
        for decision, line in zip(decisions, lines, strict=True):
            if decision.start or decision.cancel or line not in self._logged:
                log.info(printable(line))
        self._logged = lines


def dry_run_cycle(scheduler: Scheduler, snapshot: Snapshot) -> tuple[list[Decision], list[Launch]]:
    """What a cycle would do. Nothing changes, here or on the server."""
    factory = Factory(scheduler, check_lock=lambda: None)
    factory.observe(snapshot, dry_run=True)

    async def ask() -> Allocation:
        with contextlib.closing(RpcClient(scheduler.settings)) as uplink:
            allocations = Allocations(scheduler.settings, uplink)
            return await allocations.obtain(factory.supply(), may_call=True, dry_run=True)

    decisions = factory.decide(asyncio.run(ask()))
    return decisions, [launch for each in decisions for launch in factory.launches(each)]
