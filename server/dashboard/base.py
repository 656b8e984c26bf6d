"""What all pages share: who may see them, their headers, and how they show an error."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from tornado.web import Finish, HTTPError, RequestHandler

from glideway.common.allocation import wording
from glideway.common.errors import RpcError, StateError
from glideway.common.messages.calls import StatusQuery
from glideway.common.messages.status import Status
from glideway.server.api import links
from glideway.server.api.http import MeteredHandler
from glideway.server.api.methods.status import StatusMethods
from glideway.server.api.methods.why import WhyMethods
from glideway.server.auth.authenticator import Authenticator
from glideway.server.auth.caller import Caller
from glideway.server.dashboard import charts, cookie, privacy
from glideway.server.dashboard.history import ChartDataCache
from glideway.server.jobwatch.watched_jobs import WatchedJobs
from glideway.server.ranking.router import Router
from glideway.server.settings import ServerSettings
from glideway.server.sites.registry import Sites
from glideway.server.storage.store import StoreThread
from glideway.server.usage.accounting import Accounting

log = logging.getLogger(__name__)
_REVOKED = "Your token has been revoked or replaced. Ask the server's operator for another."
_RETRY_SECONDS = 5
_ERROR_TITLES = {
    400: "Bad request",
    403: "Forbidden",
    404: "Not found",
    429: "Too many requests",
    503: "Unavailable",
}
_ERROR_TEXTS = {
    400: "The server cannot read this address.",
    404: "There is no page at this address.",
    500: "The page could not be made. The server's log says why.",
}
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
    why: WhyMethods
    accounting: Accounting
    sites: Sites
    router: Router
    watched_jobs: WatchedJobs
    page_store: StoreThread
    archive_store: StoreThread  # for the charts of days and months, which take longer
    unchecked: Callable[[], list[str]]  # what the server has not found out since it started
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

    trusted = True  # False for a visitor of public pages; see privacy.py
    signed_in = False  # by a cookie
    revoked = False  # whether this server's cookie holds a token that has ended

    def initialize(self, dashboard: Dashboard) -> None:
        self.dashboard = dashboard

    @property
    def cookie_name(self) -> str:
        return cookie.name_for(self.request, self.dashboard.settings)

    def way_back(self) -> str:
        """Returns the link to which signing in leads."""
        return (self.request.path[1:] or ".") + f"?{self.request.query}" * bool(self.request.query)

    def notices(self) -> list[str]:
        """Returns the warnings that stand at the top of the page."""
        return []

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
        settings = self.dashboard.settings
        layout = {
            "root": "../" * (self.request.path.count("/") - 1),  # an unknown path may be deep
            "here": self.request.path,
            "way_back": self.way_back(),
            "signed_in": self.signed_in,
            "trusted": self.trusted,
            "revoked": self.revoked,
            "is_public": settings.public_pages and not settings.no_auth,
            "notices": self.notices(),
        }
        return {"link": link, "wording": wording, **layout, **formats}

    def write_error(self, status_code: int, **details: Any) -> None:
        error = details.get("exc_info", (None, None))[1]
        if isinstance(error, StateError):
            error = PageError(
                status_code := 503, "The server cannot use its disk. Try again later."
            )
            self.set_status(status_code)
        if status_code in (429, 503):
            self.set_header("Refresh", _RETRY_SECONDS)
        usual = _ERROR_TEXTS.get(status_code, f"{self._reason}.")
        self.render(
            "error.html",
            status=status_code,
            title=_ERROR_TITLES.get(status_code, "Error"),
            text=error.text if isinstance(error, PageError) else usual,
        )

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

    async def holder(self, authorization: str) -> Caller | None:
        """Returns the holder of a token, or None if it is not valid."""
        try:
            return await self.dashboard.auth.check_token(authorization)
        except RpcError:
            return None

    async def reader(self, authorization: str) -> Caller | None:
        """Returns the caller if the token is a reader's or an admin's, and otherwise None."""
        caller = await self.holder(authorization)
        return caller if caller and caller.role != "site" else None

    async def reader_of_cookie(self, name: str) -> Caller | None:
        for secret in cookie.values(self.request, name):
            if caller := await self.reader(f"Bearer {secret}"):
                return caller
        return None


class UnknownPage(BasePage):
    """Any path without a route. Only a browser's kind of request is answered with a page."""

    def way_back(self) -> str:
        return "."

    def prepare(self) -> None:
        raise HTTPError(404)

    def write_error(self, status_code: int, **details: Any) -> None:
        if self.request.method == "GET" and "Upgrade" not in self.request.headers:
            super().write_error(status_code, **details)
        else:
            RequestHandler.write_error(self, status_code, **details)


class ReaderPage(BasePage):
    """A page that needs a reader's token, in a header or a cookie, unless pages are public.

    The cookie opens only pages, not the API, and no page changes anything.
    """

    caller: Caller

    async def prepare(self) -> None:
        self.check_origin()
        settings, auth = self.dashboard.settings, self.dashboard.auth
        if caller := await self._identify():
            self.caller = caller
        elif settings.no_auth or settings.public_pages:
            # Visitors without a token share one rate limit, so they cannot crowd out the sites.
            self.caller, self.trusted = auth.visitor(), settings.no_auth
        else:
            self.set_status(401)
            await self.render("sign-in.html", problem=_REVOKED if self.revoked else None)
            raise Finish
        if not self.caller.rate.allows():
            raise PageError(429, "Too many requests. Wait a moment.")
        try:
            links.hold(self.request, self.caller)
            await self.meter(self.caller.share)
        except RpcError as error:
            raise PageError(429, f"Too many requests: {error}.") from None

    def notices(self) -> list[str]:
        if not hasattr(self, "caller"):  # the visitor was not let in
            return []
        found = [f"{_REVOKED} You see what the public sees."] * (self.revoked and not self.trusted)
        if pause := self.dashboard.status.coordinator.pause:
            found.append(f"No glideins are granted, and numbers may be out of date: {pause}.")
        return found

    async def read_status(self, site: str | None = None) -> Status:
        """Returns the status of one site or all, as far as the caller may read it."""
        status = await self.dashboard.status.status(self.caller, StatusQuery(site))
        return status if self.trusted else privacy.status(status)

    async def _identify(self) -> Caller | None:
        authorization = self.request.headers.get("Authorization", "")
        if authorization.lower().startswith("bearer"):  # any other is a proxy's own sign-in
            return await self.reader(authorization)
        own = self.cookie_name
        caller = await self.reader_of_cookie(own) or await self.reader_of_cookie(cookie.SHARED_NAME)
        self.signed_in = bool(caller)
        self.revoked = not caller and bool(cookie.values(self.request, own))
        return caller
