"""The interface of the server's database, which SQLite and PostgreSQL both implement.

Write SQL that both take, with `?` for each value. Both behave as follows:
- A query outside a write sees what is committed at that moment. After `execute("BEGIN")`, all
  queries of the transaction see one state. Neither that nor `stream` may be followed by the start
  of a write.
- The first statement that is not a SELECT begins a write. One connection writes at a time, so
  commits have the order of the writes.
- After a failed statement, the transaction can only be left.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from glideway.common.storage.statements import Rows, Values, marks, upsert

_BULK_ROWS = 100


class Database(ABC):
    """A connection, for one thread at a time.

    `fence` is called at the start of each write, inside its transaction, while no other
    connection can write. It may run statements, and refuses the write by raising StateError.
    """

    def __init__(self, name: str) -> None:
        self.name = name  # for messages; it holds no secret
        self.format = 0  # as it was found, or made, at the opening; 0 if it has no tables
        self.fence: Callable[[Database], None] | None = None
        self._open = self._writing = False

    @contextmanager
    def transaction(self) -> Iterator["Database"]:
        """Commits at its end, unless it fails. One inside another becomes part of that one."""
        with self.explained():
            if self._open:
                yield self
                return
            self._open = True
            try:
                yield self
                self._commit()
            except BaseException:
                self._roll_back()
                raise
            finally:
                self._open = self._writing = False

    def begin_write(self) -> None:
        """Waits for the turn to write. From then on, nobody else changes what is read."""
        if not self._writing:
            self._begin_write()
            self._writing = True
            if self.fence:
                self.fence(self)

    def execute(self, statement: str, values: Values = (), /) -> Rows:
        if not self._writing and not statement.lstrip().startswith(("SELECT", "BEGIN", "PRAGMA")):
            self.begin_write()
        return self._execute(statement, values)

    def executemany(self, statement: str, rows: Iterable[Values], /) -> None:
        if rows := list(rows):
            self.begin_write()
            self._execute_many(statement, rows)

    def in_bulk(self, statement: str, rows: Sequence[Values]) -> list[Any]:
        """Runs the statement with the rows in place of its {}, and returns what a SELECT finds.

        Python switches threads at each statement, which on a busy server costs more than the work.
        """
        found: list[Any] = []
        for start in range(0, len(rows), _BULK_ROWS):
            part = rows[start : start + _BULK_ROWS]
            text = statement.format(",".join([marks(len(part[0]))] * len(part)))
            result = self.execute(text, [value for row in part for value in row])
            if statement.startswith("SELECT"):
                found += result.fetchall()
        return found

    def replace(self, table: str, key: str, rest: str, *rows: Values) -> None:
        """Inserts rows, or replaces those that have the same key. No two may share a key.

        `key` and `rest` name the columns, with spaces between them.
        """
        self.in_bulk(upsert(table, key.split(), rest.split(), "{}"), rows)

    def value(self, query: str, values: Values = ()) -> Any:
        """Returns the first column of the first row, or None if there is no row."""
        rows = self.execute(query, values).fetchall()
        return rows[0][0] if rows else None

    def has_first_format(self) -> bool:
        """Whether only the first release's tables are there, which PostgreSQL never has."""
        return False

    @abstractmethod
    def stream(self, query: str, values: Values = ()) -> Iterator[Any]:
        """Yields rows without holding them all in memory. Read them within the transaction."""

    @abstractmethod
    def load(self, table: str, columns: Sequence[str], rows: Iterator[Values]) -> None:
        """Inserts any number of rows, without holding them all in memory."""

    @abstractmethod
    def used_bytes(self) -> int:
        """Returns the size of all data. It falls at once when rows are deleted."""

    @abstractmethod
    def check(self) -> None:
        """Raises StateError if the database finds itself damaged."""

    @abstractmethod
    def explained(self) -> AbstractContextManager[None]:
        """Turns the database's errors, and those of a garbled row, into StateError."""

    @abstractmethod
    def close(self) -> None: ...

    @property
    @abstractmethod
    def in_transaction(self) -> bool: ...

    @abstractmethod
    def _begin_write(self) -> None: ...

    @abstractmethod
    def _execute(self, statement: str, values: Values) -> Rows: ...

    @abstractmethod
    def _execute_many(self, statement: str, rows: Sequence[Values]) -> None: ...

    @abstractmethod
    def _commit(self) -> None: ...

    @abstractmethod
    def _roll_back(self) -> None: ...
