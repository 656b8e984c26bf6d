"""Simulates a week of our allocation beside "every site submits for all demand". Exits 1 on a miss.

Run it as: scripts/bench allocation [--seeds N...] [--patience X...] [--all-matchable]
"""

import argparse
import math
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable
from functools import partial

from simulated_pool import (
    CYCLE,
    HOUR,
    IDLE_EXIT,
    TIME_TO_JOIN,
    WALLTIME,
    Burst,
    Glidein,
    Outcome,
    Pool,
    Site,
)

from glideway.client.glidein_settings import GlideinSettings, Kind
from glideway.client.glideins import tracking
from glideway.client.glideins.backoff import BackoffRules
from glideway.client.glideins.ledger import Entry, Ledger
from glideway.client.glideins.limits.caps import Caps
from glideway.client.glideins.planner import plan
from glideway.client.glideins.supply import describe_supply
from glideway.common.allocation.allocator import PATIENCE, allocate
from glideway.common.allocation.sizing import size_for
from glideway.common.allocation.standing import Standings
from glideway.common.allocation.tags import tag_prefix
from glideway.common.messages.glideins import (
    DOUBTFUL,
    NO,
    YES,
    Allocation,
    Demand,
    FreeSlot,
    Grant,
    Headroom,
    Match,
    Need,
    Shape,
    Supply,
)

MAX_UNUSED = 0.05  # of the number under pyglidein's rule
MAX_CANCELLED = 0.2  # of all that are submitted
MAX_WAIT = 1.05  # times the median wait when no site counts as too slow
PROBE_AFTER, PROBE_LEARNT_AFTER = HOUR, 4 * HOUR  # as on the server
JOB, KIND = Shape(cpus=1, memory_mb=2048), "main"
NO_GLIDEINS = Supply(ledger="none", serial=0, room=Headroom(0, 0, 0), offers=[])


class Client:
    """A site's real caps, supply and planner. Its ledger is kept here, in place of `reconcile`."""

    def __init__(self, pool: Pool, site: Site) -> None:
        self.pool, self.site, self.ledger = pool, site, Ledger()
        kind = Kind(
            max_total=site.max_total,
            max_idle=site.max_idle,
            max_per_cycle=site.max_per_cycle,
            walltime=WALLTIME,
        )
        self.settings = GlideinSettings({KIND: kind}, collector="pool", idle_exit=IDLE_EXIT)
        self.shape = size_for(kind.sizing, JOB)
        self.backoff = BackoffRules(self.ledger, self.settings, CYCLE)
        self.prefix, self.joining = tag_prefix(site.name), 0
        self.submissions: dict[float, Entry] = {}  # by their time

    def observe(self) -> None:
        """Glideins that began long ago share one entry, which keeps the week quick."""
        now = self.ledger.time = self.pool.now
        started = self.site.just_started
        for glidein in started:
            entry = self.submissions[glidein.submitted]
            entry.waiting -= 1
            entry.started.append(glidein.started)
        tracking.note_delays(self.ledger, KIND, [g.started - g.submitted for g in started])
        lately, settled = now - self.settings.join_timeout, self.site.running
        for entry in self.submissions.values():
            if entry.started:
                entry.started = [at for at in entry.started if at > lately]
                settled -= len(entry.started)
        self.submissions = {at: entry for at, entry in self.submissions.items() if entry.size}
        self.ledger.entries = {f"{self.prefix}.{at}": e for at, e in self.submissions.items()}
        self.ledger.entries["old"] = Entry(KIND, self.shape, 0, 0, seen=True, started=[0] * settled)

    def joined(self) -> dict[str, int]:
        by = self.pool.now - TIME_TO_JOIN
        entries = self.ledger.entries.items()
        return {tag: sum(at <= by for at in e.started) for tag, e in entries if tag != "old"}

    def workers(self) -> dict[str, int]:
        """The site's glideins in the pool. Those of the last cycle have a tag of their own."""
        arrived, self.joining = self.joining, len(self.site.just_started)
        earlier = self.site.running - self.joining - arrived
        return {f"{self.prefix}.old": earlier, f"{self.prefix}.{self.pool.now}": arrived}

    def supply(self) -> Supply:
        self.caps = Caps(self.settings, self.ledger, [])
        return describe_supply(self.ledger, self.settings, self.caps, self.backoff, CYCLE)

    def match(self, classes: Iterable[frozenset[Site]]) -> Match:
        """What the server would make of the kind, for classes that may run at these sites."""
        site = self.site
        verdicts = "".join(YES if site in sites else NO if sites else DOUBTFUL for sites in classes)
        pause = PROBE_LEARNT_AFTER if site.has_joined else PROBE_AFTER
        return Match(verdicts, site.has_joined, self.pool.now - site.last_running >= pause)

    def act(self, grants: list[Grant]) -> None:
        allocation = Allocation(ledger=self.ledger.id, serial=0, valid_for=CYCLE, grants=grants)
        for decision in plan(self.ledger, self.settings, self.caps, self.backoff, allocation):
            if decision.cancel:
                self._cancel(list(self.site.waiting)[-decision.cancel :])
            if decision.start:
                self.pool.submit(self.site, decision.start)
                now = self.pool.now
                self.submissions[now] = Entry(KIND, decision.shape, now, decision.start, seen=True)

    def _cancel(self, glideins: list[Glidein]) -> None:
        counts: dict[float, int] = defaultdict(int)
        for glidein in reversed(glideins):
            self.pool.cancel(glidein)
            counts[glidein.submitted] += 1
        for submitted, count in counts.items():
            self.submissions[submitted].waiting -= count
            tracking.note_cancelled(self.ledger, self.submissions[submitted], count)


