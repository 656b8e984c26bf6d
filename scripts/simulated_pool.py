"""A week of a pool and its sites, minute by minute.

docs/operator/allocation.md describes the model.
"""

import math
import random
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile

MINUTE, HOUR = 60, 3600
WEEK = 7 * 24 * HOUR
CYCLE = MINUTE
SITES, SLOTS, MEDIAN_DELAY = 20, (50, 2000), (MINUTE, 4 * HOUR)
BURST, RUN_TIME, LOAD = (100, 5000), (10 * MINUTE, 4 * HOUR), 1 / 3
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
    just_started: list[Glidein] = field(default_factory=list)  # since the previous cycle

    def __post_init__(self) -> None:
        # The proportions of the manual's example: 500, 50 and 20.
        self.max_idle = math.ceil(self.max_total / 10)
        self.max_per_cycle = math.ceil(self.max_total / 25)


@dataclass
class Outcome:
    waits: list[float] = field(default_factory=list)
    started: int = 0
    unused: int = 0  # started, and left without having run a job
    cancelled: int = 0
    idle_seconds: float = 0


class Pool:
    """The same seed gives the same sites and jobs."""

    def __init__(self, seed: int) -> None:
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
        self.bursts = make_bursts(chance, LOAD * WEEK * sum(s.max_total for s in self.sites))
        self.now = 0
        self.idle_jobs: deque[tuple[float, float]] = deque()  # (arrival, run time)
        self.outcome = Outcome()
        self._free: dict[Glidein, None] = {}  # the longest idle first
        self._due: dict[int, list[tuple[Callable[[Glidein, float], None], Glidein, float]]]
        self._due = defaultdict(list)

    @property
    def free_slots(self) -> int:
        return len(self._free)

    def run(self, rule: Callable[[], None]) -> Outcome:
        """Goes on past the week until every job has started and every glidein has left."""
        while self.bursts or self.idle_jobs or self._due or self._free:
            self.now += CYCLE
            while self.bursts and self.bursts[-1][0] <= self.now:
                arrival, run_times = self.bursts.pop()
                self.idle_jobs.extend((arrival, run_time) for run_time in run_times)
            while events := self._due.pop(self.now // CYCLE, None):
                for happen, glidein, time in events:
                    happen(glidein, time)
            self._match()
            self._let_idle_leave()
            rule()
            for site in self.sites:
                site.just_started = []
            if self.now > 2 * WEEK and self.idle_jobs:
                raise SystemExit("jobs were still idle a week after the last arrived")
        return self.outcome

    def submit(self, site: Site, count: int) -> list[Glidein]:
        glideins = [Glidein(site, self.now) for _ in range(count)]
        for glidein in glideins:
            site.waiting[glidein] = None
            delay = site.chance.lognormvariate(math.log(site.median_delay), DELAY_SIGMA)
            self._at(self.now + delay, self._start, glidein)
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
        if time - glidein.started < RETIRE_AFTER:
            self._free[glidein] = None
        else:
            self._leave(glidein, time)

    def _match(self) -> None:
        """The oldest jobs go to free glideins that are picked at random."""
        if not self.idle_jobs:
            return
        number = min(len(self.idle_jobs), len(self._free))
        for glidein in self.chance.sample(list(self._free), number):
            arrival, run_time = self.idle_jobs.popleft()
            del self._free[glidein]
            glidein.worked = True
            self.outcome.waits.append(self.now - arrival)
            self.outcome.idle_seconds += self.now - glidein.free_since
            self._at(self.now + run_time, self._offer, glidein)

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


def make_bursts(chance: random.Random, work: float) -> list[tuple[float, list[float]]]:
    """Arrival and run times that add up to `work` seconds, the latest burst first."""
    bursts = []
    while work > 0:
        size = round(log_uniform(chance, BURST))
        run_times = [log_uniform(chance, RUN_TIME) for _ in range(size)]
        bursts.append((chance.uniform(0, WEEK), run_times))
        work -= sum(run_times)
    return sorted(bursts, reverse=True)
