"""The HTTP client. It never follows a redirect, which could hand a secret to another host."""

import asyncio
import http.client
import ssl
import urllib.error
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from glideway.common.errors import ConfigError, GlidewayError
from glideway.common.eventloop import in_daemon_thread
from glideway.common.text import printable


class HttpError(GlidewayError):
    """A request got no reply. The text is only the cause: one printable line, with no secret."""

    def __init__(self, error: BaseException) -> None:
        if isinstance(error, urllib.error.URLError) and isinstance(error.reason, BaseException):
            error = error.reason
        super().__init__(printable(_cause(error))[:200])
        self.refused = isinstance(error, ConnectionRefusedError)
        self.untrusted = isinstance(error, ssl.SSLCertVerificationError)
        self.broken = isinstance(error, ssl.SSLError | ConnectionError) and not (
            self.refused or self.untrusted
        )


def _cause(error: BaseException) -> str:
    """Describes the error. Only an OSError is quoted: others may hold a header or a password."""
    match error:
        case ssl.SSLCertVerificationError():
            return f"certificate verify failed: {error.verify_message}"
        case TimeoutError():
            return "timed out"
        case urllib.error.URLError() | http.client.InvalidURL() | ValueError():
            return "the URL, the proxy's URL or a header is not valid"
        case OSError():
            return error.strerror or str(error)
    return "its answer is not HTTP, or was cut off"


@dataclass(frozen=True)
class HttpReply:
    """A reply of any status. `content_type` is in lower case, without parameters."""

    status: int
    content_type: str
    body: bytes


@dataclass(frozen=True, kw_only=True)
class HttpClient:
    """Makes a connection for each request, so there is nothing to close."""

    timeout: float  # seconds
    max_reply_bytes: int  # a longer body is cut off here
    tls: ssl.SSLContext | None = None  # None trusts the system's CAs
    proxy: str | None = field(default=None, repr=False)  # its URL; None connects directly

    def request(
        self,
        method: str,
        url: str,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> HttpReply:
        """Returns the reply or raises HttpError. `timeout` limits each wait on the socket.

        A user name and password in the URL are not sent.
        """
        try:
            parts = urlsplit(url)
            url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
            request = urllib.request.Request(url, body, dict(headers or {}), method=method)
            with self._opener(parts.scheme).open(request, timeout=self.timeout) as reply:
                content_type = reply.headers.get_content_type()
                return HttpReply(reply.status, content_type, reply.read(self.max_reply_bytes))
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise HttpError(error) from None

    async def request_async(
        self,
        method: str,
        url: str,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> HttpReply:
        """Runs `request` in a thread. Here `timeout` also limits the request as a whole."""
        try:
            async with asyncio.timeout(self.timeout):
                return await in_daemon_thread(lambda: self.request(method, url, body, headers))
        except TimeoutError as error:
            raise HttpError(error) from None

    def _opener(self, scheme: str) -> urllib.request.OpenerDirector:
        # Not build_opener(), which adds redirects, errors for statuses, and file: and ftp: URLs.
        opener = urllib.request.OpenerDirector()
        opener.add_handler(urllib.request.ProxyHandler({scheme: self.proxy} if self.proxy else {}))
        opener.add_handler(urllib.request.HTTPHandler())
        opener.add_handler(urllib.request.HTTPSHandler(context=self.tls))
        opener.add_handler(urllib.request.UnknownHandler())
        return opener


def environment_proxy(url: str) -> str | None:
    """Returns the proxy that `https_proxy`, `http_proxy` and `no_proxy` choose for this URL."""
    parts = urlsplit(url)
    proxy = urllib.request.getproxies().get(parts.scheme)
    return proxy if proxy and not urllib.request.proxy_bypass(parts.netloc) else None


def tls_context(ca_file: Path | None) -> ssl.SSLContext:
    """Returns a context that trusts the CAs in `ca_file`, or the system's for None."""
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise ConfigError(
            f"cannot use `ca_file` {ca_file} ({error.strerror}); "
            "it must be a readable PEM file that holds certificates"
        ) from None
