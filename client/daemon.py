"""The client's main loop: at each interval, a cycle for each site. It also reloads the settings."""

import asyncio
import contextlib
import logging
import resource
import signal
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from glideway.client import schedulers
from glideway.client.delivery.amqp import broker_of
from glideway.client.delivery.transports import Endpoint
from glideway.client.glideins.cycle import Turn
from glideway.client.glideins.hooks import calling
from glideway.client.glideins.logs import log_folder
from glideway.client.glideins.worker.pool_token import find_faults
from glideway.client.reader import Reader
from glideway.client.settings import ClientSettings
from glideway.client.sites import log_names, rounds
from glideway.client.sites.queue import SharedQueue, raise_failures
from glideway.client.sites.site import Memory, Site
from glideway.client.sites.split import Sites, split
from glideway.common.errors import BusyError, ConfigError, GlidewayError, SettingError
from glideway.common.eventloop import until_one_ends, until_signalled
from glideway.common.messages.problems import Code, Problem, problem
from glideway.common.storage.lock import FolderLock
from glideway.common.text import counted, printable, some_of

log = logging.getLogger(__name__)
_FIXED = "site", "state_dir", "spool_limit"  # what the lock and the spools were opened with
_FILES_PER_SITE = 2  # its spool and its connection
_OTHER_FILES = 120
Load = Callable[[], ClientSettings]


def run(settings: ClientSettings, load_again: Load, *, once: bool = False) -> None:
    """Runs the client until SIGTERM or SIGINT or, with `once`, for one cycle.

    On SIGHUP it takes up the settings that `load_again` returns.
    """
    hangup = asyncio.Event()
    signal.signal(signal.SIGHUP, lambda *_: hangup.set())  # until the event loop takes over
    sites = split(settings)
    names = [site.required_site() for site in sites.all]
    target = broker_of(settings) if settings.pulsar_config else " or ".join(settings.servers)
    if settings.transport == "none":
        target = "no server"
    _warn_of_exposed_token(sites)
    queue = SharedQueue(sites)
    with FolderLock(settings.state_dir) as lock, contextlib.closing(Client(lock, once)) as client:
        client.use(queue, client.open(queue))
        which = f"site{'s' * (len(names) > 1)} {some_of(names)}"
        log.info("%s: reading %s for %s", which, queue.reader.scheduler_name, target)
        asyncio.run(client.run(hangup, load_again))


def _warn_of_exposed_token(sites: Sites) -> None:
    settings = sites.all[0]
    urls = () if settings.pulsar_config else settings.servers
    try:
        if any(Endpoint.read(settings, url).exposes_token for url in urls):
            log.warning("the token travels unencrypted; use a wss:// URL")
    except ConfigError:
        if not sites.gateways:  # among several sites, it stops only that one's sender
            raise


