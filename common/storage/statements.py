"""What code needs of a database when it works on both SQLite and PostgreSQL."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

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
