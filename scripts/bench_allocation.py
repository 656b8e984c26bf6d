"""Simulates a week of our allocation beside "every site submits for all demand". Exits 1 on a miss.

Run it as: scripts/bench allocation [--seeds N...]
"""

import argparse
import statistics
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from simulated_pool import (
    CYCLE,
    HOUR,
    IDLE_EXIT,
    TIME_TO_JOIN,
    WALLTIME,
    Glidein,
    Outcome,
    Pool,
    Site,
)

from glideway.client.glidein_settings import GlideinSettings, Kind
from glideway.client.glideins import tracking
from glideway.client.glideins.backoff import BackoffRules
from glideway.client.glideins.caps import Caps
from glideway.client.glideins.ledger import Entry, Ledger
from glideway.client.glideins.planner import plan
from glideway.client.glideins.supply import describe_supply
from glideway.common.allocation.allocator import allocate
from glideway.common.allocation.sizing import size_for
from glideway.common.messages.glideins import (
    Allocation,
    Demand,
    FreeSlot,
    Grant,
    Need,
    Shape,
    Supply,
)

MAX_UNUSED_RATIO, MAX_WAIT_RATIO = 0.2, 1.1
JOB, KIND = Shape(cpus=1, memory_mb=2048), "main"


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
        self.ledger.entries = {f"{self.site.name}.{at}": e for at, e in self.submissions.items()}
        self.ledger.entries["old"] = Entry(KIND, self.shape, 0, 0, seen=True, started=[0] * settled)

    def joined(self) -> dict[str, int]:
        by = self.pool.now - TIME_TO_JOIN
        entries = self.ledger.entries.items()
        return {tag: sum(at <= by for at in e.started) for tag, e in entries if tag != "old"}

    def supply(self) -> Supply:
        self.caps = Caps(self.settings, self.ledger, [])
        return describe_supply(self.ledger, self.settings, self.caps, self.backoff, CYCLE)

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


def share_demand(pool: Pool, clients: list[Client]) -> None:
    joined: dict[str, int] = {}
    for client in clients:
        client.observe()
    if not pool.idle_jobs and not any(site.waiting for site in pool.sites):
        return  # there is nothing to start or to cancel
    for client in clients:
        joined |= client.joined()
    needs = [Need(JOB, len(jobs), pool.now - jobs[0][0])] if (jobs := pool.idle_jobs) else []
    demand = Demand(pool.now, needs, [FreeSlot(JOB, pool.free_slots)], joined)
    granted = allocate(demand, {client.site.name: client.supply() for client in clients}).grants
    for client in clients:
        client.act(granted[client.site.name])


def submit_for_all_demand(pool: Pool) -> None:
    for site in pool.sites:
        waiting = len(site.waiting)
        room = min(site.max_idle - waiting, site.max_total - waiting - site.running)
        pool.submit(site, min(len(pool.idle_jobs), site.max_per_cycle, room))


def submit_for_all_demand_then_cancel(pool: Pool) -> None:
    """About the shortest waits that any rule can have which wants nothing without idle jobs."""
    submit_for_all_demand(pool)
    if not pool.idle_jobs:
        for glidein in [glidein for site in pool.sites for glidein in site.waiting]:
            pool.cancel(glidein)


def simulate(seed: int) -> list[dict[str, float]]:
    ours, theirs, eager = Pool(seed), Pool(seed), Pool(seed)
    clients = [Client(ours, site) for site in ours.sites]
    return [
        figures(ours.run(partial(share_demand, ours, clients))),
        figures(theirs.run(partial(submit_for_all_demand, theirs))),
        figures(eager.run(partial(submit_for_all_demand_then_cancel, eager))),
    ]


def figures(outcome: Outcome) -> dict[str, float]:
    return {
        "never ran a job": outcome.unused,
        "median wait, s": statistics.median(outcome.waits),
        "p95 wait, s": statistics.quantiles(outcome.waits, n=20)[-1],
        "jobs": len(outcome.waits),
        "glideins started": outcome.started,
        "cancelled waiting": outcome.cancelled,
        "idle glidein hours": outcome.idle_seconds / HOUR,
    }


def report(
    seed: int, ours: dict[str, float], theirs: dict[str, float], eager: dict[str, float]
) -> bool:
    goals = {"never ran a job": MAX_UNUSED_RATIO, "median wait, s": MAX_WAIT_RATIO}
    met = {name: ours[name] <= goal * theirs[name] for name, goal in goals.items()}
    print(f"\n{f'seed {seed}':<20}{'all demand':>12}{'and cancel':>12}{'':8}{'ours':>12}")
    for name, yardstick in theirs.items():
        line = f"{name:<20}{yardstick:>12,.0f}"
        for value in eager[name], ours[name]:
            line += f"{value:>12,.0f}" + (f"{value / yardstick:>7.3f}x" if yardstick else " " * 8)
        if name in goals:
            line += f"  {'within' if met[name] else 'MISSES'} the goal of {goals[name]}"
        print(line.rstrip(), flush=True)
    return all(met.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4])
    seeds = parser.parse_args().seeds
    with ProcessPoolExecutor(2) as workers:
        results = zip(seeds, workers.map(simulate, seeds), strict=True)
        met = [report(seed, *outcomes) for seed, outcomes in results]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
