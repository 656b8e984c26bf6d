"""The table of the pages' routes."""

from pathlib import Path
from typing import Any

from tornado.web import StaticFileHandler

from glideway.server.dashboard.base import Dashboard, SignInPage
from glideway.server.dashboard.job import JobPage
from glideway.server.dashboard.overview import OverviewPage
from glideway.server.dashboard.rank import RankPage
from glideway.server.dashboard.site import SitePage

PAGES = {
    "/": OverviewPage,
    "/site": SitePage,
    "/job": JobPage,
    "/rank": RankPage,
    "/sign-in": SignInPage,
}


class _Static(StaticFileHandler):
    def set_extra_headers(self, path: str) -> None:
        self.set_header("Cache-Control", "no-cache")  # so that an upgrade shows at once


def page_routes(dashboard: Dashboard) -> list[Any]:
    static = (r"/static/([\w.-]+)", _Static, {"path": Path(__file__).with_name("static")})
    return [*((path, page, {"dashboard": dashboard}) for path, page in PAGES.items()), static]
