"""The tags that tell glideins from other jobs: `glideway.<site><pool>.<kind>.<submission>`.

The names appear as short hashes, so a tag has a fixed length and plain characters. The first
release wrote no pool. Its clients look for a dot after the site, so they leave these tags alone.
"""

import hashlib
import re
import secrets
from functools import lru_cache

_START = "glideway."
_DIGEST_LENGTH = 8
_POOL = re.compile(r"\A(glideway\.[0-9a-f]{8})([0-9a-f]*)")


@lru_cache(maxsize=4096)
def digest(name: str, length: int = _DIGEST_LENGTH) -> str:
    """Returns the short hash that stands for a name."""
    return hashlib.sha256(name.encode(errors="surrogateescape")).hexdigest()[:length]


def tag_prefix(site: str | None, kind: str | None = None, pool: str = "") -> str:
    """Returns how the tags of a site begin, in every pool, or those of a kind in one pool.

    None stands for any site. `pool` is a pool's mark, which is empty in the first release's tags.
    """
    if site is None:
        return _START
    return _START + digest(site) + ("" if kind is None else f"{pool}.{digest(kind)}.")


def site_prefix_of(tag: str) -> str:
    """Returns `tag_prefix(site)` for the site of a tag."""
    return tag[: len(_START) + _DIGEST_LENGTH]


def kind_digest_of(tag: str) -> str:
    """Returns `digest(kind)` for the kind of a tag, or nothing if it is no tag."""
    return "".join(tag.split(".")[2:3])


def new_tag(site: str, kind: str, pool: str = "") -> str:
    """Returns a tag for one new submission."""
    return tag_prefix(site, kind, pool) + secrets.token_hex(5)


def pool_of(tag: str) -> str:
    """Returns the mark of a tag's pool, or nothing if it has none."""
    return found[2] if (found := _POOL.match(tag)) else ""


def prefix_of(tag: str) -> str:
    """Returns `tag_prefix(site, kind)` for the site and kind of a tag, whatever its pool."""
    return _POOL.sub(r"\1", tag[: tag.rfind(".") + 1])
