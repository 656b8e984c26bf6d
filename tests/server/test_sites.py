import pytest

from glideway.common.messages.calls import ReportCall
from glideway.server.settings import ServerSettings
from glideway.server.sinks.graphite.series import gauges
from glideway.server.sites.state import admit, status_of
from tests.builders import NOW, report
from tests.server.history.support import tidy


def receive(before=None, now=NOW, offset=0, settings=None, **fields):
    call = ReportCall("cedar", report(**{"time": now, **fields}), offset)
    return admit(before, call, now, settings or ServerSettings())


@pytest.mark.parametrize(("age", "state"), [(170, "online"), (200, "stale"), (700, "offline")])
def test_a_silent_site_turns_stale_then_offline(age, state):
    assert status_of(receive()[0], NOW + age, connected=True).state == state


def test_an_unreadable_queue_shows_its_cause_and_no_numbers():
    status = status_of(receive(receive()[0], error="squeue failed")[0], NOW, connected=True)
    assert (status.state, status.cause, status.total) == ("unreadable", "squeue failed", None)


def test_a_late_report_keeps_its_time_and_does_not_replace_the_latest():
    record, stored = receive(receive(idle=5)[0], idle=9, time=NOW - 3600)
    assert (stored.time, record.latest.total.jobs.idle, record.notes) == (NOW - 3600, 5, [])


@pytest.mark.parametrize(
    ("time", "offset", "stored_time", "note"),
    [
        (NOW - 7260, -7200, NOW - 60, "2h 00m behind"),
        (NOW + 600, 600, NOW, "10m 00s ahead"),
        (NOW + 600, 0, NOW, "10m 00s ahead"),
    ],
)
def test_a_wrong_clock_is_corrected_and_shown(time, offset, stored_time, note):
    record, stored = receive(time=time, offset=offset)
    status = status_of(record, NOW, connected=False)
    assert (stored.time, status.state) == (stored_time, "online")
    assert note in status.notes[0]


def test_a_site_stays_live_when_our_own_clock_goes_back():
    assert receive(receive()[0], now=NOW - 3600, idle=9)[0].latest.total.jobs.idle == 9


def test_changing_partition_names_cannot_pass_the_series_limit():
    settings, record, series = ServerSettings(max_series_per_site=200), None, set()
    for number in range(20):
        record, stored = receive(record, settings=settings, partitions=["main", f"p{number}"])
        series |= {path for path, _ in gauges("g", "cedar", stored)}
    assert 100 < len(series) <= 200
    assert list(stored.partitions) == ["main"]
    assert "max_series_per_site" in record.notes[0]


def test_the_database_stops_growing_at_its_size_limit(store):
    for _ in range(6):
        store.append([receive() for _ in range(600)], NOW)
        tidy(store, history_limit=1, retention=1e9)
    kept = store.reports_after(0, 10_000)
    assert 0 < len(kept) < 3000
    assert kept[-1].position == 3600


def test_a_page_of_history_is_bounded_in_size(store):
    store.append([receive(partitions=list(map(str, range(100)))) for _ in range(40)], NOW)
    assert 0 < sum(map(len, store.history("cedar", 0, 1000))) < 1 << 20
