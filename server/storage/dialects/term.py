"""One server's time as the holder of the lease, and the fence that keeps its work within it."""

import secrets
import time

from glideway.common.config.postgres_url import PostgresUrl
from glideway.common.errors import StateError
from glideway.server.storage.dialects.base import Database

LEASE_SECONDS = 15  # by the database's clock, from each renewal
_OWN_SECONDS = 12  # by ours, from before we asked, so we stop before another server may begin
_IS_CURRENT = "SELECT 1 FROM glideway_lease WHERE term = ? AND expires > clock_timestamp()"
# A renewal passes this lock. A takeover changes `term`, which is a key, and so has to wait for it.
FENCE = f"{_IS_CURRENT} FOR KEY SHARE"
OVER = "this server no longer holds the database's lease"


class Term:
    """A term of the lease. It begins just before the lease is asked for. Any thread may use it."""

    def __init__(self) -> None:
        self.id = f"glideway {secrets.token_hex(8)}"  # also its connections' `application_name`
        self._until = time.monotonic() + _OWN_SECONDS
        self.ended_by = ""  # the cause, once it is over

    def seconds_left(self) -> float:
        return 0 if self.ended_by else max(0, self._until - time.monotonic())

    def holds(self) -> bool:
        """Says by our own clock whether the term goes on. Once it is over, it stays over."""
        if not self.seconds_left():
            self.end()
        return not self.ended_by

    def extend(self, asked_at: float) -> bool:
        """Notes a renewal that was asked for at this monotonic time, unless it comes too late."""
        if self.holds():
            self._until = asked_at + _OWN_SECONDS
        return self.holds()

    def end(self, cause: str = "its lease has run out") -> None:
        self.ended_by = self.ended_by or cause

    def check(self) -> None:
        if not self.holds():
            raise StateError(OVER)

    def fence(self, database: Database) -> None:
        """Refuses a write unless the term holds, and then keeps off a takeover until its end."""
        if not database.value(FENCE, (self.id,)):
            self.end()
        self.check()

    def confirm(self, database: Database) -> None:
        """Ends the term if the database says that it is over. Our clock may have stood still."""
        with database.transaction():
            if not database.value(_IS_CURRENT, (self.id,)):
                self.end()


class TermUrl(PostgresUrl):
    """The `database` of an active server. Whatever is opened with it works only during the term."""

    def __init__(self, url: PostgresUrl, term: Term) -> None:
        super().__init__(url)
        self.term = term


def term_of(url: PostgresUrl | None) -> Term | None:
    return url.term if isinstance(url, TermUrl) else None
