"""What only PostgreSQL has: moving into it, its password, its formats and its lost links."""

import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
from msgspec.structs import replace

from glideway.common.config.postgres_url import PostgresUrl
from glideway.common.errors import ConfigError, StateError
from glideway.server.settings import ServerSettings
from glideway.server.storage.backup import back_up
from glideway.server.storage.dialects import postgres as dialect
from glideway.server.storage.dialects import postgres_link, postgres_schema
from glideway.server.storage.dialects.sqlite import SqliteDatabase
from glideway.server.storage.migrations import MIGRATIONS
from glideway.server.storage.moving import move_to_postgres
from glideway.server.storage.store import SiteRecord, Store
from tests.builders import report
from tests.postgres import Postgres
from tests.support import ROOT, Server, eventually, glideway, glideway_json

pytestmark = pytest.mark.postgres


@pytest.fixture
def url(postgres):
    return postgres.new_url()


@pytest.fixture
def state(tmp_path):
    """A state folder of format 1."""
    (folder := tmp_path / "state").mkdir()
    shutil.copy(ROOT / "tests/fixtures/format1/server.db", folder)
    return folder


@pytest.fixture
def settings(state, url):
    return ServerSettings(state_dir=state, database=PostgresUrl(url))


def tables(postgres, url):
    return postgres.query("SELECT 1 FROM pg_tables WHERE schemaname = current_schema()", url)


def rows(file):
    with closing(SqliteDatabase(file)) as database:
        names = database.columns().keys() - {"lasting_size"}  # which is measured again
        return {name: sorted(database.execute(f"SELECT * FROM {name}"), key=repr) for name in names}


def findings(*flags):
    found = glideway_json("doctor", "server", "--listen", "127.0.0.1:0", *flags, check=False)
    return {each["check"]: (each["result"], each["detail"]) for each in found}


def test_a_state_of_format_1_moves_whole_and_a_server_goes_on_from_it(state, url, daemons):
    before, flags = (state / "server.db").read_bytes(), ["--state-dir", state, "--database", url]
    assert (
        "run `glideway move-database`" in glideway("token", "add", "a", *flags, check=False).stderr
    )
    assert "2 sites, 3 tokens" in glideway("move-database", *flags).stdout
    assert [file.name for file in state.iterdir()] == ["server.db"]
    assert (state / "server.db").read_bytes() == before
    assert "holds a server's state already" in glideway("move-database", *flags, check=False).stderr
    with closing(Store(state, PostgresUrl(url))) as store:
        last = store.last_position()
        daemons.append(server := Server(state, "--no-auth", "--database", url))
        server.start()
        eventually(lambda: server.site("cedar"))
        server.send("cedar", sent := replace(report(), id="after the move"))
        assert [(each.position, each.report.id) for each in store.reports_after(last, 9)] == [
            (last + 1, sent.id)
        ]


def test_every_row_of_every_table_survives_the_way_there_and_back(settings, postgres, tmp_path):
    file = settings.state_dir / "server.db"
    samples = {"TEXT": "a\0\1\t\\N é", "BLOB": b"\0\xff\\", "INT": 2**62 + 1, "": 1800000000.123456}
    with closing(SqliteDatabase(file)) as database, database.transaction():
        for table, columns in database.columns().items():
            if not database.value(f"SELECT count(*) FROM {table}"):
                types = database.execute("SELECT type FROM pragma_table_info(?)", (table,))
                row = [next(v for k, v in samples.items() if k in kind) for (kind,) in types]
                database.load(table, columns, iter([row]))
        database.load("cursors", ["sink", "position"], ((str(n), n) for n in range(12_000)))
    move_to_postgres(settings)
    back_up(settings, backup := tmp_path / "backup.db")
    assert (backup.stat().st_mode & 0o777, list(tmp_path.glob("*backup.db*"))) == (0o600, [backup])
    again = ServerSettings(state_dir=tmp_path / "other", database=PostgresUrl(postgres.new_url()))
    move_to_postgres(again, backup)
    back_up(again, backup)
    assert all(rows(file).values())
    assert rows(backup) == rows(file)


def test_a_move_that_fails_leaves_the_target_empty(settings, postgres, url):
    with closing(sqlite3.connect(settings.state_dir / "server.db")) as database, database:
        database.execute("INSERT INTO cursors VALUES ('sink', 'no number')")
    with pytest.raises(StateError, match="no number"):
        move_to_postgres(settings)
    assert tables(postgres, url) == []


