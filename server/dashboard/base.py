"""What all pages share: who may see them, their headers, and signing in."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from tornado.web import Finish, HTTPError

from glideway.common.allocation import wording
from glideway.common.errors import RpcError, StateError
from glideway.server.api import links
from glideway.server.api.http import MeteredHandler
from glideway.server.api.methods.status import StatusMethods
from glideway.server.auth.authenticator import Authenticator
from glideway.server.auth.caller import Caller
from glideway.server.dashboard import charts
from glideway.server.dashboard.history import ChartDataCache
from glideway.server.jobwatch.watched_jobs import WatchedJobs
from glideway.server.ranking.router import Router
from glideway.server.settings import ServerSettings
from glideway.server.sites.registry import Sites
from glideway.server.storage.store import StoreThread

log = logging.getLogger(__name__)
COOKIE = "glideway_token"
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


@dataclass(kw_only=True)
class Dashboard:
    """The parts of the server that the pages read."""

    settings: ServerSettings
    auth: Authenticator
    status: StatusMethods
    sites: Sites
    router: Router
    watched_jobs: WatchedJobs
    page_store: StoreThread
    archive_store: StoreThread  # for the charts of days and months, which take longer
    chart_cache: ChartDataCache = field(default_factory=ChartDataCache)


class PageError(HTTPError):
    """An error that is shown as a page, with a sentence for the visitor."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(status)
        self.text = text


def link(page: str, /, **query: object) -> str:
    """Returns the URL of a page. It is relative, so that a proxy can serve us below a path."""
    given = urlencode({name: value for name, value in query.items() if value})
    return (page or ".") + (f"?{given}" if given else "")


class BasePage(MeteredHandler):
    """The base of all pages: security headers, template functions and the error page."""

    def initialize(self, dashboard: Dashboard) -> None:
        self.dashboard = dashboard

    def set_default_headers(self) -> None:
        for name, value in _HEADERS.items():
            self.set_header(name, value)

    def get_template_path(self) -> str:
        return str(Path(__file__).with_name("templates"))

    def get_template_namespace(self) -> dict[str, Any]:
        formats = {
            "number": charts.number,
            "duration": charts.duration,
            "size": charts.size,
            "share": charts.share,
        }
        signed_in = bool(self.get_cookie(COOKIE))
        return {"link": link, "wording": wording, "signed_in": signed_in, **formats}

    def write_error(self, status_code: int, **details: Any) -> None:
        error = details.get("exc_info", (None, None))[1]
        if isinstance(error, StateError):
            error = PageError(
                status_code := 503, "The server cannot use its disk. Try again later."
            )
            self.set_status(status_code)
        text = error.text if isinstance(error, PageError) else self._reason
        self.render("error.html", status=status_code, text=text)

    def log_exception(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        if isinstance(error, StateError):
            log.warning("%s", error)
        elif not isinstance(error, HTTPError):
            super().log_exception(kind, error, trace)

    def check_origin(self) -> None:
        try:
            self.dashboard.auth.check_origin(self.request)
        except RpcError as error:
            raise PageError(403, str(error)) from None

    async def reader(self, authorization: str) -> Caller | None:
        """Returns the caller if the token is a reader's or an admin's, and otherwise None."""
        try:
            caller = await self.dashboard.auth.check_token(authorization)
        except RpcError:
            return None
        return None if caller.role == "site" else caller


class ReaderPage(BasePage):
    """A page that needs a reader's token, in a header or a cookie, unless pages are public.

    The cookie opens only pages, not the API, and no page changes anything.
    """

    caller: Caller
    trusted = True  # False on public pages, which show no glidein's log

    async def prepare(self) -> None:
        self.check_origin()
        settings, auth = self.dashboard.settings, self.dashboard.auth
        given = self.request.headers.get("Authorization") or f"Bearer {self.get_cookie(COOKIE)}"
        if caller := await self.reader(given):
            self.caller = caller
        elif settings.no_auth or settings.public_pages:
            # Visitors without a token share one rate limit, so they cannot crowd out the sites.
            self.caller, self.trusted = auth.visitor(), settings.no_auth
        else:
            self.set_status(401)
            await self.render("sign-in.html", problem=None)
            raise Finish
        if not self.caller.rate.allows():
            raise PageError(429, "Too many requests. Wait a moment.")
        try:
            links.hold(self.request, self.caller)
            await self.meter(self.caller.share)
        except RpcError as error:
            raise PageError(429, f"Too many requests: {error}.") from None


class SignInPage(BasePage):
    """The form that puts a reader's token into a cookie, and signs out again."""

    async def get(self) -> None:
        await self.render("sign-in.html", problem=None)

    async def post(self) -> None:
        self.check_origin()
        secret = self.get_body_argument("token", "")
        if "sign_out" in self.request.body_arguments:
            self.clear_cookie(COOKIE)
        elif await self.reader(f"Bearer {secret}"):
            secure = self.request.headers.get("Origin", self.request.protocol).startswith("https")
            flags: dict[str, Any] = {"httponly": True, "samesite": "Lax", "secure": secure}
            self.set_cookie(COOKIE, secret, expires_days=30, **flags)
        else:
            self.set_status(401)
            await self.render("sign-in.html", problem="That is not a reader's or an admin's token.")
            return
        self.redirect(".", status=303)
