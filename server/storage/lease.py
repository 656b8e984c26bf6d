"""The lease: a row in PostgreSQL that says which server is active, and until when.

Its table is older than any migration, since only the holder may migrate. Each statement here
commits by itself, so a server that freezes between two of them holds no lock.
"""

import os
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from glideway.common.config.postgres_url import PostgresUrl
from glideway.server.storage.dialects.postgres_link import Link, explained
from glideway.server.storage.dialects.term import LEASE_SECONDS, Term

_STATEMENT_SECONDS = 10
_CREATE = """
    SET lock_timeout = '3s';
    SELECT pg_advisory_xact_lock(hashtext('glideway_lease'));
    CREATE TABLE IF NOT EXISTS glideway_lease (
        single BOOLEAN PRIMARY KEY CHECK (single), term TEXT NOT NULL UNIQUE,
        holder TEXT NOT NULL, expires TIMESTAMPTZ NOT NULL);
    INSERT INTO glideway_lease SELECT true, 'none', '', '-infinity'
        WHERE NOT EXISTS (SELECT FROM glideway_lease)
"""
_IS_FREE = "(expires <= clock_timestamp() OR holder = $1 OR term = $2)"
_EXTEND = f"expires = clock_timestamp() + interval '{LEASE_SECONDS} s'"
_END_SESSIONS = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = $1"


class Lease:
    """One process's access to the lease. Its methods block, and raise StateError.

    The state folder, which one process uses at a time, notes the last term. So a server that is
    started again after a crash need not wait for its own lease to run out.
    """

    def __init__(self, url: PostgresUrl, state_dir: Path) -> None:
        self._url, self._note = url, state_dir / "lease"
        self._inherited = ""
        with suppress(OSError, ValueError):
            self._inherited = self._note.read_text()
        self._name = f"{socket.gethostname()} (process {os.getpid()}, run {secrets.token_hex(4)})"
        self._idle: list[Link] = []  # a call that was given up may still be using another
        self.holder = ""  # as last seen

    def take(self) -> Term | None:
        """Begins a term, if the lease has run out or was ours. Our last term must have ended."""
        ours = [self._name, self._inherited]
        with self._link() as link:
            query = f"SELECT term, holder, {_IS_FREE} FROM glideway_lease"
            [(last, self.holder, is_free)] = link.execute(query, ours).fetchall()
            if not is_free:
                return None
            link.execute(_END_SESSIONS, [last])  # frozen in a transaction, it would keep us out
            term = Term()
            taken = link.execute(
                f"UPDATE glideway_lease SET holder = $1, term = $3, {_EXTEND}"
                f" WHERE term = $4 AND {_IS_FREE}",
                [*ours, term.id, last],
            )
        if not taken.rowcount:
            return None
        with suppress(OSError):
            self._note.write_text(term.id)
        return term

    def renew(self, term: Term) -> bool:
        """Extends the term, and says whether it still holds."""
        asked_at = time.monotonic()
        with self._link() as link:
            statement = f"UPDATE glideway_lease SET {_EXTEND} WHERE term = $1"
            renewed = link.execute(f"{statement} AND expires > clock_timestamp()", [term.id])
            return bool(renewed.rowcount) and term.extend(asked_at)

    def release(self, term: Term) -> None:
        """Ends the term, so that another server need not wait for the lease to run out."""
        term.end()
        with self._link() as link:
            statement = "UPDATE glideway_lease SET expires = '-infinity' WHERE term = $1"
            link.execute(statement, [term.id])

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    @contextmanager
    def _link(self) -> Iterator[Link]:
        with explained(self._url):
            try:
                link, is_new = self._idle.pop(), False
            except IndexError:
                link, is_new = Link(self._url, _STATEMENT_SECONDS), True
            try:
                if is_new:
                    link.script(_CREATE)
                yield link
            except BaseException:
                link.close()
                raise
            self._idle.append(link)
