"""Text for people: made safe for a terminal, counted, and read from bytes."""

from collections.abc import Sequence
from datetime import UTC, datetime

import webencodings


def printable(text: str) -> str:
    """Returns the text with control characters escaped, so it is safe in a terminal or a log."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def counted(count: int, thing: str) -> str:
    """Returns a count with its noun, such as "1 job" or "2 jobs"."""
    return f"{count} {thing}{'s' * (count != 1)}"


def some_of(names: Sequence[str], most: int = 4) -> str:
    """Returns the first few names, such as "a, b, c, d and 7 more"."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def escape_formula(text: str) -> str:
    """Returns text that no spreadsheet runs as a formula, even if it splits at semicolons."""
    pieces = printable(text).split(";")
    return ";".join(f"'{p}" if p.lstrip(' "').startswith(tuple("=+-@")) else p for p in pieces)


def format_time(seconds: float) -> str:
    """Returns a Unix time in the form "2027-01-31 08:00 UTC"."""
    return f"{datetime.fromtimestamp(seconds, UTC):%F %R} UTC"


def decode_text(data: bytes) -> str:
    """Returns a file's text: UTF-8, or UTF-16 if its byte-order mark says so. Raises ValueError."""
    try:
        return webencodings.decode(data, webencodings.UTF8, errors="strict")[0]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8; save the file as UTF-8") from None
