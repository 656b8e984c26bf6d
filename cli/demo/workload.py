"""The demo's sample sites, and the sleeping jobs that keep their queues moving."""

import json
import math
import random
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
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
_BUDGET_DAYS = 30
_BIG_MEMORY = 24576  # only the broken site's glideins have that much
_TOO_MANY_CPUS = 512

# The last line is in the format of client/glideins/activity/lines.py, and feeds the accounting.
_START_SCRIPT = """#!/bin/sh
# Stands in for a worker: it starts up, runs one sample job that sleeps, and idles.
if [ $(($$ % 3)) = 0 ]; then group=sample-biology; else group=sample-physics; fi
sleep 1
sleep 9
sleep 2
echo "glideway-jobs all joined=1 completed,1,10,$((9 * CPUS)),1,sample-user,$group end"
"""
_HEALTH_CHECK = """#!/bin/sh
echo "This sample health check fails on purpose, to show a site in trouble."
exit 1
"""


@dataclass(frozen=True)
class SampleSite:
    """A made-up site: its size, and the jobs that it gets."""

    name: str
    cpus: int
    gpus: int
    job_cpus: tuple[int, ...]
    most_jobs: int
    period: float  # seconds from one rush of jobs to the next
    glidein_cpus: int = 2  # the most
    broken: bool = False  # its glideins fail their health check
    core_hours: int | None = None  # its budget

    @property
    def size(self) -> LocalSettings:
        return LocalSettings(cpus=self.cpus, memory=2 * _MEMORY_PER_CPU * self.cpus, gpus=self.gpus)

    def glidein_settings(self, folder: Path) -> str:
        """Returns the site's [glideins] table, and writes the scripts that it names."""
        (folder / "glidein.sh").write_text(_START_SCRIPT)
        (folder / "sample-check.sh").write_text(_HEALTH_CHECK)
        return f"""
            [glideins]
            start_script = "glidein.sh"
            scratch_dir = {json.dumps(str(folder), ensure_ascii=False)}
            idle_exit = 5
            health_checks = {json.dumps(["sample-check.sh"] if self.broken else [])}
            {self._budget()}
            [glideins.partitions.main]
            max_total = {max(3, self.cpus // 8)}
            max_idle = 2
            walltime = "5m"
            max_cpus = {self.glidein_cpus}
            {f"min_memory = {_BIG_MEMORY}" if self.broken else ""}
            max_memory = {_BIG_MEMORY if self.broken else _MEMORY_PER_CPU * 8}
            gpu_only = {json.dumps(self.gpus > 0)}
        """

    def _budget(self) -> str:
        if self.core_hours is None:
            return ""
        today = datetime.now(UTC).date()
        period = f"from = {today}, until = {today + timedelta(_BUDGET_DAYS)}"
        return f"budget = {{ core_hours = {self.core_hours}, {period} }}"


def sample_demand(elapsed: float) -> list[Need]:
    """Returns the demand at this time: a wave that dies down and returns, and jobs that stay."""
    wave = max(0, math.cos(2 * math.pi * elapsed / _DEMAND_PERIOD) + 0.5)
    return [
        Need(Shape(1, 1024), round(10 * wave)),
        Need(Shape(2, 2048, gpus=1), round(2 * wave)),
        Need(Shape(16, 8192), 2 + round(2 * wave)),
        Need(Shape(2, _BIG_MEMORY), 3),
        Need(Shape(_TOO_MANY_CPUS, 4096), 1),
    ]


SITES = (
    SampleSite("sample-campus", cpus=8, gpus=0, job_cpus=(1, 1, 2), most_jobs=16, period=40),
    SampleSite("sample-gpu", cpus=16, gpus=4, job_cpus=(2, 4), most_jobs=9, period=55),
    SampleSite(
        "sample-hpc",
        cpus=192,
        gpus=0,
        job_cpus=(8, 16, 32),
        most_jobs=24,
        period=70,
        glidein_cpus=16,
        core_hours=20_000,
    ),
    SampleSite(
        "sample-broken", cpus=24, gpus=0, job_cpus=(1, 2), most_jobs=5, period=45, broken=True
    ),
)
SAMPLES_NOTE = (
    "This is a demo, and its troubles are samples: the glideins of sample-broken fail on purpose, "
    f"a job of {_TOO_MANY_CPUS} CPUs fits nowhere, and sample-hpc has a made-up budget."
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
