"""What `dialects/base.py` promises of both databases, and that all SQL stands in `storage/`."""

import ast
import re
import threading
from contextlib import closing

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from glideway.common.config.postgres_url import PostgresUrl
from glideway.common.errors import StateError
from glideway.server.auth import tokens
from glideway.server.storage.store import SiteRecord, Store
from tests.builders import report
from tests.support import ROOT, glideway

SOURCE = [file for folder in ("server", "cli") for file in (ROOT / folder).rglob("*.py")]
SQL = re.compile(
    r"\b(SELECT .*FROM|(INSERT|REPLACE) .*INTO|DELETE FROM|UPDATE \w+ SET|CREATE TABLE|PRAGMA)\b",
    re.DOTALL,
)


@pytest.fixture
def other(store):
    with closing(Store(store.file.parent)) as second:
        yield second


def append(store, site="cedar"):
    return store.append([(SiteRecord(site, sent := report()), sent)], now=sent.time)


def test_all_sql_of_the_server_stands_in_storage():
    def has_sql(file):
        nodes = ast.walk(ast.parse(file.read_text()))
        return any(SQL.search(str(node.value)) for node in nodes if isinstance(node, ast.Constant))

    found = [file.relative_to(ROOT) for file in SOURCE if has_sql(file)]
    assert found
    assert [file for file in found if file.parts[:2] != ("server", "storage")] == []


def test_no_part_opens_sqlite_whatever_the_settings_say():
    """The other tests cannot tell, since `--postgres` redirects such a call."""
    only_a_folder = re.compile(r"\bStore\([\w.]*state_dir(\)|, \w+=)")
    assert [file for file in SOURCE if only_a_folder.search(file.read_text())] == []


@given(st.lists(st.text("\0\1\2aZ_ é😀%?$'\\", max_size=4), unique=True, max_size=12))
@example(["\0", "\1", "\1\1", "\1\2", "\1\0", "\0\2", "a", "B", "_"])
@settings(max_examples=25)
def test_any_text_comes_back_and_sorts_by_its_bytes(store, names):
    with store.transaction() as database:
        database.execute("DELETE FROM cursors")
        database.replace("cursors", "sink", "position", *((name, 1) for name in names))
        found = [name for (name,) in database.stream("SELECT sink FROM cursors ORDER BY sink")]
    assert found == sorted(names, key=str.encode)
    assert all(store.cursor(name) == 1 for name in names)


def test_numbers_keep_all_their_bits(store):
    store.save_cursor("far", 2**62 + 1)
    with store.transaction() as database:
        database.execute("INSERT INTO imports VALUES ('q', ?, NULL)", (1_800_000_000.123456,))
        assert database.value("SELECT time FROM imports") == 1_800_000_000.123456
    assert store.cursor("far") == 2**62 + 1


def test_a_failed_write_leaves_nothing_and_no_gap_in_the_log(store):
    append(store)
    with pytest.raises(StateError), store.transaction() as database:
        append(store, "fir")
        database.execute("INSERT INTO cursors VALUES ('a', 1), ('a', 2)")
    append(store)
    assert [(each.position, each.site) for each in store.reports_after(0, 9)] == [
        (1, "cedar"),
        (2, "cedar"),
    ]


def test_positions_have_the_order_of_commits(store, other):
    with store.transaction():
        append(store)
        (second := threading.Thread(target=append, args=(other, "fir"))).start()
        second.join(0.2)
        assert second.is_alive()
    second.join()
    assert [each.site for each in store.reports_after(0, 9)] == ["cedar", "fir"]


def test_the_fence_sees_each_write_once_and_no_read(store):
    seen = []
    store.database.fence = seen.append
    store.sites(), store.cursor("a"), tokens.by_digest(store)
    assert seen == []
    append(store)
    assert seen == [store.database]

    def refuse(_):
        raise StateError("fenced")

    store.database.fence = refuse
    with pytest.raises(StateError, match="fenced"):
        store.save_cursor("a", 1)
    assert store.cursor("a") == 0


def test_a_frozen_read_sees_one_state_and_holds_up_no_write(store, other):
    with store.transaction() as database:
        database.execute("BEGIN")
        assert store.cursor("a") == 0
        other.save_cursor("a", 1)
        assert store.cursor("a") == 0
    assert store.cursor("a") == 1


def test_the_size_follows_the_rows(store):
    def grown_after(statement, *rows):
        with store.transaction() as database:
            database.executemany(statement, rows)
            return round((database.used_bytes() - empty) / 1e6)

    with store.transaction() as database:
        empty = database.used_bytes()
    rows = [(str(number), bytes(100_000)) for number in range(30)]
    assert grown_after("INSERT INTO downtimes VALUES (?, ?)", *rows) == 3
    assert grown_after("UPDATE downtimes SET plans = ?", (bytes(33_000),)) == 1
    assert grown_after("DELETE FROM downtimes", ()) == 0


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("postgresql://me:hunter2@db:5433/gw", "postgresql://me@db:5433/gw"),
        (" postgres://me:hun?t:er2@a,[::1]:5/gw\n", "postgresql://me@a,[::1]:5/gw"),
        ("postgresql:///gw?host=/run&password=hunter2", "postgresql:///gw?host=/run"),
        ("postgresql://db?ssl%70assword=hunter2", "postgresql://db"),
        ("postgresql://me:hun@ter2@db/gw", None),
        ("postgresql://me:12/hunter2@db/gw", None),
        ("postgresql://me:hunter2/gw", None),
        ("host=db password=hunter2", None),
    ],
)
def test_a_url_never_shows_its_password(text, shown):
    if shown:
        url = PostgresUrl(text)
        assert (str(url), repr(url), url.has_password) == (shown, shown, True)
    else:
        with pytest.raises(ValueError, match="not a URL") as refusal:
            PostgresUrl(text)
        assert "ter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("user", "fix"), [("me:hunter2", ".pgpass"), ("me:hun@ter2", "write @ as %40")]
)
def test_a_flag_takes_no_password(user, fix):
    url = f"postgresql://{user}@127.0.0.1:1/gw"
    refusal = glideway("token", "list", "--database", url, check=False).stderr
    assert (fix in refusal, "ter2" in refusal) == (True, False)


def test_a_missing_psycopg_is_named_with_its_fix(tmp_path, monkeypatch):
    (tmp_path / "psycopg.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    refusal = glideway("token", "list", "--database", "postgresql://127.0.0.1:1/gw", check=False)
    assert "pip install 'glideway[postgres]'" in refusal.stderr
    glideway("token", "add", "cedar")  # SQLite needs none
