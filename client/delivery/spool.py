"""The client's state on disk: reports that wait for the server, the tally, and records."""

import logging
import os
import sqlite3
import threading
import time
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from glideway.client.delivery import site_records
from glideway.client.delivery.site_records import SiteRecords
from glideway.client.monitoring.tally import Tally
from glideway.client.settings import ClientSettings
from glideway.common.errors import ConfigError, StateError
from glideway.common.messages.report import CLOCK_TOLERANCE, Report
from glideway.common.messages.usage import GlideinRecord
from glideway.common.storage.lock import FolderLock
from glideway.common.storage.sqlite import explained, open_database

log = logging.getLogger(__name__)

MIGRATIONS = [
    """
    CREATE TABLE reports (position INTEGER PRIMARY KEY AUTOINCREMENT, body BLOB NOT NULL);
    CREATE TABLE memory (name TEXT PRIMARY KEY, body BLOB NOT NULL)
    """,
    site_records.TABLES,
]
_FILE_NAME = "client.db"
_RESEND = "resend"  # a file by which `glideway resend` tells the client


class _ClockMark(msgspec.Struct, array_like=True):
    """When this host booted, by its clock. Two marks show if the clock was set between them."""

    boot: str  # empty where the system has no boot id
    booted_at: float  # by the clock as it was set then

    def step_since(self, earlier: "_ClockMark") -> float:
        """Returns the seconds by which the clock was set forward, or 0 if that is unknown."""
        step = self.booted_at - earlier.booted_at
        same_boot = self.boot and self.boot == earlier.boot
        return step if same_boot and abs(step) >= CLOCK_TOLERANCE else 0


def _clock_mark() -> _ClockMark:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return _ClockMark("", 0)
    return _ClockMark(boot, round(time.time() - time.clock_gettime(time.CLOCK_BOOTTIME), 3))


class _Spooled(msgspec.Struct):
    report: Report
    mark: _ClockMark


