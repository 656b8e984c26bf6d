"""The table of the API's HTTP routes. Those of the pages are in dashboard/routes.py."""

from typing import Any

from tornado.httputil import HTTPServerRequest
from tornado.routing import PathMatches, Rule

from glideway.server.api.connections import Connections
from glideway.server.api.health import DiskProbe, HealthHandler, ReadyHandler
from glideway.server.api.http import RpcPost
from glideway.server.api.jsonrpc import Methods
from glideway.server.api.methods.all_methods import without_token
from glideway.server.api.methods.status import StatusMethods
from glideway.server.api.prometheus import MetricsHandler
from glideway.server.api.tpv import ProcessDataPost
from glideway.server.api.websocket import RpcSocket
from glideway.server.auth.authenticator import Authenticator
from glideway.server.ranking.router import Router
from glideway.server.settings import ServerSettings
from glideway.server.standby import Standby
from glideway.server.storage.store import StoreThread
from glideway.server.usage.totals import Totals


class PostTo(PathMatches):
    """Matches only a POST, since `/jsonrpc` has another handler for the WebSocket's GET."""

    def match(self, request: HTTPServerRequest) -> dict[str, Any] | None:
        return super().match(request) if request.method == "POST" else None


def api_routes(
    *,
    settings: ServerSettings,
    auth: Authenticator,
    methods: Methods,
    connections: Connections,
    router: Router,
    status: StatusMethods,
    standby: Standby,
    store: StoreThread,
    usage: Totals,
) -> list[Rule]:
    """Returns the routes, each with its handler and the parts that the handler needs."""
    rpc = {"auth": auth, "methods": methods}
    pyglidein = {
        "networks": settings.pyglidein_addresses,
        "without_token": without_token(methods),
    }
    tpv = {"auth": auth, "router": router, "networks": settings.router_addresses}
    return [
        Rule(PostTo("/+jsonrpc/*"), RpcPost, rpc | pyglidein),
        Rule(PathMatches("/jsonrpc/?"), RpcSocket, rpc | {"connections": connections}),
        Rule(PostTo("/+process_data/*"), ProcessDataPost, tpv),
        Rule(
            PathMatches("/metrics"),
            MetricsHandler,
            {"auth": auth, "status": status, "usage": usage},
        ),
        Rule(PathMatches("/health"), HealthHandler, {"standby": standby}),
        Rule(PathMatches("/ready"), ReadyHandler, {"standby": standby, "disk": DiskProbe(store)}),
    ]
