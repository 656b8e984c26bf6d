"""Stores reports durably. Those that arrive during one commit share the next."""

import asyncio
import logging
import time
from collections.abc import Callable

from glideway.common.errors import StateError
from glideway.common.messages.calls import Receipt, ReportCall
from glideway.common.messages.report import Report
from glideway.common.retry import ErrorLatch
from glideway.server.jobwatch.watched_jobs import WatchedJobs
from glideway.server.settings import ServerSettings
from glideway.server.sites import state
from glideway.server.statistics.store import StatisticsStore
from glideway.server.storage.store import SiteRecord, Store, StoreThread

log = logging.getLogger(__name__)
# Many sites keep up a steady trickle. A pause between commits lets several reports share each.
_PAUSE_PER_SITE, _SHORTEST_PAUSE, _LONGEST_PAUSE = 1e-5, 0.005, 0.1
_Waiting = tuple[ReportCall, asyncio.Future[Receipt]]


class Intake:
    def __init__(
        self,
        settings: ServerSettings,
        store: StoreThread,
        records: list[SiteRecord],
        keeper: StatisticsStore,
        on_commit: Callable[[], None],
    ) -> None:
        self._settings, self._store, self._on_commit = settings, store, on_commit
        self._keeper = keeper
        self.watched_jobs = WatchedJobs(settings.retention)
        self.records = {record.name: record for record in records}
        self._waiting: list[_Waiting] = []
        self._work = asyncio.Event()
        self._disk = ErrorLatch(log, "reports are stored again")

    async def accept(self, call: ReportCall) -> Receipt:
        """Returns once the report is on disk."""
        receipt: asyncio.Future[Receipt] = asyncio.get_running_loop().create_future()
        self._waiting.append((call, receipt))
        self._work.set()
        return await receipt

    async def run(self) -> None:
        while await self._work.wait():
            group, pause = self._take_one_per_site(), 0.0
            if not self._waiting:
                self._work.clear()
                pause = min(_PAUSE_PER_SITE * len(self.records), _LONGEST_PAUSE)
            await self._commit(group)
            if pause >= _SHORTEST_PAUSE:
                await asyncio.sleep(pause)

    def _take_one_per_site(self) -> list[_Waiting]:
        """A site's next report builds on the record that its last one committed."""
        taken: dict[str, _Waiting] = {}
        self._waiting = [w for w in self._waiting if taken.setdefault(w[0].site, w) is not w]
        return list(taken.values())

    async def _commit(self, group: list[_Waiting]) -> None:
        now = time.time()
        entries = [
            state.admit(self.records.get(call.site), call, now, self._settings) for call, _ in group
        ]
        try:
            added = await self._store.run(lambda store: self._write(store, entries, now))
        except StateError as error:
            self._disk.update(str(error))
            for _, receipt in group:
                if not receipt.done():
                    receipt.set_exception(error)
            return
        self._disk.update(None)
        for (_, receipt), (record, _), is_new in zip(group, entries, added, strict=True):
            if is_new:
                self.records[record.name] = record
            if not receipt.done():
                receipt.set_result(Receipt(time.time(), not is_new, record.notes))
        self._on_commit()

    def _write(
        self, store: Store, entries: list[tuple[SiteRecord, Report]], now: float
    ) -> list[bool]:
        """One transaction, so that a report's jobs count exactly when it is stored."""
        with self._keeper.editing(store, now) as edit:
            for record, report in entries:
                self.watched_jobs.add(store, record.name, report, now)
            added = store.append(entries, now)
            for (record, report), is_new in zip(entries, added, strict=True):
                if is_new and report.finished:
                    edit.add_report(record.name, report)
        return added
