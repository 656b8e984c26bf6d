"""InfluxDB's write endpoint, 1.x or 2.x, and what each of its answers means."""

import re
from collections.abc import Sequence
from urllib.parse import urlencode

from glideway.common.config.loader import read_secret
from glideway.common.errors import SinkError
from glideway.server.sinks.http import HttpTarget, basic_auth, excerpt
from glideway.server.sinks.influxdb.settings import InfluxSettings

Refusal = tuple[int, str]  # how many points, and why

_BAD_POINTS = re.compile(rb"(unable|failed) to parse|field type conflict|retention policy")
_MENDS = {
    401: "check the user and password, or the token",
    403: "give the user or token the right to write",
    404: "create the database or bucket, or mend its name and `url`",
}


class InfluxApi:
    def __init__(self, settings: InfluxSettings) -> None:
        if settings.token_file:
            headers = {"Authorization": f"Token {read_secret(settings.token_file)}"}
            place = {"org": settings.org, "bucket": settings.bucket}
            self._path = f"/api/v2/write?{urlencode(place)}"
        else:
            headers = basic_auth(settings.user, settings.password_file) if settings.user else {}
            self._path = f"/write?{urlencode({'db': settings.database})}"
        self._target = HttpTarget(settings.url, headers, settings.ca_file, "InfluxDB")

    def check(self) -> str:
        """Writes no point, which still needs the database and the right to write."""
        status, reply = self._post([])
        if status != 204 and b"requires points" not in reply:  # as early 2.x says
            raise self._error(status, reply)
        return f"{self._target.name} takes our writes"

    def write(self, lines: Sequence[str]) -> list[Refusal]:
        """Returns what no retry would mend. Raises SinkError for all that one might."""
        status, reply = self._post(lines)
        if status == 204:
            return []
        about_points = status in (400, 422)  # but so is a wrong `org`, or a proxy's complaint
        if about_points and b"partial write" in reply:  # the others are stored
            dropped = re.findall(rb"dropped=([1-9]\d{0,8})", reply) or [1]
            return [(int(dropped[-1]), excerpt(reply))]
        if status != 413 and not (about_points and _BAD_POINTS.search(reply)):
            raise self._error(status, reply)
        if len(lines) == 1:
            return [(1, excerpt(reply) or "too large")]
        half = len(lines) // 2
        return self.write(lines[:half]) + self.write(lines[half:])

    def _post(self, lines: Sequence[str]) -> tuple[int, bytes]:
        body = "\n".join(lines).encode()
        return self._target.request("POST", self._path, body, "text/plain; charset=utf-8")

    def _error(self, status: int, reply: bytes) -> SinkError:
        mend = _MENDS.get(status, "see its log" if status >= 429 else "check [influxdb]")
        return SinkError(f"{self._target.name} answered {status} ({excerpt(reply)}); {mend}")
