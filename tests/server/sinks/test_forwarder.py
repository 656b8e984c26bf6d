import threading
import time

import pytest

from glideway.common.errors import SinkError
from glideway.common.messages.status import SinkStatus
from glideway.server.settings import ServerSettings
from glideway.server.sinks import Forwarder, start_forwarders
from glideway.server.sinks.base import Sink
from glideway.server.sinks.forwarder import BATCH_REPORTS
from glideway.server.storage.store import Store
from tests.server.history.support import expire_all
from tests.server.sinks.support import append, report
from tests.support import eventually


class ListSink(Sink):
    def __init__(self):
        self.positions, self.attempts = [], []
        self.fault = None
        self.confirms_up_to = 10**9
        self.entered, self.released = threading.Event(), threading.Event()
        self.released.set()

    def send(self, reports):
        self.attempts.append(time.monotonic())
        self.entered.set()
        self.released.wait()
        if self.fault:
            raise self.fault
        self.positions += [each.position for each in reports]

    def confirm(self, sent):
        if self.fault:
            raise self.fault
        return min(sent, self.confirms_up_to)


@pytest.fixture
def sink():
    return ListSink()


@pytest.fixture
def forward(tmp_path, running):
    return lambda sink: running(Forwarder("list", sink, Store(tmp_path)).start())


def add(store, count):
    append(store, "cedar", *[report() for _ in range(count)])


def test_no_sink_is_started_without_an_address(tmp_path):
    assert start_forwarders(ServerSettings(state_dir=tmp_path)) == []


def test_a_long_backlog_arrives_once_and_in_order(store, sink, forward):
    count = 2 * BATCH_REPORTS + 7
    add(store, count)
    forwarder = forward(sink)
    eventually(lambda: store.cursor("list") == count)
    assert sink.positions == list(range(1, count + 1))
    assert forwarder.status() == SinkStatus("list", None, 0)


def test_a_restart_resumes_from_what_was_confirmed(store, sink, forward):
    sink.confirms_up_to = 2
    add(store, 5)
    forward(sink).stop()
    assert sink.positions == [1, 2, 3, 4, 5]
    forward(again := ListSink())
    eventually(lambda: again.positions == [3, 4, 5])


def test_a_break_shows_and_what_was_unconfirmed_is_sent_again(store, sink, forward):
    sink.confirms_up_to = 1
    add(store, 3)
    forwarder = forward(sink)
    eventually(lambda: store.cursor("list") == 1)
    sink.fault = SinkError("it is down")
    eventually(lambda: forwarder.status().error)
    add(store, 1)
    eventually(lambda: forwarder.status() == SinkStatus("list", "it is down", 3))
    sink.fault = None
    eventually(lambda: forwarder.status() == SinkStatus("list", None, 0))
    assert sink.positions == [1, 2, 3, 2, 3, 4]


def test_retries_back_off_however_often_reports_come(store, sink, forward, caplog):
    sink.fault = SinkError("it is down")
    add(store, 1)
    forwarder = forward(sink)
    eventually(lambda: forwarder.wake() or len(sink.attempts) >= 3)
    first, second, third = sink.attempts[:3]
    assert second - first >= 0.5 and third - second >= 1
    assert caplog.text.count("it is down") == 1


def test_a_bug_in_a_sink_shows_and_does_not_end_the_thread(store, sink, forward):
    sink.fault = KeyError("oops")
    add(store, 1)
    forwarder = forward(sink)
    eventually(lambda: forwarder.status().error == "internal error: KeyError('oops')")
    sink.fault = None
    eventually(lambda: sink.positions == [1])


def test_a_sink_that_fails_to_close_is_still_retried(store, sink, forward):
    sink.fault, sink.close = SinkError("it is down"), lambda: 1 / 0
    add(store, 1)
    forwarder = forward(sink)
    eventually(lambda: forwarder.status().error == "it is down")
    sink.fault = None
    eventually(lambda: sink.positions == [1])


def test_a_hung_sink_holds_up_no_caller(store, sink, forward):
    sink.released.clear()
    add(store, 2)
    forwarder = forward(sink)
    assert sink.entered.wait(20)
    add(store, 1)
    forwarder.wake()
    assert forwarder.status().backlog >= 2
    forwarder.stop()
    assert store.cursor("list") == 0
    sink.released.set()


def test_reports_pruned_before_they_were_sent_are_logged(store, sink, forward, caplog):
    add(store, 4)
    store.save_cursor("list", 1)
    expire_all(store)
    add(store, 1)
    forward(sink)
    eventually(lambda: store.cursor("list") == 5)
    assert "3 reports were pruned before list took them" in caplog.text


def test_the_end_of_a_warning_is_logged(forward, sink, store, caplog):
    caplog.set_level("INFO")
    sink.warn("points are refused")
    forwarder = forward(sink)
    for count in (1, 2):  # the second shows that the attempt of the first is over
        add(store, 1)
        forwarder.wake()
        eventually(lambda count=count: len(sink.positions) == count)
    assert "normally" not in caplog.text
    sink.end_warning()
    forwarder.stop()
    assert caplog.messages.count("list works normally again") == 1
