"""The glideins' hours on their way to the sinks. tests/system has the real services."""

import asyncio
import contextlib
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from glideway.common.errors import SinkError
from glideway.common.messages.names import escape
from glideway.common.messages.usage import UsageQuery
from glideway.server.api.prometheus import render, usage_families
from glideway.server.service import Service
from glideway.server.settings import ServerSettings
from glideway.server.sinks import Forwarder, forwarder, usage
from glideway.server.sinks.graphite.sink import GraphiteSink
from glideway.server.sinks.usage import METRICS, UsageFeed
from glideway.server.storage.store import Store
from tests.server.api.test_prometheus import parse
from tests.server.sinks.support import Listener, UsageBook, append, glidein, report
from tests.server.sinks.test_demand import PlainSink
from tests.support import ROOT, eventually

DAY, HOUR = 86400, 3600
NOW = 20_000 * DAY + 12 * HOUR
SITES = ["a", "b", "c"]
STEPS = st.tuples(
    st.sampled_from(SITES),
    st.sampled_from("xyz"),  # few ids, so that records are corrected
    st.integers(1, 15 * 24),  # hours since it started
    st.none() | st.integers(0, 60),  # hours for which it ran
    st.sampled_from([0, 60, 3 * DAY, 9 * DAY]),  # until the next round
)


@given(st.lists(STEPS, min_size=1, max_size=8))
@settings(max_examples=20, deadline=None)
def test_the_days_that_were_sent_end_up_as_the_usage_by_day(tmp_path_factory, steps):
    with contextlib.closing(Store(tmp_path_factory.mktemp("usage"))) as store:
        book, now, stored = UsageBook(store), NOW, {}
        feed = UsageFeed(store, book.totals)
        # No two have the same GPUs, so each correction changes some sum.
        for gpus, (site, name, ago, hours, pause) in enumerate(steps):
            length = min(hours, ago) if hours else None
            book.add(site, glidein(name, now - ago * HOUR, length, gpus=gpus), now)
            now += pause
            sent = list(feed.updates(now))
            stored |= {(each.site, day): x for each in sent for day, x in each.days.items()}
            days = book.rows(UsageQuery(by=["site", "day"]), now)
            expected = {(r.site, r.day): r for r in days if r.charged_core_hours}
            found = {
                (site, time.strftime("%F", time.gmtime(day))): hours
                for (site, day), hours in stored.items()
                if any(hours.values())
            }
            assert found == {key: approximately(row) for key, row in expected.items()}
            totals = {row.site: approximately(row) for row in book.rows(UsageQuery(), now)}
            assert {each.site: each.total for each in sent if any(each.total.values())} == totals


def approximately(row):
    return pytest.approx({name: getattr(row, name) for name in METRICS}, abs=0.001)


def test_histories_are_sent_a_few_at_a_time_and_then_only_what_changes(store, monkeypatch):
    monkeypatch.setattr(usage, "HISTORIES_AT_ONCE", 2)
    book = UsageBook(store)
    for site in SITES:
        book.add(site, glidein("old", NOW - 29 * DAY, 1), NOW)
    book.add("a", glidein("running", NOW - HOUR, None), NOW)
    feed = UsageFeed(store, book.totals)
    rounds = [[len(each.days) for each in feed.updates(NOW + 60 * n)] for n in range(3)]
    assert rounds == [[30, 30, 1], [1, 0, 30], [1, 0, 0]]


def test_hours_that_only_move_between_old_days_are_put_right_the_next_day(store):
    book = UsageBook(store)
    feed = UsageFeed(store, book.totals)
    for now, ago in ((NOW, 20), (NOW + DAY, 19)):
        book.add("a", glidein("x", NOW - ago * DAY, 1), now)
        (sent,) = feed.updates(now)
    assert [day["charged_core_hours"] for day in sent.days.values()][:3] == [0, 4, 0]


