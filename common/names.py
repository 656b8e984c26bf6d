"""Names of sites and of Graphite series."""

import hashlib
import re
from collections.abc import Iterator
from functools import lru_cache

from msgspec import Struct

from glideway.common.fields import MAX_NAME
from glideway.common.messages import Report

PYGLIDEIN_SITE = "pyglidein:"  # begins the site name of each pyglidein client, and no other

_NOT_PLAIN = re.compile(r"[^A-Za-z0-9_-]")
_ESCAPED = re.compile(r"--[0-9a-f]{16}\Z")


def check_name(value: object) -> str:
    """The name of a site or token: any printable text of bounded length."""
    if not isinstance(value, str) or not value.strip() or not value.isprintable():
        raise ValueError(f"{value!r} is not a name; use printable text, in quotes")
    if len(value) > MAX_NAME:
        raise ValueError(f"a name has at most {MAX_NAME} characters, not {len(value)}")
    return value


def printable(text: str) -> str:
    """Text from elsewhere, made safe for one line of a terminal or a log."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


@lru_cache(maxsize=65536)
def escape(name: str) -> str:
    """One level of a series path. Plain names stay, and different names never meet.

    statsd drops all but plain characters, so no escape sign is left: a hash tells names apart.
    """
    readable = _NOT_PLAIN.sub("_", name)
    if readable == name and 0 < len(name) <= MAX_NAME and not _ESCAPED.search(name):
        return name
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()
    return f"{readable[:64]}--{digest[:16]}"


def gauges(prefix: str, site: str, report: Report) -> Iterator[tuple[str, float]]:
    """Every known number of a report, with its path below statsd's `stats.gauges.`."""
    root = f"{prefix}.{escape(site)}"
    if report.total:
        yield from numbers(f"{root}.total", report.total)
    for name, section in report.partitions.items():
        yield from numbers(f"{root}.partitions.{escape(name)}", section)


def pyglidein_gauges(namespace: str, site: str, report: Report) -> Iterator[tuple[str, float]]:
    """The numbers of a pyglidein client, with the paths that pyglidein's server gave them."""
    root = f"{namespace}.{site.removeprefix(PYGLIDEIN_SITE)}"
    for name, section in report.partitions.items():
        levels = name if re.fullmatch(r"[\w-]+(\.[\w-]+)+", name, re.ASCII) else escape(name)
        for path, value in numbers(f"{root}.{levels}", section):
            group, _, field = path.rpartition(".")
            yield f"{group}.launched" if field == "submitted" else path, value


def numbers(path: str, group: Struct) -> Iterator[tuple[str, float]]:
    for field in group.__struct_fields__:
        value = getattr(group, field)
        if value is None:
            continue
        if type(value) is int or type(value) is float:
            yield f"{path}.{field}", abs(value)  # statsd would read -0.0 as "no change"
        elif isinstance(value, Struct):
            yield from numbers(f"{path}.{field}", value)
