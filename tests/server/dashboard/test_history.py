import pytest

from glideway.common.messages.calls import ReportCall
from glideway.common.messages.glideins import Decision
from glideway.common.messages.job_events import Start
from glideway.server.dashboard import charts
from glideway.server.dashboard.history import METRICS, read
from glideway.server.history import pruning
from glideway.server.settings import ServerSettings
from glideway.server.sites.state import admit
from tests.builders import NOW, report
from tests.server.history.support import add, expire_all, roll_all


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


@pytest.mark.parametrize("span", charts.PERIODS.values())
@pytest.mark.parametrize("interval", [5, 60])
def test_no_period_hides_a_spike(store, span, interval):
    reports = []
    for age in range(interval, 3000, interval):
        reports.append(report(time=NOW - age, interval=interval))
        reports[-1].total.jobs.submitted = 2
        for name in METRICS.keys() - {"submitted"}:
            setattr(reports[-1].total.jobs, name, 3600 if 1200 <= age < 1500 else 10)
    for name, runs in history(store, reports[::-1], span).series.items():
        (values,) = [[value for _, value in run] for run in runs]
        assert sum(values) == 2 * len(reports) if name == "submitted" else max(values) == 3600


def test_an_unknown_value_is_a_gap_in_its_own_chart(store):
    reports = [report(time=NOW - 60 * m) for m in (3, 2, 1)]
    for each, wait in zip(reports, (5, None, 7), strict=True):
        each.total.jobs.avg_idle_time = wait
    series = history(store, reports, 3600).series
    assert series["avg_idle_time"] == [[(NOW - 180, 5)], [(NOW - 60, 7)]]
    assert len(series["idle"]) == 1


def test_the_charts_know_what_the_limit_took(store):
    def taken(span):
        data = read(store, "cedar", "", "jobs", NOW - span, NOW)
        return data.is_coarsened, data.is_shortened

    def cut_until(is_enough):
        while not is_enough():
            with store.transaction() as database:
                assert pruning.make_room(database, 1, 0, NOW)

    add(store, "cedar", [report(time=NOW - 86400 * days) for days in range(200, -1, -5)])
    roll_all(store)
    expire_all(store)
    month, year = charts.PERIODS["month"], charts.PERIODS["year"]
    assert taken(month) == taken(year) == (False, False)
    cut_until(lambda: read(store, "cedar", "", "jobs", NOW - month, NOW).step > 4 * 3600)
    assert (taken(month), taken(year)) == ((True, False), (False, False))
    cut_until(lambda: read(store, "cedar", "", "jobs", NOW - year, NOW).begins > NOW - 200 * 86400)
    assert taken(year) == (False, True)
