from glideway.common.messages.calls import ReportCall
from glideway.common.messages.glideins import Decision
from glideway.common.messages.job_events import Start
from glideway.server.dashboard import charts
from glideway.server.dashboard.history import read
from glideway.server.settings import ServerSettings
from glideway.server.sites.state import admit
from tests.builders import NOW, report


def history(store, reports, span, partition=""):
    calls = [ReportCall("cedar", each) for each in reports]
    store.append([admit(None, call, NOW, ServerSettings()) for call in calls], NOW)
    return read(store, "cedar", partition, "jobs", NOW - span, NOW)


def test_silence_and_an_unreadable_queue_are_gaps(store):
    minutes = [1, 2, 3, 10, 11, 12, 13]
    reports = [
        report(m, time=NOW - 3600 + 60 * m, error="down" if m == 12 else None) for m in minutes
    ]
    runs = history(store, reports, 3600).series["idle"]
    assert [[value for _, value in run] for run in runs] == [[1, 2, 3], [10, 11], [13]]
    assert charts.draw("Idle", runs, NOW - 3600, NOW).line.count("M") == 3


def test_zoomed_out_a_peak_stays_and_submissions_add_up(store):
    reports = [report(1000 if m == 77 else 1, time=NOW - 60 * m) for m in range(1, 600)]
    for each in reports:
        each.partitions["main"].jobs.submitted = 2
    series = history(store, reports, 30 * 86400, "main").series
    assert (len(series["idle"]), len(series["idle"][0]) < 5) == (1, True)
    assert max(value for _, value in series["idle"][0]) == 1000
    assert sum(value for _, value in series["submitted"][0]) == 2 * 599


def test_waits_and_decisions_are_gathered(store):
    starts = [Start("main", 1, 0, 0, wait, 0, 2) for wait in (5, 400, 10**6)]
    decisions = [Decision("main", None, "demand"), Decision("main", None, "max_idle", start=3)]
    past = history(store, [report(time=NOW - 9, starts=starts, decisions=decisions)], 3600)
    assert past.waits == [2, 0, 2, 0, 0, 0, 2]
    assert [decision.start for _, decision in past.actions] == [3]
