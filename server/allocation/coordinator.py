"""Keeps the demand and each site's supply, and allocates anew whenever either changes."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from glideway.common.allocation.allocator import Shares, allocate
from glideway.common.allocation.standing import Standing, Standings, Trust, claimed_cpus
from glideway.common.messages.calls import ReportCall
from glideway.common.messages.glideins import (
    Allocation,
    Cohort,
    Counted,
    Demand,
    Downtime,
    Grant,
    Need,
    Supply,
)
from glideway.common.messages.report import CLOCK_TOLERANCE, Report
from glideway.common.messages.status import Cover
from glideway.server.allocation import downtimes
from glideway.server.allocation.saver import Saver
from glideway.server.allocation.servable import count_unservable
from glideway.server.matching.matchmaker import Matched, Matchmaker
from glideway.server.sites.state import STALE_AFTER
from glideway.server.storage.store import SiteRecord, Store, StoreThread
from glideway.server.storage.tables import allocation as saved

log = logging.getLogger(__name__)

# Another copy of a site's client takes over only when the first can no longer be submitting.
TAKEOVER_SECONDS = 120
_VALID_SECONDS = 30  # an allocation is valid for two of the site's intervals plus this
_TICK_SECONDS = 5  # the longest time between two rounds
_SAVE_SECONDS = 5
_AWAY_SECONDS = 60  # without word from any site, in which another server may have granted
_PAUSE_FACTOR = 3  # the pause after a round, as a multiple of the time that the round took
_NOT_MATCHED = "the server has yet to match the site's kinds with the pool's jobs"
NOT_ACTIVE = "the server is no longer the active one"
_Call = tuple[str, Supply, asyncio.Future[Allocation]]


@dataclass
class _SiteSupply:
    """The supply that a site last told of, and the allocation that was last pushed to it."""

    supply: Supply
    heard_at: float
    pushed: Allocation | None = None

    def heard_within(self, seconds: float, now: float) -> bool:
        """What was heard in the future, by a clock that has since been set back, is not recent."""
        return -CLOCK_TOLERANCE < now - self.heard_at < seconds

    def is_live(self, now: float) -> bool:
        return self.heard_within(STALE_AFTER * self.supply.interval + 2, now)


class Coordinator:
    """Runs the allocator in rounds, answers the sites that ask, and pushes changes to the rest.

    `other_waiting` returns the age and number of the waiting glideins of pyglidein's clients.
    Without a `matchmaker`, the demand is set by hand, and every kind runs the jobs that fit it.
    `credit` has the least credit of the sites that the operator vouches for.
    """

    def __init__(
        self,
        max_age: float,
        plans: dict[str, list[Downtime]],
        push: Callable[[dict[str, Allocation]], None],
        other_waiting: Callable[[float], Sequence[tuple[float, int]]],
        matchmaker: Matchmaker | None = None,
        credit: Mapping[str, int] | None = None,
    ) -> None:
        self.matchmaker, self._credit = matchmaker, credit or {}
        self._max_age, self._push, self._other_waiting = max_age, push, other_waiting
        self.downtimes = plans
        self.demand: Demand | None = None
        self.matched: Matched | None = None  # the source of `demand`, if that is the pool
        self.unservable = 0  # of its jobs, as of the last round
        self.has_counted = False  # whether any round has set `unservable`
        self.counted: dict[str, dict[str, Counted]] = {}  # by site and kind, in the last round
        self.standings = Standings({})
        self._saver: Saver | None = None
        self._covers: dict[str, int] = {}  # by site, in the last round
        self._last_round = time.monotonic()
        self.pause: str | None = None  # why no site is granted anything
        # Says whether this server still holds the lease, if it shares its database with others.
        self.confirm_lease: Callable[[], Awaitable[bool]] | None = None
        self._sites: dict[str, _SiteSupply] = {}
        self._asking: list[_Call] = []
        self._changed = asyncio.Event()
        self._allocating = asyncio.Lock()

    def restore(self, store: Store, records: Iterable[SiteRecord]) -> None:
        """Takes up what was saved. The first release kept no grants, so its claims are believed."""
        with store.transaction() as database:
            self.demand = None if self.matchmaker else saved.load_demand(database)
            standings = saved.load_standings(database)
        if standings is None:
            supplies = {each.name: each.latest.supply for each in records if each.latest.supply}
            standings = {name: Standing(granted=claimed_cpus(s)) for name, s in supplies.items()}
        self.standings = Standings(standings)

    async def keep_saved(self, store: StoreThread) -> None:
        """Saves the standings as they change."""
        self._saver = Saver(store)
        while True:
            if not self.pause:
                await self._saver.save(self.standings.by_site)
            await asyncio.sleep(_SAVE_SECONDS)

    def excuse_if_away(self) -> None:
        """Call it on becoming active. A site that was believed may have another server's grants."""
        if time.time() - max(self.heard_at().values(), default=0) > _AWAY_SECONDS:
            supplies = self.known_supplies().items()
            self.standings.excused = {site for site, s in supplies if self._trust(site, s).believed}

    def cover_of(self, site: str) -> Cover | None:
        """Returns what a site counted for in the last round, or None if it had no part."""
        if not (known := self._sites.get(site)) or not known.is_live(time.time()):
            return None
        trust = self._trust(site, known.supply)
        return Cover(
            self._covers.get(site, 0), int(trust.credit), claimed_cpus(known.supply), trust.believed
        )

    def wake(self) -> None:
        """Asks for a new round."""
        self._changed.set()

    def current_demand(self) -> Demand | None:
        """Returns the demand, or None if there is none or it is too old."""
        fresh = self.demand and abs(time.time() - self.demand.time) < self._max_age
        return self.demand if fresh else None

    def demand_to_serve(self) -> Demand | None:
        """Returns the current demand, or None while allocation is paused."""
        return None if self.pause else self.current_demand()

    def known_supplies(self) -> dict[str, Supply]:
        """Returns each site's last supply, however old it is."""
        return {site: known.supply for site, known in self._sites.items()}

    def heard_at(self) -> dict[str, float]:
        """Returns the time of each site's last supply."""
        return {site: known.heard_at for site, known in self._sites.items()}

    async def may_grant(self) -> bool:
        """Asks whether this server is still active. Call it last, just before an answer goes."""
        return not self.confirm_lease or await self.confirm_lease()

    def live_supplies(self) -> dict[str, Supply]:
        return self._supplies({})

    def set_demand(self, demand: Demand) -> None:
        self.demand = demand
        self.wake()

    def set_matched(self, matched: Matched) -> None:
        self.matched = matched
        self.standings.note_pool(matched.demand)
        self.set_demand(matched.demand)

    def set_needs(self, needs: list[Need], note: str = "") -> Demand:
        """Sets the demand that an admin has given, and returns it.

        Without a pool the jobs' ages are unknown, so each counts from when its shape first came.
        """
        now, before = time.time(), self.current_demand()
        since = {need.shape: before.time - need.age for need in before.needs} if before else {}
        aged = [replace(n, age=max(n.age, now - since.get(n.shape, now - 1))) for n in needs]
        demand = Demand(now, [need for need in aged if need.count], notes=[note] if note else [])
        self.set_demand(demand)
        return demand

    def is_duplicate_client(self, site: str, supply: Supply) -> bool:
        """Returns whether another client, with a different ledger, is active for this site.

        The first cannot keep the second out by naming a long interval, or with a false claim.
        """
        if not (known := self._sites.get(site)) or known.supply.ledger == supply.ledger:
            return False
        stale_after = STALE_AFTER * min(known.supply.interval, supply.interval)
        active = known.heard_within(stale_after + TAKEOVER_SECONDS, time.time())
        return active and self._trust(site, known.supply).believed

    def drop_duplicate_supply(self, call: ReportCall) -> None:
        """Takes the supply out of a duplicate client's report. Its metrics still count."""
        if (supply := call.report.supply) and self.is_duplicate_client(call.site, supply):
            call.report.supply = None

    def on_report(self, record: SiteRecord, _: Report) -> None:
        """Takes up the supply in the site's latest report."""
        supply, known = record.latest.supply, self._sites.get(record.name)
        if supply is None:
            return
        # A report from before the site's latest call must not undo what that call was granted.
        if (
            not known
            or known.supply.ledger != supply.ledger
            or supply.serial >= known.supply.serial
            or not self._trust(record.name, known.supply).believed
        ):
            self._take(record.name, supply, record.latest.time)

    def set_downtimes(self, site: str, plans: list[Downtime]) -> None:
        self.downtimes[site] = plans
        self.wake()

    def drop_supply(self, site: str) -> None:
        """Ends a site's claim, and frees its place for a client with any ledger."""
        self._sites.pop(site, None)
        if self.matchmaker:
            self.matchmaker.drop_supply(site)
        self.wake()

    def forget(self, site: str) -> None:
        self.drop_supply(site)
        self.standings.forget(site)
        self.downtimes.pop(site, None)

    async def ask(self, site: str, supply: Supply) -> Allocation:
        """Takes a site's supply, and returns its allocation from the next round."""
        if self.is_duplicate_client(site, supply):
            return _paused(supply, "another client of this site is active")
        self._take(site, supply, time.time())
        if self.matchmaker:
            await self.matchmaker.wait_for(site, supply)
            self.wake()
        answer: asyncio.Future[Allocation] = asyncio.get_running_loop().create_future()
        self._asking.append((site, supply, answer))
        return await answer

    async def dry_run(self, site: str, supply: Supply) -> Allocation:
        """Returns the allocation that a site would get, and remembers nothing."""
        if self.matchmaker:
            self.matchmaker.note_supply(site, supply, dry_run=True)
            await self.matchmaker.wait_for(site, supply)
        async with self._allocating:
            allocations, _ = await self._allocate(self._supplies({site: supply}))
            return allocations[site]

    async def run(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_TICK_SECONDS):
                    await self._changed.wait()
            async with self._allocating:
                self._changed.clear()
                started = time.monotonic()
                await self._round()
            await asyncio.sleep(max(0.05, _PAUSE_FACTOR * (time.monotonic() - started)))

    def _take(self, site: str, supply: Supply, heard_at: float) -> None:
        self._sites[site] = _SiteSupply(supply, heard_at)
        self.standings.note_claim(site, supply)
        if self.matchmaker:
            self.matchmaker.note_supply(site, supply)
        if not self.matchmaker or any(not o.worker or o.worker.start_script for o in supply.offers):
            self.standings.take_word(site, supply)
        self.wake()

    async def _round(self) -> None:
        asking, self._asking = self._asking, []
        supplies = self._supplies({site: supply for site, supply, _ in asking})
        if demand := self.demand:
            self.unservable = await asyncio.to_thread(
                count_unservable, demand, supplies, self.matched
            )
            self.has_counted = True
        allocations, self._covers = await self._allocate(supplies)
        before, self._last_round = self._last_round, time.monotonic()
        for site in supplies.keys() & self._sites.keys():
            grants, covers = allocations[site].grants, self._covers.get(site, 0)
            self.standings.note_round(
                site, supplies[site], grants, covers, self._last_round - before
            )
        if self._saver and not self.pause and self._saver.is_behind(self.standings.by_site):
            await self._saver.save_briefly(self.standings.by_site)
            if not await self.may_grant():
                allocations = {site: _paused(each, NOT_ACTIVE) for site, each in supplies.items()}
        self.counted = {site: each.counted for site, each in allocations.items()}
        for site, each in allocations.items():
            each.retire = downtimes.retires(self.downtimes.get(site, []), time.time())
        for site, supply, answer in reversed(asking):  # a site has given up on its earlier calls
            allocation = allocations.pop(site, None) or _paused(
                supply, "the site asked twice at once"
            )
            self._count_as_started(site, supply, allocation)
            if not answer.done():
                answer.set_result(allocation)
        changed = {}
        for site, allocation in allocations.items():
            known, comparable = self._sites.get(site), _comparable(allocation)
            if known and known.supply.serial == allocation.serial and known.pushed != comparable:
                known.pushed, changed[site] = comparable, allocation
        self._push(changed)

    def _count_as_started(self, site: str, supply: Supply, allocation: Allocation) -> None:
        if (known := self._sites.get(site)) and any(grant.start for grant in allocation.grants):
            known.supply = _as_if_started(supply, allocation.grants)

    def why_no_demand(self) -> str:
        return self.pause or ("the demand is too old" if self.demand else "no demand is known")

    def _supplies(self, given: dict[str, Supply]) -> dict[str, Supply]:
        """Returns the supplies of the sites that are live. Those in `given` take precedence."""
        now = time.time()
        return {site: s.supply for site, s in self._sites.items() if s.is_live(now)} | given

    def _trust(self, site: str, supply: Supply) -> Trust:
        return self.standings.of(site).trust(supply, self._credit.get(site, 0))

    def _trust_in_round(self, site: str, supply: Supply, now: float) -> Trust:
        if downtimes.has_begun(self.downtimes.get(site, []), now):
            return Trust(believed=False)
        return self._trust(site, supply)

    async def _allocate(
        self, live: dict[str, Supply]
    ) -> tuple[dict[str, Allocation], dict[str, int]]:
        """Returns each site's allocation, and how many jobs it covers."""
        now = time.time()
        allowed = {
            site: downtimes.apply(supply, self.downtimes.get(site, []), now)
            for site, supply in live.items()
        }
        if not live or not (demand := self.demand_to_serve()):
            cause = self.why_no_demand()
            return {
                site: _paused(supply, pause or cause, _closed_kinds(live[site], supply))
                for site, (supply, pause) in allowed.items()
            }, {}
        trusts = {site: self._trust_in_round(site, supply, now) for site, supply in live.items()}
        supplies = {site: supply for site, (supply, _) in allowed.items()}
        others, matched = self._other_waiting(now), self.matched

        def share() -> tuple[Shares, set[str]]:
            """Also returns the sites that have a kind without verdicts."""
            if not matched:
                return allocate(demand, supplies, others, trusts=trusts), set()
            matches = matched.matches(live, now)
            unmatched = {site for site in live if len(matches[site]) < len(live[site].offers)}
            return allocate(demand, supplies, others, matches, trusts=trusts), unmatched

        try:
            shares, unmatched = await asyncio.to_thread(share)
        except Exception:  # a bug in allocation must not stop the monitoring
            log.exception("allocation failed")
            return {site: _paused(each, "allocation failed") for site, each in live.items()}, {}
        if not await self.may_grant():
            return {site: _paused(each, NOT_ACTIVE) for site, each in live.items()}, {}
        left = demand.time + self._max_age - time.time()
        return {
            site: Allocation(
                ledger=supply.ledger,
                serial=supply.serial,
                valid_for=min(left, 2 * supply.interval + _VALID_SECONDS),
                grants=shares.grants.get(site, []),
                claimed=[
                    s.tag for c in supply.cohorts for s in c.starting if s.tag in demand.claimed
                ],
                pause=pause or (_NOT_MATCHED if site in unmatched else None),
                counted=shares.counted.get(site, {}),
            )
            for site, (supply, pause) in allowed.items()
        }, shares.covers


