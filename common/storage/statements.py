"""What code needs of a database when it works on both SQLite and PostgreSQL."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol, runtime_checkable

Values = Sequence[Any]


class Rows(Protocol):
    """The result of a statement."""

    @property
    def rowcount(self) -> int: ...

    def fetchone(self) -> Any: ...

    def fetchall(self) -> list[Any]: ...

    def __iter__(self) -> Iterator[Any]: ...


class Statements(Protocol):
    """A connection that runs SQL, with `?` for each value."""

    @property
    def in_transaction(self) -> bool: ...

    def execute(self, statement: str, values: Values = ..., /) -> Rows: ...

    def executemany(self, statement: str, rows: Iterable[Values], /) -> object: ...


@runtime_checkable
class Streams(Protocol):
    """A connection that can yield the rows of a query without holding them all in memory."""

    def stream(self, query: str, values: Values = ...) -> Iterator[Any]: ...


def stream(database: Statements, query: str, values: Values) -> Iterator[Any]:
    """Yields a query's rows a few at a time, which Python's own sqlite3 does in any case."""
    if isinstance(database, Streams):
        return database.stream(query, values)
    return iter(database.execute(query, values))


def upsert(table: str, key: Sequence[str], rest: Sequence[str], values: str) -> str:
    """Returns the statement that inserts rows, or replaces those that have the same key."""
    changes = ", ".join(f"{name} = excluded.{name}" for name in rest)
    return (
        f"INSERT INTO {table} ({', '.join([*key, *rest])}) VALUES {values}"
        f" ON CONFLICT ({', '.join(key)}) DO UPDATE SET {changes}"
    )


def marks(count: int) -> str:
    """Returns the placeholders of one row, such as "(?,?)"."""
    return f"({','.join('?' * count)})"
