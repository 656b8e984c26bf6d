"""How a client chooses among servers that share a database."""

import pytest

from glideway.client.delivery.rpc_client import RpcClient
from glideway.client.settings import ClientSettings
from glideway.common.errors import LinkError

ONE, TWO, THREE = (f"ws://127.0.0.1:{port}/jsonrpc" for port in (1, 2, 3))


class Client(RpcClient):
    """Its own transport, to servers of which `active` answers as such."""

    def __init__(self, active, *, shared):
        super().__init__(ClientSettings(server=(ONE, TWO, THREE)))
        self.active, self.is_shared, self.greeted = active, shared, []

    async def _open(self):
        client = self

        class Transport:
            async def exchange(self, request):
                client.greeted.append(client.url)
                if client.url == ONE:
                    raise LinkError("it is silent")
                role = {"standby": client.url != client.active, "shared": client.is_shared}
                welcome = {"protocol": 1, "time": 0, "server_version": "", **role}
                return {"jsonrpc": "2.0", "id": request["id"], "result": welcome}

            def close(self):
                pass

        return Transport()


@pytest.mark.gen_test(timeout=60)
@pytest.mark.parametrize(("shared", "asked"), [(True, []), (False, [ONE, TWO])])
async def test_it_stays_with_the_holder_of_the_lease(shared, asked):
    await (client := Client(TWO, shared=shared)).connect()
    client.greeted.clear()
    client._opened -= 600
    await client.connect()
    assert client.greeted == asked


@pytest.mark.gen_test(timeout=60)
@pytest.mark.parametrize(("shared", "asked"), [(True, [THREE]), (False, [ONE, TWO, THREE])])
async def test_it_tries_the_server_that_failed_last(shared, asked):
    await (client := Client(TWO, shared=shared)).connect()
    client.close()
    client.active, client.greeted = THREE, []
    await client.connect()
    assert client.greeted == asked
