"""The size of a year's accounting, and the time of its report by month and site.

A share of the sites goes through the server's storing code, call by call, for the whole year. The
size is theirs, scaled to all sites. Their daily sums are then copied for the other sites, and the
report is timed on that full table.
"""

import argparse
import itertools
import random
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import msgspec
from msgspec.structs import replace

from glideway.common.messages.usage import Activity, GlideinRecord, UsageQuery, Work
from glideway.common.storage.usage import AMOUNTS, UsageTables
from glideway.common.usage import booking, queries
from glideway.common.usage.amounts import DAY
from glideway.common.usage.records import from_row
from glideway.server.settings import ServerSettings
from glideway.server.storage.store import Store
from glideway.server.usage.totals import Totals

SITES, DAILY_GLIDEINS, DAYS = 500, 10_000, 365
START = 1_767_225_600  # 2026-01-01
MAX_MB, MAX_RATIO = 500, 2
KINDS = {"cpu": (1, 0), "multicore": (8, 0), "gpu": (2, 1), "whole-node": (64, 0)}
USERS = [(f"group_icecube.wg{n % 12:02}", f"user{n:03}@icecube.example.org") for n in range(300)]
WEIGHTS = [1 / (rank + 1) for rank in range(len(USERS))]  # a few users run most of the jobs


def glidein(seeded, number, day):
    """Returns a glidein of 1 to 24 hours, which ran up to 200 jobs of 1 to 5 users."""
    (kind,) = seeded.choices(list(KINDS), (5, 3, 2, 1))
    cpus, gpus = KINDS[kind]
    started, length = START + day * DAY + seeded.randrange(DAY), seeded.randrange(3600, DAY)
    joined, users = (
        seeded.randrange(20, 300),
        seeded.choices(USERS, WEIGHTS, k=seeded.randint(1, 5)),
    )
    cuts = sorted(seeded.sample(range(joined, length), seeded.randint(2, 21)))
    work = []
    for start, end in itertools.pairwise(cuts):
        group, user = seeded.choice(users)
        fate = "outlasted" if end == cuts[-1] and seeded.random() < 0.3 else "completed"
        cores = cpus * seeded.uniform(0.7, 1)
        work.append(Work(start, end, cores, fate, seeded.randint(1, 10), user, group))
    return GlideinRecord(
        id=f"{number + 40_000_000}@{started - 600}",
        kind=kind,
        job=str(number + 40_000_000),
        node=f"node{seeded.randrange(2000):04}.cluster.example.org",
        cpus=cpus,
        memory_mb=4000 * cpus,
        gpus=gpus,
        walltime=DAY,
        submitted=started - 600,
        started=started,
        ended=started + length,
        outcome="finished",
        activity=Activity(joined, work),
    )


def fill(store, sites):
    """Sends each glidein when it starts and when it ends, and prunes as the days go by."""
    seeded, retention = random.Random(1), ServerSettings().retention
    calls, count, took = [], 0, 0
    for day in range(DAYS):
        for site in sites * (DAILY_GLIDEINS // SITES):
            sent = msgspec.json.encode(glidein(seeded, count := count + 1, day))
            record = msgspec.json.decode(sent, type=GlideinRecord)
            running = replace(record, ended=None, outcome="", activity=None)
            calls += [(record.started, site, running), (record.ended, site, record)]
        midnight = START + (day + 1) * DAY
        due = sorted((call for call in calls if call[0] < midnight), key=lambda call: call[0])
        calls = [call for call in calls if call[0] >= midnight]
        began = time.process_time()
        with store.transaction() as database:
            tables = UsageTables(database)
            for now, site, record in due:
                booking.add_records(tables, site, [record], now)
            while booking.prune(tables, midnight, retention):
                pass
        took += time.process_time() - began
    print(f"stored {count:,} glideins of {len(sites)} sites, in {took / count * 1e3:.2f} ms each")


def copy_sums(store, sites):
    columns = ", ".join(["kind", "month", *AMOUNTS])
    copy = f"INSERT INTO usage_days SELECT day, ?, {columns} FROM sample WHERE site = ?"
    with store.transaction() as database:
        database.execute("CREATE TEMP TABLE sample AS SELECT * FROM usage_days")
        others = range(len(sites), SITES)
        database.executemany(copy, [(site_name(n), sites[n % len(sites)]) for n in others])


def site_name(number):
    return f"university-{number:03}"


def timed(store, work):
    began = time.process_time()
    with store.transaction() as database:
        result = work(database)
    return time.process_time() - began, result


def measure(folder, sampled):
    sites = [site_name(number) for number in range(sampled)]
    Store(folder).close()
    empty = (folder / Store.FILE_NAME).stat().st_size
    with closing(Store(folder)) as store:
        fill(store, sites)
    megabytes = (empty + (store.file.stat().st_size - empty) * SITES / sampled) / 1e6
    print(f"size for {SITES} sites: {megabytes:.0f} MB (goal: under {MAX_MB})")

    query, now = UsageQuery(since=START, by=["month", "site"]), START + DAYS * DAY - 1
    with closing(Store(folder)) as store:
        copy_sums(store, sites)
        copy_running(store, sites, now)
        reads, reports = [], []
        for _ in range(5):
            took, rows = timed(store, lambda db: len(bare_read(db)))
            reads.append(took)
            took, table = timed(store, lambda db: queries.usage_table(UsageTables(db), query, now))
            reports.append(took)
        start, _ = timed(store, lambda database: Totals(UsageTables(database)))
    read, report = statistics.median(reads), statistics.median(reports)
    print(f"a bare read of {rows:,} rows: {read:.2f} s")
    print(f"the report's {len(table.rows):,} rows: {report:.2f} s")
    print(f"report / bare read: {report / read:.2f} (goal: at most {MAX_RATIO})")
    print(f"the totals at the server's start / bare read: {start / read:.2f}")
    return megabytes < MAX_MB and report / read <= MAX_RATIO


def copy_running(store, sites, now):
    """Gives the other sites running glideins too, since the report works out each of those."""
    with store.transaction() as database:
        tables = UsageTables(database)
        running = {site: [from_row(row).sent for row in tables.running(site)] for site in sites}
        for number in range(len(sites), SITES):
            booking.add_records(tables, site_name(number), running[sites[number % len(sites)]], now)


def bare_read(database):
    days = database.execute("SELECT * FROM usage_days").fetchall()
    return days + database.execute("SELECT * FROM usage_records WHERE running = 1").fetchall()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sites", type=int, default=10, help=f"how many of the {SITES} are stored call by call"
    )
    sampled = parser.parse_args().sites
    if not 1 <= sampled <= SITES:
        parser.error(f"--sites must be from 1 to {SITES}")
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if measure(Path(scratch), sampled) else 1)
