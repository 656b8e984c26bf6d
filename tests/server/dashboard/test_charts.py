import csv
from datetime import UTC, datetime
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glideway.common.messages.jobwatch import Request, Sample
from glideway.server.dashboard import job
from glideway.server.dashboard.charts import DURATION, NUMBER, SIZE, Chart, Line, Panel
from glideway.server.dashboard.charts.axes import time_ticks, value_ticks
from glideway.server.dashboard.charts.export import as_csv
from glideway.server.dashboard.charts.stops import stops_of, values_at
from glideway.server.jobwatch.watched_jobs import WatchedJob

DAY = 86400
START = datetime(2027, 1, 29, tzinfo=UTC).timestamp()


def panel_of(*lines, length=6000, step=600, stepped=True):
    return Panel("p", [Chart("Jobs", lines)], START, START + length, step, "p", stepped=stepped)


@given(st.lists(st.floats(-1e16, 1e16), max_size=4), st.sampled_from([NUMBER, DURATION, SIZE]))
def test_a_value_axis_holds_all_values_with_few_ticks(values, unit):
    ticks = value_ticks(values, unit)
    assert 2 <= len(ticks) <= 5
    assert 0 in ticks
    slack = 1e-9 * (ticks[-1] - ticks[0])
    assert all(ticks[0] - slack <= value <= ticks[-1] + slack for value in values)


@pytest.mark.parametrize(
    ("highest", "unit", "labels"),
    [
        (1, NUMBER, "1"),
        (0.7, NUMBER, "0.2 0.4 0.6 0.8"),
        (1_400_000, NUMBER, "500k 1M 1.5M"),
        (3300, DURATION, "15m 30m 45m 1h"),
        (3 * DAY, DURATION, "1d 2d 3d"),
        (9000, SIZE, "4GB 8GB 12GB"),
        (0.01, SIZE, "4kB 8kB 12kB"),
    ],
)
def test_value_ticks_are_round_in_their_unit(highest, unit, labels):
    ticks = value_ticks([highest], unit)[1:]
    assert " ".join(map(unit.format_tick, ticks)).replace("\xa0", "") == labels


@given(st.floats(0, 4e9), st.floats(1, 9.5), st.sampled_from([5, 13]))
def test_a_time_axis_of_any_length_has_a_few_ticks(since, digits, most):
    until = since + 10**digits
    times = [time for time, _ in time_ticks(since, until, most)]
    assert 1 <= len(times) <= most + 1
    assert all(a < b for a, b in pairwise([since - 1, *times, until + 1]))


@pytest.mark.parametrize(
    ("length", "labels"),
    [
        (3600, "29 Jan, 00:15, 00:30, 00:45, 01:00"),
        (DAY, "29 Jan, 06:00, 12:00, 18:00, 30 Jan"),
        (30 * DAY, "1 Feb, 8 Feb, 15 Feb, 22 Feb"),
        (365 * DAY, "Apr, Jul, Oct, 2028"),
    ],
)
def test_time_ticks_are_round(length, labels):
    assert ", ".join(label for _, label in time_ticks(START, START + length, 5)) == labels


@given(st.lists(st.sets(st.integers(0, 9)), min_size=1, max_size=3), st.booleans())
def test_a_stop_has_its_own_value_or_none(known, stepped):
    def line(steps):
        runs = []
        for n in sorted(steps):
            if n - 1 not in steps:
                runs.append([])
            runs[-1].append((START + 600 * n, n))
        return Line("a", runs)

    lines = list(map(line, known))
    stops = stops_of(panel_of(*lines, stepped=stepped))
    edges = [*(stop.left for stop in stops), START + 6000]
    assert edges[0] == START
    assert all(a <= s.at < b for s, (a, b) in zip(stops, pairwise(edges), strict=True))
    for steps, each in zip(known, lines, strict=True):
        values = values_at(each, stops)
        for n in range(10) if stepped else range(min(steps, default=0), max(steps, default=0)):
            index = max(i for i, stop in enumerate(stops) if stop.left <= START + 600 * n)
            assert values[index] == (n if n in steps else None)


def test_a_reference_is_read_between_its_points_and_where_the_others_end():
    used = Line("Used", [[(START + 1500, 7), (START + 3000, 9)]])
    pace = Line("Even pace", [[(START, 100), (START + 6000, 0)]], reference=True)
    stops = stops_of(panel_of(used, pace, stepped=False))
    assert values_at(pace, stops) == [75, 50, 40, 30, 20, 10, 0]
    assert values_at(used, stops) == [7, 9, *[None] * 5]
    assert stops[-1].label == "29 Jan 01:40:00 UTC"


def test_csv_is_exact_and_runs_no_formula():
    lines = [Line("a", [[(START, 0.1 + 0.2), (START + 600, 2**53)]]), Line("b", [[(START, -5)]])]
    chart = Chart('=1+1;@x,"\n', lines, DURATION)
    text = as_csv(Panel("p", [chart], START, START + 700, 600, "p"))
    header, *rows = csv.reader(text.splitlines())
    assert header[:3] == ["From (UTC)", "Until (UTC)", "'=1+1;'@x,\"\\n: a (seconds)"]
    assert rows == [
        ["2027-01-29T00:00:00Z", "2027-01-29T00:10:00Z", "0.30000000000000004", "-5"],
        ["2027-01-29T00:10:00Z", "2027-01-29T00:11:40Z", "9007199254740992", ""],
    ]


def test_a_thinned_job_claims_no_peak():
    def headlines(distance):
        samples = [Sample(int(START) + distance * n, 30, n, 1) for n in range(1, 5)]
        watched = WatchedJob("s", "c", "1", 1, Request(), START, samples[-1].time, True, None)
        return {chart.headline[0] for chart in job._panel(watched, samples).charts}

    assert (headlines(30), headlines(60)) == ({"peak"}, {"highest shown"})
