"""Who finds each code of a problem, and how grave it is."""

from typing import Literal

from glideway.common.messages.problems import Code, Problem

Severity = Literal["fault", "warning", "planned"]
SEVERITIES: tuple[Severity, ...] = ("fault", "warning", "planned")

OTHER = "other"  # stands for any code that this release does not know
OF_SERVER = (
    Code.SINK,
    Code.OPEN_FILES,
    Code.NO_DEMAND,
    Code.UNSERVABLE_JOBS,
    Code.HISTORY_CUT,
    Code.STORAGE,
)
OF_WAITING_SERVER = (Code.DATABASE, Code.NOT_ACTIVE)  # it has no other, and no `/metrics`
SEEN_BY_SERVER = frozenset(
    {Code.OFFLINE, Code.STALE, Code.UNREADABLE, Code.CLOSED, Code.DRAINED, Code.BAD_POLICY}
).union(OF_SERVER, OF_WAITING_SERVER)

_KNOWN = frozenset(Code)
_LESSER: dict[str, Severity] = {
    Code.STALE: "warning",
    Code.BACK_OFF: "warning",
    Code.POOL_TOKEN_EXPIRES: "warning",
    Code.GATEWAY_TOKEN_EXPIRES: "warning",
    Code.UNSERVABLE_JOBS: "warning",
    Code.HISTORY_CUT: "warning",
    Code.NOT_IN_QUEUE: "warning",
    Code.OUTLASTED: "warning",
    Code.UNKNOWN_POOL: "warning",
    Code.BUDGET_LOW: "warning",
    Code.BUDGET_SPENT: "warning",
    Code.MAINTENANCE: "planned",
    Code.STOPPED: "planned",
    Code.RETIRING: "planned",
    Code.DRAINED: "planned",
}


def known_code(found: Problem) -> str:
    """Returns the problem's code, or OTHER, so that a site cannot make up labels."""
    return found.code if found.code in _KNOWN else OTHER


def severity(found: Problem) -> Severity:
    """Returns how grave a problem is. What an admin has asked for is "planned"."""
    return _LESSER.get(found.code, "fault")


def rank(problems: list[Problem]) -> int:
    """Returns a key that sorts lists by their worst problem, and empty ones last."""
    return min((SEVERITIES.index(severity(each)) for each in problems), default=len(SEVERITIES))