def test_the_state_of_a_running_server_is_not_moved(state, postgres, url, daemons):
    daemons.append(Server(state).start())
    for source in ["--state-dir", state], ["--from", state / "server.db"]:
        refusal = glideway("move-database", "--database", url, *source, check=False)
        assert "a server is running" in refusal.stderr
    assert tables(postgres, url) == []


def test_only_a_server_and_token_add_create_the_tables(postgres, url, tmp_path):
    found = findings("--database", url)
    assert "token add" in found["database"][1]
    assert "turn fsync on" in found["PostgreSQL"][1]
    for command in ["token", "list"], ["backup", tmp_path / "backup.db"]:
        assert "no server's database" in glideway(*command, "--database", url, check=False).stderr
    assert tables(postgres, url) == []
    glideway("token", "add", "cedar", "--database", url)
    assert findings("--database", url)["database"] == ("ok", "0 sites, 1 token")


def test_servers_that_start_at_once_create_the_tables_once(url, tmp_path):
    def start(number):
        with closing(Store(tmp_path, PostgresUrl(url))) as store:
            store.append([(SiteRecord(str(number), sent := report()), sent)], sent.time)
            return store.count_stored()

    with ThreadPoolExecutor(4) as threads:
        assert max(threads.map(start, range(4))) == 4


def test_only_a_server_migrates_and_then_the_older_release_cannot_write(url, tmp_path, monkeypatch):
    settings = ServerSettings(state_dir=tmp_path, database=PostgresUrl(url))
    with closing(Store.open(settings)) as older:
        with monkeypatch.context() as patch:
            for module in dialect, postgres_schema:
                patch.setattr(module, "MIGRATIONS", [*MIGRATIONS, "CREATE TABLE later (a TEXT)"])
            Store.existing(settings).close()
            Store.open(settings, migrate=False).close()
            older.save_cursor("a", 1)
            Store.open(settings).close()
        for refused in lambda: older.save_cursor("a", 2), lambda: Store.existing(settings):
            with pytest.raises(StateError, match="upgrade Glideway"):
                refused()
        assert older.cursor("a") == 1


def test_a_database_that_cannot_hold_all_text_is_refused(postgres, tmp_path):
    postgres.query("CREATE DATABASE latin ENCODING LATIN1 TEMPLATE template0")
    with pytest.raises(ConfigError, match="--encoding UTF8"):
        Store(tmp_path, PostgresUrl(postgres.url().replace("/postgres?", "/latin?")))


def test_a_call_to_a_frozen_database_ends(url, tmp_path, monkeypatch):
    monkeypatch.setattr(postgres_link, "_GRACE_SECONDS", 0)
    with closing(Store(tmp_path, PostgresUrl(url))) as store:
        backend = psutil.Process(store.database.value("SELECT pg_backend_pid()"))
        store.database._link._seconds = 0.1
        backend.suspend()
        try:
            with pytest.raises(StateError, match="no answer within"):
                store.cursor("a")
        finally:
            backend.resume()
        store.save_cursor("a", 1)


def test_a_password_is_used_and_never_shown_and_a_restart_is_outlived(tmp_path, monkeypatch):
    monkeypatch.setenv("PGPASSFILE", str(passwords := tmp_path / "pgpass"))
    config, outputs = tmp_path / "server.toml", []
    with Postgres(password="hunter2") as own:
        for password, rest in (
            ("hunter2", ""),
            ("hunter2x", ""),
            ("hunter2%zz", ""),
            ("hunter2", "&a"),
        ):
            url = own.url().replace("@", f":{password}@")
            config.write_text(f'database = "{url}{rest}"')
            outputs.append(findings("--config", config)["database"])
        assert [result for result, _ in outputs] == ["warning", "failed", "failed", "failed"]
        assert "correct the password in `database`" in outputs[1][1]
        assert "hunter2" not in str(outputs)
        found = findings("--database", own.url())
        assert [check for check, (_, detail) in found.items() if ".pgpass" in detail] == [
            "database"
        ]

        passwords.touch(0o600)
        passwords.write_text("*:*:*:glideway:hunter2\n")
        with closing(Store(tmp_path, PostgresUrl(own.url()))) as store:
            store.save_cursor("a", 1)
            own.stop()
            own.start()
            store.save_cursor("a", 2)  # at the first try, although its link has died
            with pytest.raises(StateError), store.transaction():
                store.save_cursor("a", 3)
                own.stop(crash=True)
            with pytest.raises(StateError, match="check that PostgreSQL runs"):
                store.cursor("a")
            own.start()
            assert store.cursor("a") == 2
