"""Which problems a site has, and which the server has. Pure functions."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from glideway.common.allocation.wording import describe_downtime
from glideway.common.config.units import format_duration
from glideway.common.messages.glideins import Downtime
from glideway.common.messages.problems import Code, Problem, problem
from glideway.common.messages.report import Report
from glideway.common.messages.status import DemandStatus, SinkStatus
from glideway.common.text import counted
from glideway.server.allocation import downtimes
from glideway.server.problems.codes import OTHER, SEEN_BY_SERVER, rank
from glideway.server.problems.inferred import inferred_problems
from glideway.server.sites.state import NEVER_REPORTED, state_of

_DOCTOR = "run `glideway doctor` on the server"


def of_site(
    latest: Report | None, plans: Sequence[Downtime], now: float, more: Iterable[Problem] = ()
) -> list[Problem]:
    """Returns a site's problems, the worst first. `latest` is None if it has never reported.

    `more` are those that other parts of the server have found.
    """
    found = [*_of_state(latest, now), *more, *_of_downtimes(latest, plans, now)]
    if latest:
        found += _reported(latest)
    return sorted(found, key=lambda each: rank([each]))


def of_sinks(sinks: Iterable[SinkStatus]) -> list[Problem]:
    return [
        problem(Code.SINK, f"sink {sink.name}: {sink.error} ({sink.backlog} reports wait)")
        for sink in sinks
        if sink.error
    ]


def of_storage(error: str | None, cut_short: str | None) -> list[Problem]:
    """`error` says why the last write failed, and `cut_short` what `history_limit` has deleted."""
    found = [problem(Code.HISTORY_CUT, cut_short)] if cut_short else []
    if error:
        message = (
            f"reports wait at the sites, which may look silent: {error}. If the history has "
            "filled the disk, lower `history_limit` and restart"
        )
        found.insert(0, problem(Code.STORAGE, message))
    return found


def of_demand(
    demand: DemandStatus, read_error: str | None, unread: Sequence[str] = (), *, has_pool: bool
) -> list[Problem]:
    """Returns the demand's problems.

    `read_error` says why the last read of the pool failed. `unread` are the schedds whose jobs
    are missing from the demand.
    """
    found = []
    if demand.too_old or read_error:
        found.append(problem(Code.NO_DEMAND, _why_no_demand(demand, read_error, has_pool)))
    elif unread:
        schedds = f"{counted(len(unread), 'schedd')} ({', '.join(unread[:5])})"
        message = f"the jobs of {schedds} cannot be read, so they get no glideins; {_DOCTOR}"
        found.append(problem(Code.NO_DEMAND, message))
    if demand.unservable and not demand.too_old:
        jobs = counted(demand.unservable, "idle job")
        message = f"no site's glideins can run {jobs}; `glideway demand` shows which"
        found.append(problem(Code.UNSERVABLE_JOBS, message))
    return found


def _why_no_demand(demand: DemandStatus, read_error: str | None, has_pool: bool) -> str:
    if demand.age is None:
        state = "the demand has not been read yet, so no glideins start"
    elif demand.too_old:
        state = f"the demand is {format_duration(max(0, demand.age))} old, so no glideins start"
    else:
        state = "the pool cannot be read, so glideins will soon stop starting"
    if not has_pool:
        return f"{state}; the operator must set it again with `glideway demand --set`"
    return f"{state}; {_DOCTOR}" + (f". The cause: {read_error}" if read_error else "")


def _of_state(latest: Report | None, now: float) -> Iterator[Problem]:
    if not latest:
        yield problem(Code.OFFLINE, f"{NEVER_REPORTED}; start its client, or revoke its token")
        return
    state, cause = state_of(latest, now)
    if state == "unreadable":
        yield problem(Code.UNREADABLE, cause or "its client cannot read the queue")
    elif state != "online":
        yield problem(Code(state), f"{cause}; check that its client runs and reaches the server")
    elif latest.total and latest.total.closed:
        yield problem(Code.CLOSED, "it starts no jobs: every partition is closed; ask its admin")


def _of_downtimes(
    latest: Report | None, plans: Sequence[Downtime], now: float
) -> Iterator[Problem]:
    """Yields the downtime that has begun, or else the one that already keeps glideins away."""
    if begun := [plan for plan in downtimes.upcoming(plans, now) if plan.start <= now]:
        yield problem(Code.DRAINED, f"{describe_downtime(begun[0])}; `glideway undrain` ends it")
    elif latest and latest.supply and (coming := downtimes.apply(latest.supply, plans, now)[1]):
        yield problem(Code.DRAINED, f"no glidein starts that would run into the {coming}")


def _reported(report: Report) -> list[Problem]:
    """Returns the problems that the client sees. It cannot claim what only the server can see."""
    return [
        replace(each, code=OTHER) if each.code in SEEN_BY_SERVER else each
        for each in report.problems or inferred_problems(report)
    ]
