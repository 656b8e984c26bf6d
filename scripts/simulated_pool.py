"""A week of a pool and its sites, minute by minute.

docs/operator/allocation.md describes the model.
"""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile

MINUTE, HOUR = 60, 3600
WEEK = 7 * 24 * HOUR
CYCLE = MINUTE
SITES, SLOTS, MEDIAN_DELAY = 20, (50, 2000), (MINUTE, 4 * HOUR)
BURST, RUN_TIME, LOAD = (100, 5000), (10 * MINUTE, 4 * HOUR), 1 / 3
WITH_SITE_LIST, LISTED_SITES = 1 / 4, (5, 15)  # the share of bursts, and the length of their lists
UNMATCHABLE_BURSTS, UNMATCHABLE_JOBS, REMOVED_AFTER = 10, (1, 500), (HOUR, 24 * HOUR)
DELAY_SIGMA = 1  # of the logarithm: a sixth of the delays are over 2.7 times the median
TIME_TO_JOIN, IDLE_EXIT, WALLTIME = MINUTE, 20 * MINUTE, 20 * HOUR
RETIRE_AFTER = WALLTIME - RUN_TIME[1] - 10 * MINUTE  # so that any job can finish


@dataclass(slots=True, eq=False)
class Glidein:
    site: "Site"
    submitted: float
    started: float = 0
    free_since: float | None = None
    worked: bool = False


@dataclass(eq=False)
class Site:
    name: str
    max_total: int
    median_delay: float
    chance: random.Random
    waiting: dict[Glidein, None] = field(default_factory=dict)  # a set in order of submission
    running: int = 0
    last_running: float = -math.inf  # when it last had a running glidein
    has_joined: bool = False  # whether any of its glideins has ever joined the pool
    just_started: list[Glidein] = field(default_factory=list)  # since the previous cycle

    def __post_init__(self) -> None:
        # The proportions of the manual's example: 500, 50 and 20.
        self.max_idle = math.ceil(self.max_total / 10)
        self.max_per_cycle = math.ceil(self.max_total / 25)


@dataclass(eq=False)
class Burst:
    arrival: float
    run_times: list[float]  # of the jobs that have not started
    sites: frozenset[Site]  # where they may run; empty for unmatchable jobs
    removed_at: float = math.inf


@dataclass
class Outcome:
    waits: list[float] = field(default_factory=list)
    submitted: int = 0
    started: int = 0
    unused: int = 0  # started, and left without having run a job
    cancelled: int = 0
    idle_seconds: float = 0


