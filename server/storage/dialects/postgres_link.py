"""A connection to PostgreSQL on which no call can hang, and the words for its errors."""

import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
import psycopg
from psycopg.adapt import Loader
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import Format

from glideway.common.config.postgres_url import PostgresUrl
from glideway.common.errors import ConfigError, StateError
from glideway.common.storage.statements import Values
from glideway.server.storage.dialects.term import term_of

STATEMENT_SECONDS = 20.0
_GRACE_SECONDS = 2.0  # so that PostgreSQL's own timeout comes first, if it is alive
_DEFAULTS = {  # the URL may set others
    "application_name": "glideway",
    "connect_timeout": "5",
    "target_session_attrs": "read-write",  # of several hosts, the primary
    "keepalives_idle": "10",
    "keepalives_interval": "2",
    "keepalives_count": "5",
}
# Each query has an index. A plan made while its table was empty would keep scanning it all.
_SESSION = """
    SET enable_seqscan = off; SET jit = off; SET client_min_messages = error;
    SELECT set_config('synchronous_commit', 'on', false)
        WHERE current_setting('synchronous_commit') = 'off'
"""
_ADVICE = {  # by the start of the SQLSTATE
    "25006": "it is a read-only replica, so name the primary in `database`",
    "3F000": "create the schema, or fix the role's search_path",
    "42501": "make the role the owner of the database and its tables",
    "42P01": "restore the database from a backup",
    "42P07": "give Glideway a database or a schema of its own",
    "53100": "free some space on its disk",
    "53": "see to its memory and `max_connections`",
    "55P03": "end the session that holds its tables locked",
    "57014": "check its load, and whether a session holds its tables locked",
    "XX": "it may be damaged, so read its log",
}
_CONNECT_ADVICE = {  # libpq gives no SQLSTATE for these
    "root certificate": "name the certificate of its authority with `sslrootcert` in `database`",
    "password": "put the role's password in ~/.pgpass, with mode 600",
    "does not exist": "create it, or fix `database`",
    "pg_hba.conf": "allow this machine in pg_hba.conf",
    "read-only": _ADVICE["25006"],
}


class Link:
    """One session, in autocommit mode, for one thread at a time. It never reconnects.

    A call that takes longer than `seconds` fails. TCP's own timeouts are not enough for that,
    since the kernel of a frozen PostgreSQL or proxy keeps answering. So a thread watches.
    """

    def __init__(self, url: PostgresUrl, seconds: float = STATEMENT_SECONDS) -> None:
        try:
            given = conninfo_to_dict(url.reveal())
        except (psycopg.Error, ValueError):  # the error may quote the password
            problem = "libpq cannot read the URL in `database`"
            raise ConfigError(f"{problem}; check its parameters and its %-escapes") from None
        parameters: dict[str, Any] = {**_DEFAULTS, **given, "client_encoding": "UTF8"}
        self._term = term_of(url)
        if self._term:
            parameters["application_name"] = self._term.id  # so the next term can end the session
        self.connection = psycopg.connect(
            autocommit=True, cursor_factory=psycopg.RawCursor, **parameters
        )
        self.connection.adapters.register_loader("text", _TextLoader)
        self._socket = socket.socket(fileno=os.dup(self.connection.fileno()))
        self._seconds, self._waiting_since = seconds, 0.0
        self._closed, self._cut = threading.Event(), False
        self._closing = threading.Lock()
        threading.Thread(target=self._watch, name="database link", daemon=True).start()
        try:
            self.set_timeout(seconds, _SESSION)
        except BaseException:
            self.close()
            raise

    def set_timeout(self, seconds: float, first: str = "") -> None:
        """Sets the limit for later calls, after running the statements `first`."""
        self._seconds = seconds
        self.script(f"{first}; SET statement_timeout = {round(seconds * 1000)}")

    def execute(self, statement: str, values: Values = ()) -> psycopg.Cursor[Any]:
        """Runs a statement, in which $1, $2 and so on stand for the values."""
        with self.watched():
            return self.connection.execute(statement, escaped(values), binary=True)

    def script(self, statements: str) -> psycopg.Cursor[Any]:
        """Runs statements in one round trip, and returns the result of the last."""
        with self.watched():
            cursor = self.connection.execute(statements, prepare=False)
        while cursor.nextset():
            pass
        return cursor

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Limits the time of a call on `connection`."""
        self._waiting_since = time.monotonic()
        try:
            yield
        except psycopg.OperationalError:
            if self._term:
                self._term.check()
            if self._cut:
                raise NoAnswerError(f"no answer within {self._seconds:g} s") from None
            raise
        finally:
            self._waiting_since = 0.0

    def close(self) -> None:
        with self._closing:
            self._closed.set()
            self._socket.close()
        self.connection.close()

    def _watch(self) -> None:
        while not self._closed.wait(1):
            since = self._waiting_since
            is_late = since and time.monotonic() - since > self._seconds + _GRACE_SECONDS
            if is_late or (self._term and not self._term.holds()):
                with self._closing, suppress(OSError):
                    self._cut = True
                    self._socket.shutdown(socket.SHUT_RDWR)
                return


class NoAnswerError(psycopg.OperationalError):
    """A call took too long, and its link was cut."""


def escaped(values: Values) -> list[Any]:
    """Rewrites text without NUL, which PostgreSQL refuses. The order of texts stays the same."""
    return [
        value.replace("\1", "\1\2").replace("\0", "\1\1") if isinstance(value, str) else value
        for value in values
    ]


class _TextLoader(Loader):
    """Undoes `escaped`."""

    format = Format.BINARY

    def load(self, data: Any) -> str:
        return str(data, "utf-8").replace("\1\1", "\0").replace("\1\2", "\1")


@contextmanager
def explained(url: PostgresUrl) -> Iterator[None]:
    """Turns psycopg's errors, and those of a garbled row, into ones that say what to do."""
    try:
        yield
    except psycopg.Error as error:
        cause = error.diag.message_primary or str(error).strip().partition("\n")[0]
        cause = " ".join(cause.split())
        raise StateError(f"cannot use {url}: {cause}; {_advice(error, cause, url)}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise StateError(
            f"{url} is damaged ({error}) and was left as it is; restore a backup"
        ) from None


def _advice(error: psycopg.Error, cause: str, url: PostgresUrl) -> str:
    if url.has_password and "password authentication" in cause:  # then libpq ignores ~/.pgpass
        return "correct the password in `database`"
    if state := error.sqlstate:
        found = (advice for start, advice in _ADVICE.items() if state.startswith(start))
    else:
        found = (advice for words, advice in _CONNECT_ADVICE.items() if words in cause)
    if isinstance(error, psycopg.OperationalError):
        return next(found, "check that PostgreSQL runs and can be reached")
    return next(found, "see PostgreSQL's log")
