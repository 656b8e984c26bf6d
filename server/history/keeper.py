"""Keeps the history rolled up and within its limits, in steps between which reports are stored."""

import math
import time

from glideway.server.history import cuts, pruning
from glideway.server.history.clock import JUMP_SECONDS, Belief, PruningClock
from glideway.server.history.rolling import roll_some
from glideway.server.settings import ServerSettings
from glideway.server.storage.store import Store
from glideway.server.storage.tables import reports, rollups

WAIT_SECONDS = 1200  # a site's reports are rolled up together, since rewriting a block is dear
_STEP_SECONDS = 0.04
_STEP_SITES = 100
_SLACK = 200  # this fraction of the limit is freed beyond the excess, so that cuts come in batches
_SAVE_SECONDS, _DESCRIBE_SECONDS = 60, 1


class Keeper:
    """The owner of the history's limits. `cut_short` says what `history_limit` has deleted."""

    def __init__(self, settings: ServerSettings, store: Store) -> None:
        self._retention, self._limit = settings.retention, settings.history_limit << 20
        with store.transaction() as database:
            saved = rollups.clock(database)
        self.clock = PruningClock(Belief(*saved) if saved else None)
        self.cut_short = cuts.describe(store, time.time())
        self._offset = max(time.time(), self.clock.belief.time) - time.monotonic()
        self._saved_at = self._described_at = self._paused_until = -math.inf
        self._has_cut = False

    def step(self, store: Store) -> bool:
        """Does a little of the work, in the store's thread. Returns whether there may be more."""
        more = self._keep_to_limit(store)
        more |= self._expire(store)
        more |= self._roll_up(store)
        self._save_clock(store)
        self._describe(store)
        return more

    def _keep_to_limit(self, store: Store) -> bool:
        if (excess := store.limited_bytes() - self._limit) <= 0:
            store.hold_reserve()
            store.rewind_log()
            return False
        store.release_reserve()
        store.rewind_log()  # afterwards, since it may need the reserve's room
        with store.transaction() as database:
            excess += self._limit // _SLACK
            cut = pruning.make_room(database, excess, self._limit // 2, time.time())
        self._has_cut |= cut
        return cut

    def _expire(self, store: Store) -> bool:
        believed = self.clock.now()
        with store.transaction() as database:
            more = pruning.expire_reports(database, believed - self._retention, time.time())
            return pruning.expire_rollups(database, believed) or more

    def _roll_up(self, store: Store) -> bool:
        now, began = time.time(), time.monotonic()
        if abs(now - began - self._offset) > JUMP_SECONDS:  # which reports are misdated will show
            self._paused_until = began + WAIT_SECONDS
        self._offset = now - began
        if began < self._paused_until:
            return False
        with store.transaction() as database:
            due = reports.waiting_sites(
                database, now - WAIT_SECONDS, now + WAIT_SECONDS, _STEP_SITES
            )
            for site in due:
                roll_some(database, site, now)
                if time.monotonic() > began + _STEP_SECONDS:
                    break
        return bool(due)

    def _save_clock(self, store: Store) -> None:
        if time.monotonic() > self._saved_at + _SAVE_SECONDS:
            belief = self.clock.belief
            with store.transaction() as database:
                rollups.save_clock(database, belief.time, belief.doubted)
            self._saved_at = time.monotonic()

    def _describe(self, store: Store) -> None:
        pause = _DESCRIBE_SECONDS if self._has_cut else _SAVE_SECONDS
        if time.monotonic() > self._described_at + pause:
            self.cut_short = cuts.describe(store, time.time())
            self._described_at, self._has_cut = time.monotonic(), False
