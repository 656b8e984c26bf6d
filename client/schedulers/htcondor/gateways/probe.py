"""The child process that asks a gateway whether it takes a token, for `doctor`."""

import htcondor2

from glideway.client.schedulers.htcondor.connect import find_schedd_ad
from glideway.client.schedulers.htcondor.gateways.arc_probe import ask_arc
from glideway.client.schedulers.htcondor.messages import ProbeRequest, ProbeResult
from glideway.common.htcondor import child
from glideway.common.htcondor.queries import FAILURES
from glideway.common.htcondor.values import flag, text


def ask_condor(request: ProbeRequest) -> ProbeResult:
    """Logs in to the gateway's schedd, as for a submission."""
    _, name, pool = request.gateway.split()
    if request.token_file:
        htcondor2.param["SCITOKENS_FILE"] = request.token_file
    schedd = find_schedd_ad(pool, name)
    if schedd is None:
        return ProbeResult(refusal=f"the collector {pool} knows no schedd {name}")
    answer = htcondor2.ping(schedd, "WRITE")
    user, method = text(answer, "MyRemoteUserName"), text(answer, "AuthMethods")
    if not flag(answer, "AuthorizationSucceeded"):
        return ProbeResult(refusal=f"the gateway {name} lets {user} submit no jobs")
    return ProbeResult(f"the gateway {name} lets us submit as {user}, by {method}")


def _answer(request: ProbeRequest) -> ProbeResult:
    try:
        return ask_arc(request) if request.gateway.startswith("arc") else ask_condor(request)
    except FAILURES as error:
        name = request.gateway.split()[1]
        cause = f"cannot be reached, or refuses the login ({error!s:.160})"
        return ProbeResult(refusal=f"the gateway {name} {cause}")


def main() -> None:
    child.serve(ProbeRequest, _answer)


if __name__ == "__main__":
    main()
