"""Asks ARC whether it takes a token, and has a queue that suits a kind. It submits nothing."""

import os
import ssl
import time
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec

from glideway.client.schedulers.htcondor.messages import ProbeRequest, ProbeResult
from glideway.common.config.units import format_duration
from glideway.common.errors import SchedulerError
from glideway.common.http import HttpClient, HttpError, HttpReply, environment_proxy
from glideway.common.text import printable, some_of

_PATH = "/arex/rest/1.0"
_MAX_REPLY_BYTES = 1 << 24
_RETRY_SECONDS = 0.5
# ARC 7 answers 500 to a token that has expired, or that it does not allow.
_REFUSALS = HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.INTERNAL_SERVER_ERROR


def ask_arc(request: ProbeRequest) -> ProbeResult:
    address = request.gateway.split()[1]
    parts = urlsplit(address if "://" in address else f"https://{address}")
    url = f"https://{parts.netloc}{parts.path or _PATH}"  # as HTCondor completes it
    authorities = os.environ.get("X509_CERT_DIR", "/etc/grid-security/certificates")
    http = HttpClient(
        timeout=request.timeout,
        max_reply_bytes=_MAX_REPLY_BYTES,
        tls=_trusting(authorities),
        proxy=environment_proxy(url),
    )
    headers = {"Accept": "application/json"}
    if request.token_file:
        headers["Authorization"] = f"Bearer {Path(request.token_file).read_text().strip()}"
    try:
        # HTCondor's own test is this list. The state keeps it short.
        status = _get(http, f"{url}/jobs?state=ACCEPTING", headers).status
        refusal = _of_status(status, f"https://{parts.netloc}{_PATH}", bool(request.token_file))
        if not refusal and request.queue:
            info = _get(http, f"{url}/info?schema=glue2", headers).body
            refusal = _of_queue(_longest_walltimes(info), request.queue, request.walltime)
    except HttpError as error:
        hint = f"; HTCondor looks for its CA in {authorities}" if error.untrusted else ""
        raise SchedulerError(f"the gateway {address} cannot be reached ({error}){hint}") from None
    if refusal:
        return ProbeResult(refusal=f"the gateway {address} {refusal}")
    return ProbeResult(f"the gateway {address} takes the token")


def _get(http: HttpClient, url: str, headers: dict[str, str]) -> HttpReply:
    """Tries twice, since a healthy ARC can break a connection that opens just as another closes."""
    try:
        return http.request("GET", url, None, headers)
    except HttpError as error:
        if not error.broken:
            raise
    time.sleep(_RETRY_SECONDS)
    return http.request("GET", url, None, headers)


def _trusting(folder: str) -> ssl.SSLContext:
    """Trusts what HTCondor's libcurl does: the system's CAs and the grid's, also the old ones."""
    context = ssl.create_default_context()
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.load_verify_locations(capath=folder)
    return context


def _of_status(status: int, usual_url: str, has_token: bool) -> str:
    if status == HTTPStatus.OK:
        return ""
    if status not in _REFUSALS:
        return f"answers with the HTTP status {status}; ARC is usually at {usual_url}"
    if not has_token:
        return "needs a token, and `gateway_token_file` is not set"
    return f"refuses the token (HTTP status {status}); it must allow its issuer, subject and scopes"


def _of_queue(longest: dict[str, int], queue: str, walltime: int) -> str:
    if longest and queue not in longest:
        return f"has no queue {queue!r}; set `queue` to {printable(some_of(sorted(longest), 10))}"
    if 0 < longest.get(queue, 0) < walltime:
        return f"allows {format_duration(longest[queue])} in {queue!r}; shorten `walltime`"
    return ""


def _longest_walltimes(info: bytes) -> dict[str, int]:
    """The limit of each queue in ARC's GLUE2 document, or 0. Empty if the document is not there."""
    try:
        found: Any = msgspec.json.decode(info)
        for key in "Domains", "AdminDomain", "Services", "ComputingService", "ComputingShare":
            found = found[key]
        shares = found if isinstance(found, list) else [found]  # ARC makes its JSON from XML
        return {str(each["MappingQueue"]): int(each.get("MaxWallTime", 0)) for each in shares}
    except (LookupError, TypeError, ValueError):
        return {}
