import re

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from glideway.common.messages.fields import MAX_TEXT
from glideway.common.messages.glideins import Decision, Downtime, Offer, Shape, Sizing
from glideway.common.messages.problems import Code, Problem
from glideway.common.messages.report import Section
from glideway.common.messages.status import DemandStatus
from glideway.server.problems import rules
from glideway.server.problems.codes import OTHER, SEEN_BY_SERVER, severity
from tests.builders import report
from tests.full_report import full_report
from tests.support import ROOT

NOW = 1_800_000_000
ASK = "ask the pool's operator for one from `condor_token_create`"
RELEASED_LIMITS = {
    "stopped by the site's admin; `glideway resume` undoes that": "stopped",
    f"the token in /etc/pool.token expired at 2026-01-01 00:00 UTC; {ASK}": "pool_token",
    f"the token in /etc/pool.token lacks the right ADVERTISE_STARTD; {ASK}": "pool_token",
    f"/etc/pool.token does not hold an HTCondor IDTOKEN; {ASK}": "pool_token",
    f"a worker needs a token to join; {ASK}, and set `pool_token_file`": "pool_token",
    "cannot read the file /a.tar.gz; put it there, or change `tarball`": "missing_file",
    "`pool_token_file` takes the name of a file, not a token; save it in one": "bad_settings",
    "back-off, paused: a glidein died early": "back_off",
    "the scheduler refused: Invalid account": "refused",
    "the latest glideins are on hold": "on_hold",
    "a submission's fate is unknown: sbatch timed out": "glidein_error",
    "the server is out of reach": "no_allocation",
    "another client of this site is active": "no_allocation",
    "/etc/demand.json is older than `demand_max_age`": "no_allocation",
    "demand": None,
    "max_idle": None,
    "the demand is too old": None,
    "drained: the scheduler refused, and the token in /etc expired": None,
}


def codes(latest, plans=(), now=NOW):
    return [each.code for each in rules.of_site(latest, plans, now)]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, []),
        ({"notes": ["the nodes could not be read"]}, []),
        ({"time": NOW - 300}, ["stale"]),
        ({"time": NOW - 3000, "error": "squeue failed"}, ["offline"]),
        ({"error": "squeue failed"}, ["unreadable"]),
        ({"total": Section(closed=True)}, ["closed"]),
        ({"notes": ["glideins: scancel failed"]}, ["glidein_error"]),
        ({"problems": [Problem("stopped", "a"), Problem("newer", "b")]}, ["newer", "stopped"]),
        ({"problems": [Problem("drained", "so raise no alert")]}, ["other"]),
        ({"time": NOW - 3000, "problems": [Problem("refused", "a")]}, ["offline", "refused"]),
    ],
)
def test_a_sites_problems_come_worst_first(fields, expected):
    assert codes(report(**{"time": NOW, **fields})) == expected


@pytest.mark.parametrize(
    ("plan", "expected"),
    [
        (Downtime(), ["drained"]),
        (Downtime(NOW - 10, NOW + 10), ["drained"]),
        (Downtime(NOW + 3000, NOW + 9000), ["drained"]),
        (Downtime(NOW + 4000, NOW + 9000), []),
        (Downtime(NOW - 20, NOW - 10), []),
    ],
)
def test_a_downtime_is_a_problem_while_it_keeps_glideins_away(plan, expected):
    latest = full_report(time=NOW)
    latest.supply.cohorts = []
    latest.supply.offers = [Offer("cpu", Sizing(Shape(), Shape(walltime=3600)), 1)]
    assert codes(latest, [plan]) == expected


@pytest.mark.parametrize(("limit", "code"), RELEASED_LIMITS.items())
def test_the_last_releases_words_give_a_code(limit, code):
    old = msgspec.convert({"kind": "main", "shape": None, "limit": limit}, Decision)
    found = rules.of_site(report(time=NOW, decisions=[old, old]), [], NOW)
    assert [each.code for each in found] == ([code] if code else [])
    assert all(each.message == (f"main: {limit}" if each.kind else limit) for each in found)


@pytest.mark.parametrize("backing_off", [True, False])
def test_a_back_off_is_known_by_its_field_and_not_by_its_words(backing_off):
    limit = "any other words" if backing_off else "back-off, paused"
    decision = Decision("main", None, limit, backing_off=backing_off)
    assert codes(report(time=NOW, decisions=[decision])) == ["back_off"] * backing_off


def test_a_back_off_that_no_decision_names_still_shows_but_never_twice():
    (found,) = rules.of_site(full_report(time=NOW), [], NOW)
    assert (found.code, found.kind) == ("back_off", "gpu")
    named = [Problem("back_off", "in the client's words", "gpu")]
    assert rules.of_site(full_report(time=NOW, problems=named), [], NOW) == named


texts = st.text(max_size=5) | st.sampled_from([*RELEASED_LIMITS, "x" * MAX_TEXT])


@given(texts, texts, st.none() | texts, texts)
def test_whatever_a_site_sends_its_problems_can_be_decoded(kind, limit, error, reason):
    latest = report(time=NOW, error=error, decisions=[Decision(kind, None, limit)])
    found = rules.of_site(latest, [Downtime(reason=reason)], NOW)
    assert msgspec.json.decode(msgspec.json.encode(found), type=list[Problem]) == found


@pytest.mark.parametrize(
    ("demand", "error", "expected"),
    [
        (DemandStatus(5, False, []), None, {}),
        (DemandStatus(None, True, []), None, {"no_demand": "not been read"}),
        (DemandStatus(5, False, []), "no collector", {"no_demand": "no collector"}),
        (DemandStatus(600, True, [], unservable=540), None, {"no_demand": "old, so no"}),
        (DemandStatus(5, False, [], unservable=540), None, {"unservable_jobs": "540 idle jobs"}),
    ],
)
def test_the_demands_problems(demand, error, expected):
    found = rules.of_demand(demand, error, has_pool=True)
    assert [each.code for each in found] == list(expected)
    assert all(expected[each.code] in each.message for each in found)


def test_a_schedd_whose_jobs_are_missing_is_a_problem():
    (found,) = rules.of_demand(DemandStatus(5, False, []), None, ["a", "b"], has_pool=True)
    assert found.code == "no_demand" and "2 schedds" in found.message


def test_the_manual_explains_every_code():
    manual = (ROOT / "docs/operator/problems.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| (client|server) \| (\w+) \| .+ \| .+ \|$", manual, re.M)
    assert sorted(rows) == sorted(
        (code, "server" if code in SEEN_BY_SERVER else "client", severity(Problem(code, "")))
        for code in [*Code, OTHER]
    )


def test_the_general_alert_leaves_out_what_is_planned():
    alerts = (ROOT / "deploy/prometheus/alerts.yml").read_text()
    left_out = set(re.search(r'code!~"(.+)"', alerts)[1].split("|"))
    planned = {code for code in Code if severity(Problem(code, "")) == "planned"}
    assert planned <= left_out <= set(Code)
