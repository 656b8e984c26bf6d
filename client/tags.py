"""How a site's glideins are told from all other jobs: `glideway.<site>.<kind>.<submission>`."""

import hashlib
import secrets


def tag_prefix(site: str | None, kind: str | None = None) -> str:
    """What the label of each glidein of this site, or for None of any site, begins with."""
    names = [name for name in (site, kind) if name is not None]
    return "glideway." + "".join(f"{hashlib.sha256(n.encode()).hexdigest()[:8]}." for n in names)


def new_tag(site: str, kind: str) -> str:
    return tag_prefix(site, kind) + secrets.token_hex(5)
