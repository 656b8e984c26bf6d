"""Ranking heeds partitions' limits and maintenance, from the snapshot to the answer."""

import time

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from glideway.client.monitoring.metrics import summarize
from glideway.client.monitoring.terms import terms_of
from glideway.client.snapshot import Limit, Limits, Outage
from glideway.common.messages.report import Report
from glideway.server.ranking.candidates import JobRequest
from glideway.server.ranking.fit import wait_past_outages, why_impossible
from tests.builders import NOW, node, report, request, snapshot
from tests.server.test_ranking import configured, names, online
from tests.server.test_ranking import rank as rank
from tests.server.test_ranking import send as send

HOUR = 3600


def report_of(*nodes, **fields):
    reading = snapshot(nodes=list(nodes) or [node()], **fields)
    total, partitions = summarize(reading)
    made = report(time=NOW)
    made.total, made.partitions, made.terms = total, partitions, terms_of(reading)
    return msgspec.json.decode(msgspec.json.encode(made), type=Report)


def job(cpus=1, memory=0, gpus=0, walltime=0):
    return JobRequest(NOW, (cpus, memory, gpus), walltime, (600, 3600), {})


def away(*periods, **fields):
    outages = tuple(Outage(NOW + start, NOW + end) for start, end in periods)
    return replace(node(**fields), outages=outages)


@pytest.mark.parametrize(
    ("limits", "fits", "breaks", "cause"),
    [
        (
            Limits(max_walltime=Limit(HOUR, "MaxTime")),
            job(walltime=HOUR),
            job(walltime=HOUR + 1),
            "MaxTime allows 1h 00m",
        ),
        (Limits(max_cpus=Limit(5, "MaxCPUs"), cpu_step=2), job(4), job(5), "MaxCPUs allows 5 CPUs"),
        (Limits(max_memory_mb=Limit(9, "MaxMem")), job(memory=9), job(memory=10), "allows 9 MB"),
        (Limits(min_gpus=Limit(1, "MinTRES")), job(gpus=1), job(), "MinTRES demands 1 GPUs"),
        (Limits(memory_per_cpu_mb=1000), job(memory=16000), job(memory=16001), "no node has 17"),
    ],
)
@pytest.mark.parametrize("partition", ["", "main"])
def test_a_job_past_a_limit_is_refused(limits, fits, breaks, cause, partition):
    made = report_of(node((16, 32000, 1)), limits={"main": limits})
    assert why_impossible(made, partition, fits) is None
    assert cause in why_impossible(made, partition, breaks)


def test_a_site_takes_a_job_only_if_one_partition_allows_all_of_it():
    made = report_of(
        node((8, 8000, 0), partitions=["long"]),
        node((64, 8000, 0), partitions=["short", "shut"]),
        node((128, 8000, 0), partitions=["theirs"]),
        partitions={"shut": False, "route": True},
        limits={
            "short": Limits(max_walltime=Limit(HOUR, "MaxTime")),
            "theirs": Limits(denied="no"),
        },
    )
    assert made.total.capacity.cpus.free == 72
    assert made.partitions["theirs"].capacity.cpus.free == 0
    assert why_impossible(made, "theirs", job()) == "no"
    assert why_impossible(made, "", job(8, walltime=9 * HOUR)) is None
    assert why_impossible(made, "", job(64, walltime=HOUR)) is None
    assert "short: MaxTime allows" in why_impossible(made, "", job(64, walltime=9 * HOUR))
    assert "theirs: no" in why_impossible(made, "", job(128))


def test_only_nodes_that_could_run_the_job_are_a_way_around_a_maintenance():
    gpu, down = away((HOUR, 9 * HOUR), total=(16, 32000, 1)), node((16, 32000, 1), usable=False)
    made = report_of(gpu, down, node())
    assert wait_past_outages(made, "", job(walltime=2 * HOUR), 10) == 10
    assert wait_past_outages(made, "", job(gpus=1, walltime=2 * HOUR), 10) == 9 * HOUR
    assert wait_past_outages(made, "", job(gpus=1, walltime=600), 10) == 10


def test_an_absurd_node_leaves_the_report_valid():
    made = report_of(node((10**30, -1, 0)), node())
    assert why_impossible(made, "main", job(16, 32000)) is None


periods = st.tuples(st.integers(0, 20), st.integers(1, 9)).map(lambda p: (p[0], p[0] + p[1]))


@given(st.lists(st.lists(periods, max_size=3), min_size=1, max_size=6), st.integers(1, 9))
def test_the_wait_is_the_first_gap_and_a_summary_never_lengthens_it(plans, walltime):
    def is_free(plan, start):
        return all(end <= start or begin >= start + walltime for begin, end in plan)

    first = next(start for start in range(30) if any(is_free(plan, start) for plan in plans))
    made = report_of(*(away(*plan) for plan in plans))
    wait = wait_past_outages(made, "main", job(walltime=walltime), 0)
    assert wait == first if len(plans) <= 3 else wait <= first


@online
@configured()
async def test_a_site_in_maintenance_comes_last_for_long_jobs_only(peer, send, rank):
    await send("busy", free=0, idle=500)
    made = replace(report_of(away((HOUR / 2, 1000 * HOUR))), time=time.time())
    await peer().ask(request("report", {"site": "empty", "report": made}))
    assert names(await rank(walltime=600)) == ["empty", "busy"]
    _, last = (await rank(walltime=2 * HOUR))["ranked"]
    assert last["wait"]["p50"] > 999 * HOUR and "maintenance" in last["reason"]


@online
@configured()
async def test_an_unreadable_site_is_excluded_by_its_last_known_sizes(peer, send, rank):
    await send("cedar")
    for _ in range(2):
        broken = Report(id=report().id, time=time.time(), error="squeue hangs")
        await peer().ask(request("report", {"site": "cedar", "report": broken}))
        assert names(await rank(cpus=64)) == ["cedar"]
        [excluded] = (await rank(cpus=100_000))["excluded"]
        assert excluded["reason"].startswith("as last seen, the job can never fit")
    await send("cedar", cpus=100_000, free=100_000)
    assert names(await rank(cpus=100_000)) == ["cedar"]
