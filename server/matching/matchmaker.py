"""Matches each reading of the pool with the kinds that the sites offer, and with its free slots."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice

from glideway.common.allocation.site_lists import SITE_LISTS
from glideway.common.allocation.tags import tag_prefix
from glideway.common.errors import SchedulerError, StateError
from glideway.common.eventloop import until_one_fails
from glideway.common.htcondor.expressions import Ad, all_of, asked_of_target
from glideway.common.messages.glideins import Demand, Match, Offer, Sizing, Supply
from glideway.common.messages.problems import Code, Problem
from glideway.common.messages.report import Report
from glideway.server.matching import kind_ads
from glideway.server.matching.process import (
    SET_ASIDE_SECONDS,
    TOO_COSTLY,
    CostlySiteError,
    MatcherProcess,
)
from glideway.server.matching.seen_workers import SeenWorkers, profile_id
from glideway.server.matching.verdicts import (
    Classes,
    KindAds,
    KindVerdicts,
    free_slots,
    is_taken_on_trust,
)
from glideway.server.sources.pool.demand import Interest, Pool
from glideway.server.sources.pool.messages import Reading
from glideway.server.storage.store import SiteRecord, StoreThread

log = logging.getLogger(__name__)

MAX_JOB_ATTRIBUTES = 60  # that one kind may refer to
PATIENCE_SECONDS = 10  # how long a site's call waits for its new kinds to be matched
# Read from the start, so that a new site without a policy of its own needs no second reading.
_USUAL_JOB_ATTRIBUTES = frozenset(
    asked_of_target([{"start": all_of(SITE_LISTS)}])
    | {"requestcpus", "requestmemory", "requestgpus", "requestos"}
)

KindKey = tuple[str, str, str, Sizing]


def key_of(site: str, offer: Offer) -> KindKey:
    """What tells a kind, with its present settings, from all others."""
    return site, offer.kind, profile_id(offer), offer.sizing


@dataclass(frozen=True)
class Matched:
    """One reading of the pool, as demand, with the verdicts of the kinds matched with it so far."""

    reading: Reading
    demand: Demand  # `needs[i]` is that of `reading.classes[i]`
    classes: Classes
    jobs: list[Ad]  # the classes' ads, as the matcher gets them
    asked: set[str]  # the attributes of machines that the jobs refer to
    seen: SeenWorkers
    kinds: Mapping[KindKey, KindVerdicts] = field(default_factory=dict)

    def matches(self, supplies: Mapping[str, Supply], now: float) -> dict[str, dict[str, Match]]:
        """The verdicts for the allocator, by site and kind."""
        return {
            site: {
                offer.kind: verdicts.as_match(offer, self.seen.of(site, offer), self.classes, now)
                for offer in supply.offers
                if (verdicts := self.kinds.get(key_of(site, offer)))
            }
            for site, supply in supplies.items()
        }

    def outlook(self, site: str, offer: Offer) -> tuple[int, int]:
        """The classes that a kind runs, size apart, and those of which that is not yet known."""
        if not (verdicts := self.kinds.get(key_of(site, offer))):
            return 0, self.classes.all
        if is_taken_on_trust(offer, seen := self.seen.of(site, offer), time.time()):
            return verdicts.yes | verdicts.doubtful, 0
        return verdicts.yes, verdicts.unknown(seen, self.classes)


class Matchmaker:
    """Keeps `matched` up to date, and learns kinds' ads from their workers.

    It works beside the allocation, so a slow expression delays only new verdicts. A site whose
    policies have proved costly is matched in a second process, where it delays only its like.
    """

    def __init__(self, pool: Pool, store: StoreThread, seen: SeenWorkers) -> None:
        self.matched: Matched | None = None
        self.problem: str | None = None  # why the last attempt failed
        self.process = MatcherProcess()
        self._slow_lane = MatcherProcess()
        self._costly: dict[str, float] = {}  # its sites, each with the time at which it leaves
        self._costly_changed = asyncio.Event()
        self._pool, self._store, self._seen = pool, store, seen
        self._supplies: dict[str, Supply] = {}
        self._dry_runs: dict[str, Supply] = {}  # each site's latest
        self._bad_policies: dict[KindKey, str] = {}
        self._job_attributes: dict[KindKey, set[str]] = {}
        self._reading: Reading | None = None
        self._changed = asyncio.Event()
        self._progress = asyncio.Condition()

    def note_supply(self, site: str, supply: Supply, *, dry_run: bool = False) -> None:
        if dry_run:
            self._dry_runs[site] = supply
        else:
            self._supplies[site] = supply
            self._seen.note_supply(site, supply, time.time())
        if not self._is_matched(site, supply):
            self._changed.set()

    def on_report(self, record: SiteRecord, report: Report) -> None:
        self._seen.note_failures(record.name, report.failures, time.time())

    def drop_supply(self, site: str) -> None:
        self._supplies.pop(site, None)
        self._dry_runs.pop(site, None)

    def forget(self, site: str) -> None:
        self.drop_supply(site)
        self._seen.forget(site)

    async def wait_for(self, site: str, supply: Supply) -> None:
        """Returns once a noted supply's kinds have verdicts, or when that takes too long."""
        if self.matched and not self._is_matched(site, supply):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(PATIENCE_SECONDS), self._progress:
                    await self._progress.wait_for(lambda: self._is_matched(site, supply))

    def problems(self, site: str) -> list[Problem]:
        """The site's kinds that get no glideins because their START cannot be used."""
        offers = (
            supply.offers if self._bad_policies and (supply := self._supplies.get(site)) else []
        )
        return [
            Problem(Code.BAD_POLICY, f"kind {offer.kind} matches no job: {cause}", offer.kind)
            for offer in offers
            if (cause := self._bad_policies.get(key_of(site, offer)))
        ]

    async def run(self, on_matched: Callable[[Matched], None]) -> None:
        """Reads the pool and matches, until it is cancelled."""
        try:
            await until_one_fails(
                self._pool.watch(self._on_reading, self._interest),
                self._keep_up(on_matched),
                self._keep_up_costly(on_matched),
            )
        finally:
            await self.process.close()
            await self._slow_lane.close()

    def _on_reading(self, reading: Reading) -> None:
        if self._reading and not (self.matched and self.matched.reading is self._reading):
            reading.state.samples[:0] = self._reading.state.samples[-1000:]  # not yet learnt
        self._reading = reading
        self._changed.set()

    def _interest(self) -> Interest:
        ended: dict[str, int] = {}
        for site, supply in self._supplies.items():
            if supply.ended:  # a site speaks only of its own tags
                prefix = tag_prefix(site)
                ended |= {tag: n for tag, n in supply.ended.items() if tag.startswith(prefix)}
        return Interest(_USUAL_JOB_ATTRIBUTES.union(*self._job_attributes.values()), ended)

    def _is_matched(self, site: str, supply: Supply) -> bool:
        kinds = self.matched.kinds if self.matched else {}
        return all(key_of(site, offer) in kinds for offer in supply.offers)

    async def _keep_up(self, on_matched: Callable[[Matched], None]) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            if not self._reading:
                continue
            try:
                self.matched = await self.match(self._reading)
                self.problem = None
                on_matched(self.matched)
                self._costly_changed.set()
                await self._save()
            except (SchedulerError, StateError) as error:
                self.problem = str(error)
            except Exception:  # a bug in matching must not stop the monitoring
                log.exception("matching failed")
                self.problem = "matching failed; see the server's log"
            async with self._progress:
                self._progress.notify_all()

    async def _keep_up_costly(self, on_matched: Callable[[Matched], None]) -> None:
        while await self._costly_changed.wait():
            self._costly_changed.clear()
            for site in list(self._costly):
                try:
                    if matched := await self._match_costly(site):
                        self.matched = matched
                        on_matched(matched)
                except SchedulerError as error:
                    log.warning("the kinds of site %s are not matched: %s", site, error)
                except Exception:
                    log.exception("matching failed")
                async with self._progress:
                    self._progress.notify_all()

    async def _match_costly(self, site: str) -> Matched | None:
        """Adds the verdicts of a site's new kinds, unless the reading is outdated by then."""
        if not (before := self.matched):
            return None
        new = {k: v for k, v in self._offered().items() if k[0] == site and k not in before.kinds}
        found = await self._match_kinds(before, new, self._slow_lane)
        if not found or not self.matched or self.matched.reading is not before.reading:
            return None
        return replace(self.matched, kinds={**self.matched.kinds, **found})

    def _offered(self) -> dict[KindKey, tuple[str, Offer]]:
        return {key_of(*pair): pair for pair in _offers(self._dry_runs, self._supplies)}

    async def match(self, reading: Reading) -> Matched:
        """Matches a reading, or only the new kinds if it is the reading of `matched`."""
        matched = self.matched
        if not matched or matched.reading is not reading:
            matched = await self._match_slots(reading)
            live = _offers(self._supplies)
            self._seen.learn(reading.state.samples, live, matched.asked, time.time())
        offers, now = self._offered(), time.monotonic()
        self._costly = {site: until for site, until in self._costly.items() if until > now}
        while True:
            new = {
                key: pair
                for key, pair in offers.items()
                if key not in matched.kinds and key[0] not in self._costly
            }
            try:
                kinds = dict(matched.kinds) | await self._match_kinds(matched, new, self.process)
                break
            except CostlySiteError as error:
                log.warning("site %s is matched apart: %s", error.site, TOO_COSTLY)
                self._costly[error.site] = now + SET_ASIDE_SECONDS
        self._job_attributes = {k: v for k, v in self._job_attributes.items() if k in offers}
        self._bad_policies = {k: v for k, v in self._bad_policies.items() if k in offers}
        return replace(matched, kinds={key: kinds[key] for key in offers if key in kinds})

    async def _match_slots(self, reading: Reading) -> Matched:
        state, needs = reading.state, [each.need for each in reading.classes]
        jobs = [kind_ads.with_sizes(each.ad, each.need.shape) for each in reading.classes]
        found = await self.process.match(jobs, [group.ad for group in state.free if group.ad])
        slots = await asyncio.to_thread(free_slots, state.free, found, needs)
        demand = Demand(reading.time, needs, slots, state.joined, state.claimed, reading.notes)
        demand.slots = state.slots
        asked = await asyncio.to_thread(asked_of_target, jobs)
        return Matched(reading, demand, Classes(needs), jobs, asked, self._seen)

    async def _match_kinds(
        self, matched: Matched, offers: dict[KindKey, tuple[str, Offer]], process: MatcherProcess
    ) -> dict[KindKey, KindVerdicts]:
        """The verdicts of those kinds for which the reading has all the jobs' attributes."""

        def describe() -> dict[KindKey, tuple[KindAds, set[str]]]:
            return {
                key: (
                    ads := KindAds.of(*pair, self._seen.of(*pair), matched.asked),
                    ads.job_attributes(),
                )
                for key, pair in offers.items()
            }

        verdicts, ready = {}, {}
        for key, (ads, attributes) in (await asyncio.to_thread(describe)).items():
            self._bad_policies.pop(key, None)
            if len(attributes) > MAX_JOB_ATTRIBUTES:
                cause = f"it refers to more than {MAX_JOB_ATTRIBUTES} attributes of jobs"
                self._bad_policies[key] = f"{cause}; shorten its `start`"
                verdicts[key] = KindVerdicts(0, 0)
                continue
            self._job_attributes[key] = attributes
            if attributes <= matched.reading.job_attributes:
                ready[key] = ads
            else:
                self._pool.hurry()
        machines = [ad for ads in ready.values() for ad in ads.all()]
        owners = [key[0] for key, ads in ready.items() for _ in ads.all()]
        shared = process is self.process
        answers = iter(await process.match(matched.jobs, machines, owners if shared else ()))
        for key, ads in ready.items():
            found = list(islice(answers, len(ads.all())))
            verdicts[key] = KindVerdicts.of(ads, found, matched.classes)
            if process.is_too_costly(ads.settings):
                self._bad_policies[key] = f"{TOO_COSTLY}; simplify its `start`"
            elif clause := found[0].invalid:
                self._bad_policies[key] = (
                    f"`{clause:.300}` is no ClassAd expression; fix its `start`"
                )
        return verdicts

    async def _save(self) -> None:
        if unsaved := self._seen.take_unsaved(time.time()):
            await self._store.run(lambda store: store.save_seen_workers(unsaved))


def _offers(*supplies: Mapping[str, Supply]) -> Iterator[tuple[str, Offer]]:
    return ((site, offer) for each in supplies for site in each for offer in each[site].offers)
