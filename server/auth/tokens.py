"""Makes, stores, replaces and revokes bearer tokens.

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
    ends: float | None = None  # set once it has a successor

    def is_valid(self, now: float) -> bool:
        return self.ends is None or now < self.ends


def digest(secret: str) -> str:
    """Returns the hash under which a token is stored."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def add(store: Store, name: str, role: Role) -> str:
    """Makes a token, and returns its secret. The secret is not stored, so it is seen only once."""
    try:
        check_name(name)
    except ValueError as error:
        raise ConfigError(str(error)) from None
    secret = _new_secret()
    with store.transaction() as database:
        if not table.insert(database, name, role, digest(secret), time.time()):
            raise ConfigError(
                f"`{name}` has a token already; revoke it first, or use `token replace`"
            )
    return secret


def replace(store: Store, name: str, overlap: float) -> str:
    """Makes a token's successor, and returns its secret. Both work for `overlap` seconds."""
    secret, now = _new_secret(), time.time()
    with store.transaction() as database:
        database.begin_write()
        _named(store, name)
        if database.has_first_format():
            raise ConfigError(
                "the server of this database is too old to know two tokens of one name; restart it "
                "with this release first, or revoke the token and add it again"
            )
        table.replace(database, name, digest(secret), now, now + overlap)
    return secret


def revoke(store: Store, name: str, *, only_replaced: bool = False) -> None:
    """Ends all tokens of a name, or only those that have a successor."""
    if len(_named(store, name)) < 2 and only_replaced:
        raise ConfigError(f"`{name}` has no replaced token that still works; nothing is revoked")
    with store.transaction() as database:
        table.delete(database, name, only_replaced=only_replaced)


def valid(store: Store) -> list[Token]:
    """Returns the tokens that work now."""
    return [token for token in by_digest(store).values() if token.is_valid(time.time())]


def _named(store: Store, name: str) -> list[Token]:
    known = valid(store)
    if not (found := [token for token in known if token.name == name]):
        names = {token.name for token in known}
        fix = suggest(name, names) if names else f"{store.database.name} holds no tokens"
        raise ConfigError(f"no token is named {name!r}; {fix}")
    return found


def _new_secret() -> str:
    return f"gw_{secrets.token_urlsafe(32)}"


def by_digest(store: Store) -> dict[str, Token]:
    """Returns all tokens, by the hash of their secrets. Some may be past their end."""
    with store.transaction() as database:
        return {key: Token(*fields) for key, *fields in table.rows(database)}


def version(store: Store) -> int:
    """Returns a number that changes whenever a token is added, replaced or revoked."""
    with store.transaction() as database:
        return table.version(database)
