"""What visitors of public pages may read: no user's name, and no job's id.

Sites' texts quote schedulers, paths and policies, in which a name cannot be recognised. So a text
is passed on only if it is known to quote nothing.
"""

import re

from msgspec.structs import replace

from glideway.common.messages.glideins import Decision, Failure
from glideway.common.messages.problems import Code, Problem
from glideway.common.messages.status import SiteStatus, Status

_QUOTE_NOTHING = {
    *(Code.OFFLINE, Code.STALE, Code.CLOSED, Code.STOPPED),
    Code.DRAINED,  # its reason is the operator's own announcement
    *(Code.BUDGET_LOW, Code.BUDGET_SPENT, Code.UNSERVABLE_JOBS, Code.HISTORY_CUT, Code.OPEN_FILES),
}
_SUMMARIES: dict[str, str] = {
    Code.RETIRING: "its glideins are retiring",
    Code.POOL_TOKEN: "its pool token has expired or cannot be used",
    Code.POOL_TOKEN_EXPIRES: "its pool token expires soon",
    Code.MISSING_FILE: "a file that its glideins need is missing",
    Code.BAD_SETTINGS: "its settings have an error",
    Code.BACK_OFF: "glideins have failed, and are in back-off",
    Code.REFUSED: "the scheduler refused glideins",
    Code.ON_HOLD: "glideins are on hold",  # a gateway's reason may name a user and a job
    Code.GATEWAY_DOWN: "its gateway does not answer",
    Code.GATEWAY_TOKEN: "its gateway token has expired or cannot be used",
    Code.GATEWAY_TOKEN_EXPIRES: "its gateway token expires soon",
    Code.NEVER_STARTS: "its glideins could never start",
    Code.MAINTENANCE: "maintenance shortens its glideins, or holds them back",
    Code.NOT_IN_QUEUE: "a submission does not show in the queue",
    Code.OUTLASTED: "jobs outlast its glideins, and are killed again and again",
    Code.NO_ALLOCATION: "no glideins are granted",
    Code.GLIDEIN_ERROR: "managing glideins failed",
    Code.UNKNOWN_POOL: "some glideins may be another pool's",
    Code.BUDGET_UNKNOWN: "a budget has an unknown balance",
    Code.UNREADABLE: "its client cannot read the queue",
    Code.BAD_POLICY: "its `start` cannot be used",
    Code.SINK: "a sink does not take the reports",
    Code.STORAGE: "the server cannot write to its database",
    Code.NO_DEMAND: "the demand is too old, or cannot be read whole",
}
# A quotation follows a colon, or is in brackets, or is a path. A bare count is none.
_QUOTATION = re.compile(r"(: (?![\d,]+\Z)| \(|\S*/).*", re.DOTALL)


def status(whole: Status) -> Status:
    """Returns a copy for visitors. The demand's notes name jobs and schedds."""
    return replace(
        whole,
        sites=list(map(_site, whole.sites)),
        sinks=[replace(each, error=each.error and "it fails") for each in whole.sinks],
        demand=whole.demand and replace(whole.demand, notes=[]),
        problems=list(map(_problem, whole.problems)),
    )


def decision(whole: Decision) -> Decision:
    return replace(whole, limit=_unquoted(whole.limit))


def _site(whole: SiteStatus) -> SiteStatus:
    return replace(
        whole,
        cause=whole.cause and _SUMMARIES.get(whole.state, whole.cause),
        notes=list(map(_unquoted, whole.notes)),
        decisions=list(map(decision, whole.decisions)),
        failures=list(map(_failure, whole.failures)),
        problems=list(dict.fromkeys(map(_problem, whole.problems))),
    )


def _problem(whole: Problem) -> Problem:
    if whole.code in _QUOTE_NOTHING:
        return whole
    summary = _SUMMARIES.get(whole.code, "it reports a problem")
    return replace(whole, message=f"{whole.kind}: {summary}" if whole.kind else summary)


def _failure(whole: Failure) -> Failure:
    return replace(whole, cause=_unquoted(whole.cause), log_tail="", node="", job="")


def _unquoted(text: str) -> str:
    return _QUOTATION.sub(" \N{HORIZONTAL ELLIPSIS}", text, count=1)
