"""What the server's benchmarks share: processes on loopback, and a yardstick."""

import asyncio
import contextlib
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec

ECHO_SERVER = """
import asyncio, sys, tornado.web, tornado.websocket
class Echo(tornado.websocket.WebSocketHandler):
    def open(self):
        self.set_nodelay(True)
    def on_message(self, message):
        self.write_message(message)
async def main():
    tornado.web.Application([("/jsonrpc", Echo)]).listen(int(sys.argv[1]), "127.0.0.1")
    await asyncio.Event().wait()
asyncio.run(main())
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def listening(command, port):
    """Runs the command, and yields its process once the port is open."""
    process = subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL)
    try:
        for _ in range(600):
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.1)
        yield process
    finally:
        process.terminate()
        process.wait()


@contextlib.contextmanager
def serving(command):
    """Runs `command(port)`, and yields its URL once it listens."""
    port = free_port()
    with listening(command(port), port):
        yield f"ws://127.0.0.1:{port}/jsonrpc"


def echo_server():
    return serving(lambda port: [sys.executable, "-c", ECHO_SERVER, port])


@contextlib.contextmanager
def glideway_server():
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder) / "server.toml").write_text("max_calls_per_second = 1e6")
        start = [sys.executable, "-m", "glideway.cli", "server", "--no-auth", "--config", config]
        flags = ["--state-dir", folder, "--listen"]
        with serving(lambda port: [*start, *flags, f"127.0.0.1:{port}"]) as url:
            yield url


def request(method, params):
    return msgspec.json.encode({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})


async def exchange(connection, message):
    """The reply, and the seconds that it took."""
    started = time.perf_counter()
    await connection.write_message(message)
    async with asyncio.timeout(120):  # wait_for may swallow a cancellation
        while (reply := await connection.read_message()) and _is_push(reply):
            pass
    return reply, time.perf_counter() - started


def _is_push(message):
    return '"method":"allocation"' in str(message[:50])


async def call(connection, method, params):
    reply = msgspec.json.decode((await exchange(connection, request(method, params)))[0])
    if "error" in reply:
        raise SystemExit(f"{method} failed: {reply['error']}")
    return reply["result"]
