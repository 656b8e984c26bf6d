"""Holds back grants after a takeover, until the sites have told what they have in their queues.

The last server may have granted glideins of which no stored report tells, and after a long outage
every stored supply is stale. The first site to come back would be granted the others' jobs again.
"""

import asyncio
import logging
import time
from collections.abc import Mapping

from glideway.common.messages.glideins import Supply
from glideway.common.text import counted
from glideway.server.allocation.coordinator import Coordinator
from glideway.server.sites.state import STALE_AFTER

log = logging.getLogger(__name__)
PAUSE = "the server has just become active, and waits for the sites to reconnect"
LONGEST_WAIT = 120  # seconds, so that a site with a long interval cannot hold up the others
_RECONNECT_SECONDS = 30
_LOOK_SECONDS = 0.2


def waits(
    supplies: Mapping[str, Supply], heard_at: Mapping[str, float], now: float
) -> dict[str, float]:
    """Returns the sites that were live when the last server stopped, and how long to await each."""
    stopped = min(now, max(heard_at.values(), default=now))
    return {
        site: min(2 * supply.interval + _RECONNECT_SECONDS, LONGEST_WAIT)
        for site, supply in supplies.items()
        if stopped - heard_at[site] < STALE_AFTER * supply.interval + _RECONNECT_SECONDS
    }


class Takeover:
    """Pauses a coordinator that has just read the stored supplies, until `run` ends the pause."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._since, self._stored = time.time(), coordinator.heard_at()
        self._waits = waits(coordinator.known_supplies(), self._stored, self._since)
        coordinator.pause = PAUSE if self._waits else None

    async def run(self) -> None:
        since, began, missing = self._since, time.monotonic(), list(self._waits)
        while any(self._waits[site] > time.monotonic() - began for site in missing):
            await asyncio.sleep(_LOOK_SECONDS)
            heard = self._coordinator.heard_at()  # a site that is not in it has been forgotten
            missing = [
                site
                for site in missing
                if site in heard and (heard[site] < since or heard[site] == self._stored[site])
            ]
        if missing:
            sites = f"{counted(len(missing), 'site')} ({', '.join(missing[:5])})"
            log.warning("granting glideins without %s that did not reconnect", sites)
        self._coordinator.pause = None
        self._coordinator.wake()
