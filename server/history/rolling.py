"""Adds a site's stored reports to its roll-ups, in the transaction that marks them as added."""

import logging
from collections.abc import Iterable

import msgspec

from glideway.common.messages.glideins import Decision
from glideway.server.history import blocks
from glideway.server.history.points import Charted, decode_charted
from glideway.server.storage.dialects.base import Database
from glideway.server.storage.packing import unpack
from glideway.server.storage.tables import reports, rollups

log = logging.getLogger(__name__)

Action = tuple[float, Decision]  # to start or cancel glideins, with its time
ACTIONS_KEPT = 6
_BATCH_SECTIONS, _BATCH_BYTES = 1000, 2 << 20


class Notes(msgspec.Struct):
    """What is kept of a site's rolled-up reports beside the blocks."""

    begins: float | None = None
    last_id: str = ""  # a client repeats its last report if the receipt was lost
    actions: list[Action] = []  # the latest first


def notes_of(database: Database, site: str) -> Notes:
    body = rollups.notes(database, site)
    return msgspec.json.decode(body, type=Notes) if body else Notes()


def latest_actions(known: list[Action], more: Iterable[Charted]) -> list[Action]:
    made = [(each.time, d) for each in more for d in each.decisions if d.start or d.cancel]
    return sorted([*reversed(made), *known], key=lambda action: -action[0])[:ACTIONS_KEPT]


def roll_some(database: Database, site: str, now: float) -> None:
    """Rolls up a batch of the site's reports that wait for it."""
    database.begin_write()
    notes = notes_of(database, site)
    batch: list[Charted] = []
    position, waiting_since, sections, size = reports.rolled(database, site), None, 0, 0
    for row in reports.waiting(database, site):
        if sections >= _BATCH_SECTIONS or size >= _BATCH_BYTES:
            waiting_since = row.received
            break
        position = row.position
        try:
            report = decode_charted(text := unpack(row.body))
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            log.warning("a report of %s is damaged (%s), so the charts lack it", site, error)
            continue
        sections, size = sections + 1 + len(report.partitions), size + len(text)
        report.time = min(report.time, now)  # it came while the clock was ahead
        if report.id != notes.last_id:  # the log knows a repeat only until it is pruned
            batch.append(report)
    if batch:
        _add(database, site, batch)
        earliest = min(each.time for each in batch)
        begins = earliest if notes.begins is None else min(notes.begins, earliest)
        notes = Notes(begins, batch[-1].id, latest_actions(notes.actions, batch))
        rollups.save_notes(database, site, msgspec.json.encode(notes))
    reports.set_rolled(database, site, position, waiting_since)


def _add(database: Database, site: str, batch: list[Charted]) -> None:
    added = blocks.roll_up(batch)
    stored, merged = rollups.load(database, site, added), {}
    for key, block in added.items():
        try:
            merged[key] = blocks.add_to(stored.get(key), block)
        except msgspec.DecodeError as error:
            log.warning("a roll-up of %s is damaged (%s), so it begins anew", site, error)
            merged[key] = blocks.add_to(None, block)
    rollups.save(database, site, merged, replaced=stored)
