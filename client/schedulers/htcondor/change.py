"""The child process that submits, removes and retires glideins for the adapter."""

import contextlib
import re

import classad2
import htcondor2

from glideway.client.schedulers.htcondor.connect import find_schedd, owned_by, with_login_retry
from glideway.client.schedulers.htcondor.messages import (
    RETIRE_ATTRIBUTE,
    ChangeRequest,
    ChangeResult,
)
from glideway.common.errors import SchedulerError
from glideway.common.htcondor import child
from glideway.common.htcondor.queries import FAILURES

# How the bindings' errors begin when nothing is queued: they failed before the commit, or the
# schedd answered the commit with an error, as it does for a submit requirement or a transform.
_NOTHING_QUEUED = re.compile(
    r"Failed to (connect|create|send|init)|expected next ProcId"
    r"|Unable to commit transaction\W*SCHEDD:[1-9]",
    re.IGNORECASE,
)
# The schedd names the limit that a submission has reached only by a number.
_JOB_LIMITS = {
    "-2": "MAX_JOBS_SUBMITTED",
    "-3": "MAX_JOBS_PER_OWNER",
    "-4": "MAX_JOBS_PER_SUBMISSION",
}


def submit(change: ChangeRequest) -> ChangeResult:
    """Queues the description. Returns a refusal only where it is sure that nothing was queued."""
    try:
        schedd, description = find_schedd(change.where), htcondor2.Submit(change.description)
    except (SchedulerError, *FAILURES) as error:
        return ChangeResult(refusal=str(error))
    try:
        cluster = with_login_retry(lambda: schedd.submit(description)).cluster()
    except FAILURES as error:
        if not _NOTHING_QUEUED.match(str(error)):
            raise
        return ChangeResult(refusal=_explain(error))
    with contextlib.suppress(*FAILURES):  # it only hastens the next negotiation
        schedd.reschedule()
    return ChangeResult(cluster=str(cluster))


def _constraint(change: ChangeRequest) -> str:
    """Selects the request's glideins, and never a job of another account or with another tag."""
    wanted = ", ".join(classad2.quote(f"{job} {tag}") for job, tag in change.tags.items())
    conditions = [
        owned_by(change.where.account),
        "isString(GlidewayTag)",
        "(JobStatus == 1 || JobStatus == 5)" if change.only_pending else "JobStatus != 3",
        f'identicalMember(strcat(ClusterId, ".", ProcId, " ", GlidewayTag), {{{wanted}}})',
    ]
    return " && ".join(conditions)


def retire(change: ChangeRequest) -> ChangeResult:
    """Marks the glideins. Only with SetDirty does the schedd pass that on to running jobs."""
    flags = htcondor2.TransactionFlag.SetDirty
    find_schedd(change.where).edit(_constraint(change), RETIRE_ATTRIBUTE, "true", flags)
    return ChangeResult()


def remove(change: ChangeRequest) -> ChangeResult:
    """Removes the glideins. The schedd tests and removes in one step, so none starts in between."""
    constraint = _constraint(change)
    result = find_schedd(change.where).act(htcondor2.JobAction.Remove, constraint, "by Glideway")
    if result is None or result["TotalError"] or result["TotalPermissionDenied"]:
        raise SchedulerError(
            "the schedd did not remove every glidein; does `condor_rm` work as this user?"
        )
    return ChangeResult()


def _explain(error: Exception) -> str:
    if limit := _JOB_LIMITS.get(str(error).rpartition("Schedd says ")[2]):
        return f"the schedd's {limit} is reached; lower `max_total` or `max_per_cycle`"
    if "AUTHENTICATE" not in str(error):
        return f"{error!s:.280}"
    return (
        f"authentication to the schedd failed ({str(error).rpartition('|')[2]:.120}); "
        "run `condor_token_fetch -token glideway` as this user"
    )


def _answer(change: ChangeRequest) -> ChangeResult:
    act = retire if change.retire else remove
    try:
        return submit(change) if change.description else with_login_retry(lambda: act(change))
    except (SchedulerError, *FAILURES) as error:
        raise SchedulerError(_explain(error)) from None


def main() -> None:
    child.serve(ChangeRequest, _answer)


if __name__ == "__main__":
    main()
