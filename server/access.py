"""Who is calling, and how fast they may."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from ipaddress import ip_address

from glideway.common.errors import RpcError
from glideway.common.messages.calls import ErrorCode
from glideway.common.messages.names import PYGLIDEIN_SITE
from glideway.server import tokens
from glideway.server.settings import Network
from glideway.server.store import Store, StoreThread
from glideway.server.tokens import Role, Token

BURST_SECONDS = 4


class RateLimit:
    """A token bucket that holds a few seconds' worth of calls."""

    def __init__(self, per_second: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.per_second, self._clock = per_second, clock
        self._size = self._level = max(2.0, per_second * BURST_SECONDS)
        self._checked = clock()

    def allows(self, cost: float = 1) -> bool:
        now = self._clock()
        self._level = min(self._size, self._level + (now - self._checked) * self.per_second)
        self._checked = now
        if self._level < cost:
            return False
        self._level -= cost
        return True


@dataclass
class Caller:
    role: Role
    name: str
    rate: RateLimit
    digest: str | None = None  # None under --no-auth
    site: str | None = None  # the site that this connection reports for
    pyglidein_only: bool = False  # let in by its address, for pyglidein's two methods

    def may_read(self, site: str) -> bool:
        return not self.pyglidein_only and (self.role != "site" or site == self.name)

    def spend(self, calls: float = 1) -> None:
        if not self.rate.allows(calls):
            problem = f"the limit is {self.rate.per_second:g} calls a second; wait, then repeat"
            raise RpcError(ErrorCode.TOO_FAST, problem)

    def act_as_reader(self) -> None:
        if self.role == "site":
            mend = "make one with `glideway token add NAME --role reader`"
            raise RpcError(ErrorCode.FORBIDDEN, f"this needs a reader's token; {mend}")

    def act_as_admin(self) -> None:
        if self.role != "admin":
            mend = "make one with `glideway token add NAME --role admin`"
            raise RpcError(ErrorCode.FORBIDDEN, f"this needs an admin's token; {mend}")

    def speak_for(self, site: str) -> None:
        if self.pyglidein_only:
            raise RpcError(ErrorCode.FORBIDDEN, "a token is needed; give it with --token-file")
        if site.startswith(PYGLIDEIN_SITE):
            problem = f"names that begin with `{PYGLIDEIN_SITE}` are reserved; rename the site"
            raise RpcError(ErrorCode.FORBIDDEN, problem)
        if self.digest and (self.role, self.name) != ("site", site):
            mend = f"use the token from `glideway token add {site}`"
            raise RpcError(
                ErrorCode.FORBIDDEN,
                f"this is the {self.role} token `{self.name}`, not that of site `{site}`; {mend}",
            )
        self.site = site


class Gate:
    """Knows the tokens, which `glideway token` changes from another process."""

    def __init__(self, store: StoreThread, calls_per_second: float) -> None:
        self._store, self._calls_per_second = store, calls_per_second
        self._version: int | None = None
        self._rates: dict[str, RateLimit] = {}
        self.tokens: dict[str, Token] = {}

    async def refresh(self) -> None:
        await self._store.run(self._reload)

    async def admit(self, authorization: str) -> Caller:
        scheme, _, secret = authorization.partition(" ")
        if scheme.lower() != "bearer":
            raise RpcError(ErrorCode.UNAUTHORIZED, "a token is needed; give it with --token-file")
        await self.refresh()
        key = tokens.digest(secret.strip())
        if not (token := self.tokens.get(key)):
            problem = "the token is unknown or revoked; ask the server's operator for a new one"
            raise RpcError(ErrorCode.UNAUTHORIZED, problem)
        return Caller(token.role, token.name, self._rate(key), key)

    def anyone(self, address: str | None) -> Caller:
        """For --no-auth: a rate for each address, or with None for this connection alone."""
        rate = self._rate(address) if address else RateLimit(self._calls_per_second)
        return Caller("admin", "anyone", rate)

    def rate_of_network(self, address: str, networks: Iterable[Network]) -> RateLimit | None:
        """For a caller without a token, if its network is listed."""
        network = _network_of(address, tuple(networks))
        return self._rate(network) if network else None

    def site_names(self) -> set[str]:
        return {token.name for token in self.tokens.values() if token.role == "site"}

    def is_revoked(self, caller: Caller) -> bool:
        return caller.digest is not None and caller.digest not in self.tokens

    def _rate(self, key: str) -> RateLimit:
        if key not in self._rates:
            self._rates[key] = RateLimit(self._calls_per_second)
        return self._rates[key]

    def _reload(self, store: Store) -> None:
        if (version := tokens.version(store)) != self._version:
            self.tokens, self._version = tokens.by_digest(store), version


@lru_cache(maxsize=1024)
def _network_of(address: str, networks: tuple[Network, ...]) -> str | None:
    try:
        host = ip_address(address)
    except ValueError:
        return None
    host = getattr(host, "ipv4_mapped", None) or host
    return next((str(each) for each in networks if host in each), None)
