"""The table of the pages' routes."""

import re
from pathlib import Path
from typing import Any

from tornado.web import StaticFileHandler

from glideway.server.dashboard.base import Dashboard, UnknownPage
from glideway.server.dashboard.glideins.demand import DemandPage
from glideway.server.dashboard.glideins.usage import UsagePage
from glideway.server.dashboard.job import JobPage
from glideway.server.dashboard.overview.page import OverviewPage
from glideway.server.dashboard.rank.page import RankPage
from glideway.server.dashboard.sign_in import SignInPage
from glideway.server.dashboard.site import SitePage

PAGES = {
    "/": OverviewPage,
    "/site": SitePage,
    "/demand": DemandPage,
    "/usage": UsagePage,
    "/job": JobPage,
    "/rank": RankPage,
}


class _Static(StaticFileHandler):
    def set_extra_headers(self, path: str) -> None:
        self.set_header("Cache-Control", "no-cache")  # so that an upgrade shows at once


def page_routes(dashboard: Dashboard) -> list[Any]:
    """Returns the routes. The last takes every path, so they go after all others."""
    parts, static = {"dashboard": dashboard}, Path(__file__).with_name("static")
    files = "|".join(re.escape(file.name) for file in static.iterdir())
    return [
        *((path, page, parts) for path, page in PAGES.items()),
        ("/sign-in", SignInPage, parts | {"pages": PAGES}),
        (f"/static/({files})", _Static, {"path": static}),
        (".*", UnknownPage, parts),
    ]
