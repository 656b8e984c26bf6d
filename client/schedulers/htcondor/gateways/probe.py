"""The child process that asks a gateway whether it takes a token, for `doctor`."""

import os
import re
import ssl
from http import HTTPStatus
from http.client import HTTPException, HTTPSConnection
from pathlib import Path
from urllib.parse import urlsplit

import htcondor2

from glideway.client.schedulers.htcondor.connect import find_schedd_ad
from glideway.client.schedulers.htcondor.messages import ProbeRequest, ProbeResult
from glideway.common.errors import SchedulerError
from glideway.common.htcondor import child
from glideway.common.htcondor.queries import FAILURES
from glideway.common.htcondor.values import flag, text

_CERTIFICATES = "/etc/grid-security/certificates"
_LOGIN_FAILED = re.compile(r"AUTHENTICATE|authoriz|DENIED", re.IGNORECASE)


def ask_condor(request: ProbeRequest) -> ProbeResult:
    """Logs in to the gateway's schedd, as for a submission."""
    _, name, pool = request.gateway.split()
    if request.token_file:
        htcondor2.param["SCITOKENS_FILE"] = request.token_file
    schedd = find_schedd_ad(pool, name)
    if schedd is None:
        return ProbeResult(refusal=f"the collector {pool} knows no schedd {name}")
    try:
        answer = htcondor2.ping(schedd, "WRITE")
    except FAILURES as error:
        if not _LOGIN_FAILED.search(str(error)):
            raise
        return ProbeResult(refusal=f"the gateway {name} refuses the login ({error!s:.160})")
    user, method = text(answer, "MyRemoteUserName"), text(answer, "AuthMethods")
    if not flag(answer, "AuthorizationSucceeded"):
        return ProbeResult(refusal=f"the gateway {name} lets {user} submit no jobs")
    return ProbeResult(f"the gateway {name} lets us submit as {user}, by {method}")


def ask_arc(request: ProbeRequest) -> ProbeResult:
    """Lists our delegations, which needs the right to submit. It follows no redirection."""
    address = request.gateway.split()[1]
    url = urlsplit(address if "://" in address else f"https://{address}")
    folder = htcondor2.param.get("GAHP_SSL_CADIR") or os.environ.get("X509_CERT_DIR")
    trust = ssl.create_default_context()
    trust.load_verify_locations(capath=folder or _CERTIFICATES)
    headers = {}
    if request.token_file:
        headers["Authorization"] = f"Bearer {Path(request.token_file).read_text().strip()}"
    connection = HTTPSConnection(url.netloc, context=trust, timeout=request.timeout)
    connection.request(
        "GET", f"{url.path.rstrip('/') or '/arex/rest/1.0'}/delegations", None, headers
    )
    status = connection.getresponse().status
    if status == HTTPStatus.OK:
        return ProbeResult(f"the gateway {address} takes the token")
    return ProbeResult(refusal=f"the gateway {address} answers with the HTTP status {status}")


def _answer(request: ProbeRequest) -> ProbeResult:
    try:
        return ask_arc(request) if request.gateway.startswith("arc") else ask_condor(request)
    except (*FAILURES, HTTPException) as error:
        name = request.gateway.split()[1]
        raise SchedulerError(f"the gateway {name} cannot be reached ({error!s:.160})") from None


def main() -> None:
    child.serve(ProbeRequest, _answer)


if __name__ == "__main__":
    main()
