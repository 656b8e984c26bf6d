"""Reads and writes the statistics.

`job_days` holds the JobTimes of each destination, tool and day. `statistics` holds their sum over
the window, and the imported rows. Each row there has its summary too, which keeps the start quick.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby

from msgspec import msgpack

from glideway.common.messages.statistics import ImportedQueue, Source, StatsRow, Summary
from glideway.server.statistics.index import ALL
from glideway.server.statistics.rules import choose, summarize
from glideway.server.statistics.sketch import JobTimes
from glideway.server.storage.tables.statistics import Key as Key
from glideway.server.storage.tables.statistics import StatisticsRows

_to_times = msgpack.Decoder(JobTimes).decode
_to_row = msgpack.Decoder(StatsRow).decode
_to_summary = msgpack.Decoder(Summary | None).decode


class Tables(StatisticsRows):
    """The statistics tables, within a transaction that the caller has opened."""

    def add(self, key: Key, day: int, jobs: JobTimes) -> None:
        self._save_tally(key, day, msgpack.encode(_merged(self._tally(key, day), jobs)))
        self._save_total(key, _merged(self._reported(key), jobs))

    def drop_before(self, key: Key, day: int) -> None:
        """Deletes a key's earlier days, and sums the rest again: extremes cannot be subtracted."""
        self._drop_tallies_before(key, day)
        total = _merged(self._tallies(key), JobTimes())
        if total.waits.count:
            self._save_total(key, total)
        else:
            self._drop_reported(key)

    def summary(self, key: Key) -> Summary | None:
        by_source = {source: _to_summary(each) for source, each in self._summaries_of_key(key)}
        return choose(by_source.get("reported"), by_source.get("gxadmin"))

    def summaries(self, source: Source) -> Iterator[tuple[str, str, Summary | None]]:
        for destination, tool, summary in self._summaries_of_source(source):
            yield destination, tool, _to_summary(summary)

    def destinations(self) -> Iterator[str]:
        return self.destinations_after(ALL)

    def all_tools(self, destination: str) -> StatsRow | None:
        return next(_rows(destination, self._details_of_tool(destination, ALL)), None)

    def tools(self, destination: str, after: str, only: str | None) -> Iterator[StatsRow]:
        """Yields the rows of a destination's tools that sort after `after`.

        `only` limits them to one tool. Without a version, it matches all versions.
        """
        return _rows(destination, self._details_after(destination, after, only))

    def replace_imported(self, rows: Iterable[StatsRow], now: float) -> None:
        pack = msgpack.encode
        encoded = [(r.destination, r.tool, "gxadmin", pack(summarize(r)), pack(r)) for r in rows]
        self._replace_imported(encoded, now)

    def queues(self) -> dict[str, ImportedQueue]:
        found = self._imported("queue")
        return msgpack.decode(found, type=dict[str, ImportedQueue]) if found else {}

    def save_queues(self, queues: dict[str, ImportedQueue], now: float) -> None:
        self._save_import("queue", now, msgpack.encode(queues))

    def _save_total(self, key: Key, total: JobTimes) -> None:
        self._save_reported(key, msgpack.encode(summarize(total.row(*key))), msgpack.encode(total))


def _rows(destination: str, found: Iterable[tuple[str, str, bytes]]) -> Iterator[StatsRow]:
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
