"""Checks a request's origin and its token, and so tells who is calling."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping
from ipaddress import ip_address
from urllib.parse import urlsplit

from tornado.httputil import HTTPServerRequest

from glideway.common.config.units import is_loopback
from glideway.common.errors import RpcError
from glideway.common.messages.calls import ErrorCode
from glideway.common.messages.names import PYGLIDEIN_SITE
from glideway.server.auth import tokens
from glideway.server.auth.caller import TOKEN_NEEDED, Caller
from glideway.server.auth.rate_limit import RateLimit
from glideway.server.auth.share import MAX_WAITING, Share
from glideway.server.auth.tokens import Role, Token
from glideway.server.settings import Network, ServerSettings
from glideway.server.storage.store import SiteRecord, Store, StoreThread

_REPORT_DELAY = 60  # seconds by which a site's first report may be older than its token


class Authenticator:
    """The valid tokens, and the rate limit and the share of each caller.

    `glideway token` changes the tokens from another process, so each check first asks the
    database whether they have changed.
    """

    def __init__(self, settings: ServerSettings, store: StoreThread) -> None:
        self._settings, self._store = settings, store
        self._version: int | None = None
        self._rates: dict[str, RateLimit] = {}
        self._visitors = Share()
        self._network_shares: dict[str, Share] = {}
        self._token_shares: defaultdict[str, Share] = defaultdict(Share)
        self.tokens: dict[str, Token] = {}  # by digest; each change makes a new dict
        self._stored: dict[str, Token] = {}  # with the replaced ones whose overlap is over
        self._ends: list[float] = []  # of the overlaps
        self._ended = 0  # how many of those `tokens` reflects
        self._checked = self.tokens  # as of the last `take_revoked_sites`

    async def identify(
        self, request: HTTPServerRequest, without_token: Callable[[str], Caller | None]
    ) -> Caller:
        """Returns the caller of a request, or raises RpcError or StateError.

        For a request that has no token, `without_token` may let the caller in by its address.
        """
        self.check_origin(request)
        headers, address = request.headers, request.remote_ip or ""
        if self._settings.no_auth:
            return self.anyone(None if "Upgrade" in headers else address)
        if "Authorization" not in headers and (caller := without_token(address)):
            return caller
        return await self.check_token(headers.get("Authorization", ""))

    def check_origin(self, request: HTTPServerRequest) -> None:
        """Refuses a request that someone else's web page made through a visitor's browser."""
        settings = self._settings
        if settings.no_auth and not is_loopback(request.host_name):  # DNS rebinding
            raise RpcError(ErrorCode.FORBIDDEN, "under --no-auth, call localhost or 127.0.0.1")
        origin = request.headers.get("Origin", "").lower()
        if not origin or origin in (each.lower().rstrip("/") for each in settings.allowed_origins):
            return
        with contextlib.suppress(ValueError):
            if urlsplit(origin).netloc == request.host.lower():
                return
        raise RpcError(ErrorCode.FORBIDDEN, "this origin is not in the server's `allowed_origins`")

    async def check_token(self, authorization: str) -> Caller:
        """Returns the holder of the token in an Authorization header, or raises RpcError."""
        scheme, _, secret = authorization.partition(" ")
        if scheme.lower() != "bearer":
            raise RpcError(ErrorCode.UNAUTHORIZED, TOKEN_NEEDED)
        await self.refresh()
        key = tokens.digest(secret.strip())
        if not (token := self.tokens.get(key)):
            problem = "the token is unknown or revoked; ask the server's operator for a new one"
            raise RpcError(ErrorCode.UNAUTHORIZED, problem)
        return Caller(token.role, token.name, self._rate(key), key, share=self._token_shares[key])

    def anyone(self, address: str | None) -> Caller:
        """Returns a caller who needs no token, as under --no-auth.

        Callers of one address share a rate limit. With None, the caller has one of its own.
        """
        rate = self._rate(address) if address else RateLimit(self._settings.max_calls_per_second)
        return Caller("admin", "anyone", rate)

    def visitor(self) -> Caller:
        """Returns a visitor of public pages. All of them together count as one token."""
        return Caller("admin", "anyone", self._rate("pages"), share=self._visitors)

    def by_address(
        self, address: str, networks: Iterable[Network], role: Role, name: str
    ) -> Caller | None:
        """Returns a caller who counts as one token with its network, if that is listed.

        The many sites of a network do not take turns, so that their reports can share a commit.
        """
        try:
            host = ip_address(address)
        except ValueError:
            return None
        host = getattr(host, "ipv4_mapped", None) or host
        key = next((f"{name} {each}" for each in networks if host in each), None)
        if not key:
            return None
        if key not in self._network_shares:
            self._network_shares[key] = Share(at_once=MAX_WAITING if role == "site" else 1)
        return Caller(role, name, self._rate(key), share=self._network_shares[key])

    async def refresh(self) -> None:
        """Reads the tokens again if they have changed."""
        await self._store.run(self._reload)

    def site_names(self) -> set[str]:
        """Returns the sites that have a token."""
        return {token.name for token in self.tokens.values() if token.role == "site"}

    def take_revoked_sites(self) -> set[str]:
        """Returns the sites that have lost all of the tokens that they had at the last call."""
        before, after = self._checked, self.tokens
        if before is after:
            return set()
        self._checked = after
        kept = {token.name for key, token in before.items() if key in after}
        return {token.name for token in before.values() if token.role == "site"} - kept

    def revoked_since(
        self, store: Store, sites: Mapping[str, SiteRecord], without_token: Container[str]
    ) -> set[str]:
        """Returns, as the server starts, the sites whose token was revoked since they reported."""
        self._reload(store)
        self._checked = self.tokens
        if self._settings.no_auth:
            return set()
        still_valid = {
            token.name
            for token in self.tokens.values()
            if token.name in sites
            and token.created <= sites[token.name].latest.time + _REPORT_DELAY
        }
        return {
            name
            for name in sites.keys() - still_valid
            if name not in without_token and not name.startswith(PYGLIDEIN_SITE)
        }

    def is_revoked(self, caller: Caller) -> bool:
        return caller.digest is not None and caller.digest not in self.tokens

    def end_revoked_shares(self) -> None:
        for key in self._token_shares.keys() - self.tokens.keys():
            self._token_shares.pop(key).revoke()
            self._rates.pop(key, None)

    def _rate(self, key: str) -> RateLimit:
        if key not in self._rates:
            self._rates[key] = RateLimit(self._settings.max_calls_per_second)
        return self._rates[key]

    def _reload(self, store: Store) -> None:
        now, version = time.time(), tokens.version(store)
        if changed := version != self._version:
            self._stored, self._version = tokens.by_digest(store), version
            self._ends = [each.ends for each in self._stored.values() if each.ends is not None]
        if (ended := sum(end <= now for end in self._ends)) != self._ended or changed:
            self._ended = ended
            self.tokens = {key: each for key, each in self._stored.items() if each.is_valid(now)}
