"""Durations, sizes and addresses as people write them. Each parser raises ValueError."""

import ipaddress
import math
import re
from typing import Annotated, NamedTuple

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_MEGABYTES = {"k": 1 / 1024, "m": 1, "g": 1024, "t": 1024**2}
_NUMBER = r"(\d{1,12}(?:\.\d{1,9})?)"
_TIME_PART = rf"{_NUMBER}\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"


def _plain_number(value: object) -> float | None:
    if isinstance(value, str) and re.fullmatch(_NUMBER, value.strip()):
        return float(value)
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1e12:
        return float(value)
    return None


def parse_duration(value: object) -> float:
    """Returns seconds, from a number or from text such as "20m" or "1h 30m"."""
    if (number := _plain_number(value)) is not None:
        return number
    text = str(value).strip().lower()
    if not re.fullmatch(f"(?:{_TIME_PART}){{1,4}}", text):
        raise ValueError(f'{value!r} is not a duration; write seconds, or "90s", "20m", "1h30m"')
    return sum(float(amount) * _SECONDS[unit[0]] for amount, unit in re.findall(_TIME_PART, text))


def parse_size(value: object) -> int:
    """Returns megabytes, from a number or text such as "32 GB". 1 GB is 1024 MB."""
    if (number := _plain_number(value)) is not None:
        return math.ceil(number)
    match = re.fullmatch(rf"{_NUMBER}\s*([kmgt])(?:i?b|i)?", str(value).strip().lower())
    if not match:
        raise ValueError(f'{value!r} is not a size; write megabytes, or "512 MB", "32 GB"')
    return math.ceil(float(match[1]) * _MEGABYTES[match[2]])


def format_duration(seconds: float) -> str:
    """Returns a duration in its two largest units, such as "1h 05m"."""
    whole = round(seconds)
    for large, small in ("dh", "hm", "ms"):
        if whole >= _SECONDS[large]:
            count, rest = divmod(whole, _SECONDS[large])
            return f"{count}{large} {rest // _SECONDS[small]:02}{small}"
    return f"{whole}s"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Address(NamedTuple):
    """A host and a port. It prints as HOST:PORT."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(value: object) -> Address:
    host = r"\[([0-9a-fA-F:.]{2,45})\]|((?:[\w-]{1,63}\.)*[\w-]{1,63}\.?)"
    match = re.fullmatch(rf"(?:{host}):(\d{{1,5}})", str(value).strip(), re.ASCII)
    if not match or int(match[3]) > 65535:
        raise ValueError(f'{value!r} is not an address; write HOST:PORT, as in "127.0.0.1:8125"')
    return Address(match[1] or match[2], int(match[3]))


def parse_http_url(value: object) -> str:
    """Returns a checked HTTP URL. Errors never quote the value, which may hold a password."""
    text = str(value).strip()
    if re.search("[@?#]", text):
        raise ValueError("holds a user or a query; secrets go in a file, such as `password_file`")
    host = r"\[[0-9a-f:.]{2,45}\]|[\w.-]{1,253}"
    match = re.fullmatch(rf"https?://(?:{host})(?::(\d{{1,5}}))?(/[!-~]*)?", text, re.ASCII | re.I)
    if not match or int(match[1] or 0) > 65535:
        raise ValueError('is not a URL; write it as "https://HOST:PORT"')
    return text


# The types of settings; loader.py applies the parsers.
Seconds = Annotated[float, parse_duration]
Megabytes = Annotated[int, parse_size]
HostPort = Annotated[Address, parse_address]
HttpUrl = Annotated[str, parse_http_url]
