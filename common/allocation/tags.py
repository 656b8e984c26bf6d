"""The tags that tell a site's glideins from other jobs: `glideway.<site>.<kind>.<submission>`.

The site and the kind appear as short hashes, so a tag has a fixed length and plain characters.
"""

import hashlib
import secrets


def tag_prefix(site: str | None, kind: str | None = None) -> str:
    """Returns how the tags of a site, or of one of its kinds, begin. None stands for any site."""
    names = [name for name in (site, kind) if name is not None]
    return "glideway." + "".join(f"{hashlib.sha256(n.encode()).hexdigest()[:8]}." for n in names)


def new_tag(site: str, kind: str) -> str:
    """Returns a tag for one new submission."""
    return tag_prefix(site, kind) + secrets.token_hex(5)


def prefix_of(tag: str) -> str:
    """Returns the part of a tag that names its site and kind."""
    return tag[: tag.rfind(".") + 1]
