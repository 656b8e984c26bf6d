"""HTTP requests to a sink's service, with errors that name the service and the setting to check."""

import base64
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

from glideway.common.config.loader import read_text
from glideway.common.errors import ConfigError, SinkError
from glideway.common.http import HttpClient, HttpError, tls_context
from glideway.common.text import printable

TIMEOUT_SECONDS = 20.0
BATCH_BYTES = 256 * 1024  # of one request, which the service must take within the time-out
MAX_REPLY_BYTES = 16 * 1024 * 1024


def basic_auth(user: str, password_file: Path | None) -> dict[str, str]:
    """Returns the header for a login. The password is the file's one line, and may hold spaces."""
    password = read_text(password_file).strip("\n") if password_file else ""
    if password_file and (not password or "\n" in password):
        raise ConfigError(f"{password_file} must hold one password and nothing else")
    return {"Authorization": "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()}


def excerpt(reply: bytes) -> str:
    """Returns the start of a reply as one printable line, for the log and for `status`."""
    return printable(reply[:300].decode(errors="replace").strip())


class HttpTarget:
    """A service's URL, with the headers and the CA for every request to it. It uses no proxy."""

    def __init__(
        self, url: str, headers: Mapping[str, str], ca_file: Path | None, service_name: str
    ) -> None:
        parts = urlsplit(url)
        self._root = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}"
        self._headers = headers
        tls = tls_context(ca_file) if parts.scheme == "https" else None
        self._client = HttpClient(timeout=TIMEOUT_SECONDS, max_reply_bytes=MAX_REPLY_BYTES, tls=tls)
        self.name = f"{service_name} at {parts.netloc.rpartition('@')[2]}"

    def request(
        self, method: str, path: str, body: bytes | None = None, content_type: str | None = None
    ) -> tuple[int, bytes]:
        """Returns the reply's status and body, or raises SinkError if there is no reply.

        `path` is appended to the service's URL, and must be quoted already.
        """
        headers = {**self._headers, **({"Content-Type": content_type} if content_type else {})}
        try:
            reply = self._client.request(method, self._root + path, body, headers)
        except HttpError as error:
            setting = "`ca_file`" if error.untrusted else "its URL"
            raise SinkError(
                f"cannot reach {self.name} ({error}); "
                f"check that it is running, and that {setting} in the settings is right"
            ) from None
        return reply.status, reply.body
