"""The child process that asks HTCondor: a Question as its argument, the answer as JSON."""

import math
import re
import sys
from collections import Counter
from collections.abc import Iterator

import classad2
import htcondor2
import msgspec
from classad2 import ClassAd
from htcondor2 import QueryOpt, Schedd

from glideway.client.schedulers.htcondor import ads, usage
from glideway.client.schedulers.htcondor.adapter import Listing, Question
from glideway.client.schedulers.htcondor.compat import FAILURES, logged_in
from glideway.client.snapshot import Job, Node, State
from glideway.common.errors import SchedulerError

# The bindings hold a whole answer in memory, even with `callback=`, at some 2 kB an ad.
PAGE_ADS = 20_000
MAX_PAGES = 16
HISTORY_ADS = 10_000  # also the schedd's own default limit
HISTORY_SLACK = 60  # seconds by which the history may be out of order

_MAX_CLUSTER_SIZE = 2**31
_JOB_ID = re.compile(r"\d+\.\d+")

Group = tuple[ClassAd, str, int]  # the ad, the first id and the count


def read_queue(question: Question) -> Listing:
    schedd = find_schedd(question)
    # With a limit the schedd answers from its counters, without a walk through the queue.
    [summary] = schedd.query(opts=QueryOpt.SummaryOnly, limit=1)
    length = summary["AllusersJobs"] + summary.get("AllusersSchedulerJobs", 0)
    queue = Listing([], time=summary["ServerTime"])
    projection = _projection(ads.JOB_ATTRIBUTES, question)
    detailed = [*projection, *ads.OWN_ATTRIBUTES]
    if question.in_detail:
        projection.append("JobCurrentStartDate")
    groups = _all_groups(schedd, projection, detailed, question.account)
    for ad, job_id, count in groups or _singles(schedd, detailed, length):
        _add(queue, ad, job_id, question).count = count
    _add_factories(queue, schedd, question)
    return queue


def owned_by(account: str) -> str:
    return f"Owner is {classad2.quote(account)}"


def _all_groups(
    schedd: Schedd, projection: list[str], detailed: list[str], account: str
) -> list[Group] | None:
    """Others' jobs, ours, and our glideins one by one. No job moves from one set to another."""
    if not account:
        return _groups(schedd, "true", projection)
    mine = owned_by(account)
    if (others := _groups(schedd, f"!({mine})", projection)) is None:
        return None
    if (own := _groups(schedd, mine, detailed)) is None:
        return None
    plain = [group for group in own if not isinstance(ads.value(group[0], "GlidewayTag"), str)]
    if len(plain) == len(own):
        return others + own
    glideins = schedd.query(f"{mine} && isString(GlidewayTag)", [*detailed, "ProcId"])
    return others + plain + [(ad, _job_id(ad), 1) for ad in glideins]


def _groups(schedd: Schedd, constraint: str, projection: list[str]) -> list[Group] | None:
    """The equal jobs of each cluster as one group. None if that did not work."""
    # Without a limit this query answers with no ads at all.
    found = schedd.query(constraint, projection, opts=QueryOpt.GroupBy, limit=PAGE_ADS)
    if len(found) >= PAGE_ADS:
        return None
    groups = []
    for ad in found:
        first, count = _JOB_ID.match(ads.text(ad, "JobIds")), ads.number(ad, "JobCount")
        if not first or not count:
            return None
        groups.append((ad, first[0], count))
    return groups


def _singles(schedd: Schedd, projection: list[str], length: int) -> Iterator[Group]:
    """Every job's own ad. Its id decides its page, so none comes twice while the queue changes."""
    pages = min(MAX_PAGES, math.ceil(length / PAGE_ADS) or 1)
    for page in range(pages):
        on_page = f"(ClusterId + ProcId) % {pages} == {page}"
        for ad in schedd.query(on_page, [*projection, "ProcId"]):
            yield ad, _job_id(ad), 1


def _add_factories(queue: Listing, schedd: Schedd, question: Question) -> None:
    """Jobs that a factory has yet to materialise are held, like a throttled array's tasks."""
    factories = schedd.query(
        "ProcId is undefined && JobMaterializeNextProcId isnt undefined",
        _projection([*ads.JOB_ATTRIBUTES, "JobMaterializeNextProcId"], question),
        opts=QueryOpt.IncludeClusterAd,
    )
    listed: Counter[str] = Counter()
    for job in queue.jobs if factories else ():
        listed[job.array_id] += job.count
    for ad in factories:
        cluster = str(ad["ClusterId"])
        made = max(listed[cluster], ads.number(ad, "JobMaterializeNextProcId"))
        if (waiting := _cluster_size(ad) - made) > 0:
            job = _add(queue, ad, f"{cluster}.factory", question)
            job.state, job.count = State.HELD, waiting


