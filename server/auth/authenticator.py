"""Who is calling, and how fast they may."""

from collections.abc import Iterable
from functools import lru_cache
from ipaddress import ip_address

from glideway.common.errors import RpcError
from glideway.common.messages.calls import ErrorCode
from glideway.server.auth import tokens
from glideway.server.auth.caller import Caller
from glideway.server.auth.rate_limit import RateLimit
from glideway.server.auth.tokens import Token
from glideway.server.settings import Network
from glideway.server.storage.store import Store, StoreThread


class Authenticator:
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
