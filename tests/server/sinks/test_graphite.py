"""The delivery rule, against listeners that fail on cue. tests/system has the real services."""

import contextlib
import itertools
import re
import socket
import time
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from glideway.common.errors import SinkError
from glideway.common.messages.fields import MAX_COUNT
from glideway.common.messages.report import Report
from glideway.server.settings import ServerSettings
from glideway.server.sinks import sockets
from glideway.server.sinks.graphite import sink as graphite
from glideway.server.sinks.graphite import statsd as statsd_client
from glideway.server.storage.store import LoggedReport
from tests.server.sinks.support import Listener, report
from tests.support import eventually

JOBS = "glideway.cedar.total.jobs"
positions = itertools.count(1)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """The sink's time stands still until a test moves it."""
    clock = SimpleNamespace(now=time.time())
    clock.time = clock.monotonic = lambda: clock.now
    monkeypatch.setattr(graphite, "time", clock)
    return clock


@pytest.fixture(params=[socket.SOCK_STREAM, socket.SOCK_DGRAM], ids=["tcp", "udp"])
def statsd(request, running):
    return running(Listener(request.param).start())


over_tcp = pytest.mark.parametrize("statsd", [socket.SOCK_STREAM], ids=["tcp"], indirect=True)
over_udp = pytest.mark.parametrize("statsd", [socket.SOCK_DGRAM], ids=["udp"], indirect=True)


@pytest.fixture
def carbon(running):
    return running(Listener().start())


@pytest.fixture
def make_sink(request):
    def make(**listeners):
        addresses = {name: listener.address for name, listener in listeners.items()}
        sink = graphite.GraphiteSink(ServerSettings(**addresses))
        request.addfinalizer(sink.close)
        return sink

    return make


@pytest.fixture
def sink(make_sink, statsd, carbon):
    return make_sink(statsd=statsd, carbon=carbon)


def send(sink, *reports, site="cedar"):
    logged = [LoggedReport(next(positions), site, each) for each in reports]
    sink.send(logged)
    return logged[-1].position


def dated(metric, value, of):
    return f"stats.gauges.{JOBS}.{metric} {value} {int(of.time)}"


@over_tcp
def test_a_fresh_report_goes_through_statsd_but_its_count_keeps_its_time(sink, statsd, carbon):
    send(sink, fresh := report(idle=7, submitted=2))
    eventually(lambda: statsd.lines == [f"{JOBS}.running:0|g", f"{JOBS}.idle:7|g"])
    assert carbon.lines == [dated("submitted", 2, fresh)]


@over_tcp
def test_a_late_report_goes_to_carbon_with_its_own_time(sink, statsd, carbon):
    send(sink, late := report(age=600, idle=7), report(idle=8))
    assert carbon.lines == [dated("running", 0, late), dated("idle", 7, late)]
    eventually(lambda: statsd.having("idle") == [f"{JOBS}.idle:8|g"])


def test_without_statsd_all_goes_to_carbon(make_sink, carbon):
    unreadable = Report(id="x", time=time.time(), error="squeue exited with code 1")
    send(make_sink(carbon=carbon), unreadable, fresh := report(idle=7))
    assert carbon.lines == [dated("running", 0, fresh), dated("idle", 7, fresh)]


@over_tcp
def test_a_report_overtaken_within_a_flush_is_placed_by_carbon(sink, statsd, carbon, clock):
    send(sink, first := report(idle=1))
    send(sink, report(idle=2), site="other")
    assert carbon.lines == []
    send(sink, report(idle=3))
    clock.now += 60
    send(sink, report(age=-60, idle=4))
    assert carbon.having("idle") == [dated("idle", 1, first)]
    eventually(lambda: statsd.lines[-1:] == [f"{JOBS}.idle:4|g"])


@pytest.mark.parametrize("age", [-15, -5], ids=["fresh", "late"])
def test_a_report_that_may_share_a_step_with_the_next_is_placed_too(sink, carbon, clock, age):
    send(sink, first := report(idle=1))
    clock.now += 15
    send(sink, report(age=age, idle=2))
    assert carbon.having("idle")[0] == dated("idle", 1, first)


def test_a_report_is_confirmed_only_after_a_flush(sink, clock):
    position = send(sink, report())
    clock.now += 15
    assert sink.confirm(position) == 0
    clock.now += 7
    assert sink.confirm(position) == position


def test_a_short_restart_of_carbon_is_noticed(sink, carbon, clock):
    position = send(sink, report(submitted=0))
    carbon.stop()
    carbon.start()
    clock.now += 60
    with pytest.raises(SinkError, match=f"Carbon at {carbon.address}"):
        sink.confirm(position)


@over_tcp
def test_a_hung_carbon_confirms_nothing(sink, carbon, clock, monkeypatch):
    monkeypatch.setattr(sockets, "TIMEOUT_SECONDS", 0.5)
    carbon.reading.clear()
    position = send(sink, report())
    clock.now += 60
    with pytest.raises(SinkError, match="timed out"):
        sink.confirm(position)


@over_tcp
def test_carbon_stands_in_while_statsd_is_down(sink, statsd, carbon, clock):
    position = send(sink, first := report(idle=1))
    eventually(lambda: statsd.lines)
    statsd.stop()
    with pytest.raises(SinkError, match=f"statsd at {statsd.address}"):
        eventually(lambda: sink.confirm(position))
    sink.close()
    send(sink, first)
    assert carbon.having("idle") == [dated("idle", 1, first)]
    assert "reports go straight to Carbon" in sink.warning
    statsd.start()
    clock.now += 60
    send(sink, report(age=-60, idle=2))
    eventually(lambda: f"{JOBS}.idle:2|g" in statsd.lines)
    assert sink.warning is None


