"""Makes, stores and revokes bearer tokens.

Only a hash of each is stored. A token is 256 random bits, so the hash needs no salt.
"""

import hashlib
import secrets
import time
from typing import Literal

from msgspec import Struct

from glideway.common.config.loader import suggest
from glideway.common.errors import ConfigError
from glideway.common.messages.names import check_name
from glideway.server.storage.store import Store
from glideway.server.storage.tables import tokens as table

Role = Literal["site", "reader", "admin"]


class Token(Struct, frozen=True):
    """What the server knows of a token. It does not hold the secret."""

    name: str  # for a site's token, the site
    role: Role
    created: float


def digest(secret: str) -> str:
    """Returns the hash under which a token is stored."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def add(store: Store, name: str, role: Role) -> str:
    """Makes a token, and returns its secret. The secret is not stored, so it is seen only once."""
    try:
        check_name(name)
    except ValueError as error:
        raise ConfigError(str(error)) from None
    secret = f"gw_{secrets.token_urlsafe(32)}"
    with store.transaction() as database:
        if not table.insert(database, name, role, digest(secret), time.time()):
            raise ConfigError(f"`{name}` has a token already; to replace it, revoke it first")
    return secret


def revoke(store: Store, name: str) -> None:
    names = [token.name for token in by_digest(store).values()]
    if name not in names:
        fix = suggest(name, names) if names else f"{store.database.name} holds no tokens"
        raise ConfigError(f"no token is named {name!r}; {fix}")
    with store.transaction() as database:
        table.delete(database, name)


def by_digest(store: Store) -> dict[str, Token]:
    """Returns all tokens, by the hash of their secrets."""
    with store.transaction() as database:
        return {key: Token(*fields) for key, *fields in table.rows(database)}


def version(store: Store) -> int:
    """Returns a number that changes whenever a token is added or revoked."""
    with store.transaction() as database:
        return table.version(database)
