"""The server's database in PostgreSQL."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import lru_cache, partial
from typing import Any, TypeVar

import psycopg

from glideway.common.checks import Advice
from glideway.common.config.postgres_url import PostgresUrl
from glideway.common.errors import ConfigError, StateError
from glideway.common.storage.statements import Rows, Values
from glideway.server.storage.dialects import postgres_schema as schema
from glideway.server.storage.dialects.base import Database
from glideway.server.storage.dialects.postgres_link import (
    STATEMENT_SECONDS,
    Link,
    NoAnswerError,
    escaped,
    explained,
)
from glideway.server.storage.dialects.term import FENCE, OVER, Term, term_of
from glideway.server.storage.migrations import MIGRATIONS

T = TypeVar("T")
LONG_SECONDS = 3600.0  # for a statement that migrates or copies a whole table
_STREAM_ROWS, _COPY_ROWS = 200, 5000
# A writer that freezes or is cut off must not keep the turn to write.
_BEGIN_WRITE = (
    "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '15s';"
    f"LOCK {schema.FORMAT_TABLE} IN EXCLUSIVE MODE; SELECT format FROM {schema.FORMAT_TABLE}"
)
_BEGIN_LONG = (
    "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '1min'"
)
_BEGIN_READ = (
    "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;"
    "SET LOCAL idle_in_transaction_session_timeout = '10min'"
)


class PostgresDatabase(Database):
    """A connection that is made again when it is lost.

    Without `migrate`, a database of an older format is opened as it is. Without `create`, so is
    an empty one.
    """

    def __init__(self, url: PostgresUrl, *, migrate: bool = True, create: bool = True) -> None:
        super().__init__(str(url))
        self._url = url
        self._link: Link | None = None
        self._begun = False
        self._cursors = itertools.count()
        self._term = term_of(url)
        self.fence = self._term.fence if self._term else None
        try:
            with self.explained():
                self.format = self._prepare(migrate, create)
        except BaseException:
            self.close()
            raise

    def require_empty(self) -> None:
        if self.format:
            raise ConfigError(
                f"{self.name} holds a server's state already, and was left as it is; "
                "name an empty database, or drop this one and create it again"
            )

    @contextmanager
    def filling(self) -> Iterator[None]:
        """Opens a transaction that creates the tables, so that they appear with their rows."""
        with self.transaction():
            self._call(lambda link: link.set_timeout(LONG_SECONDS))
            self._begin(_BEGIN_LONG)
            self._writing = True
            self.format = self._call(schema.lock)
            self.require_empty()
            self._call(lambda link: schema.migrate(link, 0))
            yield
            tables = self._call(schema.columns)
            self.execute(f"ANALYZE {', '.join(tables)}")
        self.format = len(MIGRATIONS)

    def load(self, table: str, columns: Sequence[str], rows: Iterator[Values]) -> None:
        def copy_some(link: Link, first: Values) -> None:
            statement = f"COPY {table} ({', '.join(columns)}) FROM STDIN"
            with link.watched(), link.connection.cursor().copy(statement) as copy:
                for row in itertools.chain([first], itertools.islice(rows, _COPY_ROWS)):
                    copy.write_row(escaped(row))

        self.begin_write()
        for first in rows:  # in parts, since the trigger that counts sizes keeps a statement's rows
            self._call(partial(copy_some, first=first))

    def stream(self, query: str, values: Values = ()) -> Iterator[Any]:
        if not self._begun:
            self._begin(_BEGIN_READ)
        name = f"rows{next(self._cursors)}"
        self._execute(f"DECLARE {name} NO SCROLL CURSOR FOR {query}", values)
        while True:
            yield from (rows := self._execute(f"FETCH {_STREAM_ROWS} FROM {name}", ()).fetchall())
            if len(rows) < _STREAM_ROWS:
                return

    def used_bytes(self) -> int:
        return int(self.value(f"SELECT bytes FROM {schema.SIZE_TABLE}"))

    def check(self) -> None:
        self.used_bytes()  # PostgreSQL has no quick check of its own

    def check_durable(self) -> str:
        """Returns PostgreSQL's version, or raises Advice if a crash can undo a commit."""
        with self.transaction():
            if self.value("SELECT current_setting('fsync')") == "off":
                raise Advice("a crash of its machine can lose acknowledged reports; turn fsync on")
            version = self.value("SELECT current_setting('server_version')")
        return f"version {version}, with fsync"

    def explained(self) -> AbstractContextManager[None]:
        return explained(self._url)

    def close(self) -> None:
        if self._link:
            self._link.close()
        self._link = None

    @property
    def in_transaction(self) -> bool:
        return self._begun

    def _prepare(self, migrate: bool, create: bool) -> int:
        if (encoding := self.value("SELECT current_setting('server_encoding')")) != "UTF8":
            raise ConfigError(  # or one site's text could fail the commit that others share
                f"{self.name} has the encoding {encoding}; "
                "create it with: createdb --encoding UTF8 --template template0"
            )
        found = self._call(schema.read_format)
        if (migrate if found else create) and found < len(MIGRATIONS):
            found = self._call(lambda link: _migrate(link, self._term))
        refuse_newer(self._url, found)
        return found

    def _begin(self, script: str) -> Rows:
        result = self._call(lambda link: link.script(script))
        self._begun = True
        return result

    def _begin_write(self) -> None:
        if (found := self._begin(_BEGIN_WRITE).fetchone()[0]) != self.format:
            refuse_newer(self._url, found)
            raise StateError(f"{self.name} has changed to format {found}; start again")

    def _execute(self, statement: str, values: Values) -> Rows:
        if statement == "BEGIN":
            return self._begin(_BEGIN_READ)
        return self._call(lambda link: link.execute(_numbered(statement), values))

    def _execute_many(self, statement: str, rows: Sequence[Values]) -> None:
        def run(link: Link) -> None:
            with link.watched():
                link.connection.cursor().executemany(_numbered(statement), map(escaped, rows))

        self._call(run)

    def _commit(self) -> None:
        if not self._begun:
            return
        try:
            outcome = self._call(lambda link: link.execute("COMMIT")).statusmessage
        except psycopg.OperationalError:
            # It may have committed, unknown to what the server keeps in memory. The next term
            # waits for the outcome, and reads everything again.
            if self._term and self._writing:
                self._term.end("the database did not confirm a write, so all is read again")
            raise
        if outcome != "COMMIT":
            raise StateError(f"{self.name} undid a transaction in which a statement failed")
        self._begun = False
        self._cursors = itertools.count()

    def _roll_back(self) -> None:
        self._begun = False
        if link := self._link:
            with suppress(psycopg.Error, StateError), link.watched():
                link.connection.rollback()
            if link.connection.closed:
                self.close()

    def _call(self, work: Callable[[Link], T]) -> T:
        """Runs `work`. Between transactions, a link that has died is replaced, once."""
        if self._term:
            self._term.check()
        if link := self._link:
            try:
                return work(link)
            except psycopg.OperationalError as error:
                if self._begun or not link.connection.closed or isinstance(error, NoAnswerError):
                    raise
                self.close()
        self._link = Link(self._url)
        return work(self._link)


def refuse_newer(url: PostgresUrl, found: int) -> None:
    if found > len(MIGRATIONS):
        raise StateError(
            f"{url} has format {found}, and this release reads up to {len(MIGRATIONS)}; "
            "upgrade Glideway"
        )


def _migrate(link: Link, term: Term | None) -> int:
    link.set_timeout(LONG_SECONDS, _BEGIN_LONG)
    if term and not link.execute(_numbered(FENCE), [term.id]).fetchall():
        raise StateError(OVER)
    if (found := schema.lock(link)) < len(MIGRATIONS):  # another server may have been first
        schema.migrate(link, found)
    link.set_timeout(STATEMENT_SECONDS, "COMMIT")
    return max(found, len(MIGRATIONS))


@lru_cache(maxsize=512)
def _numbered(statement: str) -> str:
    """Replaces each `?` with $1, $2 and so on."""
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", statement)