@over_udp
def test_over_udp_carbon_gets_every_point_too(sink, statsd, carbon):
    send(sink, fresh := report(idle=7, submitted=2))
    eventually(lambda: statsd.lines == [f"{JOBS}.running:0|g", f"{JOBS}.idle:7|g"])
    assert set(carbon.lines) == {
        dated(*each, fresh) for each in [("running", 0), ("idle", 7), ("submitted", 2)]
    }


@over_udp
def test_carbon_stands_in_for_a_closed_udp_port(sink, statsd, carbon):
    statsd.stop()
    send(sink, first := report(idle=1))
    assert carbon.having("idle") == [dated("idle", 1, first)]
    assert "reports go straight to Carbon" in sink.warning


@pytest.fixture
def freeze(statsd, monkeypatch):
    monkeypatch.setattr(statsd_client, "PROBE_SECONDS", 0)

    def run():
        monkeypatch.setattr(statsd_client, "HANG_SECONDS", 0.2)
        statsd.reading.clear()

    def thaw():
        monkeypatch.setattr(statsd_client, "HANG_SECONDS", 30)
        statsd.reading.set()

    run.thaw = thaw
    return run


@over_tcp
def test_a_frozen_statsd_confirms_nothing_and_is_given_nothing(sink, statsd, carbon, clock, freeze):
    position = send(sink, first := report(idle=1))
    assert carbon.lines == []
    freeze()
    clock.now += 60
    with pytest.raises(SinkError, match=f"statsd at {statsd.address} hangs"):
        sink.confirm(position)
    sink.close()
    send(sink, first, second := report(age=-60, idle=2))
    assert carbon.having("idle") == [dated("idle", 1, first), dated("idle", 2, second)]
    assert "hangs" in sink.warning
    freeze.thaw()
    clock.now += 60
    position = send(sink, report(age=-120, idle=3))
    assert statsd.having("idle") == [f"{JOBS}.idle:1|g", f"{JOBS}.idle:3|g"]
    assert sink.warning is None
    carbon.lines.clear()
    clock.now += 30  # statsd has flushed its old value, perhaps over the second report
    assert sink.confirm(position) == sink.confirm(position) == position
    assert carbon.having("idle 2 ") == [dated("idle", 2, second)]


@over_tcp
def test_without_carbon_a_frozen_statsd_is_an_error(make_sink, statsd, freeze):
    freeze()
    with pytest.raises(SinkError, match="hangs"):
        send(make_sink(statsd=statsd), report())


@over_tcp
def test_without_carbon_a_restarted_statsd_gets_the_levels_again(make_sink, statsd):
    sink = make_sink(statsd=statsd)
    position = send(sink, report(idle=7, submitted=2))
    statsd.stop()
    statsd.lines.clear()
    statsd.start()
    with pytest.raises(SinkError):
        eventually(lambda: sink.confirm(position) and False)
    sink.close()
    sink.confirm(position)
    assert statsd.lines == [f"{JOBS}.running:0|g", f"{JOBS}.idle:7|g"]


def test_tcp_is_preferred_where_statsd_offers_both(make_sink, running):
    tcp = running(Listener().start())
    udp = running(Listener(socket.SOCK_DGRAM, tcp.address.port).start())
    send(make_sink(statsd=tcp), report())
    eventually(lambda: len(tcp.lines) == 2)
    assert udp.lines == []


def test_a_udp_statsd_that_stops_fails_the_send_itself(running):
    listener = running(Listener(socket.SOCK_DGRAM).start())
    with contextlib.closing(statsd_client.Statsd(listener.address)) as client:
        listener.stop()
        with pytest.raises(SinkError, match="Connection refused"):
            client.send([(f"gauge{number}", 1) for number in range(1000)])


def test_a_closed_statsd_port_is_an_error_without_carbon(make_sink):
    with pytest.raises(SinkError, match=r"Connection refused.*`statsd` setting"):
        send(make_sink(statsd=Listener()), report())


def test_without_carbon_late_reports_are_left_out_and_logged_once(make_sink, statsd, caplog):
    sink = make_sink(statsd=statsd)
    send(sink, report(age=600, idle=1))
    position = send(sink, report(age=300, idle=2), report(age=20, idle=3, submitted=1))
    eventually(lambda: statsd.having("idle") == [f"{JOBS}.idle:3|g"])
    assert statsd.having("submitted") == [f"{JOBS}.submitted:1|g"]
    assert caplog.text.count("late reports are left out") == 1
    assert sink.confirm(position) == position


def test_without_carbon_an_overtaken_report_is_logged(make_sink, statsd, caplog):
    send(make_sink(statsd=statsd), report(), report())
    assert "may overwrite each other" in caplog.text


def test_any_name_and_value_make_one_plain_line(make_sink, running):
    statsd = running(Listener().start())
    sink = make_sink(statsd=statsd)

    @settings(max_examples=60)
    @given(
        st.text(min_size=1, max_size=128),
        st.integers(0, MAX_COUNT),
        st.floats(0, 1e11) | st.sampled_from([-0.0, 1e-7, 4e-4]),
    )
    def check(site, count, seconds):
        statsd.lines.clear()
        send(sink, report(idle=count, max_idle_time=seconds), site=site)
        eventually(lambda: len(statsd.lines) == 3, pause=0.002)
        line = re.compile(r"glideway\.[\w-]+\.total\.jobs\.\w+:(\d+(?:\.\d+)?)\|g", re.ASCII)
        values = [float(line.fullmatch(each)[1]) for each in statsd.lines]
        assert values == [0, count, pytest.approx(seconds, abs=1e-3)]

    check()
