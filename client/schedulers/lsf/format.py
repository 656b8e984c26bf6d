"""LSF's notations for records, dates and amounts. Bad text raises ValueError."""

import contextlib
import re
from collections import Counter
from datetime import UTC, datetime
from typing import Generic, TypeVar

import msgspec

Record = TypeVar("Record")
MEGABYTES = {unit: 1024.0**power for power, unit in enumerate("KMGTPE", start=-1)}
NUMBER = r"\d{1,15}(?:\.\d+)?"
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_DATE = re.compile(
    r"(?P<month>\w{3} |\d\d/) *(?P<day>\d\d?)[ -]+(?P<clock>\d\d:\d\d(?::\d\d)?)"
    r"(?: (?P<year>\d{4}))?(?: [A-Z])?"
)
_CLOCK_SKEW = 86400


class _Listing(msgspec.Struct, Generic[Record], rename=str.upper):
    records: list[Record]
    jobs: int | None = None
    hosts: int | None = None


def parse_records(output: str, record: type[Record]) -> list[Record]:
    """The output of `-json`. Lines such as "LSF is down. Please wait ..." may come first."""
    document = output[output.index("{") :]
    try:
        listing = msgspec.json.decode(document, type=_Listing[record])  # type: ignore[valid-type]
    except msgspec.DecodeError:
        raise ValueError("not a listing") from None
    if len(listing.records) not in (listing.jobs, listing.hosts):
        raise ValueError("records are missing")
    return listing.records


def parse_settings(output: str) -> dict[str, str]:
    """The NAME = VALUE lines of `bparams -a` and `badmin showconf`."""
    settings = dict(re.findall(r"^[ \t]*(\w+) *= *(.*?) *$", output, re.MULTILINE))
    if not settings or not output.endswith("\n"):
        raise ValueError("the output is cut off")
    return settings


def parse_date(text: str, now: float) -> float:
    """A date in UTC, or 0 for none. Without a year it is the latest that is not in the future."""
    if text in ("", "-"):
        return 0
    if not (date := _DATE.fullmatch(text.strip())):
        raise ValueError("not a date")
    name = date["month"][:-1]
    month = int(name) if name.isdecimal() else _MONTHS.index(name) + 1
    hour, minute, second = map(int, f"{date['clock']}:00".split(":")[:3])

    def in_year(year: int) -> float:
        return datetime(year, month, int(date["day"]), hour, minute, second, tzinfo=UTC).timestamp()

    if date["year"]:
        return in_year(int(date["year"]))
    latest = now + _CLOCK_SKEW
    last_year = datetime.fromtimestamp(latest, UTC).year
    for year in range(last_year, last_year - 9, -1):
        with contextlib.suppress(ValueError):  # Feb 29
            if in_year(year) <= latest:
                return in_year(year)
    raise ValueError("not a date")


def parse_count(text: str) -> int:
    return 0 if text in ("", "-") else int(text)


def parse_seconds(text: str, unit: int = 1) -> int:
    """From "01:30:00", or from a number of `unit` seconds such as "90.0/host". Else 0."""
    if clock := re.match(r"(\d{1,9}):(\d\d):(\d\d)", text):
        return int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3])
    number = re.match(NUMBER, text)
    return round(float(number[0]) * unit) if number else 0


def parse_megabytes(text: str, unit: str = "M") -> float:
    """From "1.5G", "4 Gbytes" or a number of `unit`. Else 0."""
    size = re.match(rf"({NUMBER}) ?([KMGTPE])?", text.upper())
    return float(size[1]) * MEGABYTES[size[2] or unit] if size else 0


def parse_slots_by_host(text: str) -> Counter[str]:
    """From "4*n1:2*n2" or "n1:n1"."""
    slots: Counter[str] = Counter()
    for part in text.split(":") if text not in ("", "-") else []:
        count, _, host = part.rpartition("*")
        slots[host] += int(count or 1)
    return slots