def test_prometheus_gets_gauges_by_site_and_kind(store):
    book = UsageBook(store)
    book.add("a", glidein("x", NOW - DAY, 10), NOW)
    book.add("a", glidein("y", NOW - HOUR, None, kind='g"pu\n'), NOW)
    text = render(usage_families(book.totals, NOW))
    found = {(each.name, each.labels.get("kind")): each.value / HOUR for each in parse(text)}
    assert found["glideway_site_charged_core_seconds", None] == 44
    assert found["glideway_site_completed_core_seconds", None] == 20
    assert found["glideway_kind_charged_gpu_seconds", 'g"pu\n'] == 1
    assert b"counter" not in text
    manual = (ROOT / "docs/integrations/prometheus.md").read_text()
    assert [name for name, kind in found if not kind and f"`{name}`" not in manual] == []


def test_the_manual_names_every_metric():
    manual = (ROOT / "docs/reference/metrics.md").read_text().partition("## Usage")[2]
    assert [name for name in METRICS if f"`{name}`" not in manual] == []


def test_statsd_alone_gets_the_totals_and_the_log_says_what_is_lost(store, running, caplog):
    book, statsd = UsageBook(store), running(Listener().start())
    book.add("a", glidein("x", NOW - DAY, 10), NOW)
    with contextlib.closing(GraphiteSink(ServerSettings(statsd=statsd.address))) as sink:
        sink.send_usage(UsageFeed(store, book.totals).updates(NOW), NOW)
    eventually(lambda: statsd.having("glideway.a.total.glideins.usage.charged_core_hours:40.0|g"))
    assert "each day's usage is left out" in caplog.text


class UsageSink(PlainSink):
    """It fails once, after it has read the first round."""

    def __init__(self):
        super().__init__()
        self.rounds = []

    def send_usage(self, usage, now):
        self.rounds.append([day for each in usage for day in each.days])
        if len(self.rounds) == 1:
            raise SinkError("it is down")


def test_after_a_failure_every_day_is_sent_again(tmp_path, store, running, monkeypatch):
    for name in ("USAGE_SECONDS", "FIRST_RETRY_SECONDS", "_IDLE_SECONDS"):
        monkeypatch.setattr(forwarder, name, 0.01)
    monkeypatch.setattr(forwarder, "_USAGE_SHARE", 1)
    book, sink, now = UsageBook(store), UsageSink(), time.time()
    book.add("a", glidein("x", now - 20 * DAY, 1), now)
    running(Forwarder("usage", sink, Store(tmp_path), book.totals).start())
    eventually(lambda: len(sink.rounds) > 2)
    assert [sink.rounds[0][0] in days for days in sink.rounds[:3]] == [True, True, False]


def test_a_standby_sends_no_usage(tmp_path, store):
    book, sink = UsageBook(store), UsageSink()
    book.add("a", glidein("x", NOW - DAY, 1), NOW)
    feeder = Forwarder("usage", sink, Store(tmp_path), book.totals)
    feeder.set_standby(True)
    feeder.start().stop()  # it makes one last attempt as it stops
    assert sink.rounds == []


@pytest.mark.gen_test(timeout=60)
async def test_a_restarted_server_sends_the_usage_of_sites_that_have_some(tmp_path, store, running):
    carbon, odd, midnight = running(Listener().start()), "a.b c\n", int(time.time()) // DAY * DAY
    UsageBook(store).add(odd, glidein("x", midnight - 40 * DAY, 10), midnight)
    append(store, "monitored", report())
    with contextlib.closing(Service(ServerSettings(state_dir=tmp_path, carbon=carbon.address))):
        root = f"stats.gauges.glideway.{escape(odd)}.total.glideins"
        day = f"{root}.daily.charged_core_hours 40.0 {midnight - 40 * DAY}"
        await asyncio.to_thread(eventually, lambda: day in carbon.lines)
    assert carbon.having(f"{root}.usage.killed_core_hours 10.0 ")
    assert carbon.having("monitored") and not carbon.having("monitored.total.glideins")
