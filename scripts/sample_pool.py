"""The made-up pool of sample_server.py: its demand, and its sites' kinds, usage and budgets."""

import math
import random
from datetime import UTC, datetime

from glideway.client.glidein_settings import GlideinSettings, Kind
from glideway.client.glideins.worker.profile import profile
from glideway.common.messages.budgets import BudgetStatus
from glideway.common.messages.glideins import Cohort, Demand, Headroom, Need, Offer, Shape, Supply
from glideway.common.messages.usage import Activity, GlideinRecord, Work

HOUR, DAY = 3600, 86400
USAGE_DAYS = 130
NEEDS = [
    Need(Shape(1, 2048, 1024, 0, 4 * HOUR), 1840, 540),
    Need(Shape(4, 8192, 10240, 0, 10 * HOUR), 312, 2700),
    Need(Shape(16, 65536, 20480, 0, 12 * HOUR), 25, 9400),
    Need(Shape(2, 16384, 10240, 1, 6 * HOUR), 96, 4100),
    Need(Shape(8, 2097152, 10240, 0, 2 * HOUR), 3, 52 * HOUR),  # fits nowhere
]
KINDS = {
    "sample-alder": {
        "main": Kind(max_total=400, max_idle=40, attributes={"Region": "eu", "HAS_AVX2": True}),
        "long": Kind(max_total=60, max_cpus=32, max_memory=131072, walltime=72 * HOUR),
    },
    "sample-birch": {"main": Kind(max_total=120, cpus=4, memory=8192, os="el9")},
    "sample-cedar": {
        "main": Kind(max_total=800, max_idle=80, attributes={"Region": "us"}),
        "gpu": Kind(max_total=48, gpu_only=True, max_gpus=4, max_memory=65536),
    },
}
# For each site: a kind or None, the unit, the share that is spent, and whether it is paced.
BUDGETS = {
    "sample-alder": [(None, "core_hours", 0.45, True)],
    "sample-cedar": [(None, "core_hours", 0.3, False), ("gpu", "gpu_hours", 0.7, False)],
}
USERS = {"astro": ("user1", "user2"), "bio": ("user3",), "climate": ("user4",), "": ("user5",)}


def demand(now):
    return Demand(now, NEEDS)


def supply(site):
    settings = GlideinSettings(KINDS[site], collector="pool.example.org")
    offers = [
        Offer(name, kind.sizing, 4, 420, worker=profile(settings, site, name), cap="max_idle")
        for name, kind in KINDS[site].items()
    ]
    cohorts = [
        Cohort(name, _shape(kind), waiting=((90, kind.max_idle - 4),))
        for name, kind in KINDS[site].items()
    ]
    return Supply(
        ledger="sample", serial=1, room=Headroom(200, 1600, 16), offers=offers, cohorts=cohorts
    )


def records(site, now):
    """A few glideins of each kind for each day, all of which have ended."""
    chance = random.Random(site)
    return [
        _record(f"{name}-{day}-{number}", name, _shape(kind), now - day * DAY, chance)
        for name, kind in KINDS[site].items()
        for day in range(1, USAGE_DAYS)
        for number in range(round(len(site + name) / 4 * (1.2 + math.sin(day / 9 + len(name)))))
    ]


def budgets(site, used, now):
    """The site's budgets, whose figures agree with the records that it `used`."""
    month = datetime.fromtimestamp(now - 70 * DAY, UTC)
    start = datetime(month.year, month.month, 1, tzinfo=UTC).timestamp()
    found = []
    for kind, unit, share, pace in BUDGETS.get(site, []):
        spent = sum(
            (each.cpus if unit == "core_hours" else each.gpus)
            * max(0, each.ended - max(start, each.started))
            / HOUR
            for each in used
            if kind in (None, each.kind)
        )
        total, end = round(spent / share, -2), start + 181 * DAY
        runs_out = start + (now - start) * total / spent
        status = BudgetStatus(
            kind=kind, unit=unit, total=total, spent=spent, reserved=0, left=total - spent
        )
        status.start, status.end, status.pace = start, end, pace
        status.runs_out = runs_out if runs_out < end and not pace else None
        found.append(status)
    return found


def _shape(kind):
    largest = kind.sizing.largest
    return Shape(largest.cpus, largest.memory_mb, 10240, min(1, largest.gpus), largest.walltime)


def _record(name, kind, shape, day, chance):
    started, length = day + chance.uniform(0, 3 * HOUR), chance.uniform(6, 20) * HOUR
    joined = chance.uniform(60, 600)
    done, busy = length * chance.uniform(0.7, 0.9), length * chance.uniform(0.9, 0.98)
    [group] = chance.choices(list(USERS), weights=(8, 4, 3, 1))
    owner = {"user": chance.choice(USERS[group]), "group": group}
    work = [
        Work(joined, done, shape.cpus * chance.uniform(0.85, 1), "completed", 12, **owner),
        Work(done, busy, shape.cpus / 2, "outlasted", **owner),
    ]
    return GlideinRecord(
        id=name,
        kind=kind,
        cpus=shape.cpus,
        memory_mb=shape.memory_mb,
        gpus=shape.gpus,
        walltime=shape.walltime,
        submitted=started - chance.uniform(60, 1800),
        started=started,
        ended=started + length,
        activity=Activity(joined, work) if chance.random() > 0.02 else None,
    )
