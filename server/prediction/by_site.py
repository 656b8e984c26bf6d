"""The wait predictors of all sites and partitions: feeds them reports, and saves them."""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Mapping
from functools import partial

from glideway.common.errors import GlidewayError, StateError
from glideway.common.messages.job_events import Start
from glideway.common.messages.report import CLOCK_TOLERANCE, Report
from glideway.server.prediction.account_features import NOTHING_SENT, Sent
from glideway.server.prediction.account_predictor import AccountPredictor
from glideway.server.prediction.predictor import AMPLE, Budget, Predictor
from glideway.server.settings import Destination
from glideway.server.statistics.rules import place_of
from glideway.server.storage.store import SiteRecord, Store, StoreThread
from glideway.server.storage.tables import predictors as table

log = logging.getLogger(__name__)

Place = tuple[str, str]  # a site, and a partition or "" for the whole
SAVE_SECONDS = 600
SHARED = Budget(history_bytes=300_000_000, starts_per_report=10_000)  # for all predictors together
_SAVE_AT_ONCE = 10  # few, since encoding them holds up the event loop


class Predictors:
    """A predictor for each site, and for each partition that a destination names.

    Ranking never asks about other partitions. Where a site reports the jobs of the router's
    account, each of these has an account's predictor beside it.
    """

    def __init__(self, store: Store, destinations: Mapping[str, Destination]) -> None:
        self._partitions: dict[str, set[str]] = defaultdict(set)
        for site, partition in (place_of(name, destinations) for name in destinations):
            if partition:
                self._partitions[site].add(partition)
        self.by_place: dict[Place, Predictor] = {}
        self.accounts: dict[Place, AccountPredictor] = {}
        self._unsaved: set[Place] = set()
        with store.transaction() as database:
            for site, partition, state, account in table.load(database):
                try:
                    predictor = self.by_place[site, partition] = Predictor.load(state)
                    if account:
                        self.accounts[site, partition] = AccountPredictor.load(account, predictor)
                except (GlidewayError, ValueError) as error:
                    log.warning("the wait predictor of %r starts again untrained: %s", site, error)
        self._count_bytes()

    def on_report(self, record: SiteRecord, report: Report) -> None:
        """Learns from a site's report, unless it came late: predictors learn in order of time."""
        if record.latest.id == report.id:
            self.observe(record.name, record.latest)

    def observe(self, site: str, report: Report) -> None:
        if report.total and report.total.jobs:
            self._feed((site, ""), report, report.starts)
        for name in self._partitions.get(site, set()) & report.partitions.keys():
            if report.partitions[name].jobs:
                self._feed((site, name), report, [s for s in report.starts if s.partition == name])

    def predict(
        self,
        place: Place,
        cpus: int,
        gpus: int,
        walltime: float,
        now: float,
        sent: Sent = NOTHING_SENT,
    ) -> tuple[float, float] | None:
        """Returns the p50 and the p95 of a router's job's wait, or None if nothing is known there.

        `sent` counts only where the site reports the jobs of the router's account.
        """
        if account := self.accounts.get(place):
            return account.predict(cpus, gpus, walltime, now, sent)
        predictor = self.by_place.get(place)
        return predictor.predict(cpus, gpus, walltime, now) if predictor else None

    def forget(self, site: str) -> None:
        self.by_place = {place: each for place, each in self.by_place.items() if place[0] != site}
        self.accounts = {place: each for place, each in self.accounts.items() if place[0] != site}
        self._count_bytes()

    async def keep_saved(self, store: StoreThread) -> None:
        """Saves the predictors that have changed, every SAVE_SECONDS."""
        while True:
            await asyncio.sleep(SAVE_SECONDS)
            with contextlib.suppress(StateError):  # storing reports logs a full disk already
                while self._unsaved:
                    await store.run(partial(_save, rows=self._take(_SAVE_AT_ONCE)))

    def save_rest(self, store: Store) -> None:
        """Saves all that is unsaved, as the server stops."""
        with contextlib.suppress(StateError):
            _save(store, self._take(len(self._unsaved)))

    def _feed(self, place: Place, report: Report, starts: list[Start]) -> None:
        section = report.partitions[place[1]] if place[1] else report.total
        assert section
        if not (predictor := self.by_place.get(place)):
            predictor = self.by_place[place] = Predictor()
        budget = share_of(len(self.by_place), self._bytes)
        if report.account and place not in self.accounts:
            self.accounts[place] = AccountPredictor(predictor)
        self._bytes -= self._bytes_at(place)
        if predictor.time > max(report.time, time.time()) + CLOCK_TOLERANCE:
            # The server's clock was ahead. All reports would seem late until that time came.
            predictor.drop_past()
            if place in self.accounts:
                self.accounts[place].drop_past()
        if account := self.accounts.get(place):
            jobs = report.account.jobs_in(place[1]) if report.account else None
            account.observe(report.time, jobs, budget)
        predictor.observe(report.time, section, starts, budget)
        self._bytes += self._bytes_at(place)
        self._unsaved.add(place)

    def _count_bytes(self) -> None:
        self._bytes = sum(map(self._bytes_at, self.by_place))

    def _bytes_at(self, place: Place) -> int:
        account = self.accounts.get(place)
        return self.by_place[place].history_bytes + (account.history_bytes if account else 0)

    def _take(self, count: int) -> list[table.Row]:
        """Returns the rows of up to `count` unsaved predictors, and marks those as saved."""
        places = [self._unsaved.pop() for _ in range(min(count, len(self._unsaved)))]
        return [self._row(place) for place in places if place in self.by_place]

    def _row(self, place: Place) -> table.Row:
        account = self.accounts.get(place)
        return *place, self.by_place[place].dump(), account.dump() if account else None


def share_of(predictors: int, used_bytes: int) -> Budget:
    """Returns the budget of each predictor, when there are so many and they use so much memory.

    Few sites need much memory, so it is divided equally only once the shared limit is passed.
    """
    history_bytes = AMPLE.history_bytes
    if used_bytes > SHARED.history_bytes:
        history_bytes = min(history_bytes, SHARED.history_bytes // predictors)
    return Budget(
        history_bytes, max(1, min(AMPLE.starts_per_report, SHARED.starts_per_report // predictors))
    )


def _save(store: Store, rows: list[table.Row]) -> None:
    with store.transaction() as database:
        table.save(database, rows)
