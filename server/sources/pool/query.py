"""The child process that reads the collector, or one schedd's idle jobs, for the server."""

import time
from collections.abc import Iterable

import htcondor2
from classad2 import ClassAd
from htcondor2 import AdType, Schedd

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
from glideway.common.htcondor.values import text, timestamp
from glideway.common.messages.glideins import Need
from glideway.server.sources.pool import ads
from glideway.server.sources.pool.messages import (
    PoolRequest,
    PoolState,
    ScheddAddress,
    ScheddDemand,
    merge_needs,
)

_SHAPE_AND_TIME = [*ads.SHAPE_ATTRIBUTES, *ads.TIME_ATTRIBUTES]


def read_pool_state(host: str | None) -> PoolState:
    collector = htcondor2.Collector(host)
    slots = collector.query(AdType.Startd, "DynamicSlot isnt true", ads.SLOT_ATTRIBUTES)
    state = ads.parse_pool_state(slots, time.time())
    names = ["Name", "MyAddress", "CondorVersion"]
    for ad in collector.query(AdType.Schedd, "true", names):
        state.schedds.append(ScheddAddress(*(text(ad, name) for name in names)))
    return state


def read_queue(where: ScheddAddress, constraint: str) -> ScheddDemand:
    schedd = Schedd(ClassAd({"MyAddress": where.address, "CondorVersion": where.version}))
    summary = queue_summary(schedd)
    needs, bad_jobs, example = [], 0, ""
    for ad, first_id, size in _idle_jobs(schedd, constraint, summary["AllusersIdle"]):
        if shape := ads.job_shape(ad):
            needs.append(Need(shape, size, ads.idle_time(ad, summary["ServerTime"])))
        else:
            bad_jobs, example = bad_jobs + size, example or first_id
    demand = ScheddDemand(*merge_needs(needs))
    if bad_jobs:
        demand.notes.append(
            f"jobs whose requests are not valid numbers are left out: {bad_jobs}, such as {example}"
        )
    return demand


def _idle_jobs(schedd: Schedd, constraint: str, expected: int) -> Iterable[JobGroup]:
    """The jobs grouped by shape and time or, failing that, by shape alone, or one by one."""
    if (groups := grouped_jobs(schedd, constraint, _SHAPE_AND_TIME)) is not None:
        return groups
    if groups := grouped_jobs(schedd, constraint, ads.SHAPE_ATTRIBUTES):
        _add_times(schedd, groups)
        return groups
    return single_jobs(schedd, constraint, _SHAPE_AND_TIME, expected)


def _add_times(schedd: Schedd, groups: list[JobGroup]) -> None:
    """Gives each group the times of its first job, which has usually waited longest."""
    by_id = {group.first_id: group.ad for group in groups}
    # A record, since the schedd would search a list from its start for every job.
    record = "; ".join(f"'{first_id}' = true" for first_id in by_id)
    is_first = f'[{record}][strcat(ClusterId, ".", ProcId)]'
    for job in schedd.query(is_first, [*ads.TIME_ATTRIBUTES, "ClusterId", "ProcId"]):
        by_id[job_id(job)].update({name: timestamp(job, name) for name in ads.TIME_ATTRIBUTES})


def _answer(request: PoolRequest) -> PoolState | ScheddDemand:
    try:
        if request.schedd:
            return read_queue(request.schedd, request.constraint)
        return read_pool_state(request.collector)
    except FAILURES as error:
        tool = "condor_q -global" if request.schedd else f"condor_status -pool {request.collector}"
        fix = f"if `{tool}` works as the server's user, give that user a READ token"
        raise SchedulerError(f"no full answer ({error!s:.160}); {fix}") from None


def main() -> None:
    child.serve(PoolRequest, _answer)


if __name__ == "__main__":
    main()
