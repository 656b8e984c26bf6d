"""Requests to a service that speaks HTTP. No redirect is followed, so no secret can stray."""

import base64
import http.client
import ssl
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

from glideway.common.config.loader import read_text
from glideway.common.errors import ConfigError, SinkError
from glideway.common.text import printable

TIMEOUT_SECONDS = 20.0
MAX_REPLY_BYTES = 16 * 1024 * 1024


def basic_auth(user: str, password_file: Path | None) -> dict[str, str]:
    """A password is its file's one line, and may hold spaces."""
    password = read_text(password_file).strip("\n") if password_file else ""
    if password_file and (not password or "\n" in password):
        raise ConfigError(f"{password_file} must hold one password and nothing else")
    return {"Authorization": "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()}


def excerpt(reply: bytes) -> str:
    """The start of a reply, fit for a log and for `status`."""
    return printable(reply[:300].decode(errors="replace").strip())


class HttpTarget:
    """Makes a connection for each request, so there is nothing to close."""

    def __init__(
        self, url: str, headers: Mapping[str, str], ca_file: Path | None, service_name: str
    ) -> None:
        self._url, self._headers = urlsplit(url), headers
        self._tls = _tls_context(ca_file) if self._url.scheme == "https" else None
        self.name = f"{service_name} at {self._url.netloc.rpartition('@')[2]}"

    def request(
        self, method: str, path: str, body: bytes | None = None, content_type: str | None = None
    ) -> tuple[int, bytes]:
        """Returns any status, with the reply. `path` is below the URL's own, and quoted."""
        headers = {**self._headers, **({"Content-Type": content_type} if content_type else {})}
        try:
            with closing(self._connect()) as connection:
                connection.request(method, self._url.path.rstrip("/") + path, body, headers)
                with connection.getresponse() as reply:
                    return reply.status, reply.read(MAX_REPLY_BYTES)
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            cause = printable(str(getattr(error, "strerror", None) or error))[:200]
            mend = "`ca_file`" if isinstance(error, ssl.SSLCertVerificationError) else "`url`"
            raise SinkError(
                f"cannot reach {self.name} ({cause}); check that it runs, and the {mend} setting"
            ) from None

    def _connect(self) -> http.client.HTTPConnection:
        host = self._url.netloc.rpartition("@")[2]
        if self._tls:
            return http.client.HTTPSConnection(host, timeout=TIMEOUT_SECONDS, context=self._tls)
        return http.client.HTTPConnection(host, timeout=TIMEOUT_SECONDS)


def _tls_context(ca_file: Path | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise ConfigError(
            f"cannot use `ca_file` {ca_file} ({error.strerror}); it must be a readable PEM file"
        ) from None
