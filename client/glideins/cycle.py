"""The glidein part of a client's cycle: gets an allocation, acts on it, and reports."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from glideway.client.delivery.rpc_client import RpcClient
from glideway.client.glideins.factory import Factory
from glideway.client.glideins.limits.shared import SharedCaps
from glideway.client.glideins.s3 import LogStore
from glideway.client.schedulers.base import Scheduler
from glideway.client.schedulers.launch import Launch
from glideway.client.settings import ClientSettings
from glideway.client.snapshot import Snapshot
from glideway.common.allocation.allocator import allocate
from glideway.common.allocation.demand_file import read_needs
from glideway.common.allocation.wording import (
    describe_decision,
    describe_failure,
    is_downtime,
)
from glideway.common.errors import BusyError, ConfigError, GlidewayError, SinkError, StateError
from glideway.common.eventloop import in_daemon_thread
from glideway.common.messages.glideins import (
    DEMAND_FILE,
    MAX_EVENTS,
    Allocation,
    AllocationCall,
    Decision,
    Demand,
    Headroom,
    Supply,
)
from glideway.common.messages.problems import Code, problem
from glideway.common.messages.report import Report
from glideway.common.messages.usage import GlideinRecord
from glideway.common.retry import ErrorLatch
from glideway.common.text import printable

log = logging.getLogger(__name__)
T = TypeVar("T")


class Turn:
    """How one site's cycle runs its blocking steps. This is for a site that is alone."""

    async def in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    async def until_all_have_observed(self) -> None:
        """Waits until the client's other sites have counted their glideins."""

    def leave(self) -> None:
        """Says that the site has no more calls to the scheduler in this cycle."""


class GlideinCycle:
    """Drives the factory from the event loop, and logs and reports what it did."""

    def __init__(
        self,
        scheduler: Scheduler,
        rpc: RpcClient,
        check_lock: Callable[[], None],
        shared: SharedCaps | None = None,
    ) -> None:
        settings = scheduler.settings
        self._factory = Factory(scheduler, check_lock, shared)
        self._source = AllocationSource(settings, rpc)
        self._sends_records = settings.sends_records
        s3 = settings.glideins and settings.glideins.s3
        self._store = s3 and LogStore(s3, settings.required_site(), settings.network_timeout)
        self._upload_error = ErrorLatch(log, "logs are uploaded again")
        self._logged: list[Decision] = []  # without their counts, which move all the time

    @property
    def is_empty(self) -> bool:
        """Whether no glidein is left to follow, to charge or to record."""
        return self._factory.ledger.is_empty

    async def cycle(
        self, snapshot: Snapshot | None, report: Report, *, may_call: bool, turn: Turn | None = None
    ) -> None:
        """Runs one cycle, and adds its supply, decisions, failures and problems to the report.

        Without a snapshot it only looks for problems. An error becomes a problem and a note, so
        that monitoring goes on. BusyError is raised, because another client has then taken over.
        With `may_call` false, the server is not called.
        """
        factory, decisions, turn = self._factory, [], turn or Turn()
        try:
            if snapshot:
                await turn.in_thread(partial(factory.observe, snapshot))
                await turn.until_all_have_observed()
                allocation = await self._source.obtain(factory.supply(), may_call=may_call)
                if allocation.pause and not is_downtime(allocation.pause):
                    text = f"no glideins are granted: {allocation.pause}"
                    report.problems.append(problem(Code.NO_ALLOCATION, text))
                deadline = time.monotonic() + allocation.valid_for
                decisions = factory.decide(allocation)
                await turn.in_thread(partial(factory.act, decisions, deadline))
            else:
                await turn.in_thread(factory.check)
        except BusyError:
            raise
        except GlidewayError as error:
            report.problems.append(problem(Code.GLIDEIN_ERROR, str(error)))
            report.add_note(f"glideins: {error}")
        except Exception as error:  # such as from an adapter's snapshot that breaks its types
            log.exception("managing glideins failed")
            text = f"managing glideins failed with {type(error).__name__}; see the client's log"
            report.problems.append(problem(Code.GLIDEIN_ERROR, text))
        report.problems += factory.problems()
        report.budgets = factory.budgets.statuses()
        report.records_since = factory.ledger.records_since if self._sends_records else None
        if note := factory.budgets.copy_error.problem:
            report.add_note(note)
        if snapshot:
            self._add_to(report, decisions, clock_gap=report.time - snapshot.time)

    async def hand_over_records(
        self, keep: Callable[[list[GlideinRecord]], None], report: Report
    ) -> None:
        """Passes the ledger's outbox to `keep`. If that fails, it stays for the next cycle."""
        try:
            if self._factory.ledger.outbox:
                await asyncio.to_thread(self._factory.hand_over_records, keep)
        except BusyError:
            raise
        except StateError as error:
            text = f"cannot keep the glideins' records: {error}"
            report.problems.append(problem(Code.GLIDEIN_ERROR, text))

    async def upload_logs(self) -> None:
        """Uploads the logs of ended glideins, if [glideins.s3] is set."""
        if store := self._store:
            try:
                await in_daemon_thread(lambda: self._factory.logs.upload(store.upload))
                self._upload_error.update(None)
            except SinkError as error:
                self._upload_error.update(str(error))

    def _add_to(self, report: Report, decisions: list[Decision], clock_gap: float) -> None:
        """Fills in the report and writes the log. A decision to do nothing is logged only once.

        `clock_gap` converts the scheduler's clock to the report's.
        """
        ledger = self._factory.ledger
        report.supply = self._source.to_report(self._factory.supply())
        report.decisions = sorted(decisions, key=lambda d: not (d.start or d.cancel))[:MAX_EVENTS]
        report.failures, self._factory.failures = self._factory.failures[:MAX_EVENTS], []
        if note := self._upload_error.problem:
            report.add_note(note)
        if report.total and report.total.glideins and ledger.spent_seconds >= 1:
            report.total.glideins.useful_share = round(
                ledger.busy_seconds / ledger.spent_seconds, 3
            )
        for failure in report.failures:
            failure.time += clock_gap
            log.warning(printable(describe_failure(failure)))
        gists = [replace(decision, counted=None) for decision in decisions]
        for decision, gist in zip(decisions, gists, strict=True):
            if decision.start or decision.cancel or gist not in self._logged:
                log.info(printable(describe_decision(decision)))
        self._logged = gists


