"""Parses the output of gxadmin's `destination-queue-run-time` and `queue --by destination`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise

from glideway.common.errors import ConfigError
from glideway.common.messages.fields import MAX_NAME, MAX_TOOL
from glideway.common.messages.statistics import (
    MAX_IMPORTED_DESTINATIONS,
    MAX_IMPORTED_ROWS,
    ImportedRow,
    QueueRow,
    Spread,
)
from glideway.server.statistics.table_parser import (
    Line,
    decimal_mark,
    decode,
    parse_number,
    read_lines,
)

_QUERIES = "`gxadmin query destination-queue-run-time` or `gxadmin query queue --by destination`"
_STATES = ("queued", "running")
_FIGURES = ("avg", "min", "median", "perc95", "perc99", "max")
_QUEUE_COLUMNS = ["destination(id)?", "state", r"\w*count"]
_TIMES_COLUMNS = ["destination(id)?", "tool(id)?", "count"] + [
    rf"{figure}({kind})?\d*" for kind in ("queue", "run") for figure in _FIGURES
]
_FIGURE = re.compile(r"[-+]?\d[\d.,:]*")
_FOOTER = re.compile(r"\((\d{1,9}) \w+\)")  # "(3 rows)", in any language
_INTERVAL = re.compile(
    r"(?:([-+]?\d+) years? ?)?(?:([-+]?\d+) mons? ?)?(?:([-+]?\d+) days?,? ?)?"
    r"(?:([-+]?)(\d+):([0-5]\d):([0-5]\d(?:[.,]\d+)?))?",
    re.IGNORECASE,
)
_LONGEST = 1e10  # seconds, or jobs


@dataclass
class QueryOutput:
    """The rows of one query. Either `times` or `queues` is set, depending on the query."""

    times: list[ImportedRow] | None = None
    queues: list[QueueRow] | None = None
    notes: list[str] = field(default_factory=list)


def read(data: bytes) -> QueryOutput:
    """Returns the rows in a file of either query. Raises ConfigError, which names the bad line."""
    lines, is_queue = _body(read_lines(decode(data)))
    if len(lines) > MAX_IMPORTED_ROWS:
        raise ConfigError(f"it has more than {MAX_IMPORTED_ROWS:,} rows; query fewer days")
    if len({cells[0] for _, cells in lines}) > MAX_IMPORTED_DESTINATIONS:
        raise ConfigError(f"it has more than {MAX_IMPORTED_DESTINATIONS:,} destinations")
    width = len(_QUEUE_COLUMNS if is_queue else _TIMES_COLUMNS)
    _check_rows(lines, width)
    usable = [(n, cells[:width]) for n, cells in lines if _is_complete(cells[:width])]
    parsed = QueryOutput(queues=_queues(usable)) if is_queue else _times(usable)
    if left_out := len(lines) - len(usable):
        if not usable:
            raise ConfigError("every row has an empty name or empty times")
        parsed.notes.append(f"rows left out for an empty name or empty times: {left_out}")
    return parsed


def _body(lines: list[Line]) -> tuple[list[Line], bool]:
    """Returns the rows without titles, headers and footer, and whether they are of `queue`."""
    rows: list[Line] = []
    is_queue, promised = None, None
    for number, cells in lines:
        if footer := _FOOTER.fullmatch("".join(cells)):
            promised = (promised or 0) + int(footer[1])
        elif _is_header(cells):
            with _at(number):
                is_queue = _check_header(cells)
        elif _is_data(cells) or (is_queue is not None and not _is_remark(cells)):
            rows.append((number, cells))
            if is_queue is None:
                is_queue = len(_trimmed(cells)) <= len(_QUEUE_COLUMNS)
    if is_queue is None or not (rows or promised == 0):
        raise ConfigError(f"it has no rows of {_QUERIES}, as a table, CSV or TSV")
    if promised not in (None, len(rows)):
        raise ConfigError(f"it has {len(rows)} rows, but its footer says {promised}; query again")
    return rows, is_queue


def _is_header(cells: list[str]) -> bool:
    return not _is_data(cells) and any(_plain(c) in ("state", "toolid", "tool") for c in cells)


def _is_data(cells: list[str]) -> bool:
    """Returns whether the cells look like a row. A damaged row counts, so it is not skipped."""
    return any(map(_FIGURE.fullmatch, cells[2:])) or any(c.lower() in _STATES for c in cells[1:])


def _is_remark(cells: list[str]) -> bool:
    return cells[0].startswith(("#", "Time: "))  # the latter is psql's \timing


def _check_header(cells: list[str]) -> bool:
    """Checks the columns, and returns whether they are those of the `queue` query."""
    names = _trimmed(cells)
    is_queue = "state" in map(_plain, names)
    wanted = _QUEUE_COLUMNS if is_queue else _TIMES_COLUMNS
    fix = f"keep the columns of {_QUERIES}, in their order"
    if len(names) != len(wanted):
        raise ValueError(f"the header has {len(names)} columns, not {len(wanted)}; {fix}")
    for place, (name, pattern) in enumerate(zip(names, wanted, strict=True), 1):
        if not re.fullmatch(pattern, _plain(name)):
            raise ValueError(f"column {place} should not be {name[:40]!r}; {fix}")
    return is_queue


def _check_rows(lines: list[Line], width: int) -> None:
    seen: dict[tuple[str, str], Line] = {}
    for number, cells in lines:
        with _at(number):
            if len(cells) < width or any(cells[width:]):
                found = len(cells) if len(cells) < width else len(_trimmed(cells))
                problem = f"it has {found} columns, not {width}"
                raise ValueError(f"{problem}; is it the whole, unchanged output of {_QUERIES}?")
            if len(cells[0]) > MAX_NAME or len(cells[1]) > MAX_TOOL:
                raise ValueError(
                    f"a name is too long; a destination has up to {MAX_NAME} characters, "
                    f"and a tool up to {MAX_TOOL}"
                )
            first, same = seen.setdefault((cells[0], cells[1]), (number, cells))
            if all(cells[:2]) and same[:width] != cells[:width]:
                raise ValueError(
                    f"it contradicts line {first}; put only one query's output in a file"
                )


def _queues(lines: list[Line]) -> list[QueueRow]:
    queues: dict[str, QueueRow] = {}
    for number, (destination, state, count) in lines:
        with _at(number):
            if state.lower() not in _STATES:
                raise ValueError(f"{state[:40]!r} is not a state; expected `queued` or `running`")
            if "/repos/" in destination:
                raise ValueError("it names a tool; run `gxadmin query queue --by destination`")
            row = queues.setdefault(destination, QueueRow(destination))
            setattr(row, state.lower(), _count(count, least=0))
    return list(queues.values())


def _times(lines: list[Line]) -> QueryOutput:
    figures = [cell for _, cells in lines for cell in cells[3:]]
    intervals = any(":" in cell for cell in figures)
    mark = None if intervals else decimal_mark(figures)
    rows, negative = {}, 0
    for number, (destination, tool, count, *cells) in lines:
        with _at(number):
            times = [_interval(cell) if intervals else _seconds(cell, mark) for cell in cells]
            negative += min(times) < 0
            waits, runs = _spread(times[:6]), _spread(times[6:])
            rows[destination, tool] = ImportedRow(destination, tool, _count(count), waits, runs)
    notes = [f"rows with a negative time, which counts as 0: {negative}"] if negative else []
    return QueryOutput(times=list(rows.values()), notes=notes)


def _count(cell: str, least: int = 1) -> int:
    whole = re.sub(r"[.,](?=\d{3}(?:[.,]|$))", "", cell)  # such a mark can only group digits
    count = parse_number(whole, decimal_mark([whole]))
    if count is None or not least <= count <= _LONGEST or count % 1:
        raise ValueError(f"{cell[:40]!r} is not a count of jobs")
    return int(count)


def _seconds(cell: str, mark: str | None) -> float:
    seconds = parse_number(cell, mark)
    return _interval(cell) if seconds is None else seconds


def _interval(cell: str) -> float:
    if not cell or len(cell) > 60 or not (match := _INTERVAL.fullmatch(cell)):
        raise ValueError(
            f"{cell[:40]!r} is not a time such as 00:00:42.19. If a spreadsheet changed it, "
            "import gxadmin's own output, or query with --seconds"
        )
    years, months, days, sign, hours, minutes, seconds = match.groups("0")
    clock = int(hours) * 3600 + int(minutes) * 60 + float(seconds.replace(",", "."))
    whole_days = int(years) * 365.25 + int(months) * 30 + int(days)  # as PostgreSQL counts
    return round(whole_days * 86400 + (-clock if sign == "-" else clock), 6)


def _spread(times: list[float]) -> Spread:
    if max(times) > _LONGEST:
        raise ValueError(f"{max(times):g} seconds is too long for a job; were decimal points lost?")
    if any(low > high + 0.001 for low, high in pairwise(times[1:])):
        raise ValueError(
            "min, median, p95, p99 and max do not rise; were columns moved, decimal points lost, "
            "or the file cut off?"
        )
    return Spread(*(max(0.0, seconds) for seconds in times))


def _is_complete(cells: list[str]) -> bool:
    """Returns whether a row has its names and times. A NULL or a total leaves some empty."""
    times = cells[3:]
    return all(cells[:2]) and (not times or (any(times[:6]) and any(times[6:])))


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max(place for place, cell in enumerate(cells, 1) if cell)]


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


@contextmanager
def _at(line: int) -> Iterator[None]:
    """Turns a ValueError into a ConfigError that names the line."""
    try:
        yield
    except ValueError as error:
        raise ConfigError(f"line {line}: {error}") from None
