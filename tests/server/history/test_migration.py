"""The history of format 1 gets its roll-ups, wherever the server is killed."""

import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from glideway.server.history import reader
from glideway.server.storage.store import Store
from glideway.server.storage.tables import reports
from tests.server.history.support import expire_all, tidy
from tests.support import ROOT

pytestmark = pytest.mark.sqlite
THEN, COPIES = 1_790_000_000, 1200

# Opens the database and rolls up. It dies before the Nth statement that holds the given words.
KILLED = """
import os, pathlib, signal, sqlite3, sys
from glideway.server.storage.store import Store
from glideway.server.history.rolling import roll_some

folder, words, left, connect = sys.argv[1], sys.argv[2], [int(sys.argv[3])], sqlite3.connect
def trace(statement):
    left[0] -= words in statement
    if not left[0]:
        os.kill(os.getpid(), signal.SIGKILL)
def traced(*arguments, **options):
    connection = connect(*arguments, **options)
    connection.execute("PRAGMA cache_size = 1")  # so that half-done work reaches the disk
    connection.set_trace_callback(trace)
    return connection
sqlite3.connect = traced
store = Store(pathlib.Path(folder))
for _ in range(9):
    with store.transaction() as database:
        roll_some(database, "cedar", 1e11)
"""


@pytest.fixture
def folder(tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "format1", tmp_path / "state")
    with closing(sqlite3.connect(folder / "server.db")) as database, database:
        database.execute("PRAGMA journal_mode = WAL")
        copy = "SELECT NULL, site, ?, time, received, body FROM reports WHERE id = 'r1'"
        database.executemany(f"INSERT INTO reports {copy}", [(n,) for n in range(COPIES)])
        database.execute(
            "UPDATE reports SET body = CAST(json_set(CAST(body AS TEXT), '$.id', id) AS BLOB)"
        )
    return folder


@pytest.mark.parametrize(
    ("words", "number"), [("CREATE TABLE rollups", 1), ("UPDATE history_sites SET rolled", 2)]
)
def test_every_report_counts_once_after_a_kill(folder, words, number):
    killed = subprocess.run([sys.executable, "-c", KILLED, folder, words, str(number)], check=False)
    assert killed.returncode == -signal.SIGKILL
    with closing(Store(folder)) as store:
        tidy(store, retention=1e9)
        assert len(store.reports_after(0, 2 * COPIES)) == COPIES + 4
        with store.transaction() as database:
            assert not list(reports.waiting(database, "cedar"))
        expire_all(store)
        ((_, slot),) = reader.read(store, "cedar", "main", THEN - 86400, THEN, 180).slots
        assert (slot.jobs.reports, slot.jobs.submitted) == (COPIES + 3, 5 * (COPIES + 3))
        with store.transaction() as database:
            assert {site: size for site, (size, _) in reports.sizes(database).items()} == {
                "cedar": 0
            }
