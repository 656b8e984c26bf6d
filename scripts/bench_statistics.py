"""The CPU cost of the statistics with TOOLS tools on each of 100 destinations (default: 5000)."""

import random
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import psutil

from glideway.common.messages.job_events import Finished
from glideway.common.messages.report import Report
from glideway.server.settings import ServerSettings
from glideway.server.statistics.store import StatisticsStore
from glideway.server.storage.store import Store

SHED = "toolshed.g2.bx.psu.edu/repos/iuc"


def best(work: Callable[[], object], number: int = 1) -> float:
    return min(timeit.repeat(work, timer=time.process_time, number=number, repeat=2)) / number


def measure(folder: Path, tools: list[str]) -> None:
    settings, store, seeded = ServerSettings(state_dir=folder), Store(folder), random.Random(1)
    statistics_store = StatisticsStore(settings, store)

    def report(site: str, names: list[str]) -> None:
        jobs = [
            Finished(seeded.lognormvariate(4, 2), seeded.lognormvariate(6, 2), n) for n in names
        ]
        with statistics_store.editing(store, time.time()) as edit:
            edit.add_report(site, Report(id="r", time=time.time(), finished=jobs))

    report("site0", tools)
    with store.transaction() as database:
        for table, columns in (
            ("statistics", "source, summary, detail"),
            ("job_days", "day, tally"),
        ):
            copy = f"SELECT ?, tool, {columns} FROM {table} WHERE destination = 'site0'"
            database.executemany(
                f"INSERT INTO {table} {copy}", [(f"site{n}",) for n in range(1, 100)]
            )
    print(f"disk: {store.file.stat().st_size >> 20} MB")
    before = psutil.Process().memory_info().rss
    statistics_store = StatisticsStore(settings, store)
    print(f"memory: {(psutil.Process().memory_info().rss - before) >> 20} MB")
    for count in (10, 2000):
        took = best(lambda names=tools[:count]: report("site0", names))
        print(f"a report of {count} tools: {took * 1e3:.1f} ms")

    with store.transaction() as database:
        scan = best(lambda: database.execute("SELECT * FROM statistics").fetchall())
    start = best(lambda: StatisticsStore(settings, store))
    print(f"start: {start:.2f} s, {start / scan:.1f} times a bare read of the table")

    plain, tool = dict.fromkeys(tools), tools[0]
    bare = best(lambda: plain.get(tool), 100_000)
    for what, asked in (("a known tool", tool), ("a new version", f"{tool}.1")):
        took = best(lambda asked=asked: statistics_store.statistics.summaries(asked), 100_000)
        print(f"summaries of {what}: {took * 1e6:.2f} µs, {took / bare:.1f} times dict.get")


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 5000
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), [f"{SHED}/repo{n}/tool{n}/1.0" for n in range(count)])
