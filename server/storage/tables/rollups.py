"""The blocks of the roll-ups, and the small tables that describe the history."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from glideway.server.storage.dialects.base import Database
from glideway.server.storage.tables.reports import row_size

Key = tuple[int, int, str]  # the step, the block's start and the partition

_ENTRIES = "SELECT site, step, start, partition, length(body) FROM rollups"
_ONE = "site = ? AND step = ? AND start = ? AND partition = ?"


class Entry(NamedTuple):
    """A stored block without its body."""

    site: str
    key: Key
    size: int


class Cut(NamedTuple):
    """The last time that `history_limit` took some of a site's reports or roll-ups."""

    site: str
    part: str
    time: float
    age: float  # of what it took


def load(database: Database, site: str, keys: Collection[Key]) -> dict[Key, bytes]:
    """Returns those of the blocks that are stored."""
    query = "SELECT partition, body FROM rollups WHERE site = ? AND step = ? AND start = ?"
    return {
        (step, start, partition): body
        for step, start in {key[:2] for key in keys}
        for partition, body in database.execute(query, (site, step, start))
        if (step, start, partition) in keys
    }


def save(
    database: Database, site: str, blocks: Mapping[Key, bytes], replaced: Mapping[Key, bytes]
) -> None:
    rows = [(site, *key, body) for key, body in blocks.items()]
    database.replace("rollups", "site step start partition", "body", *rows)
    _count(database, site, _size(site, blocks) - _size(site, replaced))


def of_partition(
    database: Database, site: str, partition: str, step: int, after: float
) -> list[tuple[int, bytes]]:
    """Returns the start and the body of each block that starts after that time."""
    query = (
        "SELECT start, body FROM rollups"
        " WHERE site = ? AND step = ? AND start > ? AND partition = ?"
    )
    return database.execute(query, (site, step, int(after), partition)).fetchall()


def first_start(database: Database, site: str, step: int) -> int | None:
    query = "SELECT min(start) FROM rollups WHERE site = ? AND step = ?"
    start: int | None = database.value(query, (site, step))
    return start


def starting_before(database: Database, step: int, time: float, limit: int) -> list[Entry]:
    return _entries(database, "step = ? AND start < ? LIMIT ?", (step, int(time), limit))


def finest_oldest(database: Database, site: str, limit: int) -> list[Entry]:
    return _entries(database, "site = ? ORDER BY step, start LIMIT ?", (site, limit))


def delete(database: Database, site: str, entries: Sequence[Entry]) -> None:
    database.executemany(f"DELETE FROM rollups WHERE {_ONE}", [(site, *e.key) for e in entries])
    _count(database, site, -sum(each.size for each in entries))


def notes(database: Database, site: str) -> bytes | None:
    body: bytes | None = database.value("SELECT body FROM rollup_notes WHERE site = ?", (site,))
    return body


def save_notes(database: Database, site: str, body: bytes) -> None:
    database.replace("rollup_notes", "site", "body", (site, body))


def cuts_since(database: Database, time: float) -> list[Cut]:
    query = "SELECT site, part, time, age FROM history_cuts WHERE time > ?"
    return list(map(Cut._make, database.execute(query, (time,))))


def was_cut(database: Database, site: str) -> bool:
    return bool(database.execute("SELECT 1 FROM history_cuts WHERE site = ?", (site,)).fetchall())


def save_cut(database: Database, cut: Cut) -> None:
    database.replace("history_cuts", "site part", "time age", cut)


def clock(database: Database) -> tuple[float, float | None] | None:
    """Returns the last belief of the clock by which old data is deleted."""
    rows = database.execute("SELECT time, doubted FROM pruning_clock").fetchall()
    return rows[0] if rows else None


def save_clock(database: Database, time: float, doubted: float | None) -> None:
    database.replace("pruning_clock", "id", "time doubted", (1, time, doubted))


def forget(database: Database, site: str) -> None:
    """Deletes a site's roll-ups, and sees that the reports in the log make no others."""
    for table in ("rollups", "rollup_notes", "history_cuts"):
        database.execute(f"DELETE FROM {table} WHERE site = ?", (site,))
    database.execute(
        "UPDATE history_sites SET rollup_bytes = 0, waiting_since = NULL, waiting_from = NULL,"
        " rolled = (SELECT position FROM log_end) WHERE site = ?",
        (site,),
    )


def drop_empty_sites(database: Database) -> None:
    database.execute("DELETE FROM history_sites WHERE report_bytes = 0 AND rollup_bytes = 0")


def _size(site: str, blocks: Mapping[Key, bytes]) -> int:
    return sum(row_size(site, key[2], len(body)) for key, body in blocks.items())


def _count(database: Database, site: str, grown: int) -> None:
    statement = "UPDATE history_sites SET rollup_bytes = rollup_bytes + ? WHERE site = ?"
    database.execute(statement, (grown, site))


def _entries(database: Database, condition: str, values: Sequence[object]) -> list[Entry]:
    return [
        Entry(site, (step, start, partition), row_size(site, partition, size))
        for site, step, start, partition, size in database.execute(
            f"{_ENTRIES} WHERE {condition}", values
        )
    ]
