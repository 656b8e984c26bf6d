"""The child process that reads one job from a schedd, for `glideway why`."""

import time

from classad2 import ClassAd
from htcondor2 import Schedd

from glideway.common.errors import SchedulerError
from glideway.common.htcondor import child
from glideway.common.htcondor.queries import FAILURES, job_id
from glideway.common.htcondor.values import flag, number, text, timestamp
from glideway.common.text import format_time
from glideway.server.sources.pool import jobs
from glideway.server.sources.pool.messages import FoundJob, JobRequest

_IDLE, _HELD = 1, 5
_STATES = {
    3: "has been removed",
    4: "has completed",
    6: "is transferring its output",
    7: "is suspended",
}
_PARALLEL_UNIVERSES = (8, 11)
_UNIVERSES = {7: "scheduler", 9: "grid", 12: "local"}


def read_job(request: JobRequest) -> list[FoundJob]:
    """The job, if there is one. Of a cluster, one that is demand goes first, then an idle one."""
    where = request.schedd
    schedd = Schedd(ClassAd({"MyAddress": where.address, "CondorVersion": where.version}))
    cluster = f"ClusterId == {request.cluster}"
    named = cluster if request.proc is None else f"{cluster} && ProcId == {request.proc}"
    for wanted in request.constraint, f"JobStatus == {_IDLE}", "true":
        if not (found := schedd.query(f"{named} && ({wanted})", ["ProcId"])):
            continue
        first = min(number(each, "ProcId") for each in found)
        for job in schedd.query(f"{cluster} && ProcId == {first} && ({wanted})"):
            return [_describe(job, request, is_demand=wanted == request.constraint)]
    return []


def _describe(job: ClassAd, request: JobRequest, *, is_demand: bool) -> FoundJob:
    found = FoundJob(job_id(job), text(job, "Owner"))
    if not is_demand:
        found.not_demand = _why_not_demand(job, request.job_user)
    elif not (shape := jobs.job_shape(job)):
        found.not_demand = f"draws no glideins: its {jobs.BAD_REQUESTS}; fix them"
    elif not (ad := jobs.job_ad(job, shape, request.attributes)):
        found.not_demand = f"draws no glideins: its {jobs.TOO_LONG}; shorten them"
    else:
        found.shape, found.ad = shape, ad
    return found


def _why_not_demand(job: ClassAd, job_user: str | None) -> str:
    if (status := number(job, "JobStatus")) == _HELD:
        cause = text(job, "HoldReason") or "no reason is given"
        return f"is held ({cause:.500}); it draws no glideins until `condor_release` releases it"
    if status != _IDLE:
        host = text(job, "RemoteHost")
        return _STATES.get(status, f"is running on {host:.200}" if host else "is running")
    if text(job, "GlidewayTag"):
        return "is itself a glidein, so it draws none"
    if universe := _UNIVERSES.get(number(job, "JobUniverse")):
        return f"is in the {universe} universe, so it runs on no worker of the pool"
    if number(job, "JobUniverse") in _PARALLEL_UNIVERSES or flag(job, "WantParallelScheduling"):
        return "is a parallel job, which runs only on machines of the dedicated scheduler"
    if text(job, "Managed") == "External":
        copy = text(job, "RoutedToJobId") or "which is being made"
        return f"has been taken by the job router; ask about its copy, {copy:.100}"
    if (start := timestamp(job, "JobCoolDownExpiration")) > time.time():
        return f"is cooling down until {format_time(start)}, and draws no glideins before then"
    if (start := timestamp(job, "DeferralTime")) > time.time():
        return f"is deferred until {format_time(start)}, and draws no glideins before then"
    if job_user and job_user not in (text(job, "Owner"), text(job, "User")):
        return f"draws no glideins: the server's `job_user` admits only the jobs of {job_user}"
    return "draws no glideins: it is outside the server's `job_constraint`"


def _answer(request: JobRequest) -> list[FoundJob]:
    try:
        return read_job(request)
    except FAILURES as error:
        raise SchedulerError(f"no full answer ({error!s:.160})") from None


def main() -> None:
    child.serve(JobRequest, _answer)


if __name__ == "__main__":
    main()
