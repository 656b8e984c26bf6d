"""Replacing a token without a gap."""

import asyncio
import contextlib
import sqlite3
import time

import pytest

from glideway.client.delivery.rpc_client import RpcClient
from glideway.client.settings import ClientSettings
from glideway.common.errors import LinkError, RpcError
from glideway.server.auth import tokens
from glideway.server.storage.migrations import MIGRATIONS
from tests.builders import report, request
from tests.support import Server, glideway, glideway_json


def token(folder, *arguments, **options):
    return glideway("token", *arguments, "--state-dir", folder, **options)


@pytest.fixture
def server(tmp_path):
    server = Server(tmp_path / "server").start()
    yield server
    server.kill()


@pytest.mark.sqlite
@pytest.mark.gen_test(timeout=120)
@pytest.mark.parametrize(("transport", "ending"), [("websocket", "by hand"), ("post", "in time")])
async def test_a_running_client_moves_to_the_successor(server, tmp_path, transport, ending):
    folder, file = server.state_dir, tmp_path / "site.token"
    file.write_text(old := token(folder, "add", "cedar").stdout)
    settings = ClientSettings(server=server.url, site="cedar", token_file=file, transport=transport)
    closed = asyncio.Event()
    with contextlib.closing(RpcClient(settings, closed.set)) as client:
        await client.send(report())
        file.write_text(token(folder, "replace", "cedar").stdout)
        listed = glideway_json("token", "list", "--state-dir", folder)
        assert [each["ends"] is None for each in listed] == [False, True]
        await client.send(report())  # still with the old token
        if ending == "by hand":
            token(folder, "revoke", "cedar", "--old")
            await closed.wait()
        else:
            with contextlib.closing(sqlite3.connect(folder / "server.db", 60)) as db, db:
                db.execute("UPDATE replaced_tokens SET ends = created")
                db.execute("UPDATE token_version SET changes = changes + 1")
            with pytest.raises(RpcError, match="revoked"):
                await client.send(report())
        await client.send(report())
    file.write_text(old)
    with pytest.raises((LinkError, RpcError), match=r"401|revoked"):
        await RpcClient(settings).send(report())


@pytest.mark.gen_test(timeout=60)
async def test_the_old_token_ends_with_the_overlap_and_revoke_ends_both(
    peer, store, service, monkeypatch
):
    old = peer("cedar")
    await old.ask(request("report", {"site": "cedar", "report": report()}))
    service.auth.take_revoked_sites()
    new = peer(Authorization=f"Bearer {tokens.replace(store, 'cedar', 100)}")

    async def accepted():
        return ["result" in await each.ask(request("status")) for each in (old, new)]

    assert await accepted() == [True, True]
    service.auth.take_revoked_sites()
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda real=time.time: real() + 101)
        assert await accepted() == [False, True]
        assert not service.auth.take_revoked_sites() | service.sites.disowned
    tokens.revoke(store, "cedar")
    assert await accepted() == [False, False]


@pytest.mark.sqlite
def test_the_commands_leave_an_older_servers_database_as_it_is(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "server.db")) as database:
        database.executescript(f"{MIGRATIONS[0]}; PRAGMA user_version = 1")
        token(tmp_path, "add", "cedar")
        assert "too old" in token(tmp_path, "replace", "cedar", check=False).stderr
        assert "cedar" in token(tmp_path, "list").stdout
        token(tmp_path, "revoke", "cedar")
        assert database.execute("PRAGMA user_version").fetchone() == (1,)
