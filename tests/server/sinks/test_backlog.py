"""Large backlogs, slow services, and reports that a sink cannot take."""

import socket

import msgspec
import pytest

from glideway.common.errors import SinkError
from glideway.server.settings import ServerSettings
from glideway.server.sinks import Forwarder, forwarder, sockets
from glideway.server.sinks.base import Sink
from glideway.server.sinks.batches import batches
from glideway.server.sinks.graphite.series import gauges
from glideway.server.sinks.graphite.sink import GraphiteSink
from glideway.server.storage.store import Store
from tests.server.sinks.support import Listener, append, report, wide_reports
from tests.support import eventually


class BusyCarbon(Listener):
    """Never finishes a write that is larger than a piece, as if it took too long."""

    count = 0

    def _read(self, connection):
        data = connection.recv(2 * sockets.PIECE_BYTES, socket.MSG_WAITALL)
        if len(data) > sockets.PIECE_BYTES:
            raise ConnectionError
        self.count += data.count(b"\n")


class PickySink(Sink):
    def __init__(self, fault):
        self.fault, self.batches, self.attempts = fault, [], 0

    def send(self, reports):
        self.attempts += 1
        for logged in reports:
            if error := self.fault(logged):
                raise error
        self.batches.append(reports)

    def taken(self):
        return {logged.position for batch in self.batches for logged in batch}


@pytest.fixture
def forward(tmp_path, running, monkeypatch):
    monkeypatch.setattr(forwarder, "FIRST_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(forwarder, "LONGEST_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(forwarder, "_IDLE_SECONDS", 0.01)
    return lambda sink: running(Forwarder("it", sink, Store(tmp_path)).start())


def test_batches_keep_the_order_and_the_bound():
    assert list(batches([9, 2, 3, 1, 9, 4], 5, int)) == [[9], [2, 3], [1], [9], [4]]


def test_a_backlog_of_wide_reports_drains_into_a_busy_carbon(store, forward, running):
    carbon, reports = running(BusyCarbon().start()), wide_reports(100)
    append(store, "wide", *reports)
    append(store, "small", report(age=60))
    running_forwarder = forward(GraphiteSink(ServerSettings(carbon=carbon.address)))
    points = 100 * len(list(gauges("", "wide", reports[0]))) + 2
    eventually(lambda: carbon.count == points, timeout=180)
    eventually(lambda: running_forwarder.status().backlog == 0)


def test_each_piece_has_the_whole_timeout(monkeypatch):
    waits = []
    monkeypatch.setattr(sockets, "_hand_over", lambda _, data, timeout: waits.append(timeout))
    sockets.deliver(None, [b"x" * 1023 + b"\n"] * 640)
    assert waits == [sockets.TIMEOUT_SECONDS] * 10


def test_every_sink_gets_batches_that_are_bounded_in_bytes(store, forward):
    append(store, "wide", *wide_reports(20))
    forward(sink := PickySink(lambda _: None))
    eventually(lambda: store.cursor("it") == 20)
    assert [each.position for batch in sink.batches for each in batch] == list(range(1, 21))
    assert max(len(msgspec.json.encode(each)) for each in sink.batches) < forwarder.BATCH_BYTES + 99


def test_reports_that_crash_a_sink_are_left_out_and_named(store, forward, caplog):
    append(store, "good", report())
    append(store, "bad", *[report() for _ in range(120)])
    append(store, "good", report())
    sink = PickySink(lambda logged: logged.site == "bad" and OverflowError("too large"))
    running_forwarder = forward(sink)
    eventually(lambda: store.cursor("it") == 122, timeout=60)
    assert sink.taken() == {1, 122}
    assert "reports left out: 120; the latest: one of bad" in running_forwarder.status().error
    assert "OverflowError" in caplog.text


@pytest.mark.parametrize("error", [SinkError("down"), ConnectionError("down")])
def test_an_outage_leaves_out_nothing(store, forward, error):
    for site in "abc":
        append(store, site, report(), report())
    sink = PickySink(lambda _: error)
    running_forwarder = forward(sink)
    eventually(lambda: sink.attempts > 12)
    assert store.cursor("it") == 0
    sink.fault = lambda _: None
    eventually(lambda: store.cursor("it") == 6)
    assert sink.taken() == set(range(1, 7))
    eventually(lambda: running_forwarder.status().error is None)


def test_an_outage_that_ends_during_the_search_leaves_out_nothing(store, forward):
    append(store, "a", report(), report())
    sink = PickySink(lambda _: sink.attempts <= 4 and ConnectionError())  # the fifth is a witness
    forward(sink)
    eventually(lambda: store.cursor("it") == 2)
    assert [batch[0].position for batch in sink.batches] == [2, 1, 2]
