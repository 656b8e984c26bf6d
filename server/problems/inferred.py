"""The problems of a client that names none, read from the rest of its report.

The last release gives its causes only in words. Those words are fixed, as that release is.
"""

import re
from collections.abc import Iterator

from glideway.common.messages.fields import MAX_NAME
from glideway.common.messages.glideins import Decision
from glideway.common.messages.problems import MAX_PROBLEMS, Code, Problem, problem
from glideway.common.messages.report import Report

# How a decision's `limit` begins. The server's own pauses come back there too, with an operator's
# reason in them, so a pattern must not match in the middle of one.
_LIMITS = {
    Code.STOPPED: r"stopped by the site's admin",
    Code.POOL_TOKEN: r"the token in |a worker needs a token|/.* does not hold an HTCondor IDTOKEN",
    Code.MISSING_FILE: r"cannot read the file ",
    Code.BAD_SETTINGS: r"`[\w.]+` takes the name of a file",
    Code.REFUSED: r"the scheduler refused",
    Code.ON_HOLD: r"the latest glideins are on hold",
    Code.GLIDEIN_ERROR: r"a submission's fate is unknown",
    Code.NO_ALLOCATION: (
        r"the server is out of reach|another client of this site is active|cannot read /"
        r"|/.* is older than `demand_max_age`"
    ),
}
_LIMIT = re.compile("|".join(f"(?P<{code}>{pattern})" for code, pattern in _LIMITS.items()))
_OF_ONE_KIND = (Code.BACK_OFF, Code.REFUSED, Code.ON_HOLD)
_BACKING_OFF = "back-off: its latest glideins failed; `glideway status --site` shows their logs"


def inferred_problems(report: Report) -> list[Problem]:
    """Returns the first problem of each code and kind that the report shows."""
    first: dict[tuple[str, str | None], Problem] = {}
    for found in _signs(report):
        first.setdefault((found.code, found.kind), found)
    return list(first.values())[:MAX_PROBLEMS]


def _signs(report: Report) -> Iterator[Problem]:
    for decision in report.decisions:
        if code := _code_of(decision):
            kind = decision.kind[:MAX_NAME] if code in _OF_ONE_KIND else ""
            yield problem(code, f"{kind}: " * bool(kind) + decision.limit, kind or None)
    for cohort in report.supply.cohorts if report.supply else ():
        if cohort.allowed is not None:  # a decision names only the tightest limit
            yield problem(Code.BACK_OFF, f"{cohort.kind}: {_BACKING_OFF}", cohort.kind)
    for note in report.notes:
        if note.startswith("glideins: "):
            yield problem(Code.GLIDEIN_ERROR, note)


def _code_of(decision: Decision) -> str | None:
    if decision.backing_off:
        return Code.BACK_OFF
    match = _LIMIT.match(decision.limit)
    return match.lastgroup if match else None
