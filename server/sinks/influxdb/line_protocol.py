"""InfluxDB's line protocol, and the tool statistics as lines with gxadmin's field names."""

import math
import re
from collections.abc import Iterator, Mapping

from glideway.common.messages.statistics import DestinationState, Stats, StatsRow
from glideway.common.text import printable

Value = float | bool | str | None
_FIGURES = {
    "avg": "avg",
    "min": "min",
    "median": "median",
    "p95": "perc_95",
    "p99": "perc_99",
    "max": "max",
}


def line(
    measurement: str, tags: Mapping[str, str], fields: Mapping[str, Value], time: float
) -> str | None:
    """Returns one line without empty tags and unknown fields, or None if no field is left.

    Every number is a float, since InfluxDB refuses a field that changes its type.
    """
    values = [
        f"{_escape(name)}={_value(value)}"
        for name, value in fields.items()
        if isinstance(value, str) or (value is not None and math.isfinite(value))
    ]
    series = [_escape(measurement, ", ")]
    series += [f"{_escape(name)}={_escape(tags[name])}" for name in sorted(tags) if tags[name]]
    return f"{','.join(series)} {','.join(values)} {round(time * 1e3)}000000" if values else None


def statistics_lines(stats: Stats) -> Iterator[str]:
    """Yields the lines for one page of statistics."""
    for row in stats.tools:
        tags = {"destination_id": row.destination, "tool_id": row.tool}
        if text := line("destination-queue-run-time", tags, row_fields(row), stats.time):
            yield text
    for state in stats.destinations:
        yield from filter(None, _destination_lines(state, stats.time))


def row_fields(row: StatsRow) -> dict[str, Value]:
    times = {
        f"{name}_{kind}": getattr(spread, figure, None)
        for kind, spread in (("queue", row.queue_time), ("run", row.run_time))
        for figure, name in _FIGURES.items()
    }
    more: dict[str, Value] = {"avg_dataset_bytes": row.dataset_bytes, "source": row.source}
    return {"count": row.count, **times, "failed": row.failed, **more}


def capacity_fields(state: DestinationState) -> dict[str, Value]:
    return {
        f"{part}_{resource}": getattr(getattr(state.capacity, resource, None), part, None)
        for resource in ("cpus", "memory_mb", "gpus")
        for part in ("total", "free")
    }


def _destination_lines(state: DestinationState, now: float) -> Iterator[str | None]:
    tags = {"destination_id": state.destination}
    read_at = now - (state.age or 0)  # so that a silent site leaves a gap
    for name, count in (("queued", state.queued), ("running", state.running)):
        yield line("queue_by_destination", {**tags, "state": name}, {"count": count}, read_at)
    read_at = now - (state.capacity_age or 0)
    yield line("destination_capacity", tags, capacity_fields(state), read_at)
    if state.all_tools:
        yield line("destination_all_tools", tags, row_fields(state.all_tools), now)


def _escape(text: str, special: str = ",= ") -> str:
    """Returns a name with its separators escaped.

    The protocol cannot express a newline, or a backslash before a separator or at the end. Those
    are written as escape codes, which InfluxDB stores as plain text.
    """
    text = re.sub(r"\\(?=\\*(?:[,= ]|\Z))", r"\\x5c", printable(text))
    return re.sub(f"[{special}]", r"\\\g<0>", text)


def _value(value: Value) -> str:
    if isinstance(value, str):
        return '"' + re.sub(r'["\\]', r"\\\g<0>", printable(value)) + '"'
    return str(value).lower()
