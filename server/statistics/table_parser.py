"""Splits a psql table into cells, or CSV or TSV as a spreadsheet may have saved it."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import islice

from glideway.common.errors import ConfigError
from glideway.common.text import decode_text

MAX_BYTES = 64 * 1024 * 1024
Line = tuple[int, list[str]]  # its number, and its cells

_BAR = re.compile("[|│]")
_RULER = re.compile(r"[-+=|:`\s─-╿]*")
_GROUPED = r"[1-9]\d{{0,2}}(?:[{}'\u2019\s]\d{{3}})+"
_INVISIBLE = re.compile(r"\ufeff|\x1b\[[\d;]*m|\x1a\Z")  # BOMs, colours, and DOS's end of file
_ZIPPED = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")


def decode(data: bytes) -> str:
    """Returns a file's text, without invisible characters. Raises ConfigError if it is not text."""
    if len(data) > MAX_BYTES:
        raise ConfigError(f"it is larger than {MAX_BYTES >> 20} MB; is it the right file?")
    if data.startswith(_ZIPPED):
        raise ConfigError("it is a workbook or an archive; save it as CSV, or unpack it")
    try:
        text = decode_text(data)
    except ValueError as error:
        raise ConfigError(str(error)) from None
    if "\0" in text:
        raise ConfigError("it holds NUL characters, as UTF-16 does; save the file as UTF-8")
    return re.sub(r"\r+\n?", "\n", _INVISIBLE.sub("", text).replace("\xa0", " "))


def read_lines(text: str) -> list[Line]:
    """Returns the cells of each line, without blank lines, rulers and empty leading columns."""
    separator = max("|\t;,", key=lambda each: _count_table_lines(text[:100_000], each))
    lines = list(_split(text, separator, strict=True))
    wide = [cells for _, cells in lines if sum(map(bool, cells)) > 2]
    margin = min((next(i for i, cell in enumerate(cells) if cell) for cells in wide), default=0)
    return [(n, cells if any(cells[:margin]) else cells[margin:]) for n, cells in lines]


def decimal_mark(cells: Iterable[str]) -> str | None:
    """Returns the decimal mark that the cells use, or None if all are ambiguous, like "1,234"."""
    marks = set()
    for cell in cells:
        if match := re.fullmatch(r"-?([\d.,'\s]*)([.,])\d+(?:[eE][-+]?\d+)?", cell):
            if not re.fullmatch("-?" + _GROUPED.format(match[2]), cell):
                return match[2]
            marks.add(match[2])
    return None if "," in marks else "."  # as the database prints it


def parse_number(cell: str, mark: str | None) -> float | None:
    """Returns the cell's number, or None if it is not one. Raises ValueError if it is ambiguous."""
    if mark is None and re.fullmatch(r"-?[\d.]+,[\d,]+", cell):
        problem = f"the comma of {cell[:40]!r} may mark decimals or thousands"
        raise ValueError(f"{problem}; save numbers without separators, and with a decimal point")
    point, grouping = (",", ".") if mark == "," else (".", ",")
    number = rf"([-+]?)(\d+|{_GROUPED.format(grouping)})(?:[{point}](\d+))?([eE][-+]?\d{{1,2}})?"
    if not (match := re.fullmatch(number, cell)):
        return None
    sign, whole, fraction, exponent = match.groups("")
    return float(sign + re.sub(r"\D", "", whole) + f".{fraction}0{exponent}")


def _count_table_lines(sample: str, separator: str) -> int:
    """Returns how many of the first lines this separator splits into three cells or more."""
    try:
        return sum(len(cells) > 2 for _, cells in islice(_split(sample, separator), 100))
    except ConfigError:
        return 0


def _split(text: str, separator: str, strict: bool = False) -> Iterator[Line]:
    if separator == "|":  # psql quotes nothing
        rows = (_BAR.split(line) for line in text.split("\n"))
        numbered: Iterable[Line] = enumerate(rows, 1)
    else:
        numbered = _delimited(text, separator, strict)
    for number, row in numbered:
        if not all(map(_RULER.fullmatch, row)):
            yield number, [cell.strip() for cell in row]


def _delimited(text: str, separator: str, strict: bool) -> Iterator[Line]:
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict
    )
    try:
        for row in reader:
            yield reader.line_num, row
    except csv.Error as error:
        raise ConfigError(
            f"line {reader.line_num} is not CSV ({error}); check its quotes"
        ) from None
