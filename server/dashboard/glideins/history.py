"""The charts of the pool's idle jobs and of the glideins."""

from glideway.common.text import format_time
from glideway.server.dashboard.base import link
from glideway.server.dashboard.charts import PERIODS, Chart, Line, Panel, Series, in_words
from glideway.server.history import demand
from glideway.server.storage.store import Store
from glideway.server.storage.tables.demand_history import Levels

_NAMES = {
    "idle_jobs": "Idle jobs",
    "unservable_jobs": "Of those, fitting no site",
    "running_glideins": "Glideins running",
    "waiting_glideins": "Glideins waiting",
}


def panel(store: Store, span: str, now: float, page: int) -> Panel:
    """`page` is that of the classes, which the choice of a period keeps."""
    since, (step, levels) = now - PERIODS[span], demand.read(store, PERIODS[span], now)
    lines = [Line(name, _series(levels, field, step)) for field, name in _NAMES.items()]
    notes = ["A gap is a time in which the number was unknown, or the server did not run."]
    if levels and (first := min(levels)) > since + step:
        notes.append(f"This period has no history before {format_time(first)}.")
    return Panel(
        "history",
        [Chart("Idle jobs and glideins", lines, meaning=f"The highest in {in_words(step)}")],
        since,
        now,
        step,
        link("demand", page=page > 1 and page),
        span,
        title="Over time",
        notes=notes,
        subject="demand",
    )


def _series(levels: dict[int, Levels], field: str, step: int) -> Series:
    runs: Series = []
    for start, each in levels.items():
        if (value := getattr(each, field)) is not None:
            if not runs or start - runs[-1][-1][0] > step:
                runs.append([])
            runs[-1].append((start, value))
    return runs
