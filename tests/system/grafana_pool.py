"""Twenty minutes of a made-up pool, in which no two series have the same value."""

import time
import uuid
import zlib

import msgspec

from glideway.common.messages.budgets import BudgetStatus
from glideway.common.messages.jobwatch import Request, Sample, Trace
from glideway.common.messages.report import Report, Section
from glideway.server.sinks.demand import DemandMetrics
from tests.server.sinks.support import glidein

START = int(time.time() - 1800) // 7200 * 7200  # a step of every archive begins here
MINUTES = range(-1, 20)
END = START + 60 * MINUTES.stop - 1
SITES = {"cedar": 2, "Île de France.1": 25, "42": 47}  # the second at which each reports
PARTITIONS = ["main", "gpu.big"]
RESOURCES = ["cpus", "memory_mb", "gpus"]
ODD_MINUTE, SWING = 12, 900  # the longest wait rises and the shortest falls, once
BUSY_MINUTES = range(8, 20)  # jobs are submitted in these
NODES = {"n1": 1, "n2.example.org": 2}  # with their share of the job
PEAK = 5000
DAY = 86400
TODAY = START // DAY * DAY
KINDS = [None, "gpu.big"]  # that have budgets; None is the whole site
UNITS = ["core_hours", "gpu_hours"]
AMOUNTS = ["total", "spent", "reserved", "left"]


def level(site, section, metric):
    return 1000 + zlib.crc32(f"{site} {section} {metric}".encode()) % 100_000


def section(site, name, minute):
    def levels(group, *metrics):
        return {metric: level(site, name, f"{group}.{metric}") for metric in metrics}

    def queue(scope):
        waits = [f"{kind}_idle_time" for kind in ("min", "avg", "max")]
        numbers = levels(scope, "running", "idle", "held", "submitted", *waits)
        so_far = sum(busy <= minute for busy in BUSY_MINUTES)
        numbers["submitted_total"] = 7000 + so_far * numbers["submitted"]
        numbers["submitted"] *= minute in BUSY_MINUTES
        numbers["max_idle_time"] += SWING * (minute == ODD_MINUTE)
        numbers["min_idle_time"] -= SWING * (minute == ODD_MINUTE)
        asked = {s: levels(f"{scope}.requested.{s}", *RESOURCES) for s in ("running", "idle")}
        return {**numbers, "requested": asked}

    capacity = {each: levels(f"capacity.{each}", "total", "free") for each in RESOURCES}
    glideins = queue("glideins") | {"useful_share": 0.75 if name == "total" else None}
    return msgspec.convert(
        {"jobs": queue("jobs"), "glideins": glideins, "capacity": capacity}, Section
    )


def site_report(site, minute, partitions=PARTITIONS):
    return Report(
        id=uuid.uuid4().hex,
        time=START + 60 * minute + SITES[site],
        total=section(site, "total", minute),
        partitions={name: section(site, name, minute) for name in partitions},
        budgets=[budget(site, kind, unit) for kind in KINDS for unit in UNITS],
    )


def budget(site, kind, unit):
    numbers = {name: level(site, kind, f"{unit}.{name}") for name in [*AMOUNTS, "runs_out"]}
    return BudgetStatus(kind=kind, unit=unit, **numbers)


def usage_rounds():
    """The records that reach the server before each time that it sends the usage.

    The second round corrects an estimate that spanned three days, and brings a record 20 days late.
    """
    first = [
        (site, glidein(f"g{days}", TODAY - days * DAY + 20 * 3600, hours))
        for site, hours in SITES.items()
        for days in (3, 9, 45, 400)
    ]
    guess = glidein("guess", TODAY - 12 * DAY, 60, estimate=True)
    second = [glidein("guess", TODAY - 12 * DAY, 1), glidein("late", TODAY - 20 * DAY, 5)]
    return [[*first, ("cedar", guess)], [("cedar", record) for record in second]]


def demand(at):
    numbers = {name: level("pool", "demand", name) for name in DemandMetrics.__struct_fields__}
    numbers["max_idle_time"] += SWING * (at == START + 60 * ODD_MINUTE)
    return DemandMetrics(**numbers)


def trace(cluster, job, node, share):
    def sample(minute):
        memory = PEAK if minute == ODD_MINUTE else 1000
        used = (3, memory, 200, 70, 0.5, 600)
        return Sample(START + 60 * minute, 60, *(share * each for each in used))

    requested = Request(cpus=4 * share, memory_mb=8000 * share, gpus=2 * share)
    return Trace(cluster, job, node, requested, [sample(minute) for minute in MINUTES])


def jobs_report():
    """The job that the tests look at, and two that must not leak into it."""
    report = site_report("cedar", MINUTES[-1])
    report.watched = [trace("alpha", "101", node, share) for node, share in NODES.items()]
    report.watched += [trace("alpha", "1010", "n1", 5), trace("beta", "101", "n1", 7)]
    return report
