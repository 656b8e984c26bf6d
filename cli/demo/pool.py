"""The demo's server and sites: real processes, in a folder that lasts as long as they do."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from glideway.cli.demo.workload import SAMPLES_NOTE, SITES, SampleSite, Workload, sample_demand
from glideway.client import schedulers
from glideway.client.delivery import rpc_client
from glideway.client.settings import ClientSettings
from glideway.common.config.units import Address, is_loopback
from glideway.common.errors import ConfigError, GlidewayError
from glideway.common.messages.calls import DemandCall
from glideway.common.messages.status import Status
from glideway.server.settings import ServerSettings

SAMPLE_INTERVAL = 1
REAL_INTERVAL = 60  # longer, to spare a real scheduler
_STOP_SECONDS = 15


def choose_address(wanted: Address | None) -> Address:
    """Returns `wanted`, or else the server's default address, or a free port if that is taken."""
    if wanted and not is_loopback(wanted.host):
        raise ConfigError("--listen: the demo has no tokens, so it needs loopback; use 127.0.0.1")
    try:
        return _probe(wanted or ServerSettings.listen)
    except OSError as error:
        if wanted:
            problem = f"cannot listen on {wanted} ({error.strerror})"
            raise ConfigError(f"--listen: {problem}; leave it out to get a free port") from None
        return _probe(Address(ServerSettings.listen.host, 0))


def _probe(address: Address) -> Address:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    with socket.create_server(address, family=family) as listener:
        return Address(address.host, listener.getsockname()[1])


class DemoPool:
    """The demo's server and client processes, and the workload of each site."""

    def __init__(self, address: Address, folder: Path) -> None:
        self.url = f"ws://{address}/jsonrpc"
        self.pages = f"http://{address}/"
        scheduler = schedulers.resolve("auto")
        self.real_scheduler = None if scheduler == "local" else scheduler
        self._caller = ClientSettings(server=self.url, network_timeout=5)
        self._address, self._folder = address, folder
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._workloads = [Workload(site, folder / site.name) for site in SITES]

    def start_server(self, flags: list[str]) -> None:
        self._start("server", "server", "--listen", str(self._address), "--no-auth", *flags)

    def start_sites(self) -> None:
        for site in SITES:
            config = self._write_config(site)
            self._start_client(site.name, "local", SAMPLE_INTERVAL, "--config", str(config))
        if self.real_scheduler:
            self._start_client(f"real-{self.real_scheduler}", self.real_scheduler, REAL_INTERVAL)

    def feed(self, elapsed: float) -> None:
        for workload in self._workloads:
            workload.feed(elapsed)

    def set_demand(self, elapsed: float) -> None:
        call = DemandCall(sample_demand(elapsed), SAMPLES_NOTE)
        rpc_client.call(self._caller, "set_demand", call, object)

    def status(self) -> Status:
        return rpc_client.call(self._caller, "status", {}, Status)

    def check_server(self) -> None:
        """Raises if the server has ended."""
        if cause := self._why_ended("server"):
            raise GlidewayError(f"the demo's server stopped: {cause}")

    def ended_clients(self) -> dict[str, str]:
        """Returns the sites whose clients have ended, each with the cause."""
        sites = [name for name in self._processes if name != "server"]
        return {site: cause for site in sites if (cause := self._why_ended(site))}

    def close(self) -> None:
        self._stop_processes()
        self._stop_jobs()

    def _why_ended(self, name: str) -> str | None:
        if (code := self._processes[name].poll()) is None:
            return None
        if code <= 0:  # its log would not say why
            return f"signal {-code}" if code else "it was told to stop"
        log = (self._folder / f"{name}.log").read_text(errors="replace")
        return log.strip().rpartition("\n")[2] or f"exit code {code}"

    def _write_config(self, site: SampleSite) -> Path:
        file, size = self._folder / f"{site.name}.toml", site.size
        local = f"[local]\ncpus = {size.cpus}\nmemory = {size.memory}\ngpus = {size.gpus}\n"
        file.write_text(local + site.glidein_settings(self._folder))
        return file

    def _start_client(self, site: str, scheduler: str, interval: int, *flags: str) -> None:
        where = ("--server", self.url, "--site", site, "--scheduler", scheduler)
        self._start(site, "client", *where, "--interval", str(interval), *flags)

    def _start(self, name: str, *arguments: str) -> None:
        command = [sys.executable, "-P", "-m", "glideway.cli", *arguments]
        with (self._folder / f"{name}.log").open("wb") as log:
            self._processes[name] = subprocess.Popen(
                [*command, "--state-dir", str(self._folder / name)],
                # A site with a budget keeps a copy of its ledger there.
                env=os.environ | {"XDG_STATE_HOME": str(self._folder)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _stop_processes(self) -> None:
        for process in self._processes.values():
            process.terminate()
        for process in self._processes.values():
            try:
                process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def _stop_jobs(self) -> None:
        for workload in self._workloads:
            workload.cancel()
        deadline = time.monotonic() + _STOP_SECONDS
        for workload in self._workloads:
            while workload.queue.is_active() and time.monotonic() < deadline:
                time.sleep(0.05)


@contextmanager
def open_pool(address: Address) -> Iterator[DemoPool]:
    """Yields a pool in a temporary folder, and then stops it and removes the folder."""
    with (
        tempfile.TemporaryDirectory(prefix="glideway-demo-") as folder,
        closing(DemoPool(address, Path(folder))) as pool,
    ):
        yield pool
