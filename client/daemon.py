"""The client's main loop: at each interval, read the queue, manage glideins, spool a report."""

import asyncio
import contextlib
import logging
import signal
import time
from collections.abc import Callable

from glideway.client import schedulers
from glideway.client.delivery.amqp import broker_of
from glideway.client.delivery.sender import Sender
from glideway.client.delivery.size_limit import enforce_limits
from glideway.client.delivery.spool import Spool
from glideway.client.delivery.transports import Endpoint
from glideway.client.glideins.cycle import GlideinCycle
from glideway.client.glideins.hooks import calling
from glideway.client.glideins.logs import log_folder
from glideway.client.glideins.pool import check_state_dir
from glideway.client.glideins.worker.pool_token import find_faults
from glideway.client.jobwatch.collector import Collector
from glideway.client.monitoring.problem_log import ProblemLog
from glideway.client.reader import Reader
from glideway.client.settings import ClientSettings
from glideway.common.errors import (
    BusyError,
    ConfigError,
    GlidewayError,
    LinkError,
    SchedulerError,
    SettingError,
    StateError,
)
from glideway.common.eventloop import until_one_ends, until_signalled
from glideway.common.messages.problems import MAX_PROBLEMS, Code, Problem, problem
from glideway.common.messages.report import Report
from glideway.common.messages.usage import GlideinRecord
from glideway.common.retry import ErrorLatch
from glideway.common.storage.lock import FolderLock
from glideway.common.text import printable

log = logging.getLogger(__name__)
_FIXED = "site", "state_dir", "spool_limit"  # what the lock and the spool were opened with
Load = Callable[[], ClientSettings]


def run(settings: ClientSettings, load_again: Load, *, once: bool = False) -> None:
    """Runs the client until SIGTERM or SIGINT or, with `once`, for one cycle.

    On SIGHUP it takes up the settings that `load_again` returns.
    """
    hangup = asyncio.Event()
    signal.signal(signal.SIGHUP, lambda *_: hangup.set())  # until the event loop takes over
    site = settings.required_site()
    target = broker_of(settings) if settings.pulsar_config else " or ".join(settings.servers)
    if settings.transport == "none":
        target = "no server"
    _warn_of_exposed_token(settings)
    reader = Reader(settings)
    with FolderLock(settings.state_dir) as lock:
        spool = Spool(settings.state_dir, lock, settings.spool_limit << 20)
        with contextlib.closing(spool):
            spool.claim(site)
            check_state_dir(settings)
            spool.tally()  # a damaged file is reported now, not at each cycle
            log.info("site %s: reading %s for %s", site, reader.scheduler_name, target)
            asyncio.run(_Client(reader, spool, lock, once).run(hangup, load_again))


def _warn_of_exposed_token(settings: ClientSettings) -> None:
    urls = () if settings.pulsar_config else settings.servers
    if any(Endpoint.read(settings, url).exposes_token for url in urls):
        log.warning("the token travels unencrypted; use a wss:// URL")


