"""The lines of a submit description that send glideins to a gateway, by the grid universe."""

from glideway.client.schedulers.htcondor.gateways.arc import ARC
from glideway.client.schedulers.htcondor.gateways.dialect import Dialect
from glideway.client.schedulers.htcondor.gateways.holds import PERIODIC_RELEASE
from glideway.client.schedulers.htcondor.quoting import literal
from glideway.client.schedulers.launch import Launch

_GRACE = 1800  # seconds past the walltime, in which the news of an end and the log can come back


def _ce_lines(launch: Launch) -> list[str]:
    return [f"batch_queue = {literal(launch.queue)}"] if launch.queue else []


_HTCONDOR_CE = Dialect(
    size=(
        "MY.xcount = {cpus}",
        "MY.maxMemory = {memory_mb}",
        "MY.maxWallTime = {walltime_minutes}",
    ),
    lines=_ce_lines,
)
_DIALECTS = {"condor": _HTCONDOR_CE, "arc": ARC}  # by the first word of `gateway`


def dialect(launch: Launch) -> Dialect:
    assert launch.kind.gateway
    return _DIALECTS[launch.kind.gateway.split()[0]]


def own_lines(launch: Launch) -> list[str]:
    """The lines that a site cannot override. They name the token's file, never the token."""
    kind = launch.kind
    lines = [
        "universe = grid",
        f"grid_resource = {literal(kind.gateway)}",
        "stream_output = false",  # with it, the log never comes back
        "encrypt_input_files = *",  # the pool token is among them
        f"periodic_release = {PERIODIC_RELEASE}",
    ]
    if kind.gateway_token_file:
        lines.append(f"scitokens_file = {literal(kind.gateway_token_file.absolute())}")
    return lines


def endings(launch: Launch) -> list[str]:
    """When the schedd removes a glidein by itself: if it is queued again, or long overdue.

    Holds are left to the client, which reports their reasons.
    """
    overdue = f"JobStatus == 2 && time() - JobCurrentStartDate > {launch.shape.walltime + _GRACE}"
    return ["JobStatus == 1 && NumJobStarts > 0", *([overdue] if launch.shape.walltime else [])]
