"""Fills a state folder with made-up sites and a month of history, for working on the pages.

Run it as: .venv/bin/python scripts/sample_server.py FOLDER [SITES] [--pool]
Then, within three minutes: glideway server --no-auth --state-dir FOLDER
"""

import argparse
import math
import random
import runpy
import time
from contextlib import closing
from pathlib import Path

from glideway.client.monitoring.metrics import summarize
from glideway.client.snapshot import Job, Node, Snapshot, State
from glideway.common.allocation.tags import tag_prefix
from glideway.common.messages.calls import ReportCall
from glideway.common.messages.glideins import Decision, Failure, Shape
from glideway.common.messages.job_events import Start
from glideway.common.messages.jobwatch import Request, Sample, Trace
from glideway.common.messages.report import Report, Resources
from glideway.common.storage.usage import UsageTables
from glideway.common.usage.booking import add_records
from glideway.server.jobwatch.watched_jobs import WatchedJobs
from glideway.server.settings import ServerSettings
from glideway.server.sites.state import admit
from glideway.server.storage.store import Store
from glideway.server.storage.tables.allocation import save_demand

POOL = runpy.run_path(str(Path(__file__).with_name("sample_pool.py")))
SHAPE = Shape(4, 8192, 1024, 0, 72000)
# Name: scheduler, nodes, GPUs a node, and what is wrong.
SITES = {
    "sample-alder": ("slurm", 120, 0, ""),
    "sample-birch": ("htcondor", 40, 0, "failing"),
    "sample-cedar": ("slurm", 300, 4, "outage"),
    "sample-elm": ("pbs", 64, 0, "unreadable"),
    "sample-fir": ("kubernetes", 12, 8, ""),
    "sample-hazel": ("gridengine", 25, 0, "silent"),
    "sample-oak": ("lsf", 80, 2, ""),
}


def sample_report(name, scheduler, nodes, gpus, fault, at, age):
    chance, phase = random.Random(f"{name}{at}"), sum(name.encode())
    tide = sum(math.sin(at / period + phase) for period in (700, 13750, 96000)) / 3
    busy = min(1, 0.8 + 0.25 * tide + chance.uniform(-0.01, 0.01))
    idle = int(max(0, nodes * (2.5 * tide + 1.2) * chance.uniform(0.96, 1.04)))
    ours = {"own": True, "label": tag_prefix(name)} if scheduler in ("slurm", "htcondor") else {}
    groups = [
        (State.RUNNING, "main", int(nodes * 7 * busy), 4, 0, {}),
        (State.RUNNING, "long", int(nodes * busy), 4, 0, ours),
        (State.IDLE, "main", idle, 4, 900, {}),
        (State.IDLE, "long", idle // 5, 32, 7000, {}),
        (State.IDLE, "main", idle // 10, 1, 60, ours),
        (State.HELD, "main", nodes // 9, 1, 0, {}),
    ]
    jobs = [
        Job(id="1", state=state, partitions=(partition,), count=count, cpus=cpus, **more)
        for state, partition, count, cpus, _, more in groups
    ]
    for job, (*_, waited, _) in zip(jobs, groups, strict=True):
        job.memory_mb, job.eligible_at = 2048 * job.cpus, at - waited * (1.2 + tide)
    size = Resources(32 * nodes, 131072 * nodes, gpus * nodes)
    free = Resources(*(int(n * (1 - busy)) for n in (size.cpus, size.memory_mb, size.gpus)))
    node = Node(name="all", partitions=("main", "long"), total=size, unused=free, usable=True)
    total, partitions = summarize(Snapshot(time=at, jobs=jobs, nodes=[node]), name, set())
    interval = 60 if age < 3700 else 600 if age < 86400 else 14400
    total.jobs.submitted = int(nodes * chance.uniform(0.02, 0.2) * (1.2 + tide) * interval / 60)
    report = Report(id=str(at), time=at, scheduler=scheduler, total=total, partitions=partitions)
    report.interval = interval
    report.starts = [Start("main", 4, 0, 0, chance.lognormvariate(6, 1.5), 5, 3) for _ in range(3)]
    if ours:
        start = chance.choice([0, 0, 0, 0, 0, 4, 20])
        report.decisions = [
            Decision("main", SHAPE, "demand" if start else "max_idle", start, start)
        ]
        total.glideins.useful_share = 0.91
    if fault == "failing" and age < 240:
        cause = "a glidein failed a health check or its set-up"
        report.decisions = [Decision("main", SHAPE, f"back-off, paused: {cause}")]
        log = "cvmfs_config probe: Failed!\nglideway: the health check failed with code 1"
        report.failures = [Failure(at, "main", SHAPE, cause, 3, log)] if age > 100 else []
    if fault == "unreadable" and age < 700:
        report.error = "qstat exited with code 1: cannot connect to server"
    silent = (fault == "silent" and age < 1500) or (fault == "outage" and 1300 < age < 1900)
    return None if silent else report


def fill(folder, sites=SITES, ages=None, pool=False):
    """With `pool`, there is also a demand, and some sites have kinds, usage and budgets."""
    now, settings = time.time(), ServerSettings()
    if ages is None:
        ages = [*range(30 * 86400, 86400, -14400), *range(86400, 3600, -600), *range(3600, -1, -60)]
    entries = []
    used = {name: POOL["records"](name, now) for name in sites if pool and name in POOL["KINDS"]}
    for name, traits in sites.items():
        record = None
        for age in ages:
            if report := sample_report(name, *traits, now - age - 5, age):
                if name in used and age == ages[-1]:
                    report.supply, report.records_since = POOL["supply"](name), 0
                    report.budgets = POOL["budgets"](name, used[name], now)
                record, stored = admit(record, ReportCall(name, report), now, settings)
                entries.append((record, stored))
    with closing(Store(Path(folder))) as store:
        store.append(entries, now)
        if "sample-cedar" in sites:
            WatchedJobs(86400).add(store, "sample-cedar", watched_job(now), now)
        if pool:
            with store.transaction() as database:
                save_demand(database, POOL["demand"](now))
                for name, records in used.items():
                    add_records(UsageTables(database), name, records, now)


def watched_job(now):
    samples = [
        Sample(
            int(now) - 3600 + 30 * step,
            30,
            cpus=0.9 if step < 15 else 7.2 + 0.5 * math.sin(step),
            memory_mb=min(9000, 400 + 150 * step),
            read_rate=9e7 if step < 15 else 2e5,
            write_rate=6e7 if step % 30 == 29 else 1e4,
            gpus=0 if step < 15 else 0.85 + 0.1 * math.cos(step),
            gpu_memory_mb=0 if step < 15 else 31000,
        )
        for step in range(120)
    ]
    trace = Trace("cedar", "4711", "n1", Request(8, 32768, 1), samples, collected=now)
    return Report(id="watched", time=now, watched=[trace])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("sites", type=int, nargs="?", default=0, help="more, with little history")
    parser.add_argument("--pool", action="store_true", help="add demand, kinds, usage and budgets")
    flags = parser.parse_args()
    fill(flags.folder, pool=flags.pool)
    more = {f"sample-{number:04}": ("slurm", 10, 0, "") for number in range(flags.sites)}
    fill(flags.folder, more, [120, 60, 0])
