"""The SQL that reads and writes the statistics.

`job_days` holds the JobTimes of each destination, tool and day. `statistics` holds their sum over
the window, and the imported rows. Each row there has its summary too, which keeps the start quick.
"""

import sqlite3
from collections.abc import Iterable, Iterator
from itertools import groupby

from msgspec import msgpack

from glideway.common.messages.statistics import ImportedQueue, Source, StatsRow, Summary
from glideway.server.statistics.index import ALL
from glideway.server.statistics.rules import choose, summarize
from glideway.server.statistics.sketch import JobTimes

Key = tuple[str, str]  # destination and tool
_KEY = "destination = ? AND tool = ?"
_to_times = msgpack.Decoder(JobTimes).decode
_to_row = msgpack.Decoder(StatsRow).decode
_to_summary = msgpack.Decoder(Summary | None).decode


class Tables:
    """The statistics tables, within a transaction that the caller has opened."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database, self._run = database, database.execute

    def has(self, key: Key) -> bool:
        """Whether jobs have been reported under this key. Imports do not count."""
        found = self._run(f"SELECT 1 FROM statistics WHERE {_KEY} AND source = 'reported'", key)
        return found.fetchone() is not None

    def add(self, key: Key, day: int, jobs: JobTimes) -> None:
        stored = self._run(f"SELECT tally FROM job_days WHERE {_KEY} AND day = ?", (*key, day))
        times = msgpack.encode(_merged(stored, jobs))
        self._run("REPLACE INTO job_days VALUES (?, ?, ?, ?)", (*key, day, times))
        stored = self._run(
            f"SELECT detail FROM statistics WHERE {_KEY} AND source = 'reported'", key
        )
        self._save_total(key, _merged(stored, jobs))

    def keys_before(self, day: int, limit: int) -> set[Key]:
        found = "SELECT destination, tool FROM job_days WHERE day < ? LIMIT ?"
        return set(self._run(found, (day, limit)))

    def drop_before(self, key: Key, day: int) -> None:
        """Deletes a key's earlier days, and sums the rest again: extremes cannot be subtracted."""
        self._run(f"DELETE FROM job_days WHERE {_KEY} AND day < ?", (*key, day))
        total = _merged(self._run(f"SELECT tally FROM job_days WHERE {_KEY}", key), JobTimes())
        if total.waits.count:
            self._save_total(key, total)
        else:
            self._run(f"DELETE FROM statistics WHERE {_KEY} AND source = 'reported'", key)

    def day_past(self, rows: int) -> int | None:
        """Returns the newest day that does not fit if `job_days` keeps only so many rows."""
        found = self._run("SELECT day FROM job_days ORDER BY day DESC LIMIT ?, 1", (rows,))
        return next((day for (day,) in found), None)

    def is_new_job(self, digest: int) -> bool:
        """Records a job's digest, and returns whether it was unknown."""
        return self._run("INSERT OR IGNORE INTO job_ids VALUES (NULL, ?)", (digest,)).rowcount > 0

    def keep_job_ids(self, latest: int) -> None:
        last = "SELECT max(position) FROM job_ids"
        self._run(f"DELETE FROM job_ids WHERE position <= ({last}) - ?", (latest,))

    def summary(self, key: Key) -> Summary | None:
        found = self._run(f"SELECT source, summary FROM statistics WHERE {_KEY}", key)
        by_source = {source: _to_summary(summary) for source, summary in found}
        return choose(by_source.get("reported"), by_source.get("gxadmin"))

    def summaries(self, source: Source) -> Iterator[tuple[str, str, Summary | None]]:
        found = "SELECT destination, tool, summary FROM statistics WHERE source = ?"
        for destination, tool, summary in self._run(found, (source,)):
            yield destination, tool, _to_summary(summary)

    def destinations(self) -> Iterator[str]:
        name, following = ALL, "SELECT min(destination) FROM statistics WHERE destination > ?"
        while name := self._run(following, (name,)).fetchone()[0]:
            yield name

    def all_tools(self, destination: str) -> StatsRow | None:
        return next(self._rows(destination, "tool = ?", ALL), None)

    def tools(self, destination: str, after: str, only: str | None) -> Iterator[StatsRow]:
        """Yields the rows of a destination's tools that sort after `after`.

        `only` limits them to one tool. Without a version, it matches all versions.
        """
        if not only:
            return self._rows(destination, "tool > ?", after)
        versions = "tool >= ? AND tool < ? AND (tool = ? OR tool > ?) AND +tool > ?"
        return self._rows(destination, versions, only, f"{only}0", only, f"{only}/", after)

    def replace_imported(self, rows: Iterable[StatsRow], now: float) -> None:
        self._run("DELETE FROM statistics WHERE source = 'gxadmin'")
        self._database.executemany(
            "INSERT INTO statistics VALUES (?, ?, 'gxadmin', ?, ?)",
            (
                (row.destination, row.tool, msgpack.encode(summarize(row)), msgpack.encode(row))
                for row in rows
            ),
        )
        self._run("REPLACE INTO imports VALUES ('times', ?, NULL)", (now,))

    def drop_imports_before(self, time: float) -> bool:
        """Deletes imports that were made before `time`, and returns whether there were any."""
        old = list(self._run("SELECT query FROM imports WHERE time < ?", (time,)))
        if ("times",) in old:
            self._run("DELETE FROM statistics WHERE source = 'gxadmin'")
        self._run("DELETE FROM imports WHERE time < ?", (time,))
        return bool(old)

    def queues(self) -> dict[str, ImportedQueue]:
        found = self._run("SELECT body FROM imports WHERE query = 'queue'").fetchone()
        return msgpack.decode(found[0], type=dict[str, ImportedQueue]) if found else {}

    def save_queues(self, queues: dict[str, ImportedQueue], now: float) -> None:
        self._run("REPLACE INTO imports VALUES ('queue', ?, ?)", (now, msgpack.encode(queues)))

    def note(self, destination: str, text: str, day: int) -> None:
        self._run("REPLACE INTO statistics_notes VALUES (?, ?, ?)", (destination, text, day))

    def notes(self) -> list[tuple[str, str]]:
        return list(self._run("SELECT destination, note FROM statistics_notes ORDER BY 1, 2"))

    def drop_notes_before(self, day: int) -> None:
        self._run("DELETE FROM statistics_notes WHERE day < ?", (day,))

    def _save_total(self, key: Key, total: JobTimes) -> None:
        values = (*key, msgpack.encode(summarize(total.row(*key))), msgpack.encode(total))
        self._run("REPLACE INTO statistics VALUES (?, ?, 'reported', ?, ?)", values)

    def _rows(self, destination: str, condition: str, *values: str) -> Iterator[StatsRow]:
        found = self._run(
            "SELECT tool, source, detail FROM statistics"
            f" WHERE destination = ? AND {condition} ORDER BY tool",
            (destination, *values),
        )
        for tool, group in groupby(found, lambda columns: columns[0]):
            details = {source: detail for _, source, detail in group}
            ours, theirs = details.get("reported"), details.get("gxadmin")
            reported = _to_times(ours).row(destination, tool) if ours else None
            if row := choose(reported, _to_row(theirs) if theirs else None):
                yield row


def _merged(stored: Iterable[tuple[bytes]], more: JobTimes) -> JobTimes:
    parts = (_to_times(encoded) for (encoded,) in stored)
    total = next(parts, None) or JobTimes()
    for part in (*parts, more):
        total.merge(part)
    return total
