import asyncio
import json

import pytest
from tornado.httpclient import HTTPRequest
from tornado.websocket import websocket_connect

from glideway.server.auth import tokens
from glideway.server.service import Service
from glideway.server.settings import ServerSettings
from glideway.server.storage.store import Store


@pytest.fixture
def server_settings(request, tmp_path):
    """Takes more settings by indirect parametrisation."""
    return ServerSettings(state_dir=tmp_path / "server", **getattr(request, "param", {}))


@pytest.fixture
def service(io_loop, server_settings):
    async def start():
        started = Service(server_settings)
        return started, asyncio.create_task(started.run())

    async def stop():
        task.cancel()
        started.close()
        await asyncio.sleep(0.01)

    started, task = io_loop.run_sync(start)
    yield started
    io_loop.run_sync(stop)


@pytest.fixture
def app(service):
    return service.application()


@pytest.fixture
def store(server_settings):
    store = Store(server_settings.state_dir)
    yield store
    store.close()


@pytest.fixture
def peer(http_server, http_client, http_port, store):
    """peer("cedar") is a caller that holds a new token."""

    class Peer:
        def __init__(self, name=None, role="site", **headers):
            self.headers = headers
            if name:
                self.secret = tokens.add(store, name, role)
                self.headers["Authorization"] = f"Bearer {self.secret}"

        async def post(self, body):
            text = body if isinstance(body, str | bytes) else json.dumps(body)
            url = f"http://127.0.0.1:{http_port}/jsonrpc"
            return await http_client.fetch(
                url, method="POST", body=text, headers=self.headers, raise_error=False
            )

        async def ask(self, body):
            response = await self.post(body)
            return json.loads(response.body) if response.body else None

        async def connect(self):
            url = f"ws://127.0.0.1:{http_port}/jsonrpc"
            return await websocket_connect(HTTPRequest(url, headers=self.headers))

    return Peer
