"""Answers what glideins used in a period, and which ones ended in it."""

import math
from collections.abc import Container, Iterable, Sequence

import msgspec

from glideway.common.errors import ConfigError
from glideway.common.messages.usage import (
    RecordsPage,
    RecordsQuery,
    SiteGlidein,
    UsageQuery,
    UsageRow,
    UsageTable,
)
from glideway.common.storage.usage import RecordRow, UsageTables
from glideway.common.usage import records
from glideway.common.usage.amounts import (
    DAY,
    Amounts,
    add_to,
    as_row,
    date_of,
    day_of,
    month_of,
)
from glideway.common.usage.timeline import Timeline

MAX_ROWS = 250_000
PAGE_BYTES = 8 * 1024 * 1024  # a page ends with the row or record that passes this
_PAGE_RECORDS = 1000
_ALL_KEYS = ("site", "kind", "group", "user", "day", "month")
_OWNER_KEYS = ("group", "user")

Key = tuple[str | int, ...]


class _Sums:
    """Amounts, grouped by some of the keys."""

    def __init__(self, by: Sequence[str]) -> None:
        self.by = by
        self.rows: dict[Key, Amounts] = {}
        self.sites: set[str] = set()
        self._by_owner = any(name in _OWNER_KEYS for name in by)
        self._places = [_ALL_KEYS.index(name) for name in by]

    def add_days(self, tables: UsageTables, first: int, end: int, site: str | None) -> None:
        """Adds the stored sums of whole days."""
        columns = [name for name in self.by if name not in _OWNER_KEYS]
        for row in tables.sums(columns, first, end, site):
            found = dict(zip(columns, row, strict=False))
            self.sites.update(row[len(columns) : len(columns) + 2])
            key = tuple(found.get(name, "") for name in self.by)
            self.add(key, map(int, row[len(columns) + 2 :]))
        if self._by_owner:
            for day, name, body in tables.users(first, end, site):
                self._attribute(name, day, records.unpack_shares(body), sign=1)

    def add_records(
        self,
        rows: Iterable[RecordRow],
        since: float,
        until: float,
        *,
        sign: int = 1,
        now: float = math.inf,
        silent: Container[str] = (),
    ) -> None:
        """Adds the part of these glideins that lies in the period."""
        for row in rows:
            record = records.from_row(row).record()
            for day, part in Timeline(record, now, row.site in silent).days(since, until):
                self.sites.add(row.site)
                self.add(self._key(row.site, record.kind, "", "", day), part.whole, sign)
                if self._by_owner:
                    shares = {(record.kind, *owner): each for owner, each in part.shares.items()}
                    self._attribute(row.site, day, shares, sign)

    def add(self, key: Key, amounts: Iterable[int], sign: int = 1) -> None:
        add_to(self.rows, key, amounts, sign)
        if len(self.rows) > MAX_ROWS:
            raise ConfigError(
                f"the table would have more than {MAX_ROWS:,} rows; "
                "ask for a shorter period, for one site, or for fewer groupings"
            )

    def _attribute(self, site: str, day: int, shares: records.Shares, sign: int) -> None:
        """Moves users' shares from the row without a user into their own rows."""
        by_kind: dict[str, list[Amounts]] = {}
        for (kind, group, user), share in shares.items():
            self.add(self._key(site, kind, group, user, day), share, sign)
            by_kind.setdefault(kind, []).append(share)
        for kind, moved in by_kind.items():
            self.add(self._key(site, kind, "", "", day), map(sum, zip(*moved, strict=True)), -sign)

    def _key(self, site: str, kind: str, group: str, user: str, day: int) -> Key:
        values = (site, kind, group, user, day, month_of(day))
        return tuple([values[place] for place in self._places])


