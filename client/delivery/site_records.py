"""The site's own records in client.db, and how far each server has received them.

Every change of a record takes the next position in a list. Each server has a cursor in that list,
so a server that was away gets all that it missed, even if a standby had it meanwhile.
"""

import logging
import sqlite3
from collections.abc import Collection, Iterable, Iterator

import msgspec
from msgspec.structs import replace

from glideway.common.messages.calls import MAX_MESSAGE_BYTES
from glideway.common.messages.usage import MAX_RECORDS, GlideinRecord
from glideway.common.storage.usage import USAGE_TABLES, UsageTables
from glideway.common.text import printable
from glideway.common.usage import booking
from glideway.common.usage.records import from_row

log = logging.getLogger(__name__)
KEPT_DAYS = 90  # for single records; daily sums stay
_BATCH_BYTES = MAX_MESSAGE_BYTES // 4  # a report may have to wait for one batch

TABLES = f"""
    CREATE TABLE record_changes (
        position INTEGER PRIMARY KEY AUTOINCREMENT, digest BIGINT NOT NULL UNIQUE);
    CREATE TABLE record_cursors (server TEXT PRIMARY KEY, position INTEGER NOT NULL);
    {USAGE_TABLES}"""


class SiteRecords:
    """The statements on these tables. The caller opens the transaction, and commits it."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database, self._tables = database, UsageTables(database)

    def add(self, site: str, records: Iterable[GlideinRecord], now: float) -> None:
        """Enters records into the sums, and lists those that changed for the servers."""
        booked = booking.add_records(self._tables, site, _valid(records), now)
        for note in booked.notes:
            log.warning(printable(note))
        changes = [(digest,) for digest in booked.rows]
        self._database.executemany("REPLACE INTO record_changes VALUES (NULL, ?)", changes)

    def are_delivered(self) -> bool:
        """Whether a server has had all records."""
        query = """SELECT 1 FROM record_changes WHERE position >
                   (SELECT coalesce(max(position), 0) FROM record_cursors) LIMIT 1"""
        return not self._database.execute(query).fetchall()

    def tidy(self, now: float, *, must_deliver: bool) -> None:
        """Prunes a batch of old records. With `must_deliver`, only if a server has had them all."""
        if must_deliver and not self.are_delivered():
            return
        booking.close_overdue(self._tables, now)
        if booking.prune(self._tables, now, KEPT_DAYS * 86400):
            self._database.execute(
                """DELETE FROM record_changes WHERE NOT EXISTS
                   (SELECT 1 FROM usage_records WHERE digest = record_changes.digest)"""
            )

    def follow_move(self, servers: Collection[str]) -> None:
        """Forgets what is delivered, if the settings name none of the servers that received it.

        The server either has another address, and so has these records, or is another pool's, and
        must not count them.
        """
        cursors = dict(self._database.execute("SELECT server, position FROM record_cursors"))
        if cursors and cursors.keys().isdisjoint(servers):
            query = "DELETE FROM record_changes WHERE position <= ?"
            self._database.execute(query, (max(cursors.values()),))
            self._database.execute("DELETE FROM record_cursors")

    def unsent(self, server: str) -> tuple[list[GlideinRecord], int]:
        """Returns the next batch for a server, and the position to which it leads."""
        changes = self._database.execute(
            """SELECT position, digest FROM record_changes WHERE position >
                   (SELECT coalesce(max(position), 0) FROM record_cursors WHERE server = ?)
               ORDER BY position LIMIT ?""",
            (server, MAX_RECORDS),
        ).fetchall()
        batch: list[GlideinRecord] = []
        last = size = 0
        for position, digest in changes:
            if row := self._tables.record(digest):
                record = from_row(row).sent
                size += len(msgspec.json.encode(record))
                if batch and size > _BATCH_BYTES:
                    break
                batch.append(record)
            last = position
        return batch, last

    def mark_sent(self, server: str, position: int) -> None:
        self._database.execute("REPLACE INTO record_cursors VALUES (?, ?)", (server, position))

    def mark_all_unsent(self) -> None:
        """Lists every record behind all cursors, also behind that of a call under way."""
        self._database.execute(
            "REPLACE INTO record_changes SELECT NULL, digest FROM usage_records ORDER BY started"
        )


def _valid(records: Iterable[GlideinRecord]) -> Iterator[GlideinRecord]:
    """Yields what the tables can read back. An activity that is out of range costs only itself."""
    for record in records:
        for form in record, replace(record, activity=None):
            try:
                yield msgspec.json.decode(msgspec.json.encode(form), type=GlideinRecord)
                break
            except ValueError as error:
                lost = "its activity" if form.activity else "its record"
                log.warning(printable(f"the glidein {record.id!r} loses {lost}: {error}"))