def dry_run_plan(scheduler: Scheduler, factory: Factory) -> tuple[list[Decision], list[Launch]]:
    """Returns what a factory would decide and submit. Nothing changes, here or on the server."""

    async def ask() -> Allocation:
        with contextlib.closing(RpcClient(scheduler.settings)) as rpc:
            source = AllocationSource(scheduler.settings, rpc)
            return await source.obtain(factory.supply(), may_call=True, dry_run=True)

    decisions = factory.decide(asyncio.run(ask()))
    return decisions, [launch for each in decisions for launch in factory.launches(each)]


class AllocationSource:
    """Gets a site's allocation from its `demand_file`, a server's push, or a call."""

    def __init__(self, settings: ClientSettings, rpc: RpcClient) -> None:
        assert settings.glideins
        self._settings, self._site = settings.glideins, settings.required_site()
        self._rpc = rpc
        self._reported: Supply | None = None  # the supply in the latest report

    def to_report(self, supply: Supply) -> Supply:
        """The supply for a report. With `demand_file` it has no room, as grants are ignored."""
        if self._settings.demand_file:
            offers = [replace(offer, room=0, cap=DEMAND_FILE) for offer in supply.offers]
            supply = replace(supply, offers=offers, room=Headroom(0, 0, 0))
        self._reported = supply
        return supply

    async def obtain(self, supply: Supply, *, may_call: bool, dry_run: bool = False) -> Allocation:
        """Returns the allocation for a supply. If there is none, an empty one that says why."""
        try:
            if file := self._settings.demand_file:
                return await in_daemon_thread(lambda: self._from_file(file, supply))
            if pushed := self._pushed(supply):
                return pushed
            if may_call:
                call = AllocationCall(self._site, supply, dry_run)
                return await self._rpc.call("allocation", call, Allocation)
            pause = "the server cannot be reached"
        except GlidewayError as error:
            pause = str(error)
        return Allocation(ledger=supply.ledger, serial=supply.serial, valid_for=0, pause=pause)

    def _pushed(self, supply: Supply) -> Allocation | None:
        """The allocation that the server last pushed, if it is still valid.

        It answers the supply in the last report, so it is valid only if that supply has not
        changed.
        """
        pushed = self._rpc.take_pushed()
        reported = self._reported
        if not pushed or not reported or _without_ages(reported) != _without_ages(supply):
            return None
        answers_us = (pushed.ledger, pushed.serial) == (supply.ledger, supply.serial)
        return pushed if answers_us and pushed.valid_for > 0 else None

    def _from_file(self, file: Path, supply: Supply) -> Allocation:
        """Runs the allocator here, as if this were the pool's only site."""
        # The file does not say how long jobs have been idle. This age is just enough for back-off
        # to count a glidein that gets no job as failed.
        needs = [replace(need, age=self._settings.idle_exit / 2) for need in read_needs(file)]
        try:
            age = time.time() - file.stat().st_mtime
        except OSError as error:
            raise ConfigError(f"cannot read {file}: {error.strerror}") from None
        if (left := self._settings.demand_max_age - abs(age)) <= 0:
            raise ConfigError(f"{file} is older than `demand_max_age`; refresh it")
        shares = allocate(Demand(time.time(), needs), {self._site: supply})
        return Allocation(
            ledger=supply.ledger,
            serial=supply.serial,
            valid_for=left,
            grants=shares.grants[self._site],
            counted=shares.counted.get(self._site, {}),
        )


def _without_ages(supply: Supply) -> object:
    """A supply for comparing, without the ages, which change as time passes."""
    cohorts = [(c.kind, c.shape, c.waiting_count, c.starting, c.allowed) for c in supply.cohorts]
    return supply.room, supply.offers, cohorts, supply.ended
