"""The names of sites, partitions and tokens: which are allowed, and their form in a path."""

import hashlib
import re
from functools import lru_cache

from glideway.common.messages.fields import MAX_NAME

PYGLIDEIN_SITE = "pyglidein:"  # the prefix reserved for pyglidein clients' site names
_NOT_PLAIN = re.compile(r"[^A-Za-z0-9_-]")
_ESCAPED = re.compile(r"--[0-9a-f]{16}\Z")


def check_name(value: object) -> str:
    """Returns the name of a site or token, or raises ValueError if it is not allowed."""
    if not isinstance(value, str) or not value.strip() or not value.isprintable():
        raise ValueError(f"{value!r} is not a name; use printable text, in quotes")
    if len(value) > MAX_NAME:
        raise ValueError(f"a name has at most {MAX_NAME} characters, not {len(value)}")
    return value


@lru_cache(maxsize=65536)
def escape(name: str) -> str:
    """Returns a name as one level of a metric path. Different names give different results.

    Names of letters, digits, _ and - stay as they are. statsd drops all other characters, which
    leaves none to escape with, so other names get a hash appended.
    """
    readable = _NOT_PLAIN.sub("_", name)
    if readable == name and 0 < len(name) <= MAX_NAME and not _ESCAPED.search(name):
        return name
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()
    return f"{readable[:64]}--{digest[:16]}"
