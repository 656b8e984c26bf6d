"""The cookie that holds a reader's token.

A browser sends a host's cookies to all of its ports, so the name differs from server to server.
The cookie names no path, so it takes the one below which a proxy serves us.
"""

import hashlib

from tornado.httputil import HTTPServerRequest, parse_cookie, split_host_and_port

from glideway.server.settings import ServerSettings

SHARED_NAME = "glideway_token"  # the first release's, for all servers; it is read but never set


def name_for(request: HTTPServerRequest, settings: ServerSettings) -> str:
    """Returns this server's name for the cookie. Servers that share a database share it."""
    _, port = split_host_and_port(request.host)
    folder = None if settings.database else settings.state_dir
    return "glideway_" + hashlib.sha256(ascii((port, str(folder))).encode()).hexdigest()[:8]


def values(request: HTTPServerRequest, name: str) -> list[str]:
    """Returns the first few values of a name. A server at `/` and one at `/b/` may each set one."""
    pairs = request.headers.get("Cookie", "").split(";")
    return [value for pair in pairs if (value := parse_cookie(pair).get(name))][:3]
