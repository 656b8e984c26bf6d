"""Budgets on their way from a report to `status`, the sinks and Prometheus."""

import io
from datetime import UTC, datetime

import pytest
from rich.console import Console

from glideway.cli.tables import status_view
from glideway.common.messages.budgets import BudgetStatus
from glideway.common.messages.calls import ReportCall
from glideway.common.messages.names import escape
from glideway.common.messages.report import Report, Section
from glideway.common.messages.status import Status
from glideway.server.settings import ServerSettings
from glideway.server.sinks.graphite.series import gauges
from glideway.server.sinks.influxdb.site_lines import status_lines
from glideway.server.sites.state import admit, status_of
from tests.server.api.test_prometheus import samples_of

NOW = datetime(2027, 3, 10, 12, tzinfo=UTC).timestamp()
DAY = 86400
ODD = "[red]a.b:1|g\n"


def budget(**fields):
    amounts = {"total": 500_000, "spent": 400_000.4, "reserved": 12.25, "left": 99_987.35}
    return BudgetStatus(**{"unit": "core_hours", **amounts, **fields})


def report(*budgets, time=NOW, error=None):
    total = None if error else Section()
    return Report(id="r", time=time, total=total, error=error, budgets=list(budgets))


def admitted(*reports, **settings):
    record = None
    for each in reports:
        record, stored = admit(record, ReportCall("cedar", each), NOW, ServerSettings(**settings))
    return record, stored


def shown(*reports, now=NOW):
    """The last line of `glideway status`."""
    status = Status(now, [status_of(admitted(*reports)[0], now, True)])
    Console(file=(text := io.StringIO()), width=200).print(status_view(status))
    return " ".join(text.getvalue().splitlines()[-1].split())


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"runs_out": NOW + 3 * DAY}, "cedar core-hours 500,000 400,000 12.2 99,987 2027-03-13"),
        ({}, "not at this rate"),
        ({"end": NOW + DAY}, "lasts until 2027-03-11"),
        ({"end": NOW - DAY}, "ended 2027-03-09"),
        ({"start": NOW + DAY}, "begins 2027-03-11"),
        ({"left": 0}, "12.2 0 all reserved"),
        ({"left": 0, "reserved": 0, "runs_out": NOW}, "0 0 spent"),
        ({"left": 1e-5, "reserved": 0.02, "runs_out": 1e11}, "0.02 <0.001 5138-11-16"),
    ],
)
def test_status_says_when_a_budget_runs_out(fields, ending):
    assert shown(report(budget(**fields))).endswith(ending)


def test_a_kinds_name_stays_text():
    line = shown(report(budget(kind=ODD, unit="gpu_hours")))
    assert line.startswith(r"cedar, kind [red]a.b:1|g\n GPU-hours")


def test_a_budget_outlasts_silence_and_an_unreadable_queue_but_not_its_removal():
    first, unreadable = report(budget(), time=NOW - 60), report(error="squeue failed")
    last_known = "cedar (last known) core-hours 500,000"
    assert shown(first, now=NOW + DAY).startswith(last_known)
    assert shown(first, unreadable, unreadable).startswith(last_known)
    assert admitted(first, unreadable)[1].budgets == []  # old figures are no new points
    assert "core-hours" not in shown(first, unreadable, report())
    assert "core-hours" not in shown(report(), first)  # which came late


def test_ever_new_kinds_do_not_make_ever_more_series():
    record, series = None, set()
    for number in range(50):
        call = ReportCall("cedar", report(budget(), budget(kind=f"k{number}"), budget(kind="k0")))
        record, stored = admit(record, call, NOW, ServerSettings(max_series_per_site=200))
        series |= dict(gauges("glideway", "cedar", stored)).keys()
    assert len(series) <= 4 * 6
    assert [each.kind for each in stored.budgets] == [None, "k0"]
    assert len(record.latest.budgets) == 3
    assert "max_series_per_site" in record.notes[0]


def test_graphite_and_influxdb_get_each_known_number():
    both = report(budget(runs_out=NOW), budget(kind=ODD, unit="gpu_hours", left=-0.0))
    found = dict(gauges("g", "cedar", both))
    assert len(found) == 9
    assert found["g.cedar.total.glideins.budget.core_hours.runs_out"] == NOW
    assert str(found[f"g.cedar.total.glideins.kinds.{escape(ODD)}.budget.gpu_hours.left"]) == "0.0"
    lines = status_lines(Status(NOW, [status_of(admitted(both)[0], NOW, True)]))
    site, kind = (line for line in lines if "_budget," in line)
    assert site.startswith("glideway_site_budget,site=cedar,unit=core_hours total=500000")
    assert kind.startswith("glideway_kind_budget,")
    assert r"kind=[red]a.b:1|g\n" in kind


def test_prometheus_gets_each_budget_once_in_seconds_even_from_a_silent_site():
    sent = report(budget(), budget(), budget(kind=ODD, unit="gpu_hours", runs_out=NOW))
    samples = [each for each in samples_of(sent, now=NOW + DAY) if "budget" in each.name]
    found = {each.name.removeprefix("glideway_"): each[1:3] for each in samples}
    assert len(samples) == len(found) == 9
    assert found["site_budget_seconds"] == ({"site": "cedar", "resource": "core"}, 500_000 * 3600)
    of_kind = {"site": "cedar", "resource": "gpu", "kind": ODD}
    assert found["kind_budget_reserved_seconds"] == (of_kind, 12.25 * 3600)
    assert found["kind_budget_runs_out_timestamp_seconds"] == (of_kind, NOW)