def _closed_kinds(offered: Supply, allowed: Supply) -> set[str]:
    return {offer.kind for offer in offered.offers} - {offer.kind for offer in allowed.offers}


def _paused(supply: Supply, reason: str, closed: Container[str] = ()) -> Allocation:
    """Returns an allocation that starts nothing.

    Waiting glideins stay in the queue, unless a downtime has closed their kind.
    """
    return Allocation(
        ledger=supply.ledger,
        serial=supply.serial,
        valid_for=2 * supply.interval + _VALID_SECONDS,
        grants=[Grant(c.kind, c.shape, 0, 0) for c in supply.cohorts if c.kind in closed],
        pause=reason,
    )


def _comparable(allocation: Allocation) -> Allocation:
    """Returns the allocation without the values that change merely because time passes."""
    grants = [replace(grant, demand_age=bool(grant.demand_age)) for grant in allocation.grants]
    return replace(allocation, valid_for=0, grants=grants, counted={})


def _as_if_started(supply: Supply, grants: list[Grant]) -> Supply:
    """Returns the supply as it will be once the site has submitted what it was granted.

    It stands in until the site's next report, so that no other site is granted the same jobs.
    """
    cohorts = {(cohort.kind, cohort.shape): cohort for cohort in supply.cohorts}
    for grant in grants:
        if grant.start:
            cohort = cohorts.get((grant.kind, grant.shape), Cohort(grant.kind, grant.shape))
            waiting = (*cohort.waiting, (0, grant.start))
            cohorts[grant.kind, grant.shape] = replace(cohort, waiting=waiting)
    offers = [replace(offer, room=0) for offer in supply.offers]
    return replace(supply, serial=supply.serial + 1, offers=offers, cohorts=list(cohorts.values()))