class _Client:
    def __init__(self, reader: Reader, spool: Spool, lock: FolderLock, once: bool) -> None:
        self._spool, self._lock, self._once = spool, lock, once
        self._problem_log = ProblemLog(reader.settings.state_dir, remember=once)
        self._bad_settings: list[Problem] = []
        self._glidein_problems: list[Problem] = []
        self._reloaded = asyncio.Event()
        self._samples: Collector | None = None
        self._use(reader, *self._parts_for(reader))

    async def run(self, hangup: asyncio.Event, load_again: Load) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hangup.set)
        try:
            if self._once:
                await until_signalled(self._report_once())
            else:
                reporting = self._report_forever(hangup, load_again)
                await until_signalled(reporting, self._send_forever(), self._upload_forever())
        finally:
            self._reader.runner.stop()
            self._sender.rpc_client.close()

    def _parts_for(self, reader: Reader) -> tuple[Sender, GlideinCycle | None]:
        """Makes the parts that depend on the settings. It may raise, and changes nothing."""
        sender = Sender(reader.settings, self._spool)
        if not reader.settings.glideins:
            return sender, None
        return sender, GlideinCycle(reader.scheduler, sender.rpc_client, self._lock.check)

    def _use(self, reader: Reader, sender: Sender, glideins: GlideinCycle | None) -> None:
        folder = reader.settings.jobwatch_dir
        if not self._samples or folder != self._settings.jobwatch_dir:
            self._samples = Collector(folder) if folder else None
        self._reader, self._sender, self._glideins = reader, sender, glideins
        self._settings: ClientSettings = reader.settings
        self._has_server = self._settings.transport != "none"

    async def _reload(self, load_again: Load) -> None:
        """Takes up the new settings, or none of them. Call it only between cycles.

        The new parts go on from the spool and the saved ledger, as they would after a restart.
        """
        try:
            reader = await asyncio.to_thread(lambda: _checked_reader(self._reader, load_again()))
            parts = await asyncio.to_thread(self._parts_for, reader)
            _warn_of_exposed_token(reader.settings)
        except GlidewayError as error:
            cause = str(error)
            if isinstance(error, SettingError):  # it may quote a secret, which must stay here
                log.warning(printable(cause))
                cause = f"`{error.key}` is wrong, and the client's log says why"
            text = f"the client keeps its old settings until a SIGHUP finds good ones: {cause}"
            self._bad_settings = [problem(Code.BAD_SETTINGS, text)]
        else:
            self._bad_settings = []
            self._use(reader, *parts)
            self._reloaded.set()
            log.info("the settings are reloaded")
        self._problem_log.update(self._problems())

    def _problems(self) -> list[Problem]:
        return [*self._bad_settings, *self._glidein_problems][:MAX_PROBLEMS]

    def _add_state(self, report: Report) -> None:
        """Adds what every report says of the client, and logs the problems that came or went."""
        glideins = self._settings.glideins
        report.can_retire = bool(glideins and not glideins.demand_file)
        report.problems = self._problems()
        self._problem_log.update(report.problems)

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

    async def _report_forever(self, hangup: asyncio.Event, load_again: Load) -> None:
        due = time.monotonic()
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
            now, interval = time.monotonic(), self._settings.interval
            due = now + interval - max(0, now - due) % interval
            # A reload starts no extra cycle, so that `max_per_cycle` keeps its pace.
            while (left := due - time.monotonic()) > 0:
                await until_one_ends(hangup.wait(), asyncio.sleep(left))
                if hangup.is_set():
                    hangup.clear()
                    await self._reload(load_again)
                    due = min(due, time.monotonic() + self._settings.interval)

    async def _send_forever(self) -> None:
        """Runs the sender of the present settings.

        A report that a reload interrupts is still in the spool, and the server stores it only once.
        """
        while True:
            self._reloaded.clear()
            with contextlib.closing(self._sender.rpc_client):
                sending = [self._sender.run()] if self._has_server else []
                await until_one_ends(self._reloaded.wait(), *sending)

    async def _upload_forever(self) -> None:
        while True:
            await asyncio.sleep(self._settings.interval)
            if self._glideins:
                await self._glideins.upload_logs()

    async def _cycle(self) -> Report:
        before = await asyncio.to_thread(self._spool.tally)
        report, tally, snapshot = await asyncio.to_thread(self._reader.next_report, before)
        if self._glideins:
            await self._glideins.cycle(snapshot, report, may_call=not self._sender.failure.problem)
            if snapshot:
                await self._glideins.hand_over_records(self._keep_records, report)
        if note := self._sender.records.failure.problem:
            report.add_note(note)
        self._glidein_problems = report.problems
        self._add_state(report)
        if self._has_server:
            if self._samples:
                await asyncio.to_thread(self._samples.fill, report, snapshot)
            enforce_limits(report)
            await asyncio.to_thread(self._spool.add, report, tally)
            if self._samples:
                await asyncio.to_thread(self._samples.clear)
        return report

    def _keep_records(self, records: list[GlideinRecord]) -> None:
        site, must_deliver = self._settings.required_site(), self._settings.sends_records
        self._spool.add_records(site, records, must_deliver=must_deliver)

    async def _tell_server(self, error: StateError) -> None:
        """Reports the spool's failure to the server directly, since it cannot be spooled."""
        report = self._reader.blank_report(str(error))
        self._add_state(report)
        with contextlib.suppress(GlidewayError):
            await self._sender.rpc_client.send(report)


def _checked_reader(old: Reader, settings: ClientSettings) -> Reader:
    """Returns the reader for new settings. Raises ConfigError if the old ones must stay.

    A setting that chooses the queue or the logs must stay, because the client would lose sight of
    its glideins and submit them again.
    """
    before = old.settings
    changed = [name for name in _FIXED if getattr(before, name) != getattr(settings, name)]
    if schedulers.resolve(settings.scheduler) != old.scheduler_name:
        changed.append("scheduler")
    _refuse_changes(changed)
    with calling("__init__", GlidewayError):
        new = Reader(settings)
    changed = [
        f"{old.scheduler_name}.{name}"
        for name in old.scheduler.fixed_options
        if getattr(old.scheduler.options, name) != getattr(new.scheduler.options, name)
    ]
    if before.glideins and settings.glideins and log_folder(before) != log_folder(settings):
        changed.append("glideins.log_dir")
    _refuse_changes(changed)
    if settings.pulsar_config:
        broker_of(settings)
    elif settings.transport != "none":
        for url in settings.servers:
            Endpoint.read(settings, url)
    known = _file_faults(before)
    if added := [fault for fault in _file_faults(settings) if fault not in known]:
        raise ConfigError(added[0].message)
    return new


def _refuse_changes(changed: list[str]) -> None:
    if changed:
        names = " and ".join(f"`{name}`" for name in changed)
        raise ConfigError(f"{names} cannot change while the client runs; undo that, or restart it")


def _file_faults(settings: ClientSettings) -> list[Problem]:
    return find_faults(settings.glideins, time.time()) if settings.glideins else []
