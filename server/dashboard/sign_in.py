"""Signing in and out."""

import string
from collections.abc import Container
from typing import Any
from urllib.parse import quote

from glideway.server.dashboard import cookie
from glideway.server.dashboard.base import BasePage, Dashboard

_UNKNOWN = "This server does not know that token. It may be mistyped, revoked or replaced."
_OF_SITE = "That is a site's token. These pages need a reader's or an admin's."


class SignInPage(BasePage):
    """`/sign-in`: puts a reader's token into a cookie, and signs out again."""

    def initialize(self, dashboard: Dashboard, pages: Container[str] = ()) -> None:
        super().initialize(dashboard)
        self._pages = pages

    def way_back(self) -> str:
        """Returns the link that the visitor came by, if that is one of our pages."""
        given = self.request.arguments.get("next", [b""])[-1]  # the error page needs it too
        page, mark, query = given.decode(errors="replace").partition("?")
        if page != "." and (not page or f"/{page}" not in self._pages):
            return "."
        return page + mark + quote(query, safe=string.punctuation)

    async def get(self) -> None:
        await self.render("sign-in.html", problem=None)

    async def post(self) -> None:
        self.check_origin()
        if "sign_out" in self.request.body_arguments:
            await self._sign_out()
            return
        secret = self.get_body_argument("token", "")
        caller = await self.holder(f"Bearer {secret}")
        if not caller or caller.role == "site":
            self.set_status(401)
            await self.render("sign-in.html", problem=_OF_SITE if caller else _UNKNOWN)
            return
        secure = self.request.headers.get("Origin", self.request.protocol).startswith("https")
        flags: dict[str, Any] = {"httponly": True, "samesite": "Lax", "secure": secure}
        self.set_cookie(self.cookie_name, secret, expires_days=30, path="", **flags)
        self.redirect(self.way_back(), status=303)

    async def _sign_out(self) -> None:
        self.clear_cookie(self.cookie_name, path="")
        if await self.reader_of_cookie(cookie.SHARED_NAME):  # else it is another server's
            self.clear_cookie(cookie.SHARED_NAME)
        self.redirect(".", status=303)
