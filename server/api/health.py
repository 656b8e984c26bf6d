"""`/health` and `/ready`. They need no token, so they reveal nothing about sites or this host."""

import asyncio
import time

from tornado.web import RequestHandler

from glideway.common.errors import StateError
from glideway.server.standby import Standby
from glideway.server.storage.store import Store, StoreThread

_REUSE_SECONDS, _TIMEOUT_SECONDS = 1, 5


class DiskProbe:
    """Checks that the disk takes a commit. However many ask, it commits at most once a second."""

    def __init__(self, store: StoreThread) -> None:
        self._store = store
        self._probe: asyncio.Task[bool] | None = None
        self._started = 0.0

    async def works(self) -> bool:
        now = time.monotonic()
        if not self._probe or (self._probe.done() and now - self._started > _REUSE_SECONDS):
            self._probe, self._started = asyncio.create_task(self._commit()), now
        done, _ = await asyncio.wait([self._probe], timeout=_TIMEOUT_SECONDS)
        return any(probe.result() for probe in done)

    async def _commit(self) -> bool:
        try:
            await self._store.run(Store.probe_disk)
        except StateError:
            return False
        return True


class HealthHandler(RequestHandler):
    """`/health`: says that the server is running, and in which role."""

    def initialize(self, standby: Standby) -> None:
        self.set_header("Cache-Control", "no-store")
        self._role = "standby" if standby.pause else "active"

    def get(self) -> None:
        self.finish({"role": self._role})

    head = get


class ReadyHandler(RequestHandler):
    """`/ready`: answers 200 if the server is active and can use its disk, and otherwise 503."""

    def initialize(self, standby: Standby, disk: DiskProbe) -> None:
        self.set_header("Cache-Control", "no-store")
        self._standby, self._disk = standby, disk

    async def get(self) -> None:
        cause = self._standby.pause
        if not cause and not await self._disk.works():
            cause = "the server cannot use its disk"
        self.set_status(503 if cause else 200)
        self.finish({"ready": not cause, "cause": cause})

    head = get
