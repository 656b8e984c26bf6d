"""Times as people type them into flags and forms."""

import re
import time
from datetime import UTC, datetime

from glideway.common.config.units import parse_duration

_DAY = 86400
_LATEST = 1e11  # as in messages


def time_flag(text: str) -> float:
    """The type of a flag that takes a time."""
    return parse_time(text, time.time())


def parse_time(text: str, now: float) -> float:
    """Returns seconds since 1970, or raises ValueError.

    A year, a month or a day means its first moment. A time is in UTC unless it has an offset.
    """
    try:
        seconds = _seconds(text.strip().lower(), now)
    except (ValueError, OverflowError):
        examples = '"2027-01-31 08:00", "2027-01-31", "2027-01", "-7d" or "+2h"'
        raise ValueError(f"{text!r} is not a time; write {examples}") from None
    if not 0 <= seconds <= _LATEST:
        raise ValueError(f"{text!r} is out of range; a number counts seconds since 1970")
    return seconds


def _seconds(text: str, now: float) -> float:
    words = {"now": now, "today": now - now % _DAY, "yesterday": now - now % _DAY - _DAY}
    if text in words:
        return words[text]
    if text.startswith("+"):
        return now + parse_duration(text[1:])
    if text.startswith("-") or text.endswith(" ago"):
        return now - parse_duration(text.removeprefix("-").removesuffix(" ago"))
    if date := re.fullmatch(r"(\d{4})(?:-(\d\d?)(?:-(\d\d?))?)?", text):
        year, month, day = (int(part or 1) for part in date.groups())
        return datetime(year, month, day, tzinfo=UTC).timestamp()
    if re.fullmatch(r"0|@\d+|\d{9,}(\.\d+)?", text):  # eight digits are a date
        return float(text.removeprefix("@"))
    parsed = datetime.fromisoformat(text.removesuffix("utc").strip().upper())
    return (parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)).timestamp()
