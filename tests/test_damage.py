"""A damaged database or spool is reported without a traceback, and kept."""

import asyncio
import contextlib
import itertools
import shutil
import sqlite3
from pathlib import Path

import pytest

from glideway.client.delivery.rpc_client import call
from glideway.client.settings import ClientSettings
from glideway.common.errors import RpcError, StateError
from glideway.server.service import Service
from glideway.server.settings import ServerSettings
from tests.full_report import full_report
from tests.support import Server, eventually, free_port, glideway
from tests.test_fuzz import fetch

PAGE = 4096


def overwrite_page(file, table):
    with contextlib.closing(sqlite3.connect(file)) as database:
        query = "SELECT rootpage FROM sqlite_master WHERE name = ?"
        (page,) = database.execute(query, [table]).fetchone()
    with file.open("r+b") as stream:
        stream.seek((page - 1) * PAGE)
        stream.write(b"damaged " * (PAGE // 8))
    return b"damaged " * (PAGE // 8)


def garble_rows(file, table):
    with contextlib.closing(sqlite3.connect(file)) as database, database:
        columns = database.execute(f"PRAGMA table_info({table})").fetchall()
        blobs = [f"{name} = ?1" for _, name, kind, *_ in columns if kind == "BLOB"]
        spared = " WHERE name != 'site'" if table == "memory" else ""
        update = f"UPDATE {table} SET {', '.join(blobs)}{spared}"
        assert database.execute(update, [b'{"garbled\xff']).rowcount
    return b'{"garbled\xff'


def cut_off(file, _):
    file.write_bytes(kept := file.read_bytes()[: file.stat().st_size // 2])
    return kept


@pytest.fixture(scope="module")
def used_folder(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("used"), "--no-auth").start()
    try:
        for _ in range(5):
            server.send("cedar", full_report())
        glideway("drain", "cedar", "--server", server.url)
        job = {"id": 1, "destination": "cedar", "queue_time": 1, "run_time": 1}
        call(ClientSettings(server=server.url), "add_jobs", {"jobs": [job]}, dict)
    finally:
        server.stop()
    return server.state_dir


@pytest.fixture
def server_file(used_folder, tmp_path):
    (tmp_path / "server").mkdir()
    return Path(shutil.copy(used_folder / "server.db", tmp_path / "server"))


@pytest.mark.parametrize("damage", [overwrite_page, garble_rows])
@pytest.mark.parametrize("table", ["sites", "downtimes", "statistics"])
def test_a_server_does_not_start_on_damaged_state(server_file, table, damage):
    async def start():
        Service(ServerSettings(state_dir=server_file.parent)).close()

    damage(server_file, table)
    before = server_file.read_bytes()
    with pytest.raises(StateError, match=r"server\.db is damaged"):
        asyncio.run(start())
    assert server_file.read_bytes() == before


def test_a_server_does_not_start_on_half_a_file(server_file):
    kept = cut_off(server_file, None)
    listen = ["--listen", f"127.0.0.1:{free_port()}"]
    result = glideway("server", *listen, "--state-dir", server_file.parent, check=False)
    assert "server.db is damaged" in result.stderr
    assert (result.returncode, server_file.read_bytes()) == (1, kept)


def test_a_backup_of_an_emptied_database_spares_its_log(tmp_path):
    (tmp_path / "server.db").touch()
    (log := tmp_path / "server.db-wal").write_bytes(b"the latest commits")
    result = glideway("backup", tmp_path / "copy.db", "--state-dir", tmp_path, check=False)
    assert log.read_bytes() == b"the latest commits"
    assert (result.returncode, "server.db is damaged" in result.stderr) == (1, True)


@pytest.mark.parametrize("damage", [overwrite_page, garble_rows])
def test_damaged_history_is_reported_when_it_is_read(server_file, daemons, damage):
    mark = damage(server_file, "reports")
    daemons.append(server := Server(server_file.parent, "--no-auth"))
    server.start()
    with pytest.raises(RpcError, match="cannot use its disk"):
        server.history("cedar")
    eventually(lambda: "server.db is damaged" in server.log)
    assert fetch(server, "/site?name=cedar")[0] == 503
    assert server.site("cedar")
    server.stop()
    assert mark in server_file.read_bytes()


@pytest.mark.parametrize(
    ("damage", "table"),
    [(cut_off, None), *itertools.product([overwrite_page, garble_rows], ["reports", "memory"])],
)
def test_a_damaged_spool_is_reported_and_kept(tmp_path, start_server, damage, table):
    client = ["client", "--once", "--site", "a", "--scheduler", "local", "--state-dir", tmp_path]
    glideway(*client, "--server", f"ws://127.0.0.1:{free_port()}", check=False)
    mark = damage(tmp_path / "client.db", table)
    result = glideway(*client, "--server", start_server("--no-auth").url, check=False)
    assert (result.returncode, "client.db is damaged" in result.stderr) == (1, True)
    assert mark in (tmp_path / "client.db").read_bytes()
