"""The watched jobs, each with its state and its samples as JSON."""

from glideway.server.storage.dialects.base import Database

Key = tuple[str, str, str]  # a site, a cluster and a job's id


def recent(database: Database, site: str, limit: int) -> list[tuple[str, str, bytes]]:
    """Returns the cluster, id and state of a site's jobs, those with the latest samples first."""
    query = "SELECT cluster, id, state FROM watched_jobs WHERE site = ? ORDER BY last DESC LIMIT ?"
    return database.execute(query, (site, limit)).fetchall()


def read(database: Database, key: Key) -> tuple[bytes, bytes] | None:
    query = "SELECT state, samples FROM watched_jobs WHERE site = ? AND cluster = ? AND id = ?"
    return next(iter(database.execute(query, key).fetchall()), None)


def save(database: Database, key: Key, last: float, state: bytes, samples: bytes) -> None:
    row = (*key, last, state, samples)
    database.replace("watched_jobs", "site cluster id", "last state samples", row)


def keep_latest(database: Database, site: str, count: int) -> None:
    database.execute(
        "DELETE FROM watched_jobs WHERE site = ? AND (cluster, id) NOT IN"
        " (SELECT cluster, id FROM watched_jobs WHERE site = ? ORDER BY last DESC LIMIT ?)",
        (site, site, count),
    )


def drop_before(database: Database, time: float) -> None:
    database.execute("DELETE FROM watched_jobs WHERE last < ?", (time,))


def count_charted(database: Database, site: str, day: int) -> int:
    """Counts one more node of a job, and returns how many the site has had on this day."""
    database.execute(
        "INSERT INTO charted_jobs AS old VALUES (?, ?, 1) ON CONFLICT (site) DO UPDATE SET"
        " count = CASE WHEN old.day = excluded.day THEN old.count + 1 ELSE 1 END,"
        " day = excluded.day",
        (site, day),
    )
    return int(database.value("SELECT count FROM charted_jobs WHERE site = ?", (site,)))
