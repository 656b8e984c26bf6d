"""The tables of the statistics. What their rows hold is up to `server/statistics/tables.py`."""

import zlib
from collections.abc import Iterable, Iterator

from glideway.server.storage.dialects.base import Database

Key = tuple[str, str]  # destination and tool
_KEY = "destination = ? AND tool = ?"
# A *lane* is a range of positions in `job_ids`, which one sender fills without gaps. That tells
# each sender's count from the primary key alone. Format 1's ids are in the first, with the admins'.
_LANES, _LANE = 1 << 22, 1 << 40
_NEXT_LANE = f"(first_id / {_LANE} + 1) * {_LANE}"
_LANE_ENDS = f"""
    WITH RECURSIVE lanes (first_id) AS (
        SELECT min(position) FROM job_ids UNION ALL
        SELECT (SELECT min(position) FROM job_ids WHERE position >= {_NEXT_LANE})
        FROM lanes WHERE first_id IS NOT NULL)
    SELECT first_id, (SELECT max(position) FROM job_ids WHERE position < {_NEXT_LANE})
    FROM lanes WHERE first_id IS NOT NULL"""


class StatisticsRows:
    """The statements on these tables. Tallies, summaries and details are encoded."""

    def __init__(self, database: Database) -> None:
        self._database, self._run = database, database.execute

    def has(self, key: Key) -> bool:
        """Whether jobs have been reported under this key. Imports do not count."""
        query = f"SELECT 1 FROM statistics WHERE {_KEY} AND source = 'reported'"
        return bool(self._database.value(query, key))

    def keys_before(self, day: int, limit: int, destination: str | None = None) -> set[Key]:
        found = "SELECT destination, tool FROM job_days WHERE day < ?"
        if destination is None:
            return set(self._run(f"{found} LIMIT ?", (day, limit)))
        return set(self._run(f"{found} AND destination = ? LIMIT ?", (day, destination, limit)))

    def keys_of(self, destination: str, limit: int) -> set[Key]:
        """Returns some of the keys under which jobs have been reported at a destination."""
        found = (
            "SELECT destination, tool FROM statistics"
            " WHERE destination = ? AND source = 'reported' LIMIT ?"
        )
        return set(self._run(found, (destination, limit)))

    def tally_counts(self) -> dict[str, int]:
        """Returns how many rows of `job_days` each destination has."""
        return dict(self._run("SELECT destination, count(*) FROM job_days GROUP BY destination"))

    def day_past(self, destination: str, rows: int) -> int:
        """Returns the newest day that does not fit if a destination is cut to so many rows."""
        found = "SELECT day FROM job_days WHERE destination = ? ORDER BY day DESC LIMIT 1 OFFSET ?"
        return int(self._database.value(found, (destination, rows)))

    def is_new_job(self, digest: int, sender: str = "") -> bool:
        """Records a job's digest in its sender's lane, and returns whether it was unknown."""
        lane = zlib.crc32(sender.encode()) % _LANES * _LANE
        statement = (
            "INSERT INTO job_ids VALUES ((SELECT coalesce(max(position), ?) + 1 FROM job_ids"
            " WHERE position > ? AND position < ?), ?) ON CONFLICT DO NOTHING"
        )
        return self._run(statement, (lane, lane, lane + _LANE, digest)).rowcount > 0

    def job_id_lanes(self) -> dict[int, int]:
        """Returns the first position of each lane that has ids, and how many it has."""
        return {first: last - first + 1 for first, last in self._run(_LANE_ENDS)}

    def drop_job_ids(self, first: int, count: int) -> None:
        statement = "DELETE FROM job_ids WHERE position >= ? AND position < ?"
        self._run(statement, (first, first + count))

    def destinations_after(self, name: str) -> Iterator[str]:
        following = "SELECT min(destination) FROM statistics WHERE destination > ?"
        while name := self._database.value(following, (name,)):
            yield name

    def drop_imports_before(self, time: float) -> bool:
        """Deletes imports that were made before `time`, and returns whether there were any."""
        old = list(self._run("SELECT query FROM imports WHERE time < ?", (time,)))
        if ("times",) in old:
            self._run("DELETE FROM statistics WHERE source = 'gxadmin'")
        self._run("DELETE FROM imports WHERE time < ?", (time,))
        return bool(old)

    def note(self, destination: str, text: str, day: int) -> None:
        row = (destination, text, day)
        self._database.replace("statistics_notes", "destination note", "day", row)

    def notes(self) -> list[tuple[str, str]]:
        return list(self._run("SELECT destination, note FROM statistics_notes ORDER BY 1, 2"))

    def drop_notes_of(self, destination: str) -> None:
        self._run("DELETE FROM statistics_notes WHERE destination = ?", (destination,))

    def drop_notes_before(self, day: int) -> None:
        self._run("DELETE FROM statistics_notes WHERE day < ?", (day,))

    def _tally(self, key: Key, day: int) -> Iterable[tuple[bytes]]:
        return self._run(f"SELECT tally FROM job_days WHERE {_KEY} AND day = ?", (*key, day))

    def _tallies(self, key: Key) -> Iterable[tuple[bytes]]:
        return self._run(f"SELECT tally FROM job_days WHERE {_KEY}", key)

    def _save_tally(self, key: Key, day: int, tally: bytes) -> None:
        self._database.replace("job_days", "destination tool day", "tally", (*key, day, tally))

    def _drop_tallies_before(self, key: Key, day: int) -> None:
        self._run(f"DELETE FROM job_days WHERE {_KEY} AND day < ?", (*key, day))

    def _reported(self, key: Key) -> Iterable[tuple[bytes]]:
        return self._run(f"SELECT detail FROM statistics WHERE {_KEY} AND source = 'reported'", key)

    def _save_reported(self, key: Key, summary: bytes, detail: bytes) -> None:
        row = (*key, "reported", summary, detail)
        self._database.replace("statistics", "destination tool source", "summary detail", row)

    def _drop_reported(self, key: Key) -> None:
        self._run(f"DELETE FROM statistics WHERE {_KEY} AND source = 'reported'", key)

    def _summaries_of_key(self, key: Key) -> Iterable[tuple[str, bytes]]:
        return self._run(f"SELECT source, summary FROM statistics WHERE {_KEY}", key)

    def _summaries_of_source(self, source: str) -> Iterable[tuple[str, str, bytes]]:
        query = "SELECT destination, tool, summary FROM statistics WHERE source = ?"
        return self._run(query, (source,))

    def _details_of_tool(self, destination: str, tool: str) -> Iterable[tuple[str, str, bytes]]:
        query = f"SELECT tool, source, detail FROM statistics WHERE {_KEY}"
        return self._run(query, (destination, tool))

    def _details_after(
        self, destination: str, after: str, only: str | None
    ) -> Iterable[tuple[str, str, bytes]]:
        """Yields the tool, source and detail of rows in order of tool. See `Tables.tools`."""
        where, values = "tool > ?", [after]
        if only:  # `|| ''` keeps the planner on the narrower range
            where = "tool >= ? AND tool < ? AND (tool = ? OR tool > ?) AND tool || '' > ?"
            values = [only, f"{only}0", only, f"{only}/", after]
        return self._database.stream(
            "SELECT tool, source, detail FROM statistics"
            f" WHERE destination = ? AND {where} ORDER BY tool",
            (destination, *values),
        )

    def _replace_imported(self, rows: list[tuple[str, str, str, bytes, bytes]], now: float) -> None:
        self._run("DELETE FROM statistics WHERE source = 'gxadmin'")
        self._database.in_bulk("INSERT INTO statistics VALUES {}", rows)
        self._save_import("times", now, None)

    def _imported(self, query: str) -> bytes | None:
        body: bytes | None = self._database.value(
            "SELECT body FROM imports WHERE query = ?", (query,)
        )
        return body

    def _save_import(self, query: str, now: float, body: bytes | None) -> None:
        self._database.replace("imports", "query", "time body", (query, now, body))
