"""The log of reports, and for each site its size and how far it has been rolled up."""

from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

from glideway.common.storage.statements import marks
from glideway.server.storage.dialects.base import Database
from glideway.server.storage.packing import unpack

_COUNT_IN = """
    INSERT INTO history_sites (site, report_bytes, waiting_since, waiting_from) VALUES {}
    ON CONFLICT (site) DO UPDATE SET
        report_bytes = history_sites.report_bytes + excluded.report_bytes,
        waiting_since = coalesce(history_sites.waiting_since, excluded.waiting_since),
        waiting_from = CASE WHEN history_sites.waiting_from < excluded.waiting_from
            THEN history_sites.waiting_from ELSE excluded.waiting_from END"""
_ENTRIES = "SELECT position, site, id, time, length(body) FROM reports"


class Row(NamedTuple):
    """A report as it is stored."""

    position: int
    site: str
    id: str
    time: float
    received: float
    body: bytes


class Entry(NamedTuple):
    """A stored report without its body."""

    position: int
    site: str
    time: float
    size: int


def row_size(site: str, name: str, body_bytes: int) -> int:
    """Returns the room that a report or a block takes, with its entries in the indexes.

    Migration 2 counts the reports of format 1 in the same way.
    """
    return 80 + 3 * len(site.encode()) + 3 * len(name.encode()) + body_bytes


def insert(database: Database, rows: Sequence[Row]) -> None:
    by_site: dict[str, tuple[str, int, float, float]] = {}
    for _, site, id, time, received, body in rows:
        _, size, _, earliest = by_site.get(site) or (site, 0, received, time)
        by_site[site] = site, size + row_size(site, id, len(body)), received, min(earliest, time)
    database.in_bulk("INSERT INTO reports VALUES {}", rows)
    database.in_bulk(_COUNT_IN, list(by_site.values()))


def after(
    database: Database, site: str, since: float, ties_from: int | None = None
) -> Generator[tuple[float, bytes], None, None]:
    """Yields the time and the JSON of a site's reports after `since`, the oldest first.

    With `ties_from`, those at `since` come too, from that position on.
    """
    query = (
        "SELECT time, body FROM reports WHERE site = ? AND time >= ?"
        " AND (time > ? OR position >= ?) ORDER BY time, position"
    )
    for time, body in database.stream(query, (site, since, since, ties_from)):
        yield time, unpack(body)


def last_time(database: Database, site: str, until: float) -> tuple[float, list[int]]:
    """Returns the last time up to `until` that a site's reports have, and their positions."""
    query = "SELECT max(time) FROM reports WHERE site = ? AND time <= ?"
    if (time := database.value(query, (site, until))) is None:
        return until, []
    query = "SELECT position FROM reports WHERE site = ? AND time = ? ORDER BY position"
    return time, [position for (position,) in database.execute(query, (site, time))]


def first_time(database: Database, site: str) -> float | None:
    time: float | None = database.value("SELECT min(time) FROM reports WHERE site = ?", (site,))
    return time


def waiting_sites(database: Database, before: float, after: float, limit: int) -> list[str]:
    """Returns the sites whose first report to roll up was received outside these two times."""
    query = (
        "SELECT site FROM history_sites WHERE waiting_since < ? OR waiting_since > ?"
        " ORDER BY waiting_since LIMIT ?"
    )
    return [site for (site,) in database.execute(query, (before, after, limit))]


def waiting(database: Database, site: str, since: float = 0) -> Iterator[Row]:
    """Yields a site's reports from `since` on that are not rolled up, in the order of the log."""
    query = "SELECT waiting_from, rolled FROM history_sites WHERE site = ?"
    for earliest, rolled in database.execute(query, (site,)).fetchall():
        if earliest is None:
            return
        # The index alone gives the positions, so that no body is sorted.
        query = "SELECT position FROM reports WHERE site = ? AND time >= ? AND position + 0 > ?"
        positions = sorted(database.execute(query, (site, max(earliest, since), rolled)))
        for start in range(0, len(positions), 20):
            part = [position for (position,) in positions[start : start + 20]]
            query = f"SELECT * FROM reports WHERE position IN {marks(len(part))} ORDER BY position"
            yield from map(Row._make, database.execute(query, part).fetchall())


def rolled(database: Database, site: str) -> int:
    """Returns the position up to which a site's reports are rolled up."""
    return int(database.value("SELECT rolled FROM history_sites WHERE site = ?", (site,)) or 0)


def set_rolled(database: Database, site: str, position: int, waiting_since: float | None) -> None:
    """`waiting_since` is when the site's next report was received, or None if it has none."""
    rest = ", waiting_from = NULL" if waiting_since is None else ""
    statement = f"UPDATE history_sites SET rolled = ?, waiting_since = ?{rest} WHERE site = ?"
    database.execute(statement, (position, waiting_since, site))


def received_before(database: Database, time: float, limit: int) -> list[Entry]:
    return _entries(database, "received < ? ORDER BY received LIMIT ?", (time, limit))


def oldest(database: Database, site: str, limit: int) -> list[Entry]:
    return _entries(database, "site = ? ORDER BY time, position LIMIT ?", (site, limit))


def delete(database: Database, site: str, entries: Sequence[Entry]) -> None:
    positions = [each.position for each in entries]
    database.execute(f"DELETE FROM reports WHERE position IN {marks(len(positions))}", positions)
    statement = "UPDATE history_sites SET report_bytes = report_bytes - ? WHERE site = ?"
    database.execute(statement, (sum(each.size for each in entries), site))


def sizes(database: Database) -> dict[str, tuple[int, int]]:
    """Returns the bytes of each site's reports, and of its roll-ups."""
    rows = database.execute("SELECT site, report_bytes, rollup_bytes FROM history_sites")
    return {site: (reports, rollups) for site, reports, rollups in rows}


def _entries(database: Database, condition: str, values: Sequence[object]) -> list[Entry]:
    rows = database.execute(f"{_ENTRIES} WHERE {condition}", values)
    return [Entry(at, site, time, row_size(site, id, size)) for at, site, id, time, size in rows]
