"""The one queue that a client's sites share, and each site's view of it."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar, cast

from msgspec.structs import replace

from glideway.client import schedulers
from glideway.client.glideins.cycle import Turn
from glideway.client.glideins.hooks import calling
from glideway.client.glideins.logs import log_folder
from glideway.client.glideins.tracking import is_live, left_at
from glideway.client.monitoring.job_events import OVERLAP
from glideway.client.reader import Reader
from glideway.client.schedulers.base import PartialHistoryError, Scheduler
from glideway.client.schedulers.launch import Launch
from glideway.client.settings import ClientSettings
from glideway.client.sites.rounds import AT_ONCE, Round, Step, current_turn
from glideway.client.sites.split import Sites
from glideway.client.snapshot import Job, Snapshot
from glideway.common.allocation.tags import site_prefix_of, tag_prefix
from glideway.common.errors import GlidewayError, SchedulerError
from glideway.common.retry import ErrorLatch
from glideway.common.text import some_of

log = logging.getLogger(__name__)
T = TypeVar("T")
_ERRORS_TOLD = 10


class SharedQueue:
    """Makes one call to the scheduler for many sites, and gives each its part of the answer.

    A gateway site gets its glideins. The client's own site gets all the other jobs, and the nodes.
    """

    def __init__(self, sites: Sites) -> None:
        self.sites = sites
        self.reader = Reader(sites.client)  # of the whole queue
        names = [*sites.gateways, *(site.required_site() for site in sites.former)]
        self._site_of = {tag_prefix(name): name for name in names}
        self._untidy: dict[str, Snapshot] = {}
        self._tidy_error = ErrorLatch(log, "tidying up after glideins works again")

    def reader_of(self, site: ClientSettings) -> Reader:
        """Returns a site's reader. With gateway sites, it works only within a round."""
        if not self.sites.gateways and site is self.sites.client:
            return self.reader
        adapter = schedulers.create(site, self.reader.runner)
        return Reader(site, cast(Scheduler, SiteView(adapter, self._untidy)))

    def new_round(self, at_once: int = AT_ONCE) -> Round:
        return Round(self._carry_out, self.reader.runner.stop, at_once)

    def for_each(
        self, sites: Iterable[ClientSettings], work: Callable[[Reader], T], at_once: int = AT_ONCE
    ) -> dict[str, T | GlidewayError]:
        """Runs blocking work for these sites in one round. Returns each one's result or error."""
        by_name = {site.site or "": site for site in sites}

        async def in_turn(name: str, turn: Turn) -> T | GlidewayError:
            try:
                return await turn.in_thread(lambda: work(self.reader_of(by_name[name])))
            except GlidewayError as error:
                return error

        async def for_all() -> dict[str, T | GlidewayError]:
            return await self.new_round(at_once).run(by_name, in_turn)

        return asyncio.run(for_all())

    def for_one(self, site: ClientSettings, work: Callable[[Reader], T]) -> T:
        (result,) = self.for_each([site], work).values()
        if isinstance(result, GlidewayError):
            raise result
        return result

    def slices(self, whole: Snapshot, names: Iterable[str]) -> dict[str, Snapshot]:
        """Returns what each of these sites sees of a reading."""
        jobs, own = self._by_site(whole.jobs), self.sites.client.site or ""
        notes = [note for note in whole.notes if not note.startswith("capacity")]
        remote = replace(whole, nodes=None, all_users=False, limits={})
        return {
            name: replace(whole, jobs=jobs[name], notes=list(whole.notes))
            if name == own
            else replace(remote, jobs=jobs[name], notes=list(notes))
            for name in names
        }

    def _by_site(self, jobs: Iterable[Job]) -> Mapping[str, list[Job]]:
        found, own = defaultdict(list), self.sites.client.site or ""
        for job in jobs:
            found[self._site_of.get(site_prefix_of(job.label), own) if job.own else own].append(job)
        return found

    def _carry_out(self, step: Step, arguments: dict[str, Any]) -> Mapping[str, object]:
        scheduler, given = self.reader.scheduler, arguments.values()
        match step:
            case Step.READ:
                return self._read(arguments)
            case Step.HISTORY:
                return self._history(min(given), arguments)
            case Step.OBSERVED:
                self._tidy_up()
            case Step.RETIRE:
                scheduler.ask_to_retire(list(chain(*given)), log_folder(self.sites.client))
            case Step.CANCEL:
                scheduler.cancel_pending(list(chain(*given)))
            case Step.REMOVE:
                scheduler.remove(list(chain(*given)))
        return {}

    def _read(self, ended_since: Mapping[str, float | None]) -> dict[str, Snapshot]:
        earliest = min((at for at in ended_since.values() if at is not None), default=None)
        names = {self.sites.client.site or "", *self._site_of.values()}
        with calling("read"):
            parts = self.slices(self.reader.scheduler.read(earliest), names)
        for name, part in parts.items():
            if self.sites.shared:
                self.sites.shared.note_queue(name, part.jobs)
            if (since := ended_since.get(name)) and earliest and earliest < since - OVERLAP:
                part.jobs = _without_older(part.jobs, since - OVERLAP)
        return parts

    def _history(self, since: float, names: Iterable[str]) -> Mapping[str, object]:
        try:
            found = self.reader.scheduler.read_history(since)
        except PartialHistoryError as partial:
            jobs = self._by_site(partial.jobs)
            return {name: PartialHistoryError(str(partial), jobs[name]) for name in names}
        jobs = self._by_site(found or ())
        return {name: None if found is None else jobs[name] for name in names}

    def _tidy_up(self) -> None:
        if not (parts := [self._untidy.pop(name) for name in list(self._untidy)]):
            return
        whole = replace(parts[0], jobs=[job for part in parts for job in part.jobs])
        try:
            with calling("tidy_up"):
                self.reader.scheduler.tidy_up(whole, log_folder(self.sites.client))
        except SchedulerError as error:
            self._tidy_error.update(f"cannot tidy up after glideins: {error}")
        else:
            self._tidy_error.update(None)


