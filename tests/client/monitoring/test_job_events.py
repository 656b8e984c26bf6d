import re

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from glideway.client.delivery.size_limit import enforce_limits
from glideway.client.monitoring.job_events import fresh_events, to_finished, to_starts
from glideway.common.messages.calls import MAX_MESSAGE_BYTES
from glideway.common.messages.fields import MAX_COUNT
from glideway.common.messages.job_events import Finished, Start
from tests.builders import NOW, job, report, snapshot


@given(st.lists(st.tuples(st.integers(1, 400), st.integers(0, 200)), max_size=20))
def test_each_start_and_end_is_told_once(lives):
    since, told, starts, ends = NOW, set(), [], []
    for now in range(NOW + 60, NOW + 700, 60):
        jobs = [
            job("running", id=str(number), started_at=NOW + began)
            if NOW + began + ran > now
            else job("ended", id=str(number), started_at=NOW + began, ended_at=NOW + began + ran)
            for number, (began, ran) in enumerate(lives)
            if NOW + began <= now
        ]
        started, finished, told = fresh_events(snapshot(*jobs, time=now), since, told)
        starts += [int(each.id) for each in started]
        ends += [int(each.id) for each in finished]
        since = now
    assert sorted(starts) == sorted(ends) == list(range(len(lives)))


def test_a_finished_job_tells_its_tool_and_times_but_not_its_name():
    times = {"eligible_at": NOW + 10, "started_at": NOW + 40, "ended_at": NOW + 100}
    jobs = [
        job("ended", tool_text="g17_bwa_mem_alice", succeeded=True, **times),
        job("ended", tool_text="alice's thesis", **times),
        job("ended", own=True, label="glideway.a.b.c", **times),
    ]
    assert to_finished(jobs, re.compile(r"^g\d+_(.+)_")) == [
        Finished(30, 60, "bwa_mem", "main"),
        Finished(30, 60, "", "main", succeeded=False),
    ]
    assert to_starts(jobs, NOW + 100) == [Start("main", 1, 0, 0, 30, 60, count=3)]


def test_one_absurd_request_leaves_the_report_valid():
    absurd = job("running", started_at=NOW, cpus=10**20, gpus=10**20, walltime=10**20)
    sent = msgspec.json.encode(to_starts([absurd], NOW))
    (start,) = msgspec.json.decode(sent, type=list[Start])
    assert (start.cpus, start.gpus, start.walltime) == (MAX_COUNT,) * 3


def test_a_report_that_is_too_large_loses_detail_not_its_total():
    large = report(finished=[Finished(1, 1, "é" * 255)] * 2000)
    enforce_limits(large)
    assert len(msgspec.json.encode(large)) < MAX_MESSAGE_BYTES
    assert (large.total.jobs.idle, large.notes) == (
        1,
        ["`finished` is left out: the report is too large"],
    )


def test_a_sample_keeps_the_count():
    jobs = [job("ended", started_at=NOW, ended_at=NOW + n) for n in range(5000)]
    finished = to_finished(jobs, None)
    assert (len(finished), sum(each.count for each in finished)) == (2000, 5000)
