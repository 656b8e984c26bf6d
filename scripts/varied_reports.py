"""Generates the reports of a busy site of three partitions, with the variety of real ones.

Every count drifts, and every time is drawn anew, so the reports compress no better than a real
site's. No partition is ever empty or idle, which would make them smaller.
"""

import random

from glideway.common.messages.glideins import Counted, Decision, Shape
from glideway.common.messages.job_events import Finished, Start
from glideway.common.messages.report import (
    Amount,
    Capacity,
    QueueMetrics,
    Report,
    Requested,
    Resources,
    Section,
    SizeClass,
)

PARTITIONS = ("cpu", "gpu", "himem")
WALLTIMES = (3600, 14400, 86400, 172800)


class Site:
    def __init__(self, seed):
        self._chance = chance = random.Random(seed)
        self._sizes = {name: chance.lognormvariate(6, 1) for name in PARTITIONS}
        self._sizes[""] = sum(self._sizes.values())
        self._levels, self._totals = {}, {}

    def report(self, time, interval=60):
        chance = self._chance
        starts = [
            Start(
                chance.choice(PARTITIONS),
                2 ** chance.randrange(5),
                0,
                chance.choice(WALLTIMES),
                round(chance.lognormvariate(6, 2), 1),
                chance.randrange(60),
            )
            for _ in range(chance.randrange(20))
        ]
        finished = [Finished(s.wait, self._seconds(5000), "", s.partition) for s in starts[::2]]
        counted = Counted(*(chance.randrange(5000) for _ in range(5)))
        start = chance.randrange(4)
        return Report(
            id=chance.randbytes(12).hex(),
            time=time + chance.random(),
            interval=interval,
            scheduler="slurm",
            read_seconds=round(chance.random(), 3),
            total=self._section(""),
            partitions={name: self._section(name) for name in PARTITIONS},
            decisions=[Decision("cpu", Shape(8, 16000), "demand", start, start, counted=counted)],
            starts=starts,
            finished=finished,
        )

    def _section(self, name):
        chance, size = self._chance, self._sizes[name]
        cpus, free = int(8 * size), self._drift((name, "free"), size)
        return Section(
            self._queue((name, "jobs"), size),
            self._queue((name, "glideins"), size / 5),
            Capacity(Amount(cpus, free), Amount(4000 * cpus, 3871 * free), Amount(16, free % 16)),
            [Resources(64, 256000, 0), Resources(32, 512000, 4)],
            False,
            [
                SizeClass(
                    2**n, False, chance.randrange(200), *self._waits(), chance.randrange(9999)
                )
                for n in range(chance.randrange(1, 6))
            ],
            [chance.randrange(int(size) + 1) for _ in range(12)],
        )

    def _queue(self, key, size):
        chance = self._chance
        running, idle = self._drift((key, "running"), size), self._drift((key, "idle"), size)
        submitted = int(chance.expovariate(50 / size))
        self._totals[key] = self._totals.get(key, 10**5) + submitted
        shortest, mean, longest = self._waits()
        return QueueMetrics(
            submitted=submitted,
            submitted_total=self._totals[key],
            running=running,
            idle=idle,
            held=self._drift((key, "held"), size / 10),
            min_idle_time=shortest,
            avg_idle_time=mean,
            max_idle_time=longest,
            requested=Requested(self._resources(running), self._resources(idle)),
        )

    def _drift(self, key, size):
        self._levels[key] = level = 0.99 * self._levels.get(key, 0) + self._chance.gauss(0, 0.08)
        return int(size * 2**level)

    def _resources(self, jobs):
        cpus = int(jobs * self._chance.uniform(3, 5))
        return Resources(cpus, int(cpus * self._chance.uniform(2000, 4000)), jobs // 20)

    def _waits(self):
        return sorted(self._seconds(mean) for mean in (60, 4000, 50000))

    def _seconds(self, mean):
        return round(self._chance.expovariate(1 / mean), 2)