class Client:
    """Runs the sites of one state folder. Give it its first ones with `open` and `use`."""

    def __init__(self, lock: FolderLock, once: bool) -> None:
        self._lock, self._once = lock, once
        self._sites: dict[str, Site] = {}
        self._memories: dict[str, Memory] = {}
        self._rounds: set[asyncio.Task[object]] = set()
        self._busy: set[str] = set()  # the sites whose cycle is under way
        self._reloaded = asyncio.Event()

    def open(self, queue: SharedQueue) -> list[Site]:
        """Makes the parts that depend on the settings. It may raise, and replaces nothing.

        They go on from the spools and the saved ledgers, as they would after a restart. Among
        several sites, one that cannot be opened stops no other.
        """
        _allow_open_files(len(queue.sites.gateways))
        sites = []
        for reader in map(queue.reader_of, queue.sites.all):
            if (name := reader.settings.required_site()) not in self._memories:
                self._memories[name] = Memory(reader, self._once)
            sites.append(site := Site(reader, queue.sites, self._lock, self._memories[name]))
            with _about(name, queue.sites):
                try:
                    site.open()
                except GlidewayError as error:
                    if isinstance(error, BusyError) or not queue.sites.gateways:
                        raise
        return sites

    def use(self, queue: SharedQueue, sites: list[Site]) -> None:
        self._queue, self._settings = queue, queue.sites.client
        self._sites = {site.name: site for site in sites}
        for name in self._memories.keys() - self._sites.keys():
            self._memories.pop(name).close()

    def close(self) -> None:
        for memory in self._memories.values():
            memory.close()

    async def run(self, hangup: asyncio.Event, load_again: Load) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hangup.set)
        try:
            if self._once:
                await until_signalled(self.report_once())
            else:
                reporting = self._report_forever(hangup, load_again)
                await until_signalled(reporting, self._send_forever(), self._upload_forever())
        finally:
            self._queue.reader.runner.stop()
            for task in self._rounds:
                task.cancel()
            await asyncio.gather(*self._rounds, return_exceptions=True)
            for site in self._sites.values():
                site.disconnect()

    async def report_once(self) -> None:
        """Runs one cycle of each site, delivers the reports, and then raises what went wrong."""

        async def for_one(name: str, turn: Turn) -> GlidewayError | None:
            with _about(name, self._queue.sites):
                try:
                    await self._sites[name].only_cycle(turn)
                except BusyError:
                    raise
                except GlidewayError as error:
                    return error
            return None

        raise_failures(await self._queue.new_round().run(self._sites, for_one))

    async def _report_forever(self, hangup: asyncio.Event, load_again: Load) -> None:
        due = time.monotonic()
        while True:
            await self._cycle()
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

    async def _cycle(self) -> None:
        """Runs a round. A slow site is left to finish, and takes no part in others until then."""
        for site in [s for s in self._sites.values() if s.name not in self._busy and s.has_left]:
            log.info("%s: the last glidein has ended, and the site is dropped", site.name)
            del self._sites[site.name]
            site.drop()
            self._memories.pop(site.name).close()

        async def for_one(name: str, turn: Turn) -> None:
            with _about(name, self._queue.sites):
                await self._sites[name].cycle(turn)
            self._busy.remove(name)

        free = [name for name in self._sites if name not in self._busy]
        self._busy.update(free)
        self._rounds.add(task := asyncio.create_task(self._queue.new_round().run(free, for_one)))
        patience = max(self._settings.interval / 2, rounds.PATIENCE)
        await asyncio.wait([task], timeout=patience if self._queue.sites.gateways else None)
        for finished in [each for each in self._rounds if each.done()]:
            self._rounds.remove(finished)
            finished.result()

    async def _reload(self, load_again: Load) -> None:
        """Takes up the new settings, or none of them. Call it only between cycles."""
        bad_settings = []
        try:
            if self._rounds:
                await asyncio.wait(self._rounds, timeout=2 * self._settings.command_timeout)
            if self._busy:
                raise ConfigError(f"the cycle of {some_of(sorted(self._busy))} has not ended")
            queue = await asyncio.to_thread(lambda: _checked(self._queue.reader, load_again()))
            sites = await asyncio.to_thread(self.open, queue)
            _warn_of_exposed_token(queue.sites)
        except GlidewayError as error:
            cause = str(error)
            if isinstance(error, SettingError):  # it may quote a secret, which must stay here
                log.warning(printable(cause))
                cause = f"`{error.key}` is wrong, and the client's log says why"
            text = f"the client keeps its old settings until a SIGHUP finds good ones: {cause}"
            bad_settings = [problem(Code.BAD_SETTINGS, text)]
        else:
            for site in self._sites.values():
                site.drop()
            self.use(queue, sites)
            self._reloaded.set()
            log.info("the settings are reloaded")
        for name, site in self._sites.items():
            site.bad_settings = bad_settings
            with _about(name, self._queue.sites):
                site.log_problems()

    async def _send_forever(self) -> None:
        """Runs the senders of the present settings.

        A report that a reload interrupts is still in the spool, and the server stores it only once.
        """

        async def for_one(site: Site) -> None:
            with _about(site.name, self._queue.sites):
                await site.send_until_dropped()

        while True:
            self._reloaded.clear()
            await asyncio.gather(*map(for_one, self._sites.values()))
            await self._reloaded.wait()

    async def _upload_forever(self) -> None:
        while True:
            await asyncio.sleep(self._settings.interval)
            for site in list(self._sites.values()):
                with _about(site.name, self._queue.sites):
                    await site.upload_logs()


def _about(name: str, sites: Sites) -> AbstractContextManager[None]:
    return log_names.about(name if sites.gateways else None)


def _allow_open_files(gateway_sites: int) -> None:
    """Raises the process's limit to what the sites need. Raises ConfigError if it may not."""
    needed = _OTHER_FILES + _FILES_PER_SITE * gateway_sites
    limit, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if gateway_sites and limit < (wanted := min(2 * needed, most)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))
    if gateway_sites and most < needed:
        raise ConfigError(
            f"{counted(gateway_sites, 'gateway site')} need {needed} open files, and the hard "
            f"limit is {most}; raise it (`LimitNOFILE` in a systemd unit), or use two clients"
        )


def _checked(old: Reader, settings: ClientSettings) -> SharedQueue:
    """Returns the queue for new settings. Raises ConfigError if the old ones must stay.

    A setting that chooses the queue or the logs must stay, because the client would lose sight of
    its glideins and submit them again.
    """
    before = old.settings
    changed = [name for name in _FIXED if getattr(before, name) != getattr(settings, name)]
    if schedulers.resolve(settings.scheduler) != old.scheduler_name:
        changed.append("scheduler")
    _refuse_changes(changed)
    sites = split(settings)
    with calling("__init__", GlidewayError):
        new = SharedQueue(sites)
    changed = [
        f"{old.scheduler_name}.{name}"
        for name in old.scheduler.fixed_options
        if getattr(old.scheduler.options, name) != getattr(new.reader.scheduler.options, name)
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
