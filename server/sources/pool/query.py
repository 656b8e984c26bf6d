"""The child process that asks the pool: a Question on its input, the answer as JSON."""

import math
import re
import sys
import time
from collections.abc import Iterator

import htcondor2
import msgspec
from classad2 import ClassAd
from htcondor2 import AdType, QueryOpt, Schedd

from glideway.common.messages.glideins import Need
from glideway.server.sources.pool import ads
from glideway.server.sources.pool.messages import Location, PoolState, Question, Queue, merge

# The bindings hold a whole answer in memory, at some 2 kB an ad.
PAGE_ADS = 20_000
MAX_PAGES = 16

_DATED = [*ads.SHAPE_ATTRIBUTES, *ads.TIME_ATTRIBUTES]
_JOB_ID = re.compile(r"\d+\.\d+")
_FAILURES = (htcondor2.HTCondorException, OSError, RuntimeError, ValueError)

_Group = tuple[ClassAd, str, int]  # the ad of equal jobs, the id of the first, and their count


def read_census(host: str | None) -> PoolState:
    collector = htcondor2.Collector(host)
    slots = collector.query(AdType.Startd, "DynamicSlot isnt true", ads.SLOT_ATTRIBUTES)
    census = ads.census(slots, time.time())
    names = ["Name", "MyAddress", "CondorVersion"]
    for ad in collector.query(AdType.Schedd, "true", names):
        census.schedds.append(Location(*(ads.text(ad, name) for name in names)))
    return census


def read_queue(location: Location, constraint: str) -> Queue:
    schedd = Schedd(ClassAd({"MyAddress": location.address, "CondorVersion": location.version}))
    # With a limit the schedd answers from its counters, without a walk through the queue.
    [summary] = schedd.query(opts=QueryOpt.SummaryOnly, limit=1)
    needs, bad_jobs, example = [], 0, ""
    for ad, first, count in _idle_jobs(schedd, constraint, summary["AllusersIdle"]):
        if shape := ads.job_shape(ad):
            needs.append(Need(shape, count, ads.idle_time(ad, summary["ServerTime"])))
        else:
            bad_jobs, example = bad_jobs + count, example or first
    queue = Queue(*merge(needs))
    if bad_jobs:
        queue.notes.append(
            f"jobs whose requests are not amounts are left out: {bad_jobs}, such as {example}"
        )
    return queue


def _idle_jobs(schedd: Schedd, constraint: str, length: int) -> Iterator[_Group]:
    """The cheapest way that works. The schedd adds whatever an attribute refers to."""
    yield from (
        _groups(schedd, constraint, _DATED)
        or _dated_by_first_job(schedd, _groups(schedd, constraint, ads.SHAPE_ATTRIBUTES))
        or _singles(schedd, constraint, length)
    )


def _groups(schedd: Schedd, constraint: str, attributes: list[str]) -> list[_Group]:
    """Empty if there are no jobs, but also if there are too many groups or grouping failed."""
    # The schedd tries the constraint on each job, and again on each group, which lacks most names.
    either = f"(MyType is undefined && JobIds isnt undefined) || ({constraint})"
    found = schedd.query(either, attributes, opts=QueryOpt.GroupBy, limit=PAGE_ADS)
    if len(found) >= PAGE_ADS:
        return []
    groups = []
    for ad in found:
        first, count = _JOB_ID.match(ads.text(ad, "JobIds")), ads.number(ad, "JobCount")
        if not first or not count:
            return []
        groups.append((ad, first[0], count))
    return groups


def _dated_by_first_job(schedd: Schedd, groups: list[_Group]) -> list[_Group]:
    """For jobs that are alike but came one by one: the first has mostly waited longest."""
    if not groups:
        return []
    by_id = {first: ad for ad, first, _ in groups}
    # A record, since the schedd would search a list from its start for every job.
    record = "; ".join(f"'{first}' = true" for first in by_id)
    is_first = f'[{record}][strcat(ClusterId, ".", ProcId)]'
    for job in schedd.query(is_first, [*ads.TIME_ATTRIBUTES, "ClusterId", "ProcId"]):
        by_id[_job_id(job)].update({name: ads.number(job, name) for name in ads.TIME_ATTRIBUTES})
    return groups


def _singles(schedd: Schedd, constraint: str, length: int) -> Iterator[_Group]:
    """Every job's own ad. Its id decides its page, so none comes twice while the queue changes."""
    pages = min(MAX_PAGES, math.ceil(length / PAGE_ADS) or 1)
    for page in range(pages):
        on_page = f"(ClusterId + ProcId) % {pages} == {page} && ({constraint})"
        for job in schedd.query(on_page, [*_DATED, "ClusterId", "ProcId"]):
            yield job, _job_id(job), 1


def _job_id(job: ClassAd) -> str:
    return f"{job['ClusterId']}.{job['ProcId']}"


def main() -> None:
    question = msgspec.json.decode(sys.stdin.buffer.read(), type=Question)
    schedd = question.schedd
    try:
        answer = (
            read_queue(schedd, question.constraint) if schedd else read_census(question.collector)
        )
    except _FAILURES as error:
        tool = "condor_q -global" if schedd else f"condor_status -pool {question.collector}"
        mend = f"if `{tool}` works as the server's user, give that user a READ token"
        sys.exit(f"no full answer ({error!s:.160}); {mend}")
    sys.stdout.buffer.write(msgspec.json.encode(answer))


if __name__ == "__main__":
    main()
