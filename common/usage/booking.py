"""Enters records into the tables, so that the daily sums always hold each glidein once."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from glideway.common.messages.glideins import MAX_KINDS
from glideway.common.messages.report import CLOCK_TOLERANCE
from glideway.common.messages.usage import GlideinRecord
from glideway.common.storage.usage import RecordRow, UsageTables
from glideway.common.usage import records
from glideway.common.usage.amounts import NOBODY, OTHER, Amounts, add_to, day_of, month_of
from glideway.common.usage.records import Kept, Shares
from glideway.common.usage.timeline import Timeline, deadline

MAX_DAILY_KINDS = 2 * MAX_KINDS  # of one site
MAX_DAILY_SHARES = 1000  # of one site: combinations of a kind, a group and a user
MAX_RUNNING = 100_000  # of one site
_BATCH = 500


@dataclass
class _Day:
    """A site's sums of one day."""

    kinds: dict[str, Amounts]
    shares: Shares
    changed_kinds: set[str] = field(default_factory=set)
    shares_changed: bool = False


class Booking:
    """A set of changes. Nothing is written until `save`, so the write lock is held only briefly.

    Only one booking at a time may be under way on a database.
    """

    def __init__(self, tables: UsageTables, now: float) -> None:
        self._tables, self._now = tables, now
        self._days: dict[tuple[int, str], _Day] = {}
        self.rows: dict[int, RecordRow] = {}  # the records that changed, by digest
        self.added: dict[tuple[str, str], Amounts] = {}  # to the sums, by site and kind
        self.notes: list[str] = []

    def add(self, site: str, sent: Iterable[GlideinRecord], clock_offset: float = 0) -> None:
        """Takes a site's records. Those that are refused or cut down get a note."""
        offset = clock_offset if abs(clock_offset) >= CLOCK_TOLERANCE else 0
        room = MAX_RUNNING - self._tables.count_running(site)
        for record in sent:
            digest, kept = records.digest_of(site, record.id), Kept(record, offset)
            if old := self.rows.get(digest) or self._tables.record(digest):
                kept = records.merged(known := records.from_row(old), kept)
                if kept == known:
                    continue
            elif self._tables.was_pruned(digest):
                continue
            elif record.ended is None and (room := room - 1) < 0:
                self._note(record, f"counts only once it ends, as {MAX_RUNNING:,} others run")
                continue
            if why := records.refusal(kept.record(), self._now):
                self._note(record, f"is not counted: {why}")
            else:
                self._replace(digest, site, old, kept)

    def close_overdue(self) -> None:
        """Enters a batch of glideins that have no end yet, though their walltime is over."""
        for row in self._tables.overdue(self._now, _BATCH):
            self._replace(row.digest, row.site, row, records.from_row(row))

    def save(self) -> None:
        """Writes the changes. The caller commits them."""
        days = [
            (day, site, kind, month_of(day), *map(float, sums.kinds[kind]))
            for (day, site), sums in self._days.items()
            for kind in sums.changed_kinds
        ]
        users = [
            (day, site, records.pack_shares(sums.shares))
            for (day, site), sums in self._days.items()
            if sums.shares_changed
        ]
        if self.rows:
            self._tables.save_records(self.rows.values())
            self._tables.save_days(days)
            self._tables.save_users(users)

    def _replace(self, digest: int, site: str, old: RecordRow | None, kept: Kept) -> None:
        if old and not old.running:
            self._enter(site, records.from_row(old).record(), sign=-1)
        kept = self._within_limits(site, kept)
        row = self.rows[digest] = records.to_row(digest, site, kept, self._now)
        if not row.running:
            self._enter(site, kept.record(), sign=1)

    def _enter(self, site: str, record: GlideinRecord, sign: int) -> None:
        for day, part in Timeline(record).days():
            sums = self._day(day, site)
            add_to(sums.kinds, record.kind, part.whole, sign)
            add_to(self.added, (site, record.kind), part.whole, sign)
            sums.changed_kinds.add(record.kind)
            for owner, share in part.shares.items():
                add_to(sums.shares, (record.kind, *owner), share, sign)
                sums.shares_changed = True

    def _within_limits(self, site: str, kept: Kept) -> Kept:
        """Returns the record without the names for which one of its days has no room.

        It is kept in that form, so that a correction finds its hours where they were put.
        """
        record, sent = kept.record(), kept.sent
        if record.started is None:
            return kept
        running = record.ended is None and self._now <= deadline(record)
        last = record.started if running else Timeline(record).end
        days = [self._day(day, site) for day in range(day_of(record.started), day_of(last) + 1)]
        if any(sent.kind not in day.kinds and len(day.kinds) >= MAX_DAILY_KINDS for day in days):
            self._note(sent, f"counts as kind {OTHER}: a site has {MAX_DAILY_KINDS} kinds a day")
            sent = replace(sent, kind=OTHER)
        if records.has_too_much_work(record):
            self._note(sent, "is charged, but its log claims more work than can be kept")
            sent = replace(sent, activity=None)
        if sent.activity:
            full = [day for day in days if len(day.shares) >= MAX_DAILY_SHARES]
            work = [
                replace(each, group=OTHER, user=OTHER)
                if (each.group, each.user) != NOBODY
                and any((sent.kind, each.group, each.user) not in day.shares for day in full)
                else each
                for each in sent.activity.work
            ]
            sent = replace(sent, activity=replace(sent.activity, work=work))
        return Kept(sent, kept.clock_offset)

    def _day(self, day: int, site: str) -> _Day:
        if (day, site) not in self._days:
            found = [body for *_, body in self._tables.users(day, day + 1, site)]
            shares = records.unpack_shares(found[0]) if found else {}
            self._days[day, site] = _Day(self._tables.day(day, site), shares)
        return self._days[day, site]

    def _note(self, record: GlideinRecord, what: str) -> None:
        self.notes.append(f"the glidein {record.id[:64]!r} {what}")


def add_records(
    tables: UsageTables,
    site: str,
    sent: Iterable[GlideinRecord],
    now: float,
    clock_offset: float = 0,
) -> Booking:
    """Stores a site's records, and returns what that changed."""
    booking = Booking(tables, now)
    booking.add(site, sent, clock_offset)
    booking.save()
    return booking


def close_overdue(tables: UsageTables, now: float) -> Booking:
    """Moves a batch of overdue glideins into the sums. Queries count them the same either way."""
    booking = Booking(tables, now)
    booking.close_overdue()
    booking.save()
    return booking


def prune(tables: UsageTables, now: float, retention: float) -> int:
    """Deletes a batch of old records, whose sums stay. Call it again until it returns 0."""
    return tables.prune(now - retention, _BATCH)