class Spool:
    """The file client.db. Methods block, raise StateError, and are safe from any thread."""

    def __init__(self, folder: Path, lock: FolderLock, max_bytes: int) -> None:
        self.file = folder / _FILE_NAME
        self._folder_lock = lock
        self._max_bytes = max_bytes
        self._thread_lock = threading.Lock()
        self._database = open_database(self.file, MIGRATIONS, alone=True)

    def close(self) -> None:
        with self._thread_lock:
            self._database.close()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        self._folder_lock.check()
        try:
            with self._thread_lock, explained(self.file), self._database:
                yield self._database
        except zlib.error as error:
            raise StateError(
                f"{self.file} is damaged ({error}) and was left as it is; move it away"
            ) from None

    def claim(self, site: str) -> None:
        """Records which site owns the spool, and raises ConfigError if another site does.

        That site's reports and counts would otherwise be sent under the wrong name.
        """
        with self._transaction() as database:
            database.execute("INSERT OR IGNORE INTO memory VALUES ('site', ?)", (site,))
            found = owner(database)
        if found != site:
            raise ConfigError(
                f"{self.file.parent} holds the state of site `{found}`; give `{site}` a "
                f"`state_dir` of its own or, to rename the site, remove {self.file.name}, "
                "which also holds the site's own copy of its accounting"
            )

    def tally(self) -> Tally | None:
        with self._transaction() as database:
            row = database.execute("SELECT body FROM memory WHERE name = 'tally'").fetchone()
            return msgspec.json.decode(zlib.decompress(row[0]), type=Tally) if row else None

    def add(self, report: Report, tally: Tally | None) -> None:
        """Saves a report and the tally, and drops the oldest reports if the spool is full.

        Both go in one commit, so that a crash neither loses a submission nor counts it twice.
        """
        with self._transaction() as database:
            body = _pack(_Spooled(report, _clock_mark()))
            database.execute("INSERT INTO reports VALUES (NULL, ?)", (body,))
            if tally:
                database.execute("REPLACE INTO memory VALUES ('tally', ?)", (_pack(tally),))
            dropped = database.execute(
                """DELETE FROM reports WHERE position IN (SELECT position FROM (
                       SELECT position, sum(length(body)) OVER (ORDER BY position DESC) AS bytes
                       FROM reports) WHERE bytes > ?)""",
                (self._max_bytes,),
            ).rowcount
        if dropped:
            log.warning("the spool is full (`spool_limit`): dropped the %d oldest reports", dropped)

    def oldest(self, limit: int) -> list[tuple[int, Report]]:
        """Returns the oldest reports, each with its position for `remove_through`."""
        with self._transaction() as database:
            rows = database.execute("SELECT * FROM reports ORDER BY position LIMIT ?", (limit,))
            now = _clock_mark()
            return [(position, _unpack_report(body, now)) for position, body in rows]

    def remove_through(self, position: int) -> None:
        with self._transaction() as database:
            database.execute("DELETE FROM reports WHERE position <= ?", (position,))

    def add_records(self, site: str, records: list[GlideinRecord], *, must_deliver: bool) -> None:
        """Saves glideins' records, which `spool_limit` never drops, and prunes the oldest."""
        with self._transaction() as database:
            SiteRecords(database).tidy(time.time(), must_deliver=must_deliver)
            SiteRecords(database).add(site, records, time.time())

    def unsent_records(
        self, server: str, servers: Collection[str]
    ) -> tuple[list[GlideinRecord], int]:
        """Returns the next batch for one of the site's servers, and a position for `mark_sent`."""
        request = self.file.with_name(_RESEND)
        with explained(request):
            if request.exists():
                with self._transaction() as database:
                    SiteRecords(database).mark_all_unsent()
                request.unlink(missing_ok=True)
        with self._transaction() as database:
            SiteRecords(database).follow_move(servers)
            return SiteRecords(database).unsent(server)

    def has_unsent_records(self) -> bool:
        with self._transaction() as database:
            return is_asked_to_resend(self.file.parent) or not SiteRecords(database).are_delivered()

    def mark_sent(self, server: str, position: int) -> None:
        with self._transaction() as database:
            SiteRecords(database).mark_sent(server, position)


def owner(database: sqlite3.Connection) -> str | None:
    """Returns the site that has claimed a spool."""
    row = database.execute("SELECT body FROM memory WHERE name = 'site'").fetchone()
    return row[0] if row else None


def existing_file(folder: Path) -> Path:
    """Returns a state folder's spool. Raises ConfigError if no client has run there."""
    with explained(file := folder / _FILE_NAME):
        if not file.exists():
            raise ConfigError(
                f"{folder} holds no site's records; on the client's host and under its account, "
                "give the client's --config or --state-dir"
            )
    return file


def exists_in(folder: Path) -> bool:
    return os.access(folder / _FILE_NAME, os.F_OK)


def with_spools(sites: list[ClientSettings]) -> list[ClientSettings]:
    """Returns those of a client's sites that it has run for, or else all."""
    return [site for site in sites if exists_in(site.state_dir)] or sites


def is_asked_to_resend(folder: Path) -> bool:
    return os.access(folder / _RESEND, os.F_OK)


def ask_to_resend(folder: Path) -> None:
    """Has the client send all of its records again. It may be running or not."""
    with explained(request := existing_file(folder).with_name(_RESEND)):
        request.touch()


def _pack(value: msgspec.Struct) -> bytes:
    return zlib.compress(msgspec.json.encode(value), level=1)


def _unpack_report(body: bytes, now: _ClockMark) -> Report:
    """Returns a spooled report, with its time shifted if the clock has been set since.

    The server corrects every report by the clock's current offset.
    """
    spooled = msgspec.json.decode(zlib.decompress(body), type=_Spooled)
    spooled.report.time += now.step_since(spooled.mark)
    return spooled.report
