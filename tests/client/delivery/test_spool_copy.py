import sqlite3
import threading
from contextlib import closing

from glideway.client.delivery.spool_copy import copy_database
from glideway.common.storage.sqlite import open_database

SCHEMA = ["CREATE TABLE rows (version INTEGER, filler BLOB)"]


def writer(file):
    """A connection like the client's, whose small cache makes it write before it commits."""
    database = open_database(file, SCHEMA, alone=True)
    database.execute("PRAGMA cache_size = 2")
    with database:
        database.executemany("INSERT INTO rows VALUES (0, ?)", [(bytes(3000),)] * 200)
    return closing(database)


def versions(file, target):
    copy_database(file, target)
    with closing(open_database(target, SCHEMA, alone=True)) as copy:
        assert copy.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return [version for (version,) in copy.execute("SELECT DISTINCT version FROM rows")]


def test_half_a_commit_is_neither_seen_nor_harmed(tmp_path):
    file = tmp_path / "client.db"
    with writer(file) as database:
        database.execute("UPDATE rows SET version = 1")
        with closing(sqlite3.connect(f"{file.as_uri()}?immutable=1", uri=True)) as torn:
            assert len(torn.execute("SELECT DISTINCT version FROM rows").fetchall()) == 2
        assert versions(file, tmp_path / "during.db") == [0]
        database.commit()
    assert versions(file, tmp_path / "after.db") == [1]


def test_copies_beside_a_busy_writer_are_whole(tmp_path):
    file, done = tmp_path / "client.db", threading.Event()

    def write(database):
        while not done.wait(0.005):
            with database:
                database.execute("UPDATE rows SET version = version + 1")

    with writer(file) as database:
        thread = threading.Thread(target=write, args=[database])
        thread.start()
        try:
            seen = set()
            while len(seen) < 10:
                (version,) = versions(file, tmp_path / "copy.db")
                seen.add(version)
        finally:
            done.set()
            thread.join()
