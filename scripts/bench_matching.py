"""Times the server's cycle of reading, matching and allocating for a very large pool.

The baseline is `condor_status -af` and `condor_q -af`. It needs a testbed of its own:

    scripts/bench matching [--divide N] [--free SHARE] [--cycles N]
"""

import argparse
import asyncio
import contextlib
import json
import math
import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import htcondor2
import matching_pool
import msgspec
import psutil
from benchtools import call
from msgspec.structs import replace
from server_crowd import Crowd
from server_rig import Reporter, Server, Statsd, full_report, verdict

from glideway.client.settings import ClientSettings
from glideway.common.messages.glideins import Allocation
from glideway.server.matching.seen_workers import SeenWorkers
from glideway.server.sources.pool import jobs, slots
from glideway.server.storage.store import Store

MAX_RATIO, MAX_MEGABYTES = 3, 1000
JOBS_PER_CLASS = 200
STAGES = ("read", "match", "allocate")
SETTINGS = 'collector = "127.0.0.1"\ndemand_interval = "20s"'
# What the server reads, with the attributes that these jobs and slots ask of each other.
CONDOR_STATUS = [
    *("condor_status", "-af", *dict.fromkeys(slots.WORKER_ATTRIBUTES + slots.FREE_SLOT_ATTRIBUTES)),
    *("Arch", "OpSys", "HasFileTransfer", "FileSystemDomain", "AvailableGPUs", "GLIDEIN_Site"),
    *("Machine", "OpSysAndVer", *matching_pool.REPOSITORIES, matching_pool.MISSPELT),
]
CONDOR_Q = [
    *("condor_q", "-allusers", "-af", *jobs.SHAPE_ATTRIBUTES, *jobs.TIME_ATTRIBUTES),
    *("Requirements", "Owner", "RequireGPUs", "FileSystemDomain", "AcctGroup"),
    *("DESIRED_Sites", "UNDESIRED_Sites"),
]


class TimedReporter(Reporter):
    def __init__(self, statsd):
        super().__init__(full_report(3), statsd)
        self.seconds = []

    async def send(self, *arguments):
        began = time.perf_counter()
        await super().send(*arguments)
        self.seconds.append(time.perf_counter() - began)


def run(command):
    """The seconds that a command takes, and the number of lines that it prints."""
    with tempfile.TemporaryFile() as output:
        began = time.perf_counter()
        subprocess.run(command, stdout=output, check=True)
        seconds = time.perf_counter() - began
        output.seek(0)
        return seconds, sum(1 for _ in output)


def baseline(expected):
    (status, slot_count), (queue, job_count) = run(CONDOR_STATUS), run(CONDOR_Q)
    if (slot_count, job_count) != (expected["glideins"], expected["jobs"]):
        sys.exit(f"the pool has {slot_count} slots and {job_count} jobs; use a fresh testbed")
    print(f"condor_status -af {status:.1f} s, condor_q -af {queue:.1f} s", flush=True)
    return status + queue


def remember_workers(server, supplies):
    """A reading samples only 100 kinds, so the server starts as after a restart, knowing all."""
    offers = [(site, offer) for site in supplies for offer in supplies[site].offers]
    first_of_kind = f"int(substr(GlidewayId, 7)) < {len(offers)}"
    ads = htcondor2.Collector().query(htcondor2.AdType.Startd, first_of_kind)
    seen = SeenWorkers({})
    seen.learn([slots.sample_of(ad) for ad in ads], offers, set(), time.time())
    with contextlib.closing(Store(server.folder)) as store, store.transaction():
        store.save_seen_workers(seen.take_unsaved(time.time()))


