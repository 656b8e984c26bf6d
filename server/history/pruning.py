"""Deletes the reports and roll-ups that are too old, or do not fit, a batch at a time.

No report is deleted before it is rolled up. Each function returns whether it found work.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar

from glideway.server.history import shares
from glideway.server.history.blocks import TIERS
from glideway.server.history.rolling import roll_some
from glideway.server.storage.dialects.base import Database
from glideway.server.storage.tables import reports, rollups

Entry = TypeVar("Entry", reports.Entry, rollups.Entry)
REPORTS, ROLLUPS = "reports", "roll-ups"
_BATCH_ROWS, _BATCH_BYTES = 500, 2 << 20
_BATCH_SITES = 20


def expire_reports(database: Database, received_before: float, now: float) -> bool:
    found = _first(reports.received_before(database, received_before, _BATCH_ROWS), _BATCH_BYTES)
    for site, entries in _by_site(found).items():
        _delete_rolled(database, site, entries, now)
    if found:
        rollups.drop_empty_sites(database)
    return bool(found)


def expire_rollups(database: Database, before: float) -> bool:
    """`before` is the time from which each tier's `kept` counts back."""
    found = [
        entry
        for step, block, kept in TIERS
        for entry in rollups.starting_before(database, step, before - kept - block, _BATCH_ROWS)
    ]
    for site, entries in _by_site(found).items():
        rollups.delete(database, site, entries)
    return bool(found)


def make_room(database: Database, excess: int, floor: int, now: float) -> bool:
    """Takes from the largest sites. Each loses reports or roll-ups, whichever it has more of.

    The history keeps `floor` bytes, so that a site's statistics or watched jobs cannot oust it.
    """
    sizes, room, worked = reports.sizes(database), _BATCH_BYTES, False
    totals = {site: sum(parts) for site, parts in sizes.items()}
    excess = min(excess, sum(totals.values()) - floor)
    for site, cut in shares.cuts(totals, excess)[:_BATCH_SITES]:
        of_reports, of_rollups = sizes[site]
        wanted = min(cut, room, max(abs(of_reports - of_rollups), cut // 2))
        if of_reports >= of_rollups:
            found = _first(reports.oldest(database, site, _BATCH_ROWS), wanted)
            if deleted := _delete_rolled(database, site, found, now):
                rollups.save_cut(database, rollups.Cut(site, REPORTS, now, now - deleted[-1].time))
            worked |= bool(found)
        elif blocks := _first(rollups.finest_oldest(database, site, _BATCH_ROWS), wanted):
            rollups.delete(database, site, blocks)
            rollups.save_cut(database, rollups.Cut(site, ROLLUPS, now, now - blocks[-1].key[1]))
            worked = True
        if (room := room - wanted) <= 0:
            break
    return worked


def _delete_rolled(
    database: Database, site: str, entries: list[reports.Entry], now: float
) -> list[reports.Entry]:
    """Deletes and returns those that are rolled up, after rolling up a batch if any is not."""
    rolled = reports.rolled(database, site)
    if any(each.position > rolled for each in entries):
        roll_some(database, site, now)
        rolled = reports.rolled(database, site)
    if done := [each for each in entries if each.position <= rolled]:
        reports.delete(database, site, done)
    return done


def _first(entries: list[Entry], size: int) -> list[Entry]:
    """Returns the first entries that together reach the size."""
    for count, entry in enumerate(entries, 1):
        if (size := size - entry.size) <= 0:
            return entries[:count]
    return entries


def _by_site(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.site].append(entry)
    return groups