def _without_older(jobs: list[Job], since: float) -> list[Job]:
    """Leaves out the submissions that had ended by then, which a site would count a second time."""
    recent = {job.origin for job in jobs if is_live(job) or left_at(job) >= since}
    return [job for job in jobs if job.origin in recent]


def raise_failures(results: Mapping[str, object]) -> None:
    """Raises the errors among the sites' results, as one that names the sites of each."""
    errors = {name: each for name, each in results.items() if isinstance(each, GlidewayError)}
    if errors and len(results) == 1:
        raise next(iter(errors.values()))
    sites_of = defaultdict(list)
    for name, error in errors.items():
        sites_of[str(error)].append(name)
    if texts := [f"{some_of(names)}: {text}" for text, names in sites_of.items()]:
        more = f". And {len(texts) - _ERRORS_TOLD} more" if texts[_ERRORS_TOLD:] else ""
        failed = f"{len(errors)} of {len(results)} sites failed"
        raise GlidewayError(f"{failed}. {'. '.join(texts[:_ERRORS_TOLD])}{more}")


class SiteView:
    """A site's adapter, whose calls on the whole queue go through the round.

    Everything else is the adapter's own, which has the site's settings.
    """

    def __init__(self, adapter: Scheduler, untidy: dict[str, Snapshot]) -> None:
        self._adapter, self._untidy = adapter, untidy
        self._ready: Snapshot | SchedulerError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._adapter, name)

    async def read_ahead(self, ended_since: float | None) -> None:
        """Gets the answer to the next `read`, without keeping a thread while it waits."""
        try:
            self._ready = await current_turn.get().join(Step.READ, ended_since)
        except SchedulerError as error:
            self._ready = error

    def read(self, ended_since: float | None) -> Snapshot:
        ready, self._ready = self._ready, None
        if isinstance(ready, SchedulerError):
            raise ready
        return ready or cast(Snapshot, current_turn.get().wait_at(Step.READ, ended_since))

    def read_history(self, since: float) -> list[Job] | None:
        return cast("list[Job] | None", current_turn.get().wait_at(Step.HISTORY, since))

    def tidy_up(self, snapshot: Snapshot, log_dir: Path) -> None:
        self._untidy[current_turn.get().site] = snapshot

    def ask_to_retire(self, jobs: Sequence[Job], log_dir: Path) -> None:
        current_turn.get().wait_at(Step.RETIRE, jobs)

    def cancel_pending(self, jobs: Sequence[Job]) -> None:
        current_turn.get().wait_at(Step.CANCEL, jobs)

    def remove(self, jobs: Sequence[Job]) -> None:
        current_turn.get().wait_at(Step.REMOVE, jobs)

    def submit(self, launch: Launch) -> str:
        current_turn.get().wait_to_submit()
        return self._adapter.submit(launch)
