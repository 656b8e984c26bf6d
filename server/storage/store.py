"""The server's database: each site's latest state, and a bounded log of reports."""

import asyncio
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from glideway.common.config.postgres_url import PostgresUrl
from glideway.common.errors import ConfigError, StateError
from glideway.common.messages.glideins import Failure
from glideway.common.messages.report import Report
from glideway.server.settings import ServerSettings
from glideway.server.storage import packing, paging, reserve
from glideway.server.storage.dialects.base import Database
from glideway.server.storage.dialects.choice import open_postgres
from glideway.server.storage.dialects.sqlite import SqliteDatabase
from glideway.server.storage.tables import reports, rollups

T = TypeVar("T")
_KNOWN_REPORTS = (
    "SELECT site, id FROM (VALUES {}) AS sent CROSS JOIN reports"
    " WHERE site = column1 AND id = column2"
)
_decode_report = msgspec.json.Decoder(Report).decode


class SiteRecord(msgspec.Struct):
    """A site's latest state, which is kept however long the site is silent."""

    name: str
    latest: Report  # here and in the log, a report's `time` is by the server's clock
    clock_offset: float = 0  # seconds by which the site's clock is ahead
    partitions_seen: dict[str, float] = {}  # each partition that has series, and its last report
    notes: list[str] = []
    failures: list[Failure] = []  # the latest few
    addresses: dict[str, float] = {}  # of a pyglidein client, each with the time of its last use
    last_sizes: Report | None = None  # while `latest` lacks the nodes: the last that had them
    kinds_seen: dict[str, float] = {}  # like `partitions_seen`, for the kinds that have a budget


class LoggedReport(msgspec.Struct):
    """A stored report with its position in the log, as the sinks read it."""

    position: int  # rises by one with each report that is stored
    site: str
    report: Report


class NoDatabaseError(ConfigError):
    """Neither a server nor `token add` has created the database yet."""


