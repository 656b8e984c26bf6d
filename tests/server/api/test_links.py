"""Peers that do not read, and more connections than the descriptors allow."""

import asyncio
import contextlib
import json
import resource
import socket
import time
import urllib.request

import pytest
from jsonrpcserver import Success
from tornado.netutil import bind_sockets

from glideway.server.api.links import WRITE_SECONDS, Links
from glideway.server.api.listener import Listener
from glideway.server.auth import tokens
from glideway.server.storage.store import Store
from tests.faults.world import Carbon
from tests.server.api.test_fairness import until
from tests.server.api.test_jsonrpc import call
from tests.support import Server, eventually

UPGRADE = "Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13\r\n"


def opening(secret):
    head = f"GET /jsonrpc HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {secret}\r\n"
    return f"{head}{UPGRADE}Sec-WebSocket-Key: a2V5\r\n\r\n".encode()


def frame(message):
    body = json.dumps(message).encode()
    return b"\x81\xfe" + len(body).to_bytes(2) + bytes(4) + body


def post(secret, message):
    head = f"POST /jsonrpc HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {secret}\r\n"
    body = json.dumps(message)
    return f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()


@pytest.fixture
def stack():
    with contextlib.ExitStack() as made:
        yield made


@pytest.fixture
def listening(io_loop, service):
    """The port of a listener that has the method `large`."""

    async def large(*_):
        return Success("x" * (24 << 20))  # more than the kernel and the token may hold

    async def start():
        listener.accept_on(sockets, service.connections.links)

    async def stop():
        listener.stop()
        await listener.close_all_connections()

    service.methods["large"], service.connections.links = large, Links(1024)
    listener, sockets = Listener(service.application()), bind_sockets(0, "127.0.0.1")
    io_loop.run_sync(start)
    yield sockets[0].getsockname()[1]
    io_loop.run_sync(stop)


@pytest.mark.gen_test(timeout=60)
@pytest.mark.parametrize("end", ["timeout", "revoke", "read"])
@pytest.mark.parametrize("transport", ["post", "websocket"])
async def test_an_unread_answer_is_bounded_and_freed(
    service, store, peer, listening, stack, transport, end
):
    greedy, links, hello = peer("greedy"), service.connections.links, call("hello", id=1)
    deaf = stack.enter_context(socket.create_connection(("127.0.0.1", listening)))
    large = call("large", id=1)
    by_socket = opening(greedy.secret) + frame(large)
    deaf.sendall(post(greedy.secret, large) if transport == "post" else by_socket)
    await until(lambda: any(link.unread for link in links.seated))
    (link,) = links.seated
    assert "unread" in (await greedy.ask(hello))["error"]["data"]
    assert "result" in await peer("modest").ask(hello)
    links.sweep(link.progress_at + WRITE_SECONDS - 1)
    assert not link.closed()

    if end == "revoke":
        tokens.revoke(store, "greedy")
        await service.auth.refresh()
        service.connections.close_revoked(service.auth)
    elif end == "timeout":
        links.sweep(time.monotonic() + WRITE_SECONDS + 1)
    else:
        deaf.setblocking(False)
        while link.unread:
            await asyncio.get_running_loop().sock_recv(deaf, 1 << 20)
        links.sweep(time.monotonic() + WRITE_SECONDS + 1)
    assert link.closed() == (end != "read")
    assert ("result" in await greedy.ask(hello)) == (end != "revoke")
    if transport == "post" or end != "read":
        await until(lambda: not links.seated)


def test_a_shortage_ends_after_a_calm_minute():
    links = Links(1024)
    links.note_shortage()
    links.sweep(time.monotonic())
    assert "1,024 open files" in links.shortage
    links.sweep(time.monotonic() + 61)
    assert not links.shortage


def test_more_sites_and_strangers_than_descriptors(tmp_path, stack):
    def connect(secret=None):
        made = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 60))
        if not secret:
            return made, None
        made.sendall(opening(secret))
        return made, int(made.recv(4096).split()[1])

    carbon, links = stack.enter_context(Carbon()), Links(128)
    server = Server(tmp_path, "--carbon", f"127.0.0.1:{carbon.server_address[1]}")
    with contextlib.closing(Store(tmp_path)) as store:
        secrets = [tokens.add(store, f"site{n}", "site") for n in range(80)]
        (tmp_path / "token").write_text(tokens.add(store, "operator", "reader"))
    server.options["preexec_fn"] = lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    stack.callback(server.start().kill)

    codes = [connect(secrets[0])[1] for _ in range(20)]
    assert codes == [101] * links.per_token + [429] * (20 - links.per_token)
    sites = [connect(secret) for secret in secrets[1:]]
    seated = links.seats - links.per_token
    assert [code for _, code in sites] == [101] * seated + [503] * (79 - seated)
    for _ in range(30):
        connect()

    total = {"glideins": {"submitted": 7, "running": 0, "idle": 0, "held": 0}}
    report = {"id": "a", "time": time.time(), "interval": 60, "total": total}
    sites[0][0].sendall(frame(call("report", {"site": "site1", "report": report}, 1)))
    assert b'"result"' in sites[0][0].recv(4096)
    eventually(lambda: carbon.lines)
    with urllib.request.urlopen(f"http://127.0.0.1:{server.port}/health", timeout=60) as answer:
        assert answer.status == 200
    status = server.status("--token-file", tmp_path / "token")
    assert "open_files" in [each["code"] for each in status["problems"]]
    eventually(lambda: "open files" in server.log)
    assert (server.log.count("open files"), server.log.count("Traceback")) == (1, 0)
