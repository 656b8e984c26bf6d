"""The server's routes."""

from typing import Any

from tornado import httputil, web

from glideway.common.messages.calls import MAX_MESSAGE_BYTES
from glideway.server.health import DiskProbe, HealthHandler, ReadyHandler
from glideway.server.posts import POSTS
from glideway.server.prometheus import MetricsHandler
from glideway.server.service import Service
from glideway.server.web.history import Histories
from glideway.server.web.routes import routes
from glideway.server.websocket import RpcSocket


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
