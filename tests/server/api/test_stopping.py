"""What is in progress when the server stops ends without an error in its log."""

import asyncio
import json
import socket

import pytest
from tornado.httpclient import HTTPRequest
from tornado.netutil import bind_sockets
from tornado.websocket import websocket_connect

from glideway.common.errors import StateError
from glideway.server.api.links import Links
from glideway.server.api.listener import Listener
from glideway.server.storage.store import Store, StoreThread
from tests.builders import request


def listen(service):
    listener, [listening] = Listener(service.application()), bind_sockets(0, "127.0.0.1")
    listener.accept_on([listening], Links(1024))
    return listener, listening.getsockname()[1]


def errors(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.gen_test(timeout=60)
async def test_a_call_that_is_cancelled_closes_its_websocket(service, peer, caplog):
    async def interrupted(*_):
        asyncio.current_task().cancel()
        await asyncio.Event().wait()

    service.methods["interrupted"] = interrupted
    listener, port = listen(service)
    headers = {"Authorization": f"Bearer {peer('cedar').secret}"}
    link = await websocket_connect(HTTPRequest(f"ws://127.0.0.1:{port}/jsonrpc", headers=headers))
    await link.write_message(json.dumps(request("interrupted")))
    assert await link.read_message() is None
    listener.stop()
    assert errors(caplog) == []


@pytest.mark.gen_test(timeout=60)
async def test_a_peer_may_connect_just_as_the_listener_stops(service, caplog):
    listener, port = listen(service)
    await asyncio.sleep(0)  # it now waits for a connection
    with socket.create_connection(("127.0.0.1", port)):
        asyncio.get_running_loop().call_soon(listener.stop)
        await asyncio.sleep(0.05)
    await listener.close_all_connections()
    assert errors(caplog) == []


def test_work_for_a_closed_store_is_refused_like_any_other_fault_of_it(tmp_path):
    thread = StoreThread(Store(tmp_path))
    thread.close()
    with pytest.raises(StateError, match="stopping"):
        asyncio.run(thread.run(Store.last_position))
    assert thread.queued == 0
