"""The RPC methods by which a site connects and reports, and an admin removes it."""

import time
from dataclasses import dataclass

from glideway.common import VERSION
from glideway.common.config.loader import suggest
from glideway.common.errors import RpcError
from glideway.common.messages.calls import (
    PROTOCOL,
    ErrorCode,
    Hello,
    Receipt,
    ReportCall,
    SiteCall,
    Welcome,
)
from glideway.server.auth.authenticator import Authenticator
from glideway.server.auth.caller import Caller
from glideway.server.sites.registry import Sites
from glideway.server.standby import Standby


@dataclass
class SiteMethods:
    """The handlers of `hello`, `report` and `forget`."""

    sites: Sites
    auth: Authenticator
    standby: Standby

    async def hello(self, caller: Caller, hello: Hello) -> Welcome:
        if hello.site is not None:
            caller.require_site(hello.site)
        role = self.standby
        return Welcome(PROTOCOL, time.time(), VERSION, bool(role.pause), role.shared)

    async def report(self, caller: Caller, call: ReportCall) -> Receipt:
        caller.require_site(call.site)
        return await self.sites.accept(call)

    async def forget(self, caller: Caller, call: SiteCall) -> None:
        caller.require_admin()
        if not self.sites.has_statistics(call.site):  # the first release's `forget` left them
            require_known(self.sites, self.auth, call.site)
        await self.sites.forget(call.site)


def require_known(sites: Sites, auth: Authenticator, name: str) -> None:
    """Refuses a site that has neither a token nor a report, so that a typing error is noticed."""
    if name not in (known := auth.site_names() | sites.keys()):
        hint = suggest(name, known) if 0 < len(known) < 100 else "see `glideway status`"
        raise RpcError(ErrorCode.INVALID_PARAMS, f"no site is named {name!r}; {hint}")