def usage_table(
    tables: UsageTables, query: UsageQuery, now: float, silent: Container[str] = ()
) -> UsageTable:
    """Returns the whole table, in the order of its keys. Raises ConfigError for a bad query.

    The running glideins of `silent` sites count as estimates.
    """
    since, until = _period(query, now)
    sums, notes = _Sums(groupings(query)), []
    tables.freeze()
    first, end = math.ceil(since / DAY), day_of(until)
    if first < end:
        sums.add_days(tables, first, end, query.site)
    for day in sorted({day_of(since), end}):
        start, stop = max(since, day * DAY), min(until, (day + 1) * DAY)
        if 0 < stop - start < DAY and not _add_part(sums, tables, start, stop, query.site):
            notes.append(
                f"the period covers only a part of {date_of(day)} (UTC), of which daily sums "
                "remain; they are taken as spread evenly over that day. Whole days are exact"
            )
    sums.add_records(tables.running(query.site), since, until, now=now, silent=silent)
    only_site = next(iter(sums.sites)) if len(sums.sites) == 1 else None
    rows = [
        as_row(amounts, **{"site": only_site, **dict(map(_label, sums.by, key))})
        for key, amounts in sorted(sums.rows.items())
        if any(amounts)
    ]
    return UsageTable(since, until, rows, notes)


def groupings(query: UsageQuery) -> list[str]:
    """Returns the keys of a query's rows. A kind's name means something only at its site."""
    by: list[str] = list(dict.fromkeys(query.by)) or ["site"]
    if "kind" in by and "site" not in by:
        by.insert(by.index("kind"), "site")
    return by


def key_of(row: UsageRow, by: Sequence[str]) -> list[str]:
    """Returns what a table's rows are sorted by."""
    return [getattr(row, name) for name in by]


def _label(name: str, value: str | int) -> tuple[str, str]:
    if isinstance(value, str):
        return name, value
    return name, str(date_of(value)) if name == "day" else f"{value // 100}-{value % 100:02}"


def _add_part(
    sums: _Sums, tables: UsageTables, since: float, until: float, site: str | None
) -> bool:
    """Adds a period within one day, and says whether that could be done exactly."""
    day = day_of(since)
    start, end = day * DAY, (day + 1) * DAY
    horizon = tables.horizon()
    if horizon < since and since > start:
        sums.add_records(tables.touching(since, until, site), since, until)
        return True
    if horizon < until and since == start:
        # The day less its rest. Up to now that is quick, as hardly a record ends in the future.
        sums.add_days(tables, day, day + 1, site)
        sums.add_records(tables.touching(until, end, site), until, end, sign=-1)
        return True
    sums.add_records(tables.touching(since, until, site), since, until)
    # What the remaining records do not explain is shared out in the finest rows, so that every
    # grouping is rounded alike.
    pruned = _Sums(_ALL_KEYS)
    pruned.add_days(tables, day, day + 1, site)
    pruned.add_records(tables.touching(start, end, site), start, end, sign=-1)
    length = max(1, min(end, horizon) - start)  # no pruned glidein ran after the horizon
    before, through = (1 if t > horizon else min(1, (t - start) / length) for t in (since, until))
    left = {key: amounts for key, amounts in pruned.rows.items() if any(amounts)}
    for key, amounts in left.items():
        sums.sites.add(str(key[0]))
        part = [round(amount * through) - round(amount * before) for amount in amounts]
        sums.add(tuple(key[_ALL_KEYS.index(name)] for name in sums.by), part)
    return not left


def records_page(tables: UsageTables, query: RecordsQuery, now: float) -> RecordsPage:
    """Returns a page of the glideins that ended in a period. Raises ConfigError for a bad one."""
    since, until = _period(query, now)
    page, size = RecordsPage(since, until, []), 0
    tables.freeze()
    after = max(query.after or (since, -(2**63)), (since, -(2**63)))
    rows = tables.ended_after(after, until, query.site, _PAGE_RECORDS + 1)
    for row in rows:
        if size >= PAGE_BYTES or len(page.records) == _PAGE_RECORDS:
            page.next = after
            break
        page.records.append(SiteGlidein(row.site, records.as_ended(records.from_row(row).record())))
        size += len(msgspec.json.encode(page.records[-1]))
        after = row.ended, row.digest
    if since <= (horizon := tables.horizon()):
        page.notes.append(
            f"glideins that ended on {date_of(day_of(horizon))} (UTC) or before may be missing, "
            "since only daily sums outlive `retention`"
        )
    return page


def _period(query: UsageQuery | RecordsQuery, now: float) -> tuple[float, float]:
    if query.until is not None and query.until < query.since:
        raise ConfigError("the period ends before it starts; swap its two ends")
    return query.since, max(query.since, now) if query.until is None else query.until
