"""Opens an SQLite file and brings its schema up to date."""

import os
import sqlite3
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import msgspec

from glideway.common.errors import StateError

_SMALLEST_PAGE = 512
_LOCK_SECONDS = 10


def make_private_folder(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StateError(
            f"cannot create {folder}: {error.strerror}; choose another `state_dir`"
        ) from None


def sync(*paths: Path) -> None:
    """Flushes these files to disk. For a folder, it flushes the list of names in it."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_atomically(file: Path, content: bytes) -> None:
    """Replaces a file, so that a reader or a crash finds the old one or the new one, whole."""
    draft = file.with_suffix(".new")
    draft.write_bytes(content)
    sync(draft)
    draft.replace(file)
    sync(file.parent)


@contextmanager
def explained(file: Path) -> Iterator[None]:
    """Turns SQLite's errors, and those of a garbled row, into ones that say what to do."""
    try:
        yield
    except (sqlite3.OperationalError, OSError) as error:
        raise StateError(f"cannot use {file}: {error}; check its disk and permissions") from None
    except (sqlite3.DatabaseError, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise StateError(
            f"{file} is damaged ({error}) and was left as it is; "
            "restore a backup, or move it away to start empty"
        ) from None


def check_not_empty(file: Path) -> None:
    """Raises StateError for an empty file, which SQLite would take as new and delete its log."""
    with explained(file):
        if file.stat().st_size < _SMALLEST_PAGE:
            raise sqlite3.DatabaseError("it is empty or cut off")


def open_database(
    file: Path, migrations: Sequence[str], *, alone: bool = False, migrate: bool = True
) -> sqlite3.Connection:
    """Opens the file, creating or migrating it as needed. Raises StateError.

    Migration N leads from schema version N to N + 1. A released migration must never change.

    Pass `alone` if you hold the folder's lock. SQLite then needs neither file locks nor shared
    memory, which network file systems may lack.

    Without `migrate`, a file of an older format is opened as it is.
    """
    make_private_folder(file.parent)
    with explained(file):
        # Look for the log first. Another process may be creating the file, and then its log.
        old_log = _log_of(file)
        if not os.path.lexists(file):
            if old_log:  # SQLite would apply it to the new file
                raise StateError(
                    f"{file} is missing, but its log {old_log.name} is there; "
                    "put the file back, or move the log away too"
                )
            _create(file, migrations)
        check_not_empty(file)
        database = _connect(file, alone)
        try:
            if not _version(database):
                raise sqlite3.DatabaseError("it has no format version")
            if migrate or _version(database) > len(migrations):  # a newer one is always refused
                _migrate(database, file, migrations)
            _set_journal(database, "TRUNCATE" if alone else "WAL")
            database.execute("PRAGMA synchronous = FULL")
        except BaseException:
            database.close()
            raise
    return database


def _connect(file: Path, alone: bool) -> sqlite3.Connection:
    uri = file.absolute().as_uri() + ("?nolock=1" if alone else "")
    return sqlite3.connect(uri, uri=True, timeout=_LOCK_SECONDS, check_same_thread=False)


def _log_of(file: Path) -> Path | None:
    """Returns the file's write-ahead log or rollback journal, if it has one with content."""
    for log in (file.with_name(file.name + suffix) for suffix in ("-wal", "-journal")):
        with suppress(FileNotFoundError):
            if log.stat().st_size:
                return log
    return None


def _set_journal(database: sqlite3.Connection, mode: str) -> None:
    """Sets the journal mode. For this statement SQLite does not wait for a lock, so we retry."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        try:
            database.execute(f"PRAGMA journal_mode = {mode}")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
        time.sleep(0.01)


def _create(file: Path, migrations: Sequence[str]) -> None:
    """Creates the file atomically, so that an empty file always means damage."""
    with tempfile.TemporaryDirectory(prefix=f".{file.name}.", dir=file.parent) as folder:
        draft = Path(folder) / file.name
        draft.touch(mode=0o600)
        with closing(_connect(draft, alone=True)) as database:
            _migrate(database, file, migrations)
        try:
            os.link(draft, file)  # unlike a rename, this never replaces another process's file
        except OSError:  # the file exists, or this file system has no hard links
            if not file.exists():
                draft.rename(file)
    sync(file.parent)


def _migrate(database: sqlite3.Connection, file: Path, migrations: Sequence[str]) -> None:
    if _version(database) == len(migrations):
        return
    with database:
        database.execute("BEGIN IMMEDIATE")  # another process may be migrating too
        version = _version(database)
        if version > len(migrations):
            raise StateError(
                f"{file} has format {version}, and this release reads up to {len(migrations)}; "
                "upgrade Glideway"
            )
        for migration in migrations[version:]:
            for statement in migration.split(";"):  # executescript would commit early
                database.execute(statement)
        database.execute(f"PRAGMA user_version = {len(migrations)}")


def _version(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])
