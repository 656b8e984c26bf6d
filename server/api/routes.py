"""The server's routes."""

from typing import Any

from tornado import httputil, web

from glideway.common.messages.calls import MAX_MESSAGE_BYTES
from glideway.server.api.health import DiskProbe, HealthHandler, ReadyHandler
from glideway.server.api.http import POSTS
from glideway.server.api.prometheus import MetricsHandler
from glideway.server.api.websocket import RpcSocket
from glideway.server.dashboard.history import Histories
from glideway.server.dashboard.routes import routes
from glideway.server.service import Service


class Application(web.Application):
    def __init__(self, service: Service) -> None:
        self._service = service
        super().__init__(
            [
                (r"/jsonrpc/?", RpcSocket, {"service": service}),
                (r"/metrics", MetricsHandler, {"service": service}),
                (r"/health", HealthHandler, {"service": service}),
                (r"/ready", ReadyHandler, {"service": service, "disk": DiskProbe(service.store)}),
                *routes(service),
            ],
            histories=Histories(),
            websocket_max_message_size=MAX_MESSAGE_BYTES,
            log_function=lambda _: None,  # a careless caller may put a secret in a URL
        )

    def find_handler(self, request: httputil.HTTPServerRequest, **more: Any) -> Any:
        if request.method == "POST" and (post := POSTS.get(request.path.strip("/"))):
            return post(self._service, request)
        return super().find_handler(request, **more)
