"""The history of the pool's demand, and of the glideins that serve it. It has about 1,000 rows."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable
from functools import partial

from glideway.common.errors import StateError
from glideway.common.messages.report import Report
from glideway.server.storage.store import Store, StoreThread
from glideway.server.storage.tables import demand_history
from glideway.server.storage.tables.demand_history import Levels

_DAY = 86400
# The length of each step, and for how long it is kept. They serve an hour, a day, a month, a year.
KEPT = {20: 2 * 3600, 600: 2 * _DAY, 4 * 3600: 31 * _DAY, 2 * _DAY: 366 * _DAY}
_SAMPLE_SECONDS = 5


def levels_of(idle: int | None, unservable: int | None, online: Iterable[Report]) -> Levels:
    """A count is None if it is unknown. `online` are the sites' latest reports."""
    ours = [each.total.glideins for each in online if each.total and each.total.glideins]
    return Levels(
        idle,
        None if idle is None or unservable is None else min(idle, unservable),
        sum(each.running for each in ours) if ours else None,
        sum(each.idle for each in ours) if ours else None,
    )


def add(store: Store, at: float, levels: Levels) -> None:
    """Raises each step that holds this time to these levels."""
    with store.transaction() as database:
        changed = []
        for step in KEPT:
            start = int(at // step) * step
            before = demand_history.read(database, step, start, start).get(start, Levels())
            if (after := Levels(*map(_higher, before, levels))) != before:
                changed.append((step, start, after))
        demand_history.save(database, changed)


def prune(store: Store, now: float) -> None:
    with store.transaction() as database:
        for step, kept in KEPT.items():
            if demand_history.read(database, step, 0, now - kept - step - 1):  # else no write
                demand_history.drop_before(database, step, now - kept - step)


def read(store: Store, span: float, now: float) -> tuple[int, dict[int, Levels]]:
    """Returns the finest step that is kept for the whole span, and the levels by their start."""
    step = next(step for step, kept in KEPT.items() if kept >= span)
    with store.transaction() as database:
        return step, demand_history.read(database, step, now - span - step + 1, now)


async def keep(
    store: StoreThread, sample: Callable[[], Levels | None], clock: Callable[[], float]
) -> None:
    """Stores samples, and deletes the old ones by `clock`, until it is cancelled."""
    while True:
        await asyncio.sleep(_SAMPLE_SECONDS)
        with contextlib.suppress(StateError):  # a gap; the server's upkeep reports the cause
            if levels := sample():
                await store.run(partial(add, at=time.time(), levels=levels))
            await store.run(partial(prune, now=clock()))


def _higher(first: int | None, second: int | None) -> int | None:
    return second if first is None else first if second is None else max(first, second)
