"""Copies the database of a server, which may be running, into one file."""

import os
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from glideway.common.errors import ConfigError, StateError
from glideway.common.storage.sqlite import check_not_empty, explained, sync
from glideway.common.text import counted
from glideway.server.storage.store import Store

_SQLITE_HEADER = b"SQLite format 3\0"


def back_up(state_dir: Path, file: Path) -> str:
    """Writes the backup, and returns in words how many sites and tokens it holds.

    An existing `file` is replaced only once the new copy is checked and on disk.
    """
    source, file = Store.existing_file(state_dir), Path(os.path.realpath(file))
    try:
        _check_target(source, file)
        with tempfile.TemporaryDirectory(prefix=f".{file.name}.", dir=file.parent) as folder:
            draft = Path(folder) / Store.FILE_NAME
            draft.touch(mode=0o600)
            sites, tokens = _copy(source, draft)
            if not sites and not tokens and file.exists():
                raise StateError(
                    f"{source} holds no site and no token, so {file} was left as it is; "
                    "check --state-dir, or name a new file"
                )
            sync(draft)
            draft.replace(file)
        sync(file.parent)
    except OSError as error:
        raise StateError(f"cannot write {file}: {error.strerror}") from None
    return f"{counted(sites, 'site')}, {counted(tokens, 'token')}"


def _check_target(source: Path, file: Path) -> None:
    if not file.parent.is_dir():
        raise ConfigError(f"cannot write {file}: there is no folder {file.parent}; create it")
    if file.name.startswith(source.name) and file.parent.samefile(source.parent):
        raise ConfigError(f"{file} would overwrite the server's own files; name another file")
    if file.exists() and not (file.is_file() and _is_empty_or_database(file)):
        raise ConfigError(f"{file} exists and is not a backup; name another file")


def _is_empty_or_database(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(len(_SQLITE_HEADER)) in (b"", _SQLITE_HEADER)


def _copy(source: Path, draft: Path) -> tuple[int, int]:
    """Copies and checks the database, and returns its numbers of sites and tokens.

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
            counts = "SELECT (SELECT count(*) FROM sites), (SELECT count(*) FROM tokens)"
            sites, tokens = copy.execute(counts).fetchone()
        except sqlite3.OperationalError as error:
            raise StateError(
                f"cannot copy {source} to {draft.parent.parent}: {error}; check both disks"
            ) from None
    return sites, tokens
