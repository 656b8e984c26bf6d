"""How long a scrape takes, and the longest that it holds up the server's event loop."""

import asyncio
import gzip
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from tornado.httpclient import AsyncHTTPClient

from glideway.server.service import Service
from glideway.server.settings import ServerSettings
from glideway.server.storage.store import SiteRecord, Store

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tests.full_report import full_report
from tests.support import free_port


async def measure(sites: int, folder: Path) -> str:
    with closing(Store(folder)) as store:
        records = [SiteRecord(str(number), full_report()) for number in range(sites)]
        store.append([(record, record.latest) for record in records], time.time())
    with closing(Service(ServerSettings(state_dir=folder, no_auth=True))) as service:
        port = free_port()
        server = service.application().listen(port, "127.0.0.1")
        began, longest = time.monotonic(), 0.0
        scrape = AsyncHTTPClient().fetch(
            f"http://127.0.0.1:{port}/metrics",
            headers={"Accept-Encoding": "gzip"},
            decompress_response=False,
            request_timeout=120,
        )
        while not scrape.done():
            before = time.monotonic()
            await asyncio.sleep(0.001)
            longest = max(longest, time.monotonic() - before)
        took = time.monotonic() - began
        server.stop()
    lines = gzip.decompress(scrape.result().body).count(b"\n")
    pause = f"longest pause {longest * 1000:.0f} ms ({longest / took:.1%})"
    return f"{sites:,} sites: {lines:,} lines in {took:.2f} s; {pause}"


if __name__ == "__main__":
    for count in (100, 10_000):
        with tempfile.TemporaryDirectory() as temporary:
            print(asyncio.run(measure(count, Path(temporary))))
