"""`Site`: what a running client does for one site, from a reading of the queue to the server."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from glideway.client.delivery.rpc_client import RpcClient
from glideway.client.delivery.sender import Sender
from glideway.client.delivery.size_limit import enforce_limits
from glideway.client.delivery.spool import Spool, exists_in
from glideway.client.glideins import stop
from glideway.client.glideins.cycle import GlideinCycle, Turn
from glideway.client.glideins.limits.shared import SharedCaps
from glideway.client.glideins.pool import check_state_dir
from glideway.client.jobwatch.collector import Collector
from glideway.client.monitoring.problem_log import ProblemLog
from glideway.client.monitoring.tally import Tally
from glideway.client.reader import Reader, ended_since
from glideway.client.sites.queue import SiteView
from glideway.client.sites.split import Sites, set_in_use
from glideway.client.snapshot import Snapshot
from glideway.common.errors import BusyError, GlidewayError, LinkError, SchedulerError
from glideway.common.eventloop import until_one_ends
from glideway.common.messages.problems import MAX_PROBLEMS, Problem
from glideway.common.messages.report import Report
from glideway.common.messages.usage import GlideinRecord
from glideway.common.retry import ErrorLatch
from glideway.common.storage.lock import FolderLock

log = logging.getLogger(__name__)


class Memory:
    """What a site keeps when the settings are reloaded."""

    def __init__(self, reader: Reader, once: bool) -> None:
        self.spool: Spool | None = None
        self.samples: Collector | None = None
        self.samples_folder: Path | None = None
        self.problem_log = ProblemLog(reader.settings.state_dir, remember=once)
        self.glidein_problems: list[Problem] = []
        self.queue_error = ErrorLatch(log, "the queue is readable again")
        self.disk_error = ErrorLatch(log, "the spool works again")

    def close(self) -> None:
        if self.spool:
            self.spool.close()


class Site:
    """One site, under one version of the settings. `open` it before its first cycle.

    If that fails, each cycle tries again, and tells the server why.
    """

    def __init__(self, reader: Reader, sites: Sites, lock: FolderLock, memory: Memory) -> None:
        self.reader, self.settings, self.memory = reader, reader.settings, memory
        self.name = self.settings.required_site()
        self.bad_settings: Sequence[Problem] = ()
        self._sites, self._lock = sites, lock
        self._has_server = self.settings.transport != "none"
        self._sender: Sender | None = None
        self._glideins: GlideinCycle | None = None
        self._opened, self._dropped = asyncio.Event(), asyncio.Event()
        self.has_left = False  # the settings have dropped it, and it has nothing left to do

    def open(self) -> None:
        """Opens the spool and reads the ledger. It blocks, and raises GlidewayError."""
        settings, memory = self.settings, self.memory
        is_gateway_site = self.name in self._sites.gateways
        if not memory.spool:
            if is_gateway_site and not exists_in(settings.state_dir):
                stop.pass_on_order(self._sites.client.state_dir, settings.state_dir)
            with contextlib.ExitStack() as undo:
                spool = Spool(settings.state_dir, self._lock, settings.spool_limit << 20)
                undo.callback(spool.close)
                spool.claim(self.name)
                check_state_dir(settings)
                spool.tally()  # a damaged file is reported now, not at each cycle
                undo.pop_all()
            memory.spool = spool
        if is_gateway_site:
            set_in_use(settings, True)
        sender = Sender(settings, memory.spool)
        if settings.glideins:
            scheduler, check = self.reader.scheduler, self._lock.check
            self._glideins = GlideinCycle(scheduler, sender.rpc_client, check, self._shared)
        self._sender = sender

    @property
    def _shared(self) -> SharedCaps | None:
        return self._sites.shared

    async def cycle(self, turn: Turn) -> None:
        """Runs one cycle, and has the sender deliver its report."""
        try:
            report = await self._cycle(turn)
        except BusyError:
            raise
        except GlidewayError as error:
            self.memory.disk_error.update(str(error))
            turn.leave()
            await self._tell_server(error)
        else:
            assert self._sender
            self.memory.disk_error.update(None)
            unreadable = report.error and f"the queue is unreadable: {report.error}"
            self.memory.queue_error.update(unreadable)
            self._sender.wake()
            self._opened.set()

    async def only_cycle(self, turn: Turn) -> None:
        """Runs one cycle and delivers its report, for `--once`. Raises what went wrong."""
        report = await self._cycle(turn)
        turn.leave()
        await self.upload_logs()
        try:
            if self._has_server and self._sender:
                await self._sender.deliver()
        except LinkError as error:
            raise LinkError(f"{error} (the report waits in the spool)") from None
        if report.error:
            raise SchedulerError(f"the queue is unreadable: {report.error}")

    async def send_until_dropped(self) -> None:
        await until_one_ends(self._dropped.wait(), self._send_forever())

    def drop(self) -> None:
        self._dropped.set()

    async def _send_forever(self) -> None:
        if not self._sender:
            await self._opened.wait()
        assert self._sender
        with contextlib.closing(self._sender.rpc_client):
            await (self._sender.run() if self._has_server else asyncio.Event().wait())

    async def upload_logs(self) -> None:
        if self._glideins:
            await self._glideins.upload_logs()

    def disconnect(self) -> None:
        if self._sender:
            self._sender.rpc_client.close()

    def log_problems(self) -> list[Problem]:
        """Returns the site's problems, and logs those that came or went."""
        problems = [*self.bad_settings, *self.memory.glidein_problems][:MAX_PROBLEMS]
        self.memory.problem_log.update(problems)
        return problems

    async def _cycle(self, turn: Turn) -> Report:
        report, tally, snapshot = await self._read(turn)
        sender, memory = self._sender, self.memory
        assert sender
        was_empty = self._glideins and self._glideins.is_empty  # so its last report is on its way
        if self._glideins:
            may_call = not sender.failure.problem
            await self._glideins.cycle(snapshot, report, may_call=may_call, turn=turn)
        turn.leave()
        if self._glideins and snapshot:
            await self._glideins.hand_over_records(self._keep_records, report)
        if note := sender.records.failure.problem:
            report.add_note(note)
        memory.glidein_problems = report.problems
        self._add_state(report)
        if self._has_server:
            await turn.in_thread(partial(self._spool, report, tally, snapshot))
        is_empty = was_empty and snapshot and self._glideins and self._glideins.is_empty
        if is_empty and self.name in self._sites.leaving:
            await turn.in_thread(self._leave_if_delivered)
        return report

    async def _read(self, turn: Turn) -> tuple[Report, Tally | None, Snapshot | None]:
        view = self.reader.scheduler if isinstance(self.reader.scheduler, SiteView) else None
        try:
            before = await turn.in_thread(self._tally)
        except GlidewayError:
            if self._shared:
                self._shared.go_by_queue(self.name)
            raise
        if view:
            await view.read_ahead(ended_since(before))
        return await turn.in_thread(partial(self.reader.next_report, before))

    def _tally(self) -> Tally | None:
        if not self._sender:
            self.open()
        assert self.memory.spool
        return self.memory.spool.tally()

    def _leave_if_delivered(self) -> None:
        assert self.memory.spool
        if not (self.settings.sends_records and self.memory.spool.has_unsent_records()):
            set_in_use(self.settings, False)
            self.has_left = True

    def _spool(self, report: Report, tally: Tally | None, snapshot: Snapshot | None) -> None:
        memory, folder = self.memory, self.settings.jobwatch_dir
        assert memory.spool
        if folder != memory.samples_folder:
            memory.samples, memory.samples_folder = Collector(folder) if folder else None, folder
        if memory.samples:
            memory.samples.fill(report, snapshot)
        enforce_limits(report)
        memory.spool.add(report, tally)
        if memory.samples:
            memory.samples.clear()

    def _add_state(self, report: Report) -> None:
        """Adds what every report says of the client."""
        glideins = self.settings.glideins
        report.can_retire = bool(glideins and not glideins.demand_file)
        report.problems = self.log_problems()
        if self.name in self._sites.leaving:
            report.add_note("the client's settings have dropped this site; its glideins run out")

    def _keep_records(self, records: list[GlideinRecord]) -> None:
        assert self.memory.spool
        self.memory.spool.add_records(self.name, records, must_deliver=self.settings.sends_records)

    async def _tell_server(self, error: GlidewayError) -> None:
        """Reports the state folder's failure to the server directly, since it cannot be spooled."""
        report = self.reader.blank_report(str(error))
        self._add_state(report)
        with contextlib.suppress(GlidewayError):
            if self._sender:
                await self._sender.rpc_client.send(report)
                return
            with contextlib.closing(RpcClient(self.settings)) as rpc:
                await rpc.send(report)