class Pool:
    """The same seed gives the same sites and jobs."""

    def __init__(self, seed: int, unmatchable: bool) -> None:
        self.chance = chance = random.Random(seed)
        self.sites = [
            Site(
                f"site{number}",
                round(log_uniform(chance, SLOTS)),
                log_uniform(chance, MEDIAN_DELAY),
                random.Random(chance.random()),
            )
            for number in range(SITES)
        ]
        self.bursts = make_bursts(chance, self.sites)  # those still to come, the latest first
        bad = make_unmatchable(chance)  # drawn in any case, so that the later draws are the same
        self.bursts += bad if unmatchable else []
        self.bursts.sort(key=lambda burst: -burst.arrival)
        self.now = 0
        self.idle: list[Burst] = []  # the oldest first
        self.outcome = Outcome()
        self._free: dict[Glidein, None] = {}  # the longest idle first
        self._due: dict[int, list[tuple[Callable[[Glidein, float], None], Glidein, float]]]
        self._due = defaultdict(list)

    @property
    def idle_jobs(self) -> int:
        return sum(len(burst.run_times) for burst in self.idle)

    def free_slots(self) -> Counter[Site]:
        return Counter(glidein.site for glidein in self._free)

    def run(self, rule: Callable[[], None]) -> Outcome:
        """Goes on past the week until every job has started and every glidein has left."""
        while self.bursts or self.idle or self._due or self._free:
            self.now += CYCLE
            while self.bursts and self.bursts[-1].arrival <= self.now:
                self.idle.append(self.bursts.pop())
            while events := self._due.pop(self.now // CYCLE, None):
                for happen, glidein, time in events:
                    happen(glidein, time)
            self._match()
            self._let_idle_leave()
            for site in self.sites:
                if site.running:
                    site.last_running = self.now
            rule()
            for site in self.sites:
                site.just_started = []
            if self.now > 2 * WEEK and self.idle:
                raise SystemExit("jobs were still idle a week after the last arrived")
        return self.outcome

    def submit(self, site: Site, count: int) -> list[Glidein]:
        glideins = [Glidein(site, self.now) for _ in range(count)]
        for glidein in glideins:
            site.waiting[glidein] = None
            delay = site.chance.lognormvariate(math.log(site.median_delay), DELAY_SIGMA)
            self._at(self.now + delay, self._start, glidein)
        self.outcome.submitted += count
        waiting = len(site.waiting)
        assert count <= site.max_per_cycle and waiting <= site.max_idle
        assert waiting + site.running <= site.max_total
        return glideins

    def cancel(self, glidein: Glidein) -> None:
        del glidein.site.waiting[glidein]
        self.outcome.cancelled += 1

    def _at(self, time: float, happen: Callable[[Glidein, float], None], glidein: Glidein) -> None:
        self._due[math.ceil(time / CYCLE)].append((happen, glidein, time))

    def _start(self, glidein: Glidein, time: float) -> None:
        site = glidein.site
        if glidein in site.waiting:
            del site.waiting[glidein]
            glidein.started = time
            site.running += 1
            site.just_started.append(glidein)
            self.outcome.started += 1
            self._at(time + TIME_TO_JOIN, self._offer, glidein)

    def _offer(self, glidein: Glidein, time: float) -> None:
        glidein.free_since = time
        glidein.site.has_joined = True
        if time - glidein.started < RETIRE_AFTER:
            self._free[glidein] = None
        else:
            self._leave(glidein, time)

    def _match(self) -> None:
        """The oldest jobs go to free glideins that are picked at random from their sites."""
        for burst in (burst for burst in self.idle if burst.sites):
            free = [glidein for glidein in self._free if glidein.site in burst.sites]
            for glidein in self.chance.sample(free, min(len(burst.run_times), len(free))):
                del self._free[glidein]
                glidein.worked = True
                self.outcome.waits.append(self.now - burst.arrival)
                self.outcome.idle_seconds += self.now - glidein.free_since
                self._at(self.now + burst.run_times.pop(), self._offer, glidein)
        self.idle = [b for b in self.idle if b.run_times and self.now < b.removed_at]

    def _let_idle_leave(self) -> None:
        for glidein in list(takewhile(lambda g: self.now - g.free_since >= IDLE_EXIT, self._free)):
            del self._free[glidein]
            self._leave(glidein, self.now)

    def _leave(self, glidein: Glidein, time: float) -> None:
        glidein.site.running -= 1
        self.outcome.unused += not glidein.worked
        self.outcome.idle_seconds += time - glidein.free_since


def log_uniform(chance: random.Random, bounds: tuple[float, float]) -> float:
    return math.exp(chance.uniform(math.log(bounds[0]), math.log(bounds[1])))


def make_bursts(chance: random.Random, sites: list[Site]) -> list[Burst]:
    """Jobs whose run times add up to LOAD of what the sites can do in a week."""
    bursts, work = [], LOAD * WEEK * sum(site.max_total for site in sites)
    while work > 0:
        size = round(log_uniform(chance, BURST))
        run_times = [log_uniform(chance, RUN_TIME) for _ in range(size)]
        listed = chance.sample(sites, chance.randint(*LISTED_SITES))
        allowed = listed if chance.random() < WITH_SITE_LIST else sites
        bursts.append(Burst(chance.uniform(0, WEEK), run_times, frozenset(allowed)))
        work -= sum(run_times)
    return bursts


def make_unmatchable(chance: random.Random) -> list[Burst]:
    """Jobs that require what no node has, and stay idle until their owner removes them."""
    bursts = []
    for _ in range(UNMATCHABLE_BURSTS):
        arrival, size = chance.uniform(0, WEEK), round(log_uniform(chance, UNMATCHABLE_JOBS))
        removed_at = arrival + log_uniform(chance, REMOVED_AFTER)
        bursts.append(Burst(arrival, [HOUR] * size, frozenset(), removed_at))
    return bursts
