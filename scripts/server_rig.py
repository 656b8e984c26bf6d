"""What bench_server.py measures with: the server, its floor, a statsd that counts, and reports."""

import asyncio
import contextlib
import random
import socket
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil
from benchtools import call, free_port, listening
from msgspec.structs import replace
from tornado.httpclient import HTTPRequest
from tornado.netutil import Resolver
from tornado.websocket import websocket_connect

from glideway.client.monitoring.metrics import summarize
from glideway.client.snapshot import Job, Node, Snapshot, State
from glideway.common.allocation.tags import tag_prefix
from glideway.common.config.postgres_url import PostgresUrl
from glideway.common.messages.job_events import Finished, Start
from glideway.common.messages.report import QueueMetrics, Report, Resources, Section
from glideway.server.auth import tokens
from glideway.server.sinks.graphite.series import gauges
from glideway.server.storage.store import Store

FLOOR = """
import asyncio, json, sys, tornado.web, tornado.websocket
def answer(message):
    return json.dumps({"jsonrpc": "2.0", "result": "", "id": json.loads(message)["id"]})
class Floor(tornado.websocket.WebSocketHandler):
    def open(self):
        self.set_nodelay(True)
    def on_message(self, message):
        self.write_message(answer(message))
    def post(self):
        self.write(answer(self.request.body))
async def main():
    application = tornado.web.Application([("/jsonrpc", Floor)], log_function=lambda _: None)
    application.listen(int(sys.argv[1]), "127.0.0.1", backlog=4096)
    await asyncio.Event().wait()
asyncio.run(main())
"""


class Numeric(Resolver):
    """Tornado's own goes through a thread, which thousands of connections at once would choke."""

    async def resolve(self, host, port, family=socket.AF_INET):
        return [(socket.AF_INET, (host, port))]


class Listener(contextlib.ExitStack):
    """A process on a port of loopback."""

    def __init__(self):
        super().__init__()
        self.port, self.secrets = free_port(), {}
        self.command = [sys.executable, "-c", FLOOR, self.port]

    def start(self):
        self._running = self.enter_context(contextlib.ExitStack())
        started = self._running.enter_context(listening(self.command, self.port))
        self.process = psutil.Process(started.pid)
        return self

    def restart(self):
        self._running.close()
        self.start()

    def cpu(self):
        return sum(self.process.cpu_times()[:2])

    def request(self, name, path="/jsonrpc", scheme="ws"):
        headers = {"Authorization": f"Bearer {self.secrets.get(name)}"}
        url = f"{scheme}://127.0.0.1:{self.port}{path}"
        return HTTPRequest(url, headers=headers, request_timeout=120)

    async def connect(self, name, ping_interval=None):
        return await websocket_connect(
            self.request(name), resolver=Numeric(), ping_interval=ping_interval
        )


class Server(Listener):
    """Glideway's, with a token for each site, for `reader` and for `admin`."""

    def __init__(self, sites, statsd, settings="", database=None):
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        self.database = database and PostgresUrl(database)
        with contextlib.closing(Store(self.folder, self.database)) as store, store.transaction():
            self.secrets = {name: tokens.add(store, name, "site") for name in sites}
            self.secrets |= {role: tokens.add(store, role, role) for role in ("reader", "admin")}
        (config := self.folder / "server.toml").write_text(
            f'listen = "127.0.0.1:{self.port}"\nstatsd = "127.0.0.1:{statsd.port}"\n'
            f'pyglidein_addresses = ["127.0.0.1"]\nmax_calls_per_second = 1e6\n{settings}'
        )
        flags = ["--config", config, "--state-dir", self.folder]
        flags += ["--database", database] if database else []
        self.command = [sys.executable, "-m", "glideway.cli", "server", *flags]

    def bytes_on_disk(self, pattern="server.db*"):
        return sum(file.stat().st_size for file in self.folder.glob(pattern))


class Statsd:
    """Counts the reports' gauges that come over TCP, against those that were acknowledged."""

    def __init__(self):
        self.arrived = self.expected = 0

    async def start(self):
        self._server = await asyncio.start_server(self._count, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    def close(self):
        self._server.close()

    async def missing(self):
        deadline = time.monotonic() + 30
        while self.arrived < self.expected and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        return self.expected - self.arrived

    async def _count(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
            rest = b""
            while data := await reader.read(1 << 20):
                lines, end, rest = (rest + data).rpartition(b"\n")
                # The demand's gauges come from no report, and would hide lost ones.
                self.arrived += (lines + end).count(b"\n") - lines.count(b"._pool.demand.")


class Reporter:
    """Sends fresh copies of one report."""

    def __init__(self, report, statsd):
        self._report, self._statsd = report, statsd
        self.gauges = len(list(gauges("", "", report)))

    async def send(self, connection, site, supply=None):
        report = replace(self._report, id=uuid.uuid4().hex, time=time.time(), supply=supply)
        await call(connection, "report", {"site": site, "report": report})
        self._statsd.expected += self.gauges


def six_metrics():
    waits = {"min_idle_time": 12.5, "avg_idle_time": 340.2, "max_idle_time": 1800.0}
    jobs = QueueMetrics(submitted=7, running=420, idle=96, **waits)
    return Report(id="", time=0, total=Section(jobs=jobs))


def full_report(partitions):
    """Jobs, glideins and capacity, with three starts and one finished job in each partition."""
    chance, now, names = random.Random(1), time.time(), [f"part{n}" for n in range(partitions)]
    jobs = [
        Job(
            id=f"{name}.{number}",
            state=chance.choice([State.IDLE, State.RUNNING]),
            partitions=(name,),
            cpus=chance.choice([1, 4, 16]),
            memory_mb=4096,
            walltime=chance.choice([3600, 86400]),
            eligible_at=now - chance.expovariate(1 / 900),
            started_at=now - 600,
            **({"own": True, "label": tag_prefix("site")} if number % 4 == 0 else {}),
        )
        for name in names
        for number in range(40)
    ]
    size, free = Resources(256, 10**6, 4), Resources(64, 10**5, 1)
    nodes = [Node(name=n, partitions=(n,), total=size, unused=free, usable=True) for n in names]
    total, sections = summarize(Snapshot(time=now, jobs=jobs, nodes=nodes), "site", set())
    report = Report(id="", time=0, scheduler="slurm", total=total, partitions=sections)
    report.starts = [Start(n, 4, 0, 3600, wait, 10) for n in names for wait in (30, 200, 900)]
    report.finished = [Finished(60, 400, "", name) for name in names]
    return report


def verdict(text, is_met):
    print(text + ("" if is_met else "  MISS"), flush=True)
    return is_met
