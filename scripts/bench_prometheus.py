"""A scrape of 1,000 sites against prometheus-client alone, and how long reports wait meanwhile."""

import asyncio
import gzip
import sys
import time
import uuid
from contextlib import closing
from pathlib import Path
from statistics import median

import msgspec
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from server_rig import Server, Statsd, verdict
from tornado.httpclient import AsyncHTTPClient

from glideway.server.storage.store import SiteRecord, Store

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tests.full_report import full_report

SITES, TURNS = [f"site{number}" for number in range(1000)], 5
GOAL = 1.5  # times the CPU time of the baseline
GOAL_WAIT = 0.5  # of a scrape's time; a scrape that blocked the server would come near 1


class Ready(Collector):
    """The baseline: the samples of a scrape, already built."""

    def __init__(self, text):
        self.families = list(text_string_to_metric_families(text))

    def collect(self):
        return self.families


def fresh_report():
    fields = {"id": uuid.uuid4().hex, "time": time.time(), "interval": 3600}
    return msgspec.structs.replace(full_report(), **fields)


def scrape(server):
    request = server.request("reader", "/metrics", "http")
    request.headers["Accept-Encoding"], request.decompress_response = "gzip", False
    return AsyncHTTPClient().fetch(request)


async def report_seconds(connection):
    params = {"site": SITES[0], "report": fresh_report()}
    call = msgspec.json.encode({"jsonrpc": "2.0", "id": 1, "method": "report", "params": params})
    began = time.monotonic()
    await connection.write_message(call.decode())
    while "id" not in (reply := msgspec.json.decode(await connection.read_message())):
        pass  # an allocation
    if "result" not in reply:
        raise SystemExit(f"a report was refused: {reply}")
    return time.monotonic() - began


async def compare(server):
    ready, ours, ratios = Ready(gzip.decompress((await scrape(server)).body).decode()), [], []
    for _ in range(TURNS):
        before = server.cpu()
        await scrape(server)
        ours.append(server.cpu() - before)
        began = time.process_time()
        generate_latest(ready)
        ratios.append(ours[-1] / (time.process_time() - began))
    samples, ratio = sum(len(family.samples) for family in ready.families), median(ratios)
    print(f"{len(SITES):,} sites: {samples:,} samples in {median(ours):.2f} s of CPU time")
    return verdict(f"a scrape / prometheus-client alone: {ratio:.2f}", ratio <= GOAL)


async def hold_up(server):
    with closing(await server.connect(SITES[0])) as connection:
        alone = median([await report_seconds(connection) for _ in range(TURNS)])
        slowest, shares = [], []
        for _ in range(TURNS):
            began, running, waits = time.monotonic(), scrape(server), []
            while not running.done():
                waits.append(await report_seconds(connection))
            running.result()
            slowest.append(max(waits))
            shares.append(max(waits) / (time.monotonic() - began))
    print(f"a report: {alone * 1000:.0f} ms; slowest in a scrape: {median(slowest) * 1000:.0f} ms")
    return verdict(f"that report / the scrape: {median(shares):.2f}", median(shares) <= GOAL_WAIT)


async def main():
    with Server(SITES, await Statsd().start()) as server:
        with closing(Store(server.folder)) as store:
            records = [SiteRecord(name, fresh_report()) for name in SITES]
            store.append([(record, record.latest) for record in records], time.time())
            store.save_cursor("graphite", len(records))  # so that only scrapes cost time
        server.start()
        return all([await compare(server), await hold_up(server)])


if __name__ == "__main__":
    sys.exit(0 if asyncio.run(main()) else 1)