class Store:
    """A connection to the database, for one thread at a time.

    Its methods block, and raise StateError. Only the server migrates it. A command passes
    `migrate=False`, since a server of an older release may still be using it, and then uses only
    the tables that every format has.
    """

    FILE_NAME = "server.db"

    def __init__(
        self,
        state_dir: Path,
        url: PostgresUrl | None = None,
        *,
        migrate: bool = True,
        create: bool = True,
    ) -> None:
        self.file = state_dir / self.FILE_NAME  # unused with PostgreSQL
        self._is_file = not url
        self.database: Database
        if not url:
            file = self.file if create else self.existing_file(state_dir)
            self.database = SqliteDatabase(file, migrate=migrate)
            return
        unmoved = os.access(self.file, os.F_OK)  # to start empty beside it would lock all sites out
        self.database = open_postgres(url, migrate=migrate, create=create and not unmoved)
        if not self.database.format:
            self.close()
            if unmoved:
                raise ConfigError(
                    f"{url} is empty, while {self.file} holds a server's state; "
                    "run `glideway move-database`, or move that file away to start empty"
                )
            raise NoDatabaseError(f"no server's database is in {url}; check `database`")

    @classmethod
    def existing(cls, settings: ServerSettings) -> "Store":
        """Opens the database for a command that must neither create nor migrate it."""
        return cls(settings.state_dir, settings.database, migrate=False, create=False)

    @classmethod
    def open(cls, settings: ServerSettings, *, migrate: bool = True) -> "Store":
        """Opens the database that the settings name."""
        return cls(settings.state_dir, settings.database, migrate=migrate)

    @classmethod
    def existing_file(cls, state_dir: Path) -> Path:
        """Returns the database's path, or raises ConfigError if there is none.

        It is for commands that must not create a database in a mistyped folder.
        """
        if not os.access(file := state_dir / cls.FILE_NAME, os.F_OK):
            problem = f"no server's database is in {state_dir}"
            raise NoDatabaseError(f"{problem}; check --state-dir and the user")
        return file

    def close(self) -> None:
        self.database.close()

    def transaction(self) -> AbstractContextManager[Database]:
        """Opens a transaction. One that is opened inside another becomes part of that one."""
        return self.database.transaction()

    @contextmanager
    def lasting_transaction(self) -> Iterator[Database]:
        """Opens a transaction whose data does not count toward `history_limit`.

        What is kept for years would otherwise leave ever less room for the reports.
        """
        with self.transaction() as database:
            database.begin_write()  # so that all growth is this transaction's
            before = database.used_bytes()
            yield database
            if grown := database.used_bytes() - before:
                database.execute("UPDATE lasting_size SET bytes = bytes + ?", (grown,))

    def sites(self) -> list[SiteRecord]:
        with self.transaction() as database:
            rows = database.execute("SELECT record FROM sites")
            return [msgspec.json.decode(record, type=SiteRecord) for (record,) in rows]

    def append(self, entries: Sequence[tuple[SiteRecord, Report]], now: float) -> list[bool]:
        """Commits reports, each with its site's new record. Returns whether each was new."""
        keys = [(record.name, report.id) for record, report in entries]
        added, rows, records = [], [], {}
        with self.transaction() as database:
            database.begin_write()
            known = set(database.in_bulk(_KNOWN_REPORTS, keys))
            position = database.value("SELECT position FROM log_end")
            for key, (record, report) in zip(keys, entries, strict=True):
                added.append(key not in known)
                if added[-1]:
                    known.add(key)
                    position += 1
                    body = packing.pack(msgspec.json.encode(report))
                    rows.append(reports.Row(position, *key, report.time, now, body))
                    records[record.name] = msgspec.json.encode(record)
            reports.insert(database, rows)
            database.execute("UPDATE log_end SET position = ?", (position,))
            database.replace("sites", "name", "record", *records.items())
        return added

    def forget(self, site: str) -> None:
        """Deletes a site. Its reports stay until pruned, since the sinks may still need them."""
        with self.transaction() as database:
            database.execute("DELETE FROM sites WHERE name = ?", (site,))
            database.execute("DELETE FROM predictors WHERE site = ?", (site,))
            database.execute("DELETE FROM account_predictors WHERE site = ?", (site,))
            database.execute("DELETE FROM downtimes WHERE site = ?", (site,))
            database.execute("DELETE FROM watched_jobs WHERE site = ?", (site,))
            database.execute("DELETE FROM seen_workers WHERE site = ?", (site,))
            rollups.forget(database, site)

    def seen_workers(self) -> dict[str, bytes]:
        """Returns, by site, what has been learnt of its workers."""
        with self.transaction() as database:
            return dict(database.execute("SELECT site, kinds FROM seen_workers"))

    def save_seen_workers(self, by_site: dict[str, bytes]) -> None:
        with self.transaction() as database:
            database.replace("seen_workers", "site", "kinds", *by_site.items())

    def history(self, site: str, since: float, limit: int) -> list[msgspec.Raw]:
        """Returns a page of a site's reports as JSON."""
        with self.transaction() as database:
            database.execute("BEGIN")
            time, ties = reports.last_time(database, site, since)
            if (delivered := paging.place(since, time, len(ties))) < len(ties):
                found = reports.after(database, site, time, ties[delivered])
            else:
                found = reports.after(database, site, since)
            with closing(found):
                return paging.page(found, limit, (time, delivered))

    def limited_bytes(self) -> int:
        """Returns the size of all that counts toward `history_limit`."""
        with self.transaction() as database:
            return database.used_bytes() - int(database.value("SELECT bytes FROM lasting_size"))

    def hold_reserve(self) -> None:
        if self._is_file:
            reserve.hold(self.file.parent)

    def release_reserve(self) -> None:
        """If the disk is full, makes the room that deleting needs."""
        if self._is_file and reserve.release(self.file.parent):
            with self.transaction() as database:  # before new reports take that room
                database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()

    def rewind_log(self) -> None:
        """If the disk is full, lets SQLite write over its write-ahead log instead of growing it.

        SQLite does so by itself only after a commit that finds the log at 4 MB, and there is no
        commit while the log cannot grow.
        """
        if self._is_file and reserve.is_full(self.file.parent):
            with self.transaction() as database:
                database.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def reports_after(self, position: int, limit: int) -> list[LoggedReport]:
        with self.transaction() as database:
            rows = database.execute(
                "SELECT position, site, body FROM reports WHERE position > ?"
                " ORDER BY position LIMIT ?",
                (position, limit),
            )
            return [
                LoggedReport(at, site, _decode_report(packing.unpack(body)))
                for at, site, body in rows
            ]

    def last_position(self) -> int:
        with self.transaction() as database:
            (last,) = database.execute("SELECT max(position) FROM reports").fetchone()
            return last or 0

    def count_stored(self) -> int:
        """Returns how many reports were ever stored, those that have been pruned included."""
        with self.transaction() as database:
            return int(database.value("SELECT position FROM log_end"))

    def cursor(self, sink: str) -> int:
        """Returns the position of the last report that the sink has delivered, or 0."""
        with self.transaction() as database:
            row = database.execute("SELECT position FROM cursors WHERE sink = ?", (sink,))
            return int((row.fetchone() or [0])[0])

    def save_cursor(self, sink: str, position: int) -> None:
        with self.transaction() as database:
            database.replace("cursors", "sink", "position", (sink, position))

    def last_period(self, sink: str, site: str) -> int:
        """Returns the start of the last period whose machine report the sink has sent, or 0."""
        with self.transaction() as database:
            query = "SELECT start FROM machine_report_periods WHERE sink = ? AND site = ?"
            return int((database.execute(query, (sink, site)).fetchone() or [0])[0])

    def save_last_period(self, sink: str, site: str, start: int) -> None:
        with self.transaction() as database:
            database.replace("machine_report_periods", "sink site", "start", (sink, site, start))

    def probe_disk(self) -> None:
        """Commits a small change, and so raises StateError if the disk takes none."""
        with self.transaction() as database:
            database.execute("UPDATE disk_probe SET writes = writes + 1")


class StoreThread:
    """A store with a thread of its own, so that the event loop never waits for the disk."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._thread = ThreadPoolExecutor(1, "store")
        self.queued = 0

    async def run(self, work: Callable[[Store], T]) -> T:
        try:
            result = self._thread.submit(work, self._store)
        except RuntimeError:  # a request has outlived `close`
            raise StateError("the database is closed, since the server is stopping") from None
        self.queued += 1
        try:
            return await asyncio.wrap_future(result)
        finally:
            self.queued -= 1

    def close(self, last_work: Callable[[Store], None] = lambda _: None) -> None:
        """Finishes the queued work, runs `last_work`, and closes the store."""
        self._thread.shutdown()
        last_work(self._store)
        self._store.close()
