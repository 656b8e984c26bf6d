"""Moves a server's state from an SQLite file into an empty PostgreSQL database."""

import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from glideway.common.errors import BusyError, ConfigError
from glideway.common.storage.lock import FolderLock
from glideway.common.storage.sqlite import explained, make_private_folder
from glideway.server.settings import ServerSettings
from glideway.server.storage.copying import content, copy_file, copy_tables
from glideway.server.storage.dialects.choice import open_postgres
from glideway.server.storage.dialects.sqlite import SqliteDatabase
from glideway.server.storage.store import Store


def move_to_postgres(settings: ServerSettings, backup: Path | None = None) -> str:
    """Copies all or nothing, and returns in words how many sites and tokens there are.

    The source is `backup`, or else the state folder's database. A draft of it is what gets
    migrated, so that it stays as it is.
    """
    if not settings.database:
        raise ConfigError("no PostgreSQL is named; set `database`, or give --database")
    source = backup or Store.existing_file(settings.state_dir)
    with ExitStack() as stack:
        if source.name == Store.FILE_NAME and (source.parent / "lock").is_dir():
            try:
                stack.enter_context(FolderLock(source.parent))
            except BusyError:
                problem = f"a server is running on {source.parent}"
                raise BusyError(f"{problem}; stop it first, so that nothing is left out") from None
        target = open_postgres(settings.database, migrate=False, create=False)
        stack.enter_context(closing(target))
        target.require_empty()
        make_private_folder(settings.state_dir)
        with explained(settings.state_dir):
            folder = tempfile.TemporaryDirectory(prefix=".move.", dir=settings.state_dir)
        copy_file(source, file := Path(stack.enter_context(folder)) / Store.FILE_NAME)
        if not (found := content(file, source)):
            raise ConfigError(f"{source} holds no site and no token; is it the right file?")
        draft = stack.enter_context(closing(SqliteDatabase(file)))
        with draft.transaction(), target.filling():
            copy_tables(draft, target, draft.columns())
    return found
