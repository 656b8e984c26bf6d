"""Late points that share a storage step. tests/system/test_graphite.py has the real Carbon."""

import configparser
import contextlib
import re
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glideway.common.config.retentions import Archive, parse_retentions
from glideway.server.settings import ServerSettings
from glideway.server.sinks.graphite import steps
from glideway.server.sinks.graphite.series import gauges
from glideway.server.sinks.graphite.sink import JOB_RETENTIONS, GraphiteSink
from glideway.server.sinks.graphite.steps import Merger, Step, coarse_step, method_of
from glideway.server.storage.store import LoggedReport
from tests.full_report import full_report
from tests.server.sinks.support import Listener, append, late_hour, report
from tests.support import ROOT

DAY = 86400
SHIPPED = parse_retentions(ServerSettings().carbon_retentions)
START = (time.time() - 10 * DAY) // 7200 * 7200


def shipped(name):
    rules = configparser.ConfigParser()
    rules.read(ROOT / "deploy/graphite" / name)
    return rules


@pytest.fixture
def carbon(running):
    return running(Listener().start())


@pytest.fixture
def forward(store, carbon, tmp_path):
    """Sends the stored reports after a position, as a server that has just started."""

    def run(after=0, batch=100, between=lambda: None, **more):
        settings = ServerSettings(state_dir=tmp_path, carbon=carbon.address, **more)
        reports = store.reports_after(after, 1000)
        with contextlib.closing(GraphiteSink(settings)) as sink:
            for first in range(0, len(reports), batch):
                sink.send(reports[first : first + batch])
                between()

    return run


def kept(carbon, metric, step=600):
    """What Whisper would keep: the last point that came for each step."""
    rows = [line.split() for line in carbon.having(f".cedar.total.jobs.{metric} ")]
    last = {int(at) // step: float(value) for _, value, at in rows}
    return [value for _, value in sorted(last.items())]


def assert_whole(carbon):
    assert kept(carbon, "submitted") == [100] * 6
    assert kept(carbon, "max_idle_time") == [1000] * 6
    assert kept(carbon, "min_idle_time") == [0] * 6
    assert kept(carbon, "idle") == [4.5] * 6


@pytest.mark.parametrize("batch", [1, 7, 100])
def test_sixty_reports_that_are_ten_days_late_keep_their_sums_and_peaks(
    store, carbon, forward, batch
):
    append(store, "cedar", *late_hour(START))
    append(store, "other", *late_hour(START))
    forward(batch=batch)
    assert_whole(carbon)
    forward(batch=batch, after=13)  # a repeat changes nothing
    assert_whole(carbon)


def test_a_step_includes_what_an_earlier_server_wrote(store, carbon, forward):
    reports = late_hour(START)
    append(store, "cedar", *reports[:25])
    forward()
    append(store, "cedar", *reports[25:])
    forward(after=25)
    assert_whole(carbon)


def test_a_step_includes_what_is_pruned_while_the_backlog_drains(store, carbon, forward):
    append(store, "cedar", *late_hour(START))

    def prune():
        with store.transaction() as database:
            database.execute("DELETE FROM reports")

    forward(batch=7, between=prune)
    assert_whole(carbon)


def test_the_steps_follow_the_setting(store, carbon, forward):
    append(store, "cedar", *late_hour(START))
    forward(carbon_retentions="1m:30d")
    assert kept(carbon, "submitted", step=60) == [10] * 60
    carbon.lines.clear()
    forward(carbon_retentions="1m:1d,1h:1y")
    assert kept(carbon, "submitted", step=3600) == [600]


def test_points_of_their_own_times_are_merged_and_the_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(steps, "_KEPT_SERIES", 2)
    samples = [("j.memory_used_mb", size, START + n * 300) for n, size in enumerate([9, 1] * 5)]
    samples += [("j.budget.gpu_hours.left", left, START + at) for left, at in [(1, 9), (5, 3)]]
    merger = Merger(parse_retentions(JOB_RETENTIONS), lambda _: samples)
    points = list(merger.points([LoggedReport(1, "cedar", report())], time.time()))
    peaks = {("j.memory_used_mb", 9, START + n * 600) for n in range(5)}
    assert set(points) == {*peaks, ("j.budget.gpu_hours.left", 1, START)}
    assert len(merger._recent) <= 3


@given(st.floats(0, 700 * DAY), st.integers(10**9, 2 * 10**9))
def test_a_merged_point_lands_in_the_archive_that_it_was_merged_for(age, now):
    at = now - age
    step = coarse_step(SHIPPED, at, now)
    landing = next(each for each in SHIPPED if now - (step.start if step else at) <= each.keeps)
    if step:
        assert step.start <= at < step.end == step.start + landing.step
        assert coarse_step(SHIPPED, step.start, now) == step
        assert coarse_step(SHIPPED, step.end - 1, now) == step
    else:
        assert landing == SHIPPED[0]


def test_a_step_that_is_partly_too_old_for_the_finer_archive_is_coarse():
    assert coarse_step(SHIPPED, 590, 7 * DAY + 300) == Step(0, 600)


def test_the_rules_are_those_that_are_shipped():
    schemas, rules = shipped("storage-schemas.conf"), shipped("storage-aggregation.conf")
    assert schemas["glideway"]["retentions"] == ServerSettings().carbon_retentions
    assert schemas["glideway_watched_jobs"]["retentions"] == JOB_RETENTIONS
    paths = [path for path, _ in gauges("p", "submitted", full_report())]
    paths += ["p.s.total.glideins.kinds.k.budget.core_hours.left"]
    paths += [f"p.s.jobs.c.1.n.{each}" for each in ("memory_used_mb", "gpu_memory_used_mb")]
    paths += [f"p.s.jobs.c.1.n.{each}" for each in ("cpus_used", "memory_requested_mb")]
    for path in paths:
        matching = (
            rules[name]["aggregationMethod"]
            for name in rules.sections()
            if re.search(rules[name]["pattern"], f"stats.gauges.{path}")
        )
        assert method_of(path) == next(matching), path


def test_retentions_are_read_as_carbon_reads_them():
    wanted = [Archive(60, DAY), Archive(900, 7 * DAY), Archive(3600, 365 * DAY)]
    assert parse_retentions("60:1440, 1H:1y, 15min:1w") == wanted


@pytest.mark.parametrize("text", ["", "10s", "0s:1d", "1x:2d", "10s:1d,15s:2d", "10s:2d,1m:1d"])
def test_retentions_that_carbon_would_refuse_are_refused(text):
    with pytest.raises(ValueError, match=r"step|units"):
        parse_retentions(text)
