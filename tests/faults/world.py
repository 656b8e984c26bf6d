"""A real server and two real clients with glideins, joined by links and a Carbon that can fail."""

import contextlib
import os
import socket
import socketserver
import sqlite3
import struct
import subprocess
import threading

from glideway.client.delivery.rpc_client import call
from glideway.client.schedulers.local.queue import LocalQueue
from glideway.client.schedulers.local.settings import LocalSettings
from glideway.client.schedulers.local.table import open_table
from glideway.client.settings import ClientSettings
from tests.relay import Relay
from tests.support import GLIDEWAY, eventually, free_port, is_listening, write_command

MAX_TOTAL, MAX_IDLE = 4, 3  # on two CPUs, each of them binds at some time
PATIENCE = 60
_CLOCK = """
import os, time

def shifted(real=time.time):
    with open(os.environ["CLOCK_OFFSET_FILE"]) as file:
        return real() + float(file.read())

time.time = shifted
"""
# The queue itself notes how full each submission leaves it, so no peak is missed.
_AUDIT = """
CREATE TABLE audit (total, idle);
CREATE TRIGGER audit AFTER INSERT ON jobs BEGIN
    INSERT INTO audit SELECT sum(state != 'ended'), sum(state = 'idle') FROM jobs;
END
"""


def wait_for(what, probe):
    try:
        return eventually(probe, PATIENCE, pause=0.05)
    except AssertionError:
        raise AssertionError(f"waited {PATIENCE} s for {what}") from None


class Part:
    """A process with a clock of its own. It logs to a pipe, which a full disk leaves alone."""

    def __init__(self, folder, *arguments):
        self.folder, self.arguments = folder, arguments
        self.process, self.log = None, []
        folder.mkdir()
        (folder / "sitecustomize.py").write_text(_CLOCK)
        self.set_clock(0)

    def set_clock(self, offset):
        (self.folder / "offset.new").write_text(str(offset))
        (self.folder / "offset.new").replace(self.folder / "offset")

    def start(self):
        clock = {"PYTHONPATH": self.folder, "CLOCK_OFFSET_FILE": self.folder / "offset"}
        self.process = subprocess.Popen(
            [*GLIDEWAY, *self.arguments], env=os.environ | clock, stderr=subprocess.PIPE, text=True
        )
        threading.Thread(target=self._keep_log, args=[self.process.stderr], daemon=True).start()

    def _keep_log(self, pipe):
        with pipe:
            for line in pipe:
                self.log.append(line)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()


class Site(Part):
    def __init__(self, folder, transport, relay):
        super().__init__(folder, "client", "--config", folder / "site.toml")
        self.name, self.relay = folder.name, relay
        self.parsed = {}  # by connection: the size of its answers, and the receipts in them
        self.queue = LocalQueue(folder / "state", LocalSettings(cpus=2, memory=8192))
        write_command(folder, "start.sh", "exec sleep 3600")
        (folder / "site.toml").write_text(f"""
            server = "{relay.url}"
            transport = "{transport}"
            site = "{self.name}"
            scheduler = "local"
            state_dir = "state"
            interval = 0.3
            network_timeout = 2
            local = {{ cpus = 2, memory = 8192 }}
            [glideins]
            start_script = "start.sh"
            [glideins.partitions.main]
            max_total = {MAX_TOTAL}
            max_idle = {MAX_IDLE}
        """)
        with open_table(self.queue.folder), self.queue_database() as database:
            database.executescript(_AUDIT)

    def queue_database(self):
        return contextlib.closing(sqlite3.connect(self.queue.folder / "queue.db", PATIENCE))

    def end_glideins(self):
        self.queue.cancel(job.id for job in self.queue.read()[1])
        wait_for("the glideins to end", lambda: not self.queue.read()[1])
        wait_for("the dispatcher to leave", lambda: not self.queue.is_active())


class Carbon(socketserver.ThreadingTCPServer):
    """Keeps every line. While it is stalled it reads none, and those connections are then reset."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), None)
        self.lines, self.held, self.stalled = set(), [], False
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def process_request(self, request, address):
        if self.stalled:
            self.held.append(request)
        else:
            super().process_request(request, address)

    def finish_request(self, request, _):
        with contextlib.suppress(OSError), request.makefile() as lines:
            for line in lines:
                if ".total.glideins.submitted " in line and line.endswith("\n"):
                    self.lines.add(line)

    def service_actions(self):
        while self.held and not self.stalled:
            with self.held.pop() as connection:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class World:
    def __init__(self, folder, stack, settings=""):
        """`stack` ends all that is started here."""
        self.carbon, self.port = stack.enter_context(Carbon()), free_port()
        self.server = Part(
            folder / "server",
            *("server", "--no-auth", "--state-dir", folder / "server"),
            *("--config", folder / "server.toml"),
            *("--listen", f"127.0.0.1:{self.port}"),
            *("--carbon", f"127.0.0.1:{self.carbon.server_address[1]}"),
        )
        (folder / "server.toml").write_text(settings)
        stack.callback(self.server.kill)
        self.start_server()
        self.sites = []
        for transport in ("websocket", "post"):
            site = Site(folder / transport, transport, stack.enter_context(Relay(self.port)))
            stack.callback(site.end_glideins)
            stack.callback(site.kill)
            site.start()
            self.sites.append(site)
        self.parts = [self.server, *self.sites]

    def start_server(self):
        self.server.start()
        wait_for("the server to listen", lambda: is_listening(self.port))

    def call(self, method, result=object, **params):
        settings = ClientSettings(server=f"ws://127.0.0.1:{self.port}/jsonrpc")
        return call(settings, method, params, result)

    def set_demand(self, count):
        needs = [{"shape": {"memory_mb": 500}, "count": count}]
        self.call("set_demand", needs=needs if count else [])
