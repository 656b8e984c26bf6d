"""Who is calling, and what their role allows."""

from dataclasses import dataclass, field

from glideway.common.errors import RpcError
from glideway.common.messages.calls import ErrorCode
from glideway.common.messages.names import PYGLIDEIN_SITE
from glideway.server.auth.rate_limit import RateLimit
from glideway.server.auth.share import Share
from glideway.server.auth.tokens import Role

TOKEN_NEEDED = "a token is needed; give it with --token-file"


@dataclass
class Caller:
    """The sender of a request. Its `require_` methods raise RpcError to refuse a call."""

    role: Role
    name: str
    rate: RateLimit
    digest: str | None = None  # of its token; None for a caller without one
    site: str | None = None  # the site that this connection reports for
    pyglidein_only: bool = False  # let in by its address, for pyglidein's two methods
    address: str = ""  # of a caller who posts without a token
    share: Share = field(default_factory=Share)

    def may_read(self, site: str) -> bool:
        return not self.pyglidein_only and (self.role != "site" or site == self.name)

    def spend(self, calls: float = 1) -> None:
        """Counts calls against the rate limit, and raises RpcError if it is used up."""
        self.share.check()
        if not self.rate.allows(calls):
            problem = f"the limit is {self.rate.per_second:g} calls a second; wait, then try again"
            raise RpcError(ErrorCode.TOO_FAST, problem)

    def require_reader(self) -> None:
        """Allows readers and admins."""
        if self.role == "site":
            fix = "make one with `glideway token add NAME --role reader`"
            raise RpcError(ErrorCode.FORBIDDEN, f"this needs a reader's token; {fix}")

    def require_admin(self) -> None:
        if self.role != "admin":
            fix = "make one with `glideway token add NAME --role admin`"
            raise RpcError(ErrorCode.FORBIDDEN, f"this needs an admin's token; {fix}")

    def require_site(self, site: str) -> None:
        """Allows only a caller who may report for this site, and notes the site as its own."""
        if self.pyglidein_only:
            raise RpcError(ErrorCode.FORBIDDEN, TOKEN_NEEDED)
        if site.startswith(PYGLIDEIN_SITE):
            problem = f"names that begin with `{PYGLIDEIN_SITE}` are reserved; rename the site"
            raise RpcError(ErrorCode.FORBIDDEN, problem)
        if self.digest and (self.role, self.name) != ("site", site):
            fix = f"use the token from `glideway token add {site}`"
            raise RpcError(
                ErrorCode.FORBIDDEN,
                f"this is the {self.role} token `{self.name}`, not that of site `{site}`; {fix}",
            )
        self.site = site