def read_history(question: Question) -> Listing:
    """Newest first, back to the first job that ended well before `since`."""
    since, end_times = int(question.since), ["EnteredCurrentStatus", "JobFinishedHookDone"]
    # A job that asked to stay in the queue is written down long after its end: scan past it.
    old = [f"({name} ?: 0) < {since - HISTORY_SLACK}" for name in end_times]
    stop = " && ".join([*old, 'unparse(LeaveJobInQueue) != "true"', "StageInFinish is undefined"])
    wanted = [*ads.JOB_ATTRIBUTES, *ads.OWN_ATTRIBUTES, *ads.ENDED_ATTRIBUTES]
    projection = _projection(wanted + _named("tool_attribute", question.tool_attribute), question)
    schedd = find_schedd(question)
    # Before the history, where they go next. The queue's listing has them only in groups.
    just_ended = f"(JobStatus == 3 || JobStatus == 4) && EnteredCurrentStatus >= {since}"
    lingering = schedd.query(just_ended, projection, limit=HISTORY_ADS)
    found = schedd.history(None, projection, HISTORY_ADS, classad2.ExprTree(stop))
    recent = [ad for ad in found if max(ads.number(ad, name) for name in end_times) >= since]
    history = Listing([], time=since)
    for ad in lingering + recent:
        ads.add_ending(_add(history, ad, _job_id(ad), question), ad, question.tool_attribute)
    if len(found) >= HISTORY_ADS and recent and recent[-1] is found[-1]:
        history.notes.append(
            f"`submitted` may miss jobs: only the last {HISTORY_ADS} that ended were read"
        )
    return history


def read_slots(question: Question) -> list[Node]:
    attribute = question.machine_attribute or question.partition_attribute
    named = _named("htcondor.machine_attribute", question.machine_attribute)
    reader, wanted = (usage, "true") if question.in_detail else (ads, "DynamicSlot isnt true")
    slots = htcondor2.Collector(question.collector).query(
        htcondor2.AdType.Startd, wanted, _projection(reader.SLOT_ATTRIBUTES + named, question)
    )
    nodes: list[Node] = reader.parse_slots(slots, attribute)
    return nodes


def find_schedd(question: Question) -> Schedd:
    if not question.schedd:
        return Schedd()  # found through its address file, so also while the collector is down
    collector = htcondor2.Collector(question.collector)
    # Not `locate`, which leaves the name unquoted.
    named = f"Name == {classad2.quote(question.schedd)}"
    found = collector.query(htcondor2.AdType.Schedd, named, ["MyAddress", "CondorVersion"])
    if not found:
        raise SchedulerError(
            f"the collector knows no schedd {question.schedd!r}; "
            "set `htcondor.schedd` to a name that `condor_status -schedd` lists"
        )
    return Schedd(found[0])


def _projection(attributes: list[str], question: Question) -> list[str]:
    return attributes + _named("htcondor.partition_attribute", question.partition_attribute)


def _named(setting: str, attribute: str | None) -> list[str]:
    if attribute and not re.fullmatch(r"[A-Za-z_]\w*", attribute, re.ASCII):
        raise SchedulerError(f"`{setting}` is no attribute's name: {attribute!r}")
    return [attribute] if attribute else []


def _add(listing: Listing, ad: ClassAd, job_id: str, question: Question) -> Job:
    job = ads.parse_job(ad, job_id, listing.time, question)
    listing.jobs.append(job)
    if (size := _cluster_size(ad)) > 1:
        listing.cluster_sizes[job.array_id] = size
    return job


def _cluster_size(ad: ClassAd) -> int:
    return ads.number(ad, "TotalSubmitProcs", 1, _MAX_CLUSTER_SIZE)


def _job_id(ad: ClassAd) -> str:
    return f"{ad['ClusterId']}.{ad['ProcId']}"


_READERS = {
    "queue": (read_queue, "the schedd", "condor_q"),
    "history": (read_history, "the schedd", "condor_history"),
    "slots": (read_slots, "the collector", "condor_status"),
}


def main() -> None:
    question = msgspec.json.decode(sys.argv[1], type=Question)
    read, daemon, tool = _READERS[question.topic]
    try:
        answer = logged_in(lambda: read(question))
    except SchedulerError as error:
        sys.exit(str(error))
    except FAILURES as error:
        sys.exit(f"{daemon} gave no full answer ({error!s:.180}); does `{tool}` work as this user?")
    sys.stdout.buffer.write(msgspec.json.encode(answer))


if __name__ == "__main__":
    main()
