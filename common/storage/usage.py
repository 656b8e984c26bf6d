"""The tables of accounting, which the server's database and a client's spool both have."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from glideway.common.storage.statements import Statements, marks, stream, upsert

# Part of format 2 of both files, so it never changes once that is released. The amounts are whole
# numbers, kept as doubles so that no sum can overflow.
USAGE_TABLES = """
    CREATE TABLE usage_records (
        digest BIGINT PRIMARY KEY, site TEXT NOT NULL, started DOUBLE PRECISION NOT NULL,
        ended DOUBLE PRECISION NOT NULL, running INTEGER NOT NULL,
        kept_from DOUBLE PRECISION NOT NULL, body BLOB NOT NULL);
    CREATE INDEX usage_records_by_end ON usage_records (running, ended, digest);
    CREATE INDEX usage_records_by_age ON usage_records (kept_from);
    CREATE INDEX usage_records_running ON usage_records (site) WHERE running = 1;
    CREATE TABLE usage_pruned (digest BIGINT PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE usage_horizon AS SELECT CAST(-1 AS REAL) AS ended;
    CREATE TABLE usage_days (
        day INTEGER NOT NULL, site TEXT NOT NULL, kind TEXT NOT NULL, month INTEGER NOT NULL,
        glideins DOUBLE PRECISION NOT NULL, charged DOUBLE PRECISION NOT NULL,
        gpu DOUBLE PRECISION NOT NULL, estimated DOUBLE PRECISION NOT NULL,
        completed DOUBLE PRECISION NOT NULL, killed DOUBLE PRECISION NOT NULL,
        starting DOUBLE PRECISION NOT NULL, unexplained DOUBLE PRECISION NOT NULL,
        completed_jobs DOUBLE PRECISION NOT NULL, killed_jobs DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (day, site, kind)) WITHOUT ROWID;
    CREATE TABLE usage_users (
        day INTEGER NOT NULL, site TEXT NOT NULL, body BLOB NOT NULL, PRIMARY KEY (day, site))
    """
AMOUNTS = (
    "glideins",
    "charged",
    "gpu",
    "estimated",
    "completed",
    "killed",
    "starting",
    "unexplained",
    "completed_jobs",
    "killed_jobs",
)
_SUMS = ", ".join(f"sum({name})" for name in AMOUNTS)
_DAYS = "day >= ? AND day < ?"


class RecordRow(NamedTuple):
    """A row of `usage_records`."""

    digest: int
    site: str
    started: float
    ended: float  # of a running glidein, the end of its walltime
    running: int  # 1 while its hours are not in the daily sums
    kept_from: float  # `retention` counts from this time
    body: bytes


class UsageTables:
    """The statements on these tables. The caller opens the transaction, and commits it.

    A `site` of None means all sites. A range of days or times leaves out its end.
    """

    def __init__(self, database: Statements) -> None:
        self._database = database

    def add_all(self, other: "UsageTables") -> None:
        """Copies in the records and sums of other sites, to answer queries on them all."""
        for table in ("usage_records", "usage_days", "usage_users"):
            for row in other._database.execute(f"SELECT * FROM {table}").fetchall():
                self._database.execute(f"INSERT INTO {table} VALUES {marks(len(row))}", row)
        (horizon,) = other._database.execute("SELECT ended FROM usage_horizon").fetchone()
        self._database.execute("UPDATE usage_horizon SET ended = ? WHERE ended < ?", (horizon,) * 2)

    def freeze(self) -> None:
        """Makes all reads of this transaction see one state, whatever others commit meanwhile."""
        if not self._database.in_transaction:
            self._database.execute("BEGIN")

    def record(self, digest: int) -> RecordRow | None:
        return next(self._records("digest = ?", [digest], None), None)

    def was_pruned(self, digest: int) -> bool:
        query = "SELECT 1 FROM usage_pruned WHERE digest = ?"
        return bool(self._database.execute(query, (digest,)).fetchall())

    def running(self, site: str | None) -> Iterator[RecordRow]:
        return self._records("running = 1", [], site)

    def count_running(self, site: str) -> int:
        query = "SELECT count(*) FROM usage_records WHERE running = 1 AND site = ?"
        return int(self._database.execute(query, (site,)).fetchone()[0])

    def overdue(self, now: float, limit: int) -> list[RecordRow]:
        """Returns running glideins whose walltime is over."""
        return list(self._records("running = 1 AND ended < ?", [now], None, f"LIMIT {limit:d}"))

    def touching(self, since: float, until: float, site: str | None) -> Iterator[RecordRow]:
        """Yields the records that have a part in the sums of this period."""
        where, values = _of_site("running = 0 AND ended >= ? AND started < ?", [since, until], site)
        query = f"SELECT * FROM usage_records WHERE {where}"
        return map(RecordRow._make, stream(self._database, query, values))

    def ended_after(
        self, after: tuple[float, int], until: float, site: str | None, limit: int
    ) -> list[RecordRow]:
        """Returns records in the order of their end and digest, from just after that pair."""
        where = "running = 0 AND (ended, digest) > (?, ?) AND ended < ?"
        order = f"ORDER BY ended, digest LIMIT {limit:d}"
        return list(self._records(where, [*after, until], site, order))

    def save_records(self, rows: Iterable[RecordRow]) -> None:
        self._upsert("usage_records", RecordRow._fields[:1], RecordRow._fields[1:], rows)

    def prune(self, before: float, limit: int) -> int:
        """Deletes old records, keeps their digests, and returns how many there were."""
        # `running + 0` keeps the planner off the index that begins with that column.
        query = (
            "SELECT digest, ended FROM usage_records WHERE kept_from < ? AND running + 0 = 0"
            " ORDER BY kept_from LIMIT ?"
        )
        if old := self._database.execute(query, (before, limit)).fetchall():
            digests, last = [(digest,) for digest, _ in old], max(ended for _, ended in old)
            self._database.executemany("INSERT INTO usage_pruned VALUES (?)", digests)
            self._database.executemany("DELETE FROM usage_records WHERE digest = ?", digests)
            self._database.execute("UPDATE usage_horizon SET ended = ? WHERE ended < ?", [last] * 2)
        return len(old)

    def purge(self, site: str, day: int) -> None:
        """Deletes a site's sums from a day on, and the records that have a part in them."""
        run = self._database.execute
        run("DELETE FROM usage_records WHERE site = ? AND ended > ?", (site, day * 86400))
        run("DELETE FROM usage_days WHERE site = ? AND day >= ?", (site, day))
        run("DELETE FROM usage_users WHERE site = ? AND day >= ?", (site, day))

    def horizon(self) -> float:
        """Returns the latest end of a pruned record. All that ended after it are still here."""
        return float(self._database.execute("SELECT ended FROM usage_horizon").fetchone()[0])

    def day(self, day: int, site: str) -> dict[str, list[int]]:
        """Returns the amounts of each kind."""
        query = f"SELECT kind, {', '.join(AMOUNTS)} FROM usage_days WHERE day = ? AND site = ?"
        rows = self._database.execute(query, (day, site))
        return {kind: list(map(int, amounts)) for kind, *amounts in rows}

    def save_days(self, rows: Iterable[Sequence[object]]) -> None:
        """Saves rows of a day, a site, a kind, a month and the amounts."""
        self._upsert("usage_days", ("day", "site", "kind"), ("month", *AMOUNTS), rows)

    def sums(self, keys: Sequence[str], first: int, end: int, site: str | None) -> Iterator[Any]:
        """Yields the keys, the lowest and highest site, and the amounts of each group of days."""
        where, values = _of_site(_DAYS, [first, end], site)
        columns = ", ".join([*keys, "min(site), max(site)", _SUMS])
        grouping = f"GROUP BY {', '.join(keys)}" if keys else "GROUP BY month"
        query = f"SELECT {columns} FROM usage_days WHERE {where} {grouping}"
        return iter(self._database.execute(query, values))

    def users(self, first: int, end: int, site: str | None) -> Iterator[tuple[int, str, bytes]]:
        """Yields each day and site with the shares of its users."""
        query = "SELECT day, site, body FROM usage_users WHERE "
        if site is not None and end == first + 1:
            return iter(self._database.execute(query + "day = ? AND site = ?", (first, site)))
        where, values = _of_site(_DAYS, [first, end], site)
        return stream(self._database, query + where, values)

    def save_users(self, rows: Iterable[tuple[int, str, bytes]]) -> None:
        self._upsert("usage_users", ("day", "site"), ("body",), rows)

    def _records(
        self, where: str, values: list[object], site: str | None, rest: str = ""
    ) -> Iterator[RecordRow]:
        where, values = _of_site(where, values, site)
        query = f"SELECT * FROM usage_records WHERE {where} {rest}"
        return map(RecordRow._make, self._database.execute(query, values))

    def _upsert(
        self, table: str, key: Sequence[str], rest: Sequence[str], rows: Iterable[Sequence[object]]
    ) -> None:
        self._database.executemany(upsert(table, key, rest, marks(len(key) + len(rest))), rows)


def _of_site(where: str, values: list[object], site: str | None) -> tuple[str, list[object]]:
    return (where, values) if site is None else (f"{where} AND site = ?", [*values, site])
