import fcntl
import os
import socket
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from glideway.common.errors import BusyError, StateError
from glideway.common.storage.lock import LEASE_SECONDS, FolderLock
from glideway.common.storage.sqlite import open_database


@pytest.fixture
def become_host(monkeypatch):
    """Stands in for login nodes whose file locks do not reach each other."""
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    return lambda name: monkeypatch.setattr(socket, "gethostname", lambda: name)


def test_one_holder_at_a_time(tmp_path):
    with FolderLock(tmp_path), pytest.raises(BusyError, match=f"process {os.getpid()}"):
        FolderLock(tmp_path).__enter__()
    with FolderLock(tmp_path) as again:
        again.check()
    assert len(list((tmp_path / "lock").iterdir())) == 2


def test_another_login_node_is_kept_out_until_release(tmp_path, become_host):
    become_host("login1")
    with FolderLock(tmp_path):
        become_host("login2")
        with pytest.raises(BusyError, match="on login1"):
            FolderLock(tmp_path).__enter__()
    with FolderLock(tmp_path) as second:
        second.check()


def test_a_frozen_holder_loses_its_lease_and_finds_out(tmp_path, become_host):
    become_host("login1")
    with FolderLock(tmp_path) as frozen:
        long_ago = time.time() - LEASE_SECONDS - 5
        os.utime(tmp_path / "lock" / "1", (long_ago, long_ago))
        become_host("login2")
        with FolderLock(tmp_path), pytest.raises(BusyError, match="on login2"):
            frozen.check()


def test_migrations_keep_the_data_and_a_later_format_is_refused(tmp_path):
    file, first = tmp_path / "a.db", "CREATE TABLE t (a); INSERT INTO t VALUES (1)"
    open_database(file, [first]).close()
    database = open_database(file, [first, "ALTER TABLE t ADD b DEFAULT 2"])
    assert database.execute("SELECT * FROM t").fetchall() == [(1, 2)]
    database.close()
    with pytest.raises(StateError, match=r"format 2.*upgrade"):
        open_database(file, [first])


@pytest.mark.parametrize("content", [b"not a database" * 100, b"", b"S", bytes(8192)])
def test_a_damaged_database_is_reported_and_kept(tmp_path, content):
    (file := tmp_path / "a.db").write_bytes(content)
    with pytest.raises(StateError, match="damaged"):
        open_database(file, ["CREATE TABLE t (a)"])
    assert file.read_bytes() == content


def test_an_emptied_database_keeps_its_log(tmp_path):
    (tmp_path / "a.db").touch()
    (log := tmp_path / "a.db-wal").write_bytes(b"the latest commits")
    with pytest.raises(StateError, match="empty"):
        open_database(tmp_path / "a.db", ["CREATE TABLE t (a)"])
    assert log.read_bytes() == b"the latest commits"


@pytest.mark.parametrize("name", ["a.db-wal", "a.db-journal"])
def test_the_log_of_a_missing_database_is_not_applied_to_a_new_one(tmp_path, name):
    (log := tmp_path / name).write_bytes(b"pages of the old one")
    with pytest.raises(StateError, match=f"a.db is missing.*{name}"):
        open_database(tmp_path / "a.db", ["CREATE TABLE t (a)"])
    assert (list(tmp_path.iterdir()), log.read_bytes()) == ([log], b"pages of the old one")
    log.write_bytes(b"")  # as a client leaves it
    open_database(tmp_path / "a.db", ["CREATE TABLE t (a)"]).close()


def test_a_link_to_a_database_that_is_out_of_reach_is_kept(tmp_path):
    (file := tmp_path / "a.db").symlink_to(tmp_path / "unmounted" / "a.db")
    with pytest.raises(StateError, match="No such file"):
        open_database(file, ["CREATE TABLE t (a)"])
    assert file.is_symlink()


def test_the_first_opening_waits_for_another_process(tmp_path):
    file, migrations = tmp_path / "a.db", ["CREATE TABLE t (a)"]
    open_database(file, migrations, alone=True).close()  # not yet WAL, like a restored backup
    with closing(sqlite3.connect(file, check_same_thread=False)) as other:
        other.execute("BEGIN IMMEDIATE")
        (release := threading.Timer(0.2, other.rollback)).start()
        try:
            with closing(open_database(file, migrations)) as database:
                assert database.execute("PRAGMA journal_mode").fetchone() == ("wal",)
        finally:
            release.join()


def test_another_programs_database_is_left_alone(tmp_path):
    with closing(sqlite3.connect(file := tmp_path / "a.db")) as theirs:
        theirs.execute("CREATE TABLE other (a)")
    before = file.read_bytes()
    with pytest.raises(StateError, match="no format version"):
        open_database(file, ["CREATE TABLE t (a)"])
    assert file.read_bytes() == before


def test_a_creation_that_fails_leaves_nothing(tmp_path):
    with pytest.raises(StateError):
        open_database(tmp_path / "a.db", ["CREATE TABLE t (a); CREATE TABLE t (a)"])
    assert not list(tmp_path.iterdir())


def test_many_who_create_at_once_share_one_database(tmp_path):
    def add(number):
        with closing(open_database(tmp_path / "a.db", ["CREATE TABLE t (a)"])) as ours, ours:
            ours.execute("INSERT INTO t VALUES (?)", [number])

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(add, range(8)))
    with closing(sqlite3.connect(tmp_path / "a.db")) as database:
        assert database.execute("SELECT count(*) FROM t").fetchone() == (8,)


def test_a_database_is_created_where_links_are_not_allowed(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    with closing(open_database(tmp_path / "a.db", ["CREATE TABLE t (a)"], alone=True)) as database:
        assert database.execute("SELECT * FROM t").fetchall() == []


def test_an_empty_lease_is_respected_only_while_its_maker_may_be_writing(tmp_path):
    (tmp_path / "lock").mkdir()
    (lease := tmp_path / "lock" / "1").touch()
    os.utime(lease, (time.time() + 60,) * 2)
    with pytest.raises(BusyError):
        FolderLock(tmp_path).__enter__()
    os.utime(lease, (time.time() - 10,) * 2)
    with FolderLock(tmp_path) as lock:
        lock.check()
