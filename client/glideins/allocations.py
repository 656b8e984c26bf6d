"""Where a site's allocation comes from: a push, a call to the server, or a file of demand."""

import time
from pathlib import Path

from msgspec.structs import replace

from glideway.client.delivery.rpc_client import RpcClient
from glideway.client.settings import ClientSettings
from glideway.common.allocation.allocator import allocate
from glideway.common.allocation.demand_file import read_needs
from glideway.common.errors import ConfigError, GlidewayError
from glideway.common.eventloop import in_daemon_thread
from glideway.common.messages.glideins import Allocation, AllocationCall, Demand, Supply


class Allocations:
    def __init__(self, settings: ClientSettings, uplink: RpcClient) -> None:
        assert settings.glideins
        self._settings, self._site = settings.glideins, settings.required_site()
        self._uplink = uplink
        self.reported: Supply | None = None

    async def obtain(self, supply: Supply, *, may_call: bool, dry_run: bool = False) -> Allocation:
        """Never fails: without an answer, the allocation is empty and says why."""
        try:
            if file := self._settings.demand_file:
                return await in_daemon_thread(lambda: self._from_file(file, supply))
            if pushed := self._pushed(supply):
                return pushed
            if may_call:
                call = AllocationCall(self._site, supply, dry_run)
                return await self._uplink.call("allocation", call, Allocation)
            pause = "the server is out of reach"
        except GlidewayError as error:
            pause = str(error)
        return Allocation(ledger=supply.ledger, serial=supply.serial, valid_for=0, pause=pause)

    def _pushed(self, supply: Supply) -> Allocation | None:
        """A push answers our last report, so it holds only while nothing has moved since."""
        pushed = self._uplink.take_pushed()
        if not pushed or not self.reported or _without_ages(self.reported) != _without_ages(supply):
            return None
        answers_us = (pushed.ledger, pushed.serial) == (supply.ledger, supply.serial)
        return pushed if answers_us and pushed.valid_for > 0 else None

    def _from_file(self, file: Path, supply: Supply) -> Allocation:
        # The file tells no ages. With this one, back-off counts an unclaimed glidein as failed.
        needs = [replace(need, age=self._settings.idle_exit / 2) for need in read_needs(file)]
        try:
            age = time.time() - file.stat().st_mtime
        except OSError as error:
            raise ConfigError(f"cannot read {file}: {error.strerror}") from None
        if (left := self._settings.demand_max_age - abs(age)) <= 0:
            raise ConfigError(f"{file} is older than `demand_max_age`")
        grants = allocate(Demand(time.time(), needs), {self._site: supply})[self._site]
        return Allocation(ledger=supply.ledger, serial=supply.serial, valid_for=left, grants=grants)


def _without_ages(supply: Supply) -> object:
    cohorts = [(c.kind, c.shape, c.waiting_count, c.starting, c.allowed) for c in supply.cohorts]
    return supply.room, supply.offers, cohorts
