"""The demo's sample sites, and the sleeping jobs that keep their queues moving."""

import json
import math
import random
from dataclasses import dataclass
from pathlib import Path

from glideway.client.schedulers.local.model import JobSpec, Phase
from glideway.client.schedulers.local.queue import LocalQueue
from glideway.client.schedulers.local.settings import LocalSettings
from glideway.common.messages.glideins import Need, Shape
from glideway.common.messages.report import Resources

_HELD_JOBS = 2
_RELEASE_CHANCE = 0.1
_DEMAND_PERIOD = 60
_MEMORY_PER_CPU = 2048


@dataclass(frozen=True)
class SampleSite:
    """A made-up site: its size, and the jobs that it gets."""

    name: str
    cpus: int
    gpus: int
    job_cpus: tuple[int, ...]
    most_jobs: int
    period: float  # seconds from one rush of jobs to the next

    @property
    def size(self) -> LocalSettings:
        return LocalSettings(cpus=self.cpus, memory=2 * _MEMORY_PER_CPU * self.cpus, gpus=self.gpus)

    def glidein_settings(self, folder: Path) -> str:
        """Returns the site's [glideins] table, and writes a start script that only sleeps."""
        (folder / "glidein.sh").write_text("#!/bin/sh\nsleep 12\n")
        return f"""
            [glideins]
            start_script = "glidein.sh"
            scratch_dir = {json.dumps(str(folder), ensure_ascii=False)}
            idle_exit = 5
            [glideins.partitions.main]
            max_total = {max(3, self.cpus // 8)}
            max_idle = 2
            walltime = "5m"
            max_cpus = 2
            gpu_only = {json.dumps(self.gpus > 0)}
        """


def sample_demand(elapsed: float) -> list[Need]:
    """Returns the demand at this time: a wave of idle jobs that dies down and returns."""
    wave = max(0, math.cos(2 * math.pi * elapsed / _DEMAND_PERIOD) + 0.5)
    return [Need(Shape(1, 1024), round(10 * wave)), Need(Shape(2, 2048, gpus=1), round(2 * wave))]


SITES = (
    SampleSite("sample-campus", cpus=8, gpus=0, job_cpus=(1, 1, 2), most_jobs=16, period=40),
    SampleSite("sample-gpu", cpus=16, gpus=4, job_cpus=(2, 4), most_jobs=9, period=55),
    SampleSite("sample-hpc", cpus=64, gpus=0, job_cpus=(4, 8, 16), most_jobs=24, period=70),
)


class Workload:
    """Keeps one sample site's local queue filled with sleeping jobs."""

    def __init__(self, site: SampleSite, state_dir: Path) -> None:
        self.queue = LocalQueue(state_dir, site.size)
        self._site = site
        self._random = random.Random(site.name)

    def feed(self, elapsed: float) -> None:
        """Tops the queue up to a level that starts high, then ebbs and flows."""
        jobs = [job for job in self.queue.read()[1] if job.name == "sample"]
        held = [job.id for job in jobs if job.state == Phase.HELD]
        tide = 0.6 + 0.4 * math.cos(2 * math.pi * elapsed / self._site.period)
        for _ in range(round(tide * self._site.most_jobs) - (len(jobs) - len(held))):
            self.queue.submit(self._job())
        if len(held) < _HELD_JOBS:
            self.queue.submit(self._job(), hold=True)
        elif self._random.random() < _RELEASE_CHANCE:
            self.queue.release(held[:1])

    def cancel(self) -> None:
        self.queue.cancel([job.id for job in self.queue.read()[1]])

    def _job(self) -> JobSpec:
        cpus = self._random.choice(self._site.job_cpus)
        return JobSpec(
            command=("sleep", str(self._random.randint(3, 12))),
            name="sample",
            resources=Resources(cpus, cpus * _MEMORY_PER_CPU, gpus=min(1, self._site.gpus)),
            folder="/",
        )