def share_demand(pool: Pool, clients: list[Client], standings: Standings, patience: float) -> None:
    joined: dict[str, int] = {}
    for client in clients:
        client.observe()
    workers = {tag: n for client in clients for tag, n in client.workers().items()}
    standings.note_pool(Demand(pool.now, [], joined=workers))
    if not pool.idle and not any(site.waiting for site in pool.sites):
        for site in pool.sites:
            standings.note_round(site.name, NO_GLIDEINS, [], 0, CYCLE)
        return  # there is nothing to start or to cancel
    for client in clients:
        joined |= client.joined()
    classes: dict[frozenset[Site], list[Burst]] = defaultdict(list)
    for burst in pool.idle:
        classes[burst.sites].append(burst)
    needs = [
        Need(JOB, sum(len(burst.run_times) for burst in bursts), pool.now - bursts[0].arrival)
        for bursts in classes.values()
    ]
    matches = {client.site.name: {KIND: client.match(classes)} for client in clients}
    free = [
        FreeSlot(JOB, count, verdicts=matches[site.name][KIND].verdicts)
        for site, count in pool.free_slots().items()
    ]
    supplies = {client.site.name: client.supply() for client in clients}
    demand = Demand(pool.now, needs, free, joined)
    trusts = {name: standings.of(name).trust(supply) for name, supply in supplies.items()}
    granted, _, covers = allocate(demand, supplies, (), matches, patience, trusts)
    for client in clients:
        name = client.site.name
        standings.note_round(name, supplies[name], granted[name], covers.get(name, 0), CYCLE)
        client.act(granted[name])


def submit_for_all_demand(pool: Pool) -> None:
    """pyglidein's rule. It sees only sizes, so site lists and unmatchable jobs are demand too."""
    idle_jobs = pool.idle_jobs
    for site in pool.sites:
        waiting = len(site.waiting)
        room = min(site.max_idle - waiting, site.max_total - waiting - site.running)
        pool.submit(site, min(idle_jobs, site.max_per_cycle, room))


def simulate(seed: int, unmatchable: bool, patience: float) -> Outcome:
    pool = Pool(seed, unmatchable)
    clients = [Client(pool, site) for site in pool.sites]
    return pool.run(partial(share_demand, pool, clients, Standings({}), patience))


def show(rule: str, outcome: Outcome) -> None:
    figures = (
        outcome.submitted,
        outcome.cancelled,
        outcome.unused,
        outcome.idle_seconds / HOUR,
        statistics.median(outcome.waits),
        statistics.quantiles(outcome.waits, n=20)[-1],
    )
    print(f"{rule:<15}" + "".join(f"{figure:>13,.0f}" for figure in figures), flush=True)


def judge(ours: Outcome, baseline: Outcome, unlimited: Outcome) -> bool:
    wait = statistics.median(ours.waits) / statistics.median(unlimited.waits)
    goals = {
        "unused, of the baseline's": (ours.unused / baseline.unused, MAX_UNUSED),
        "cancelled, of all submitted": (ours.cancelled / ours.submitted, MAX_CANCELLED),
        "median wait, of that with patience inf": (wait, MAX_WAIT),
    }
    for name, (value, goal) in goals.items():
        print(f"    {name}: {value:.3f}, {'within' if value <= goal else 'MISSES'} {goal}")
    return all(value <= goal for value, goal in goals.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4])
    parser.add_argument("--patience", type=float, nargs="+", default=[PATIENCE])
    parser.add_argument("--all-matchable", action="store_true", help="leave out unmatchable jobs")
    options = parser.parse_args()
    unmatchable, met = not options.all_matchable, []
    columns = "submitted", "cancelled", "unused", "idle hours", "median wait", "p95 wait"
    for seed in options.seeds:
        print(f"\n{f'seed {seed}':<15}" + "".join(f"{column:>13}" for column in columns))
        pool = Pool(seed, unmatchable)
        show("baseline", baseline := pool.run(partial(submit_for_all_demand, pool)))
        show("patience inf", unlimited := simulate(seed, unmatchable, math.inf))
        for patience in options.patience:
            show(f"patience {patience}", ours := simulate(seed, unmatchable, patience))
            met.append(judge(ours, baseline, unlimited))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
