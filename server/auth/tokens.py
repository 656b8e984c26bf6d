"""Bearer tokens. Each is 256 random bits, so a plain hash keeps it safe at rest."""

import hashlib
import secrets
import time
from typing import Literal

from msgspec import Struct

from glideway.common.config.loader import suggest
from glideway.common.errors import ConfigError
from glideway.common.messages.names import check_name
from glideway.server.storage.store import Store

Role = Literal["site", "reader", "admin"]
_COUNT_CHANGE = "UPDATE token_version SET changes = changes + 1"


class Token(Struct, frozen=True):
    name: str  # for a site's token, the site
    role: Role
    created: float


def digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def add(store: Store, name: str, role: Role) -> str:
    """Returns the secret, which cannot be had again."""
    try:
        check_name(name)
    except ValueError as error:
        raise ConfigError(str(error)) from None
    secret = f"gw_{secrets.token_urlsafe(32)}"
    with store.transaction() as database:
        row = (name, role, digest(secret), time.time())
        if not database.execute("INSERT OR IGNORE INTO tokens VALUES (?, ?, ?, ?)", row).rowcount:
            raise ConfigError(f"`{name}` has a token already; to replace it, revoke it first")
        database.execute(_COUNT_CHANGE)
    return secret


def revoke(store: Store, name: str) -> None:
    names = [token.name for token in by_digest(store).values()]
    if name not in names:
        mend = suggest(name, names) if names else f"{store.file} holds none"
        raise ConfigError(f"no token is named {name!r}; {mend}")
    with store.transaction() as database:
        database.execute("DELETE FROM tokens WHERE name = ?", (name,))
        database.execute(_COUNT_CHANGE)


def by_digest(store: Store) -> dict[str, Token]:
    with store.transaction() as database:
        rows = database.execute("SELECT digest, name, role, created FROM tokens ORDER BY name")
        return {key: Token(*fields) for key, *fields in rows}


def version(store: Store) -> int:
    """Changes whenever a token is added or revoked."""
    with store.transaction() as database:
        return int(database.execute("SELECT changes FROM token_version").fetchone()[0])
