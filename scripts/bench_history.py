"""Measures the room that reports and roll-ups take, the charts, and the opening of format 1."""

import argparse
import asyncio
import sqlite3
import statistics
import tempfile
import time
import urllib.request
from contextlib import closing
from pathlib import Path

import msgspec
import psutil
from server_rig import Server, Statsd, verdict
from varied_reports import PARTITIONS, Site

from glideway.common.storage.sqlite import open_database
from glideway.server.history import pruning
from glideway.server.history.blocks import DAY, TIERS
from glideway.server.history.keeper import WAIT_SECONDS
from glideway.server.history.rolling import roll_some
from glideway.server.settings import ServerSettings
from glideway.server.storage.migrations import MIGRATIONS
from glideway.server.storage.store import SiteRecord, Store
from glideway.server.storage.tables import reports, rollups

SITES, LIMIT = 500, ServerSettings().history_limit << 20
OTHER_BYTES = 200_000  # a site's wait predictors, at most
NEVER = 1e11


def add(store, made, received):
    seen = dict.fromkeys(PARTITIONS, received)
    store.append([(SiteRecord(name, each, 0, seen), each) for name, each in made], received)


def roll_all(store):
    with store.transaction() as database:
        while sites := reports.waiting_sites(database, NEVER, NEVER, 100):
            for site in sites:
                roll_some(database, site, NEVER)


def storage(folder, site_count, days):
    """Stores and rolls up as a server does, and scales the database's pages to 500 sites."""
    sites = {f"cluster-{n}.example.org": Site(n) for n in range(site_count)}
    began, text_bytes, rolling = 282 * TIERS[-1].block, 0, 0
    with closing(Store(folder)) as store:
        empty = store.limited_bytes()
        for start in range(began, began + days * DAY, WAIT_SECONDS):
            times = range(start, start + WAIT_SECONDS, 60)
            made = [(name, site.report(at)) for at in times for name, site in sites.items()]
            text_bytes += sum(len(msgspec.json.encode(report)) for _, report in made)
            add(store, made, start)
            rolling -= time.process_time()
            roll_all(store)
            rolling += time.process_time()
        whole, count = store.limited_bytes(), store.count_stored()
        with store.transaction() as database:
            while pruning.expire_reports(database, NEVER, NEVER):
                pass
            counted = [
                sum(each.size for each in rollups.starting_before(database, step, NEVER, 10**9))
                for step, _, _ in TIERS
            ]
        rolled = store.limited_bytes()
    scale = (rolled - empty) / sum(counted) * SITES / site_count / (days * DAY)
    tiers = [size * scale * (t.kept + t.block) for size, t in zip(counted, TIERS, strict=True)]
    each = (whole - rolled) / count
    left = (LIMIT - sum(tiers) - SITES * OTHER_BYTES) / (each * SITES * 1440)
    print(f"a report: {text_bytes / count:.0f} bytes as JSON, {each:.0f} in the database")
    print(f"rolling up: {1e6 * rolling / count:.0f} µs for each report")
    for tier, size in zip(TIERS, tiers, strict=True):
        print(f"{SITES} sites, {tier.kept // DAY} days at {tier.step} s: {size / 1e6:.0f} MB")
    # Roll-ups are cut once they take more than the reports.
    fits = sum(tiers) <= (LIMIT - SITES * OTHER_BYTES) / 2
    return verdict(f"the rest of 4 GB: {left:.2f} days of reports (goal: 1)", left >= 1 and fits)


def charts():
    """Loads each page once, since the server would reuse its data."""
    names, now, took = [f"site{n}" for n in range(6)], int(time.time()), {}
    with Server(names, asyncio.run(Statsd().start())) as server:
        with closing(Store(server.folder)) as store:
            for number, name in enumerate(names):
                site = Site(number)
                year = [site.report(at, DAY / 2) for at in range(now - 366 * DAY, now, DAY // 2)]
                hour = [site.report(at) for at in range(now - 3600, now, 60)]
                add(store, [(name, each) for each in year + hour[:40]], now)
                roll_all(store)
                add(store, [(name, each) for each in hour[40:]], now)  # the most that ever waits
        server.start()
        headers = {"Authorization": f"Bearer {server.secrets['reader']}"}
        for name in names:
            for partition in ("", *PARTITIONS):
                for span in "hour", "year":
                    query = f"name={name}&partition={partition}&span={span}"
                    url, began = f"http://127.0.0.1:{server.port}/site?{query}", time.perf_counter()
                    urllib.request.urlopen(urllib.request.Request(url, headers=headers)).read()
                    took.setdefault(span, []).append(time.perf_counter() - began)
    hour, year = statistics.median(took["hour"]), statistics.median(took["year"])
    text = f"a site's page: hour {1e3 * hour:.1f} ms, year {1e3 * year:.1f} ms"
    return verdict(f"{text}, ratio {year / hour:.2f} (goal: 2)", year <= 2 * hour)


def migration(folder, megabytes):
    body, file = msgspec.json.encode(Site(0).report(0)), folder / Store.FILE_NAME
    rows = ((f"site{n % SITES}", n, n, n, body) for n in range((megabytes << 20) // len(body)))
    open_database(file, MIGRATIONS[:1]).close()
    with closing(sqlite3.connect(file)) as database, database:
        database.executemany("INSERT INTO reports VALUES (NULL, ?, ?, ?, ?, ?)", rows)
    before, began = file.stat().st_size, time.perf_counter()
    cpu, written = time.process_time(), psutil.Process().io_counters().write_chars
    Store(folder).close()
    took, cpu = time.perf_counter() - began, time.process_time() - cpu
    share = (psutil.Process().io_counters().write_chars - written) / before  # temporary files too
    text = f"format 1, {before / 1e6:.0f} MB: opens in {took:.1f} s ({cpu:.1f} s of CPU)"
    return verdict(f"{text}, and writes {share:.1%} of its size (goal: 10%)", share <= 0.1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["storage", "charts", "migration"])
    parser.add_argument("--sites", type=int, default=4, help="from which storage is scaled")
    parser.add_argument("--days", type=int, default=3, help="from which storage is scaled")
    parser.add_argument("--megabytes", type=int, default=300, help="of the file of format 1")
    flags = parser.parse_args()
    parts = {
        "storage": lambda folder: storage(folder, flags.sites, flags.days),
        "charts": lambda _: charts(),
        "migration": lambda folder: migration(folder, flags.megabytes),
    }
    met = []
    for name, part in parts.items():
        if flags.only in (None, name):
            with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
                met.append(part(Path(folder)))
    return 0 if all(met) else 1


if __name__ == "__main__":
    raise SystemExit(main())
