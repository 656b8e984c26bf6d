"""Text for people: made safe for a terminal, counted, and read from bytes."""

from datetime import UTC, datetime


def printable(text: str) -> str:
    """Text from elsewhere, made safe for one line of a terminal or a log."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def counted(count: int, thing: str) -> str:
    return f"{count} {thing}{'s' * (count != 1)}"


def format_time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%F %R} UTC"
