"""Reads the past of a site or partition, from the reports or the roll-ups that suit the period."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from glideway.server.history import blocks
from glideway.server.history.blocks import TIERS, Tier
from glideway.server.history.points import Charted, Slot, decode_charted, merge, slot_of
from glideway.server.history.rolling import Action, latest_actions, notes_of
from glideway.server.storage.dialects.base import Database
from glideway.server.storage.packing import unpack
from glideway.server.storage.store import Store
from glideway.server.storage.tables import reports, rollups

_STRETCH = 1.25  # a tier suits if its step is at most this much longer than the one asked for


@dataclass
class Past:
    """What is known of a period.

    `slots` are in order of time, each with the start of its step. From roll-ups, a step has at
    most one, and the first step may begin before the period. From reports (`is_raw`), each report
    has its own, and one without numbers has an empty one.
    """

    step: float
    begins: float | None  # the site's first time with history, perhaps outside the period
    is_raw: bool
    slots: list[tuple[float, Slot]] = field(default_factory=list)
    actions: list[Action] = field(default_factory=list)  # the latest first
    is_shortened: bool = False  # `history_limit` has deleted the beginning of the period
    is_coarsened: bool = False  # it has deleted the steps that suit the period


def read(store: Store, site: str, partition: str, since: float, until: float, steps: int) -> Past:
    """Returns the past in about that many steps, or in fewer if the finer history is deleted."""
    step = (until - since) / steps
    with store.transaction() as database:
        database.execute("BEGIN")  # or a report that is rolled up meanwhile might count twice
        notes = notes_of(database, site)
        starts = {tier: rollups.first_start(database, site, tier.step) for tier in TIERS}
        firsts = {tier: start for tier, start in starts.items() if start is not None}
        begins = first_report = reports.first_time(database, site)
        if firsts and notes.begins is not None:
            rolled_from = max(notes.begins, min(firsts.values()))
            begins = rolled_from if begins is None else min(begins, rolled_from)
        tier = _choose(step, max(since, begins or 0), first_report, firsts)
        if not tier:
            found = (text for _, text in reports.after(database, site, since))
            return _of_reports(Past(step, begins, True), _until(found, until), partition)
        past = Past(tier.step * max(1, round(step / tier.step)), begins, False)
        if rollups.was_cut(database, site):
            past.is_shortened = (begins or 0) > max(since, notes.begins or 0)
            past.is_coarsened = tier != _suited(step)
        since -= since % past.step
        waiting = _until((unpack(r.body) for r in reports.waiting(database, site, since)), until)
        waiting = [each for each in waiting if each.id != notes.last_id]
        slots = _stored_slots(database, site, partition, tier, since)
    slots += [(each.time, slot) for each in waiting if (slot := slot_of(each, partition))]
    merged: dict[float, Slot] = {}
    for time, slot in slots:
        if since <= time <= until:
            start = time - time % past.step
            merged[start] = merge(merged.get(start), slot)
    past.slots = sorted(merged.items())
    past.actions = latest_actions([a for a in notes.actions if since <= a[0] <= until], waiting)
    return past


def _choose(
    step: float, since: float, first_report: float | None, firsts: dict[Tier, int]
) -> Tier | None:
    """Returns the tier to read, or None for the reports. `firsts` says where each tier begins."""
    suited = _suited(step)
    if not suited and (not firsts or (first_report or math.inf) <= since + TIERS[0].step):
        return None
    candidates = TIERS[TIERS.index(suited) if suited else 0 :]
    reaching = (tier for tier in candidates if firsts.get(tier, math.inf) <= since)
    return next(reaching, candidates[0])


def _suited(step: float) -> Tier | None:
    """Returns the coarsest tier that is fine enough, or None if only the reports are."""
    return max((tier for tier in TIERS if tier.step <= _STRETCH * step), default=None)


def _until(texts: Iterable[bytes], until: float) -> list[Charted]:
    return [report for report in map(decode_charted, texts) if report.time <= until]


def _of_reports(past: Past, found: list[Charted], partition: str) -> Past:
    past.slots = [(r.time - r.time % past.step, slot_of(r, partition) or Slot()) for r in found]
    past.actions = latest_actions([], found)
    return past


def _stored_slots(
    database: Database, site: str, partition: str, tier: Tier, since: float
) -> list[tuple[float, Slot]]:
    rows = rollups.of_partition(database, site, partition, tier.step, since - tier.block)
    return [
        (start + number * tier.step, slot)
        for start, body in rows
        for number, slot in blocks.unpack(body).items()
    ]
