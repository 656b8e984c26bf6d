"""The pool's idle jobs and the sites' glideins over time, in steps of several lengths."""

from collections.abc import Sequence
from typing import NamedTuple

from glideway.server.storage.dialects.base import Database


class Levels(NamedTuple):
    """The counts at one time, or the highest in a step. None is unknown."""

    idle_jobs: int | None = None
    unservable_jobs: int | None = None
    running_glideins: int | None = None
    waiting_glideins: int | None = None


_COLUMNS = ", ".join(Levels._fields)


def read(database: Database, step: int, since: float, until: float) -> dict[int, Levels]:
    """Returns the steps that start in a period, its ends included, in order and by their start."""
    rows = database.execute(
        f"SELECT start, {_COLUMNS} FROM demand_history"
        " WHERE step = ? AND start BETWEEN ? AND ? ORDER BY start",
        (step, int(since), int(until)),
    )
    return {start: Levels(*levels) for start, *levels in rows.fetchall()}


def save(database: Database, steps: Sequence[tuple[int, int, Levels]]) -> None:
    """Each of `steps` has a step's length, its start and its levels."""
    rows = ((step, start, *levels) for step, start, levels in steps)
    database.replace("demand_history", "step start", " ".join(Levels._fields), *rows)


def drop_before(database: Database, step: int, time: float) -> None:
    database.execute("DELETE FROM demand_history WHERE step = ? AND start < ?", (step, int(time)))
