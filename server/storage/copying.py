"""Copies all tables between SQLite and PostgreSQL. The schema of the SQLite side names them."""

import sqlite3
from contextlib import closing
from pathlib import Path

from glideway.common.errors import StateError
from glideway.common.storage.sqlite import check_not_empty, explained
from glideway.common.text import counted
from glideway.server.storage.dialects.base import Database

_LASTING = "usage_"  # the start of the names of the tables that `lasting_size` counts


def copy_tables(source: Database, target: Database, columns: dict[str, list[str]]) -> None:
    """Replaces the rows of `target` with those of `source`. Both have a transaction open."""
    lasting = 0
    for table, names in columns.items():
        target.execute(f"DELETE FROM {table}")  # the migrations put a first row in some
        before = target.used_bytes()
        target.load(table, names, source.stream(f"SELECT {', '.join(names)} FROM {table}"))
        if table.startswith(_LASTING):
            lasting += target.used_bytes() - before
    target.execute("UPDATE lasting_size SET bytes = ?", (lasting,))  # each counts in its own way


def copy_file(source: Path, draft: Path) -> None:
    """Copies an SQLite database, which may be in use, and checks the copy.

    It does not use Store, which would migrate the database while an older server is using it.
    """
    check_not_empty(source)
    uri = source.absolute().as_uri() + "?mode=rw"
    with (
        explained(source),
        closing(sqlite3.connect(uri, uri=True, timeout=10)) as live,
        closing(sqlite3.connect(draft)) as copy,
    ):
        try:
            live.backup(copy)  # in one step, so that it is consistent and no commit restarts it
            copy.execute("PRAGMA journal_mode = DELETE")  # no WAL files beside the backup
            if (verdict := copy.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
                raise sqlite3.DatabaseError(verdict)
        except sqlite3.OperationalError as error:
            raise StateError(
                f"cannot copy {source} to {draft.parent.parent}: {error}; check both disks"
            ) from None


def content(copy: Path, source: object) -> str | None:
    """Returns in words how many sites and tokens a copy holds, or None if it has neither."""
    with explained(copy), closing(sqlite3.connect(copy)) as database:
        database.execute("PRAGMA journal_mode = DELETE")
        counts = "SELECT (SELECT count(*) FROM sites), (SELECT count(*) FROM tokens)"
        try:
            sites, tokens = database.execute(counts).fetchone()
        except sqlite3.OperationalError as error:
            raise StateError(f"{source} is not a server's database ({error})") from None
    return f"{counted(sites, 'site')}, {counted(tokens, 'token')}" if sites or tokens else None
