"""Where the pages are."""

from pathlib import Path
from typing import Any

from tornado.web import StaticFileHandler

from glideway.server.dashboard.base import Dashboard, SignIn
from glideway.server.dashboard.jobs import Job
from glideway.server.dashboard.overview import Overview
from glideway.server.dashboard.rank import Rank
from glideway.server.dashboard.site import Site

PAGES = {
    "/": Overview,
    "/site": Site,
    "/job": Job,
    "/rank": Rank,
    "/sign-in": SignIn,
}


class _Static(StaticFileHandler):
    def set_extra_headers(self, path: str) -> None:
        self.set_header("Cache-Control", "no-cache")  # asks again, so an upgrade shows at once


def page_routes(dashboard: Dashboard) -> list[Any]:
    static = (r"/static/([\w.-]+)", _Static, {"path": Path(__file__).with_name("static")})
    return [*((path, page, {"dashboard": dashboard}) for path, page in PAGES.items()), static]
