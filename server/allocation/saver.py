"""Saves the sites' standings, so that a crash forgets no grant that matters."""

import asyncio
import contextlib
from collections.abc import Mapping
from functools import partial

from msgspec.structs import astuple

from glideway.common.allocation.standing import UNGRANTED_CPUS, Standing
from glideway.common.errors import StateError
from glideway.server.storage.store import Store, StoreThread
from glideway.server.storage.tables import allocation

_PATIENCE_SECONDS = 2  # for which a slow disk may hold up a round


class Saver:
    """Writes the standings, and knows what it wrote last."""

    def __init__(self, store: StoreThread) -> None:
        self._store = store
        self._saved: dict[str, Standing] | None = None

    def is_behind(self, standings: Mapping[str, Standing]) -> bool:
        """Whether a site that used its grants would not be believed after a crash."""
        saved, none = self._saved or {}, Standing()
        return any(
            each.granted > saved.get(site, none).granted + UNGRANTED_CPUS
            for site, each in standings.items()
        )

    async def save(self, standings: Mapping[str, Standing]) -> None:
        """A failure is left for the next call. Storing reports logs a full disk already."""
        # Rounding spares the disk while nothing changes but their slow fading.
        rounded = {site: Standing(*map(round, astuple(each))) for site, each in standings.items()}
        if rounded != self._saved:
            with contextlib.suppress(StateError):
                await self._store.run(partial(_write, standings=rounded))
                self._saved = rounded

    async def save_briefly(self, standings: Mapping[str, Standing]) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await self.save(standings)


def _write(store: Store, standings: dict[str, Standing]) -> None:
    with store.transaction() as database:
        allocation.save_standings(database, standings)
