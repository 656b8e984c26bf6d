"""Copies the database of a server, which may be running, into one SQLite file."""

import os
import tempfile
from contextlib import closing
from pathlib import Path

from glideway.common.errors import ConfigError, StateError
from glideway.common.storage.sqlite import sync
from glideway.server.settings import ServerSettings
from glideway.server.storage.copying import content, copy_file, copy_tables
from glideway.server.storage.dialects.sqlite import SqliteDatabase
from glideway.server.storage.migrations import MIGRATIONS
from glideway.server.storage.store import Store

_SQLITE_HEADER = b"SQLite format 3\0"


def back_up(settings: ServerSettings, file: Path) -> str:
    """Writes the backup, and returns in words how many sites and tokens it holds.

    An existing `file` is replaced only once the new copy is checked and on disk.
    """
    source = settings.database or Store.existing_file(settings.state_dir)
    file = Path(os.path.realpath(file))
    try:
        _check_target(settings.state_dir / Store.FILE_NAME, file)
        with tempfile.TemporaryDirectory(prefix=f".{file.name}.", dir=file.parent) as folder:
            draft = Path(folder) / Store.FILE_NAME
            if isinstance(source, Path):
                draft.touch(mode=0o600)
                copy_file(source, draft)
            else:
                _copy_postgres(settings, draft)
            if not (found := content(draft, source)) and file.exists():
                raise StateError(
                    f"{source} holds no site and no token, so {file} was left as it is; "
                    "check --state-dir and `database`, or name a new file"
                )
            sync(draft)
            draft.replace(file)
        sync(file.parent)
    except OSError as error:
        raise StateError(f"cannot write {file}: {error.strerror}") from None
    return found or "0 sites, 0 tokens"


def _check_target(own: Path, file: Path) -> None:
    if not file.parent.is_dir():
        raise ConfigError(f"cannot write {file}: there is no folder {file.parent}; create it")
    if file.name.startswith(own.name) and own.parent.is_dir() and file.parent.samefile(own.parent):
        raise ConfigError(f"{file} would overwrite the server's own files; name another file")
    if file.exists() and not (file.is_file() and _is_empty_or_database(file)):
        raise ConfigError(f"{file} exists and is not a backup; name another file")


def _is_empty_or_database(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(len(_SQLITE_HEADER)) in (b"", _SQLITE_HEADER)


def _copy_postgres(settings: ServerSettings, draft: Path) -> None:
    """Copies the state of one moment, in the format that it has. No writer has to wait."""
    with closing(Store.existing(settings)) as store, store.transaction() as source:
        source.execute("BEGIN")
        copy = SqliteDatabase(draft, migrations=MIGRATIONS[: source.format])
        with closing(copy):
            copy.execute("PRAGMA journal_mode = DELETE")  # a WAL would need the room twice
            with copy.transaction():
                copy_tables(source, copy, copy.columns())
