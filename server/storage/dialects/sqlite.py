"""The server's database as an SQLite file."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from glideway.common.errors import StateError
from glideway.common.storage.sqlite import explained, open_database
from glideway.common.storage.statements import Rows, Values, marks
from glideway.server.storage.dialects.base import Database
from glideway.server.storage.migrations import MIGRATIONS


class SqliteDatabase(Database):
    """A connection to the file, which is created if it is missing."""

    def __init__(
        self, file: Path, *, migrate: bool = True, migrations: Sequence[str] = MIGRATIONS
    ) -> None:
        super().__init__(str(file))
        self._file = file
        self._connection = open_database(file, migrations, migrate=migrate)
        self.format = self.value("PRAGMA user_version")

    def columns(self) -> dict[str, list[str]]:
        """Returns each table with the names of its columns."""
        tables = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT GLOB 'sqlite_*'"
        names = "SELECT name FROM pragma_table_info(?) ORDER BY cid"
        return {
            table: [name for (name,) in self.execute(names, (table,))]
            for (table,) in self.execute(tables).fetchall()
        }

    def load(self, table: str, columns: Sequence[str], rows: Iterator[Values]) -> None:
        self.begin_write()
        statement = f"INSERT INTO {table} ({', '.join(columns)}) VALUES {marks(len(columns))}"
        self._connection.executemany(statement, rows)

    def stream(self, query: str, values: Values = ()) -> Iterator[Any]:
        return self._connection.execute(query, values)

    def has_first_format(self) -> bool:
        return bool(self.value("PRAGMA user_version") == 1)

    def used_bytes(self) -> int:
        query = (
            "SELECT (page_count - freelist_count) * page_size"
            " FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        )
        return int(self.value(query))

    def check(self) -> None:
        if (verdict := self.value("PRAGMA quick_check(1)")) != "ok":
            raise StateError(f"{self.name} is damaged ({verdict}); restore a backup")

    def explained(self) -> AbstractContextManager[None]:
        return explained(self._file)

    def close(self) -> None:
        self._connection.close()

    @property
    def in_transaction(self) -> bool:
        return self._connection.in_transaction

    def _begin_write(self) -> None:
        if not self._connection.in_transaction:
            self._connection.execute("BEGIN IMMEDIATE")

    def _execute(self, statement: str, values: Values) -> Rows:
        return self._connection.execute(statement, values)

    def _execute_many(self, statement: str, rows: Sequence[Values]) -> None:
        self._connection.executemany(statement, rows)

    def _commit(self) -> None:
        self._connection.commit()

    def _roll_back(self) -> None:
        self._connection.rollback()
