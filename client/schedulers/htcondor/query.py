"""The child process that reads the queue, the history or the slots for the adapter."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import chain, filterfalse

import classad2
import htcondor2
from classad2 import ClassAd
from htcondor2 import QueryOpt, Schedd

from glideway.client.schedulers.htcondor import ads
from glideway.client.schedulers.htcondor.connect import find_schedd, owned_by, with_login_retry
from glideway.client.schedulers.htcondor.messages import JobList, ReadRequest, SlotList
from glideway.client.schedulers.htcondor.policy import identity
from glideway.client.schedulers.htcondor.routing import Routes
from glideway.client.snapshot import Job, State
from glideway.common.errors import SchedulerError
from glideway.common.htcondor import child
from glideway.common.htcondor.queries import (
    FAILURES,
    JobGroup,
    grouped_jobs,
    job_id,
    queue_summary,
    single_jobs,
)
from glideway.common.htcondor.values import number, timestamp

HISTORY_ADS = 10_000  # also the schedd's own default limit
HISTORY_SLACK = 60  # seconds by which the history may be out of order

_END_TIMES = ("EnteredCurrentStatus", "JobFinishedHookDone")
_MAX_CLUSTER_SIZE = 2**31


def read_queue(request: ReadRequest) -> JobList:
    """Every job in the queue, with the equal jobs of a cluster as one where that works."""
    schedd = find_schedd(request)
    summary = queue_summary(schedd)
    length = summary["AllusersJobs"] + summary.get("AllusersSchedulerJobs", 0)
    queue = JobList([], time=summary["ServerTime"])
    projection = _projection(ads.JOB_ATTRIBUTES, request)
    detailed = [*projection, *ads.OWN_ATTRIBUTES]
    if request.in_detail:
        projection.append("JobCurrentStartDate")
    groups = _all_groups(schedd, projection, detailed, request.account)
    if groups is None:
        groups = single_jobs(schedd, "true", detailed + ads.GLIDEIN_ATTRIBUTES, length)
    routes, odd = Routes(), 0
    for ad, first_id, size in groups:
        job = _add(queue, ad, first_id, request)
        job.count = size
        routes.add(job, ad)
        odd += size * ads.has_bad_request(ad)
    queue.jobs = routes.without_copies(queue.jobs)
    if odd:
        queue.notes.append(f"jobs with a request that is not a valid amount: {odd}")
    _add_factories(queue, schedd, request)
    return queue


def _all_groups(
    schedd: Schedd, projection: list[str], detailed: list[str], account: str
) -> Iterable[JobGroup] | None:
    """Others' jobs and ours in groups, and our glideins one by one. None if grouping failed.

    A job stays in one of these three sets, so none is counted twice while the queue changes.
    """
    if not account:
        return grouped_jobs(schedd, "true", projection)
    mine = owned_by(account)
    if (others := grouped_jobs(schedd, f"!({mine})", projection)) is None:
        return None
    if (own := grouped_jobs(schedd, mine, detailed)) is None:
        return None
    if not (tagged := sum(group.size for group in own if ads.is_glidein(group.ad))):
        return others + own
    untagged = [group for group in own if not ads.is_glidein(group.ad)]
    glideins = single_jobs(schedd, _glideins_of(account), detailed + ads.GLIDEIN_ATTRIBUTES, tagged)
    return chain(others, untagged, glideins)


def _glideins_of(account: str) -> str:
    return f"{owned_by(account)} && isString(GlidewayTag)"


def _add_factories(queue: JobList, schedd: Schedd, request: ReadRequest) -> None:
    """Adds the jobs that factories have yet to materialise, as held: they cannot start yet."""
    factories = schedd.query(
        "ProcId is undefined && JobMaterializeNextProcId isnt undefined",
        _projection([*ads.JOB_ATTRIBUTES, "JobMaterializeNextProcId"], request),
        opts=QueryOpt.IncludeClusterAd,
    )
    listed: Counter[str] = Counter()
    for job in queue.jobs if factories else ():
        listed[job.array_id] += job.count
    for ad in factories:
        cluster = str(ad["ClusterId"])
        made = max(listed[cluster], number(ad, "JobMaterializeNextProcId"))
        if (waiting := _cluster_size(ad) - made) > 0:
            job = _add(queue, ad, f"{cluster}.factory", request)
            job.state, job.count = State.HELD, waiting


def read_history(request: ReadRequest) -> JobList:
    """The jobs that ended since `request.since`."""
    history, is_cut = _read_ended(find_schedd(request), request, None)
    if is_cut:
        history.notes.append(
            f"`submitted` may miss jobs: only the last {HISTORY_ADS} that ended were read"
        )
    return history


def read_ended_glideins(request: ReadRequest) -> JobList:
    """Our glideins that ended since `request.since`, with a note if some may be missing.

    The schedd deletes old history files, and searches only so many jobs. So the list is whole only
    if a search also gets to an older job, or to the schedd's very first one.
    """
    schedd = find_schedd(request)
    history, is_cut = _read_ended(schedd, request, _glideins_of(request.account))

    def finds(constraint: str | None) -> bool:
        return bool(schedd.history(constraint, ["ClusterId"], 1))

    if is_cut or (not finds(f"({_is_old(request.since)}) || ClusterId == 1") and finds(None)):
        history.notes.append(
            "the schedd's history does not reach back that far "
            "(MAX_HISTORY_LOG, HISTORY_HELPER_MAX_HISTORY)"
        )
    return history


def _read_ended(schedd: Schedd, request: ReadRequest, only: str | None) -> tuple[JobList, bool]:
    """Reads the history from its newest job back. Also tells whether HISTORY_ADS cut it short."""
    since = int(request.since)
    wanted = [*ads.JOB_ATTRIBUTES, *ads.OWN_ATTRIBUTES, *ads.ENDED_ATTRIBUTES]
    projection = _projection(wanted + _named("tool_attribute", request.tool_attribute), request)
    # Ended jobs that are still in the queue are read first, since they move on to the history.
    just_ended = f"(JobStatus == 3 || JobStatus == 4) && EnteredCurrentStatus >= {since}"
    constraint = f"{just_ended} && {only}" if only else just_ended
    lingering = schedd.query(constraint, projection, limit=HISTORY_ADS)
    found = schedd.history(only, projection, HISTORY_ADS, classad2.ExprTree(_is_old(since)))
    recent = [ad for ad in found if max(timestamp(ad, name) for name in _END_TIMES) >= since]
    history, routes = JobList([], time=since), Routes()
    for ad in [*filterfalse(ads.has_yet_to_end, lingering), *recent]:
        job = _add(history, ad, job_id(ad), request)
        ads.add_ending(job, ad, request.tool_attribute)
        routes.add(job, ad)
    history.jobs = routes.without_copies(history.jobs)
    return history, len(found) >= HISTORY_ADS and bool(recent) and recent[-1] is found[-1]


def _is_old(since: float) -> str:
    """Selects a job before which none ended since then.

    A job that stayed in the queue does not count, as it entered the history late.
    """
    old = [f"({name} ?: 0) < {int(since) - HISTORY_SLACK}" for name in _END_TIMES]
    return " && ".join([*old, 'unparse(LeaveJobInQueue) != "true"', "StageInFinish is undefined"])


def read_slots(request: ReadRequest) -> SlotList:
    attribute = request.machine_attribute or request.partition_attribute
    named = _named("htcondor.machine_attribute", request.machine_attribute)
    if request.in_detail:
        wanted, names = "true", ads.SLOT_USAGE_ATTRIBUTES
    else:
        wanted, names = "DynamicSlot isnt true", ads.SLOT_ATTRIBUTES
    collector = htcondor2.Collector(request.collector)
    slots = collector.query(htcondor2.AdType.Startd, wanted, _projection(names + named, request))
    parse = ads.parse_slots_with_usage if request.in_detail else ads.parse_slots
    # This host's configuration says nothing sure of a schedd that the settings name.
    domain = "" if request.schedd else str(htcondor2.param.get("UID_DOMAIN", ""))
    found = SlotList(parse(slots, attribute, identity(request.account, domain)))
    if not request.schedd and not _jobs_may_leave():
        found.limits = ads.slot_limits(slots, found.nodes)
    return found


def _jobs_may_leave() -> bool:
    """Whether this host's jobs may flock or be routed to slots that we do not see."""
    daemons = str(htcondor2.param.get("DAEMON_LIST", "")).upper()
    return bool(htcondor2.param.get("FLOCK_TO")) or "JOB_ROUTER" in daemons


