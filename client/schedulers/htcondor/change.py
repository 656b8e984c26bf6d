"""The child process that changes the queue: a Change on its input, an Outcome as JSON."""

import contextlib
import re
import sys

import classad2
import htcondor2
import msgspec

from glideway.client.schedulers.htcondor.adapter import Change, Outcome
from glideway.client.schedulers.htcondor.compat import FAILURES, logged_in
from glideway.client.schedulers.htcondor.query import find_schedd, owned_by
from glideway.common.errors import SchedulerError

# The bindings' words for failures before the commit, which is all or nothing.
_BEFORE_COMMIT = re.compile(r"Failed to (connect|create|send|init)", re.IGNORECASE)


def submit(change: Change) -> Outcome:
    try:
        schedd, description = find_schedd(change.where), htcondor2.Submit(change.description)
    except (SchedulerError, *FAILURES) as error:
        return Outcome(refusal=str(error))
    try:
        cluster = logged_in(lambda: schedd.submit(description)).cluster()
    except FAILURES as error:
        if not _BEFORE_COMMIT.match(str(error)):
            raise
        return Outcome(refusal=_explain(error))
    with contextlib.suppress(*FAILURES):  # it only hastens the next negotiation
        schedd.reschedule()
    return Outcome(cluster=str(cluster))


def remove(change: Change) -> Outcome:
    """The schedd tests the constraint and removes in one step, so no job starts in between."""
    wanted = ", ".join(classad2.quote(f"{job} {tag}") for job, tag in change.tags.items())
    conditions = [
        owned_by(change.where.account),
        "isString(GlidewayTag)",
        "(JobStatus == 1 || JobStatus == 5)" if change.only_pending else "JobStatus != 3",
        f'identicalMember(strcat(ClusterId, ".", ProcId, " ", GlidewayTag), {{{wanted}}})',
    ]
    constraint = " && ".join(conditions)
    result = find_schedd(change.where).act(htcondor2.JobAction.Remove, constraint, "by Glideway")
    if result is None or result["TotalError"] or result["TotalPermissionDenied"]:
        raise SchedulerError("the schedd kept some glideins; does `condor_rm` work as this user?")
    return Outcome()


def _explain(error: Exception) -> str:
    if "AUTHENTICATE" not in str(error):
        return f"{error!s:.280}"
    return (
        f"the schedd did not let us in ({str(error).rpartition('|')[2]:.120}); "
        "run `condor_token_fetch -token glideway` as this user"
    )


def main() -> None:
    change = msgspec.json.decode(sys.stdin.buffer.read(), type=Change)
    try:
        outcome = submit(change) if change.description else logged_in(lambda: remove(change))
    except (SchedulerError, *FAILURES) as error:
        sys.exit(_explain(error))
    sys.stdout.buffer.write(msgspec.json.encode(outcome))


if __name__ == "__main__":
    main()
