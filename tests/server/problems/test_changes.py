import logging
import random
from types import SimpleNamespace

import pytest

from glideway.common.messages.problems import Problem
from glideway.common.messages.status import DemandStatus
from glideway.server.problems.changes import (
    ALL_BURST,
    ALL_SECONDS,
    SITE_BURST,
    SITE_SECONDS,
    ProblemLog,
)
from glideway.server.problems.rules import of_demand

HOUR = 3600
STALE, OFFLINE = Problem("stale", "no report for 3m"), Problem("offline", "no report for 10m")


@pytest.fixture
def look(caplog):
    """look(sites) lets a second pass, and returns the lines that are logged."""
    caplog.set_level(logging.INFO)
    clock = SimpleNamespace(now=0)
    changes = ProblemLog(lambda: clock.now)

    def look(sites, seconds=1):
        clock.now += seconds
        caplog.clear()
        changes.update_sites(sites.items())
        return caplog.messages

    return look


def test_a_problem_is_logged_when_it_comes_and_when_it_goes(look):
    assert look({"cedar": []}) == []
    assert look({"cedar": [STALE]}) == ["site cedar: problem `stale`: no report for 3m"]
    assert look({"cedar": [Problem("stale", "no report for 4m")]}) == []
    assert look({"cedar": [OFFLINE]}) == ["site cedar: problem `offline`: no report for 10m"]
    assert look({"cedar": []}) == ["site cedar: the problem `offline` is over"]
    assert look({"cedar": []}) == []


def test_missing_demand_is_logged_once_for_each_cause(caplog):
    changes = ProblemLog()
    for age, error, unread in [
        (None, None, []),
        (5, None, ["elm"]),
        (6, None, ["elm"]),
        (3590, "no collector", []),
        (3700, "no collector", []),
        (3700, "no token", []),
    ]:
        demand = DemandStatus(age, age is None or age > 300, [])
        changes.update_server(of_demand(demand, error, unread, has_pool=True))
    causes = ["not been read", "elm", "no collector", "no token"]
    assert all(cause in line for cause, line in zip(causes, caplog.messages, strict=True))


def test_a_sites_text_cannot_forge_a_line(look):
    (line,) = look({"cedar": [Problem("a\nb", "%s\n\x1b[2J", "c\rd")]})
    assert line.isprintable()


def test_what_is_planned_is_no_warning(look, caplog):
    look({"cedar": [Problem("drained", "drained"), OFFLINE]})
    assert [each.levelname for each in caplog.records] == ["INFO", "WARNING"]


def test_a_flapping_site_is_held_back_alone_and_the_log_ends_true(look):
    lines = [line for second in range(HOUR) for line in look({"cedar": [STALE] * (second % 2)})]
    assert SITE_BURST <= len(lines) <= SITE_BURST + HOUR / SITE_SECONDS
    assert "site oak: problem `stale`: no report for 3m" in look({"cedar": [], "oak": [STALE]})
    assert "`offline`" in look({"cedar": [OFFLINE], "oak": [STALE]}, 2 * SITE_SECONDS)[-1]


def test_a_site_that_makes_up_codes_is_held_back(look):
    lines = []
    for second in range(600):
        lines += look({"cedar": [Problem(f"{second}-{n}", "text") for n in range(50)]})
    assert 0 < len(lines) <= SITE_BURST


def test_ten_thousand_sites_are_one_line(look):
    names = [f"s{number:04}" for number in range(10_000)]
    who = "10000 sites (s0000, s0001, s0002, s0003, s0004, ...)"
    assert look({name: [STALE] for name in names}) == [
        f"{who}: problem `stale`, such as: no report for 3m"
    ]
    assert look({name: [] for name in names}) == [f"{who}: the problem `stale` is over"]


def test_many_sites_that_flap_by_turns_are_held_back_together(look):
    chance, sites, lines = random.Random(1), {f"s{n}": [] for n in range(200)}, []
    for _ in range(1000):
        for name in chance.sample(sorted(sites), 4):
            sites[name] = [] if sites[name] else [STALE]
        lines += look(sites)
    assert ALL_BURST <= len(lines) <= ALL_BURST + 1000 / ALL_SECONDS + 10