def _projection(attributes: list[str], request: ReadRequest) -> list[str]:
    return attributes + _named("htcondor.partition_attribute", request.partition_attribute)


def _named(setting: str, attribute: str | None) -> list[str]:
    """The attribute that a setting names, checked, as a list of one or none."""
    if attribute and not re.fullmatch(r"[A-Za-z_]\w*", attribute, re.ASCII):
        raise SchedulerError(
            f"`{setting}` must be the name of a ClassAd attribute, not {attribute!r}"
        )
    return [attribute] if attribute else []


def _add(listing: JobList, ad: ClassAd, first_id: str, request: ReadRequest) -> Job:
    job = ads.parse_job(ad, first_id, listing.time, request)
    listing.jobs.append(job)
    if (size := _cluster_size(ad)) > 1:
        listing.cluster_sizes[job.array_id] = size
    return job


def _cluster_size(ad: ClassAd) -> int:
    return number(ad, "TotalSubmitProcs", 1, _MAX_CLUSTER_SIZE)


_READERS = {
    "queue": (read_queue, "the schedd", "condor_q"),
    "history": (read_history, "the schedd", "condor_history"),
    "glideins": (read_ended_glideins, "the schedd", "condor_history"),
    "slots": (read_slots, "the collector", "condor_status"),
}


def _answer(request: ReadRequest) -> object:
    read, daemon, tool = _READERS[request.topic]
    try:
        return with_login_retry(lambda: read(request))
    except FAILURES as error:
        raise SchedulerError(
            f"{daemon} gave no full answer ({error!s:.180}); does `{tool}` work as this user?"
        ) from None


def main() -> None:
    child.serve(ReadRequest, _answer)


if __name__ == "__main__":
    main()
