"""The one owner of what the server knows of each site. Other parts read it, and subscribe to it."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Generic, ParamSpec

from glideway.common.errors import RpcError, StateError
from glideway.common.messages.calls import PROTOCOL, ErrorCode, Receipt, ReportCall
from glideway.common.messages.report import Report
from glideway.common.retry import ErrorLatch
from glideway.server.jobwatch.watched_jobs import WatchedJobs
from glideway.server.settings import ServerSettings
from glideway.server.sites.intake import Intake
from glideway.server.sites.state import admit
from glideway.server.statistics.store import StatisticsStore
from glideway.server.storage.store import SiteRecord, Store, StoreThread

log = logging.getLogger(__name__)
P = ParamSpec("P")


class Event(Generic[P]):
    """Something that happens to a site. Subscribers are called in order, on the event loop."""

    def __init__(self) -> None:
        self._subscribers: list[Callable[P, None]] = []

    def subscribe(self, subscriber: Callable[P, None]) -> None:
        self._subscribers.append(subscriber)

    def emit(self, *arguments: P.args, **named: P.kwargs) -> None:
        for subscriber in self._subscribers:
            subscriber(*arguments, **named)


class Sites(Mapping[str, SiteRecord]):
    """The record of each site that has reported, by name. Only `accept` and `forget` change it.

    `expected` returns the sites that have a token or a queue, whether or not they have reported.
    """

    def __init__(
        self,
        settings: ServerSettings,
        store: StoreThread,
        records: Sequence[SiteRecord],
        statistics: StatisticsStore,
        watched_jobs: WatchedJobs,
        expected: Callable[[], set[str]],
    ) -> None:
        self._settings, self._store = settings, store
        self._statistics, self._watched_jobs = statistics, watched_jobs
        self._records = {record.name: record for record in records}
        self._intake = Intake(self._commit)
        self.disk_error = ErrorLatch(log, "reports are stored again")
        self.expected = expected
        # The sites whose last word came with a token that is revoked. A change makes a new set.
        self.disowned: frozenset[str] = frozenset()

        # A valid report is about to be stored. A subscriber may take parts out of it.
        self.arriving: Event[[ReportCall]] = Event()
        # A new report is on disk. Unless it came late, it is the record's `latest`.
        self.reported: Event[[SiteRecord, Report]] = Event()
        # The site of this name has lost its token, so what it last said does not hold.
        self.revoked: Event[[str]] = Event()
        # An admin has removed the site of this name.
        self.forgotten: Event[[str]] = Event()

    def __getitem__(self, name: str) -> SiteRecord:
        return self._records[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)

    def known(self) -> set[str]:
        """Returns the names of all sites: those that have reported, and those that are expected."""
        return self.expected() | self._records.keys()

    def copy(self) -> dict[str, SiteRecord]:
        """Returns the records as they are now, for another thread to read."""
        return dict(self._records)

    async def run(self) -> None:
        await self._intake.run()

    def replay(self) -> None:
        """Tells the subscribers each site's latest stored report, as after a restart."""
        for record in self._records.values():
            if record.name not in self.disowned:
                self.reported.emit(record, record.latest)

    async def accept(self, call: ReportCall) -> Receipt:
        """Stores a report, and returns once it is on disk. The caller has checked who sent it."""
        if call.protocol > PROTOCOL:
            raise RpcError(ErrorCode.UNSUPPORTED, f"this server speaks protocol {PROTOCOL}")
        if call.report.total is None and call.report.error is None:
            raise RpcError(ErrorCode.INVALID_PARAMS, "a report needs `total` or `error`")
        self.arriving.emit(call)
        receipt = await self._intake.add(call)
        if call.site in self.disowned:
            if call.site not in self.expected():  # it was on its way as the token was revoked
                return receipt
            self.disowned -= {call.site}
        if not receipt.duplicate and (record := self._records.get(call.site)):
            self.reported.emit(record, call.report)
        return receipt

    def revoke(self, names: Set[str]) -> None:
        """Notes that these sites have lost their tokens."""
        if names:
            self.disowned = self.disowned.union(names)
        for name in names:
            self.revoked.emit(name)

    def has_statistics(self, name: str) -> bool:
        return name in self._statistics.statistics.destinations()

    async def forget(self, name: str) -> None:
        """Removes a site. Its statistics go first, so that a call that fails can be repeated."""
        await self._statistics.forget(self._store, name)
        await self._store.run(lambda store: store.forget(name))
        self.disowned -= {name}
        self._records.pop(name, None)
        self.forgotten.emit(name)

    async def _commit(self, calls: Sequence[ReportCall]) -> list[Receipt]:
        now = time.time()
        entries = [admit(self._records.get(call.site), call, now, self._settings) for call in calls]
        try:
            added = await self._store.run(lambda store: self._write(store, entries, now))
        except StateError as error:
            self.disk_error.update(str(error))
            raise
        self.disk_error.update(None)
        receipts = []
        for (record, _), is_new in zip(entries, added, strict=True):
            if is_new:
                self._records[record.name] = record
            receipts.append(Receipt(time.time(), not is_new, record.notes))
        return receipts

    def _write(
        self, store: Store, entries: list[tuple[SiteRecord, Report]], now: float
    ) -> list[bool]:
        """Stores the reports, and says which were new.

        It is one transaction, so that a report's jobs are counted exactly when it is stored.
        """
        with self._statistics.editing(store, now) as statistics:
            for record, report in entries:
                self._watched_jobs.add(store, record.name, report, now)
            added = store.append(entries, now)
            for (record, report), is_new in zip(entries, added, strict=True):
                if is_new and report.finished:
                    statistics.add_report(record.name, report)
        return added
