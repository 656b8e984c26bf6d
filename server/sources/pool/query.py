"""The child process that reads the collector, or one schedd's idle jobs, for the server."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator

import htcondor2
from classad2 import ClassAd
from htcondor2 import AdType, Schedd

from glideway.common.errors import SchedulerError
from glideway.common.htcondor import child
from glideway.common.htcondor.queries import (
    FAILURES,
    PAGE_ADS,
    JobGroup,
    grouped_jobs,
    job_id,
    queue_summary,
    single_jobs,
)
from glideway.common.htcondor.values import text, timestamp
from glideway.common.messages.glideins import Need
from glideway.common.text import printable
from glideway.server.sources.pool import jobs, slots
from glideway.server.sources.pool.classes import merge_classes
from glideway.server.sources.pool.messages import (
    JobClass,
    PoolRequest,
    PoolState,
    ScheddAddress,
    ScheddDemand,
)

# Our worker updates its ad at least every 120 s, but a killed one's stays for 15 minutes or more.
SILENT_SECONDS = 360
_NOT_DYNAMIC = "DynamicSlot isnt true"  # a partitionable slot's ad counts its dynamic slots
_WORKERS = (
    f"{_NOT_DYNAMIC} && isString(GlidewayTag)"
    f" && (GlidewayId is undefined || time() - LastHeardFrom < {SILENT_SECONDS})"
)
_FREE = (
    f'Cpus > 0 && Memory > 0 && {_NOT_DYNAMIC} && (State == "Unclaimed" || State == "Backfill")'
    " && Draining isnt true && Offline isnt true && BackfillSlot isnt true"
)


def read_pool_state(request: PoolRequest) -> PoolState:
    collector = htcondor2.Collector(request.collector)
    listed = map(slots.Worker.of, collector.query(AdType.Startd, _WORKERS, slots.WORKER_ATTRIBUTES))
    workers = slots.still_running(listed, request.ended)
    free = _free_slots(collector, request.attributes)
    state = PoolState(
        free=slots.group_free_slots(free, workers, request.attributes, time.time()),
        joined=Counter(tag for tag, _ in {(worker.tag, worker.id) for worker in workers}),
        claimed={worker.tag for worker in workers if worker.is_claimed},
    )
    for worker in workers:
        state.slots[worker.tag] = state.slots.get(worker.tag, 0) + worker.slots
    if chosen := slots.choose_samples(workers, request.sampled_at):
        is_chosen = _is_one_of("Name", (worker.name for worker in chosen))
        state.samples = list(map(slots.sample_of, collector.query(AdType.Startd, is_chosen)))
    names = ["Name", "MyAddress", "CondorVersion"]
    for ad in collector.query(AdType.Schedd, "true", names):
        state.schedds.append(ScheddAddress(*(text(ad, name) for name in names)))
    return state


def _free_slots(collector: htcondor2.Collector, asked: set[str]) -> Iterator[ClassAd]:
    """The unclaimed slots' ads, page by page: with its START, each takes 10 kB of memory."""
    count = len(collector.query(AdType.Startd, _FREE, ["Cpus"]))
    pages = math.ceil(count / PAGE_ADS)
    for page in range(pages):
        on_page = f"(DaemonStartTime ?: 0) % {pages} == {page} && {_FREE}"
        yield from collector.query(AdType.Startd, on_page, [*slots.FREE_SLOT_ATTRIBUTES, *asked])


def read_queue(where: ScheddAddress, constraint: str, asked: set[str]) -> ScheddDemand:
    """A schedd's idle jobs, in classes that agree in the attributes that machines ask for."""
    schedd = Schedd(ClassAd({"MyAddress": where.address, "CondorVersion": where.version}))
    summary = queue_summary(schedd)
    attributes = [*jobs.SHAPE_ATTRIBUTES, "Requirements", "Owner", *sorted(asked)]
    left_out: dict[str, tuple[int, str]] = {}  # by cause: how many jobs, and one of them

    def classes() -> Iterator[JobClass]:
        for job, first_id, size in _idle_jobs(schedd, constraint, attributes, summary):
            if (shape := jobs.job_shape(job)) and (ad := jobs.job_ad(job, shape, asked)):
                need = Need(shape, size, jobs.idle_time(job, summary["ServerTime"]))
                yield JobClass(need, ad, {printable(text(job, "Owner")): size}, first_id)
            else:
                cause = jobs.TOO_LONG if shape else jobs.BAD_REQUESTS
                count, example = left_out.get(cause, (0, first_id))
                left_out[cause] = count + size, example

    demand = ScheddDemand(*merge_classes(classes()))
    for cause, (count, example) in left_out.items():
        demand.notes.append(f"jobs whose {cause} are left out: {count}, such as {example}")
    return demand


def _idle_jobs(
    schedd: Schedd, constraint: str, attributes: list[str], summary: ClassAd
) -> Iterable[JobGroup]:
    """The jobs grouped by the attributes and their time or, failing that, without it, or singly."""
    with_time = [*attributes, *jobs.TIME_ATTRIBUTES]
    if (groups := grouped_jobs(schedd, constraint, with_time)) is not None:
        return groups
    if groups := grouped_jobs(schedd, constraint, attributes):
        _add_times(schedd, groups)
        return groups
    return single_jobs(schedd, constraint, with_time, summary["AllusersIdle"])


def _is_one_of(key: str, values: Iterable[str]) -> str:
    """A constraint. It looks the key up in a record, since a list is searched from its start."""
    return f"{ClassAd(dict.fromkeys(values, True))!r}[{key}]"


def _add_times(schedd: Schedd, groups: list[JobGroup]) -> None:
    """Gives each group the times of its first job, which has usually waited longest."""
    by_id = {group.first_id: group.ad for group in groups}
    is_first = _is_one_of('strcat(ClusterId, ".", ProcId)', by_id)
    for job in schedd.query(is_first, [*jobs.TIME_ATTRIBUTES, "ClusterId", "ProcId"]):
        by_id[job_id(job)].update({name: timestamp(job, name) for name in jobs.TIME_ATTRIBUTES})


def _answer(request: PoolRequest) -> PoolState | ScheddDemand:
    try:
        if request.schedd:
            return read_queue(request.schedd, request.constraint, request.attributes)
        return read_pool_state(request)
    except FAILURES as error:
        tool = "condor_q -global" if request.schedd else f"condor_status -pool {request.collector}"
        fix = f"if `{tool}` works as the server's user, give that user a READ token"
        raise SchedulerError(f"no full answer ({error!s:.160}); {fix}") from None


def main() -> None:
    child.serve(PoolRequest, _answer)


if __name__ == "__main__":
    main()