def megabytes(process):
    """The resident memory of a process and its children. Shared pages count for each."""
    total = 0
    for each in [process, *process.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            # A child that has yet to load its program would show its parent's memory again.
            if each is process or each.cmdline() != process.cmdline():
                total += each.memory_info().rss
    return total / 1e6


def cycles(log, kinds):
    """For each reading that was matched with all kinds and allocated, the first of each stage."""
    readings = {}
    for line in map(json.loads, log.read_text().split("\n")[:-1]):
        if line["stage"] != "allocate" or line["counts"]["kinds"] == kinds:
            readings.setdefault(line["reading"], {}).setdefault(line["stage"], line)
    return [cycle for cycle in readings.values() if len(cycle) == len(STAGES)]


async def watch(server, log, kinds, count):
    """Waits for a cold cycle and `count` steady ones. Returns them, and the peak of memory."""
    peak, deadline = 0, time.monotonic() + 200 * (1 + count)
    while len(found := cycles(log, kinds)) <= count:
        if time.monotonic() > deadline:
            sys.exit(f"MISS: only {len(found)} cycles ended in time")
        peak = max(peak, megabytes(server.process))
        await asyncio.sleep(0.1)
    return found, peak


async def ask(server, site, supply):
    with contextlib.closing(await server.connect(site)) as connection:
        answer = await call(connection, "allocation", {"site": site, "supply": supply})
    return msgspec.convert(answer, Allocation)


def judge_count(name, counted, expected):
    leeway = 0.02 if "free" in name else 0  # slots change while they are read
    is_right = math.isclose(counted, expected, rel_tol=leeway)
    return verdict(f"{counted:,} of {expected:,} {name} counted", is_right)


def judge_grants(sites, classes, allocations):
    """Checks the glideins that are sized for one class, and so tell which it is."""
    by_shape = {replace(each.shape, walltime=0): each for each in classes}
    granted = [
        (site, by_shape[replace(grant.shape, walltime=0)])
        for site, allocation in zip(sites, allocations, strict=True)
        for grant in allocation.grants
        if grant.start and grant.kind != "node"
    ]
    wrong = sum(not site.runs(each) for site, each in granted)
    listed = sum(bool(each.desired) for _, each in granted)
    learnt = sum(bool(each.repository or each.capability) for _, each in granted)
    paused = [allocation.pause for allocation in allocations if allocation.pause]
    return verdict(
        f"{len(granted):,} grants: {listed:,} for jobs with a site list, {learnt:,} for jobs that"
        f" need CVMFS or a GPU, {wrong} at a wrong site; {len(paused)} sites paused"
        + "".join(f": {reason}" for reason in set(paused)),
        listed > 0 and learnt > 0 and not wrong and not paused,
    )


def judge_waits(what, seconds):
    median, limit = statistics.median(seconds), ClientSettings.network_timeout
    return verdict(
        f"{len(seconds):,} {what} answered in {median:.3f} s,"
        f" p95 {sorted(seconds)[int(0.95 * len(seconds))]:.3f}, slowest {max(seconds):.2f}"
        f" (goal: under {limit})",
        max(seconds) < limit,
    )


async def measure(sites, classes, supplies, expected, count):
    """Runs the server. Returns the seconds of a cold and a steady cycle, and if all was well."""
    statsd = await Statsd().start()
    with Server(supplies, statsd, SETTINGS) as server:
        remember_workers(server, supplies)
        (log := server.folder / "stages").touch()
        server.command[1:3] = [Path(__file__).with_name("timed_server.py"), log]
        server.start()
        began, reporter = time.time(), TimedReporter(statsd)
        crowd = Crowd(server, reporter, supplies)
        await crowd.join(list(supplies))
        reporter.seconds.clear()
        (cold, *steady), peak = await watch(server, log, expected["kinds"], count)
        await crowd.leave()
        allocations = await asyncio.gather(*(ask(server, *pair) for pair in supplies.items()))
    cold_seconds = cold["allocate"]["ended"] - began
    print(f"cold: all kinds allocated {cold_seconds:.1f} s after the server's start")
    totals = []
    for cycle in steady:
        seconds = {stage: cycle[stage]["ended"] - cycle[stage]["began"] for stage in STAGES}
        totals.append(sum(seconds.values()))
        stages = " + ".join(f"{stage} {seconds[stage]:.1f}" for stage in STAGES)
        whole = cycle["allocate"]["ended"] - cycle["read"]["began"]
        print(f"steady: {stages} = {totals[-1]:.1f} s; {whole:.1f} s with the pause between rounds")
    counts = steady[-1]["allocate"]["counts"]
    met = [
        *(judge_count(name, counts[name], number) for name, number in expected.items()),
        judge_grants(sites, classes, allocations),
        judge_waits("reports", reporter.seconds),
        judge_waits("calls for an allocation", [wait for wait, _ in crowd.allocations]),
        verdict(f"peak memory {peak:.0f} MB (goal: under {MAX_MEGABYTES})", peak < MAX_MEGABYTES),
    ]
    return cold_seconds, statistics.median(totals), all(met)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--divide", type=int, default=1, help="make the pool this much smaller")
    parser.add_argument("--free", type=float, default=0.2, help="the share of slots with room")
    parser.add_argument("--cycles", type=int, default=3, help="how many steady ones to time")
    options = parser.parse_args()
    if socket.gethostname() != "testbed":
        sys.exit("this adds users, jobs and slots; run it as `scripts/bench matching`")
    sites = matching_pool.make_sites(500 // options.divide)
    classes = matching_pool.make_classes(1000 // options.divide, sites)
    supplies = {site.name: matching_pool.make_supply(site, classes) for site in sites}
    matching_pool.configure()
    matching_pool.submit(classes, JOBS_PER_CLASS)
    workers = matching_pool.Workers(sites, supplies, 100_000 // options.divide, options.free)
    workers.advertise()
    multiprocessing.get_context("fork").Process(target=workers.keep_changing, daemon=True).start()
    expected = {
        "jobs": len(classes) * JOBS_PER_CLASS,
        "classes": len(classes),
        "glideins": 100_000 // options.divide,
        "matched free slots": round(options.free * 100_000 / options.divide),
        "kinds": sum(len(supply.offers) for supply in supplies.values()),
    }
    before = baseline(expected)
    cold, steady, met = asyncio.run(measure(sites, classes, supplies, expected, options.cycles))
    usual = statistics.mean([before, baseline(expected)])
    ratio = steady / usual
    print(f"load average {os.getloadavg()[1]:.1f} on {os.cpu_count()} cores")
    print(f"the cold start takes {cold / usual:.2f} times the baseline")
    text = f"a steady cycle takes {ratio:.2f} times the baseline (goal: at most {MAX_RATIO})"
    if not (verdict(text, ratio <= MAX_RATIO) and met):
        sys.exit(1)


if __name__ == "__main__":
    main()
