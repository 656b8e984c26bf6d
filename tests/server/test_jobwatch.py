import configparser
import re
import time

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from glideway.common.messages.calls import ReportCall
from glideway.common.messages.jobwatch import Request, Sample, Trace
from glideway.server.jobwatch import watched_jobs
from glideway.server.jobwatch.efficiency import Efficiency
from glideway.server.jobwatch.watched_jobs import RETENTION, WatchedJobs
from glideway.server.sinks.graphite.series import gauges, job_points
from glideway.server.storage.store import LoggedReport
from tests.builders import report
from tests.support import ROOT

NOW = int(time.time()) // 10 * 10
JOBS = WatchedJobs(RETENTION)


def trace(*ago, id="7", node="a", cpus=1.0, clock=NOW, **fields):
    samples = [Sample(clock - each, 10, cpus, 100, 5, 0) for each in ago]
    return Trace("c", id, node, Request(2, 400), samples, collected=clock, **fields)


def add(store, *traces, site="s", now=NOW):
    """Returns what is left for the sinks."""
    JOBS.add(store, site, sent := report(time=NOW, watched=list(traces)), now)
    return sent.watched


def test_nodes_are_summed_and_a_repeat_counts_once(store):
    add(store, trace(20, 10))
    assert add(store, trace(20, 10, ended=True)) == []
    add(store, trace(20, 10, node="b", cpus=2))
    job, samples = JOBS.load(store, "s", "c", "7")
    assert samples == [Sample(NOW - ago, 10, 3, 200, 10, 0) for ago in (20, 10)]
    assert (job.nodes, job.requested, job.first, job.last) == (
        2,
        Request(4, 800),
        NOW - 30,
        NOW - 10,
    )
    assert job.efficiency == Efficiency(3, 0.75, 200, 0.25, 200, 0, None, None)
    assert JOBS.load(store, "other", "c", "7") is None


def test_a_job_ends_with_its_last_node_or_in_silence(store, monkeypatch):
    monkeypatch.setattr(watched_jobs, "SILENCE", 86400)
    add(store, trace(10, ended=True), trace(10, node="b"), trace(90000, id="8"))
    assert [(job.id, job.ended) for job in JOBS.recent(store, "s", 9)] == [
        ("7", False),
        ("8", True),
    ]
    add(store, trace(node="b", ended=True))
    assert JOBS.recent(store, "s", 1)[0].ended


def test_a_wrong_clock_is_corrected_and_the_future_is_refused(store):
    add(store, trace(10, -5000, clock=NOW + 3600))
    assert [each.time for each in JOBS.load(store, "s", "c", "7")[1]] == [NOW - 10]


def test_a_long_job_is_thinned_alike_on_its_nodes_and_its_summary_is_not(store, monkeypatch):
    monkeypatch.setattr(watched_jobs, "MAX_KEPT_SAMPLES", 16)

    @settings(max_examples=20)
    @given(st.integers(17, 300), st.integers(1, 60))
    def check(count, interval):
        store.forget("s")
        end = NOW // interval * interval
        ago = [NOW - end + each * interval for each in reversed(range(count))]
        add(store, trace(*ago[:9]), trace(*ago, node="b"))
        add(store, trace(*ago[9:]))
        job, samples = JOBS.load(store, "s", "c", "7")
        assert 8 <= len(samples) <= 16
        assert {each.cpus for each in samples} == {2}
        assert job.efficiency.read_bytes == 2 * count * 50

    check()


def test_jobs_nodes_and_age_are_bounded(store, monkeypatch):
    monkeypatch.setattr(watched_jobs, "MAX_JOBS", 2)
    monkeypatch.setattr(watched_jobs, "MAX_NODES", 2)
    add(store, trace(90), site="quiet")
    add(store, trace(30, id="1"), trace(20, id="2"), *(trace(10, node=node) for node in "abc"))
    assert [(job.id, job.nodes) for job in JOBS.recent(store, "s", 9)] == [("7", 2), ("2", 1)]
    assert JOBS.recent(store, "quiet", 9)
    JOBS.prune(store, NOW + RETENTION - 15)
    assert [job.id for job in JOBS.recent(store, "s", 9)] == ["7"]


def test_only_so_many_get_series_in_a_day(store, monkeypatch):
    monkeypatch.setattr(watched_jobs, "MAX_CHARTED_A_DAY", 2)
    for ago in (20, 10):
        assert [each.id for each in add(store, *(trace(ago, id=id) for id in "123"))] == ["1", "2"]
    assert len(JOBS.recent(store, "s", 9)) == 3
    assert add(store, trace(10, id="4"), now=NOW + 86400)


@pytest.mark.gen_test(timeout=60)
async def test_a_report_brings_samples_to_the_store_and_the_log(service, store):
    sent = report(time=NOW, watched=[trace(10)])
    await service.sites.accept(
        msgspec.convert(msgspec.to_builtins(ReportCall("s", sent)), ReportCall)
    )
    assert [job.id for job in service.watched_jobs.recent(store, "s", 9)] == ["7"]
    assert store.reports_after(0, 1)[0].report.watched == [trace(10)]
    assert service.sites["s"].latest.watched == []


@pytest.mark.parametrize("file", ["storage-schemas.conf", "storage-aggregation.conf"])
@pytest.mark.parametrize("name", ["plain", "total", "jobs", "partitions", "7", "a.b c"])
def test_graphites_rules_tell_jobs_from_queues_whatever_the_names(file, name):
    rules = configparser.ConfigParser()
    rules.read(ROOT / "deploy/graphite" / file)

    def is_a_jobs(path):
        found = (
            s for s in rules.sections() if re.search(rules[s]["pattern"], f"stats.gauges.{path}")
        )
        return "watched" in next(found)

    full = Trace(name, "7", name, Request(1, 1, 1), [Sample(*[1] * 8)])
    sent = report(partitions=[name, "7"], watched=[full])
    paths = [path for path, _, _ in job_points("p", LoggedReport(1, name, sent))]
    assert [(is_a_jobs(path), path.count(".")) for path in paths] == [(True, 6)] * 9
    assert not any(is_a_jobs(path) for path, _ in gauges("p", name, sent))
