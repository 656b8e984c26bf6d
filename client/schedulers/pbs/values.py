"""The values of attributes. Users write some, so one that is no amount counts as none."""

import calendar
import math
import re
from collections.abc import Mapping
from email.utils import parsedate
from typing import Any

Attributes = Mapping[str, Any]  # of a job, node, queue or server; lists of resources are nested

_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?)([kmgtp]?)([bw]?)")
_WORD_BYTES = 8


def number(value: object, default: int = 0) -> int:
    text = str(value)
    return int(text) if text.isdecimal() and len(text) < 16 else default


def megabytes(value: object) -> int:
    """From a size such as "4gb" or "512mw". A bare number is bytes."""
    if not (match := _SIZE.fullmatch(str(value).lower())):
        return 0
    scale = 1 << 10 * " kmgtp".index(match[2] or " ")
    return math.ceil(float(match[1]) * scale * (_WORD_BYTES if match[3] == "w" else 1) / 2**20)


def seconds(value: object) -> int:
    """From [[hours:]minutes:]seconds[.fraction]."""
    parts = str(value).partition(".")[0].split(":")[-3:]
    return sum(number(part) * 60**place for place, part in enumerate(reversed(parts)))


def moment(value: object) -> int:
    """From seconds since 1970, or a date in UTC such as "Tue Apr  9 15:01:47 2013"."""
    if (text := str(value or 0)).isdecimal():
        return int(text)
    if not (date := parsedate(text)):
        raise ValueError("not a date")
    return calendar.timegm(date)


def is_true(value: object) -> bool:
    return str(value).lower() == "true"


def text_at(attributes: Attributes, path: str) -> str:
    """The value of an attribute such as "project" or "Resource_List.software"."""
    name, _, resource = path.partition(".")
    value = attributes.get(name, "")
    if resource:
        value = value.get(resource, "") if isinstance(value, dict) else ""
    return "" if isinstance(value, dict) else str(value)
