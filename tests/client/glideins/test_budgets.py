"""Budgets, on the stand-in batch system that knows what it really charged."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from unittest import mock

import pytest
from msgspec import structs

from glideway.client.glidein_settings import BudgetSettings, Kind
from glideway.client.glideins.budgets import copies, recovery
from glideway.client.glideins.budgets.spending import budgets_of, midnight
from glideway.client.schedulers.base import PartialHistoryError
from glideway.client.settings import ClientSettings
from glideway.common.allocation.allocator import allocate
from glideway.common.allocation.wording import describe_decision
from glideway.common.config.loader import load
from glideway.common.errors import ConfigError, SchedulerError
from glideway.common.messages.glideins import Demand, Need, Shape
from glideway.common.messages.problems import Code, problem
from glideway.common.messages.status import SiteStatus
from tests.builders import NOW
from tests.client.glideins.metered import MeteredWorld, no_fsync  # noqa: F401
from tests.client.glideins.world import SMALL

HOUR, DAY = 3600, 86400
GPU, LARGE = Shape(1, 1024, gpus=1), Shape(8, 1024)
MAIN = Kind(max_total=5, max_idle=5, max_per_cycle=5, walltime=2 * HOUR)


def day(offset):
    return datetime.fromtimestamp(NOW, UTC).date() + timedelta(offset)


@pytest.fixture
def make(tmp_path):
    def make(kinds=None, needs=(SMALL,), server=None, **budget):
        budget = BudgetSettings(**budget) if budget else None
        world = MeteredWorld(tmp_path / "state", kinds or {"main": MAIN}, server, budget=budget)
        world.needs = dict.fromkeys(needs, 1000)
        return world

    return make


def enter(world, hours):
    settings = world.cluster.settings
    copies.write_notes(settings, [copies.SpentNote(budgets_of(settings.glideins)[0], hours)])


def test_walltime_is_reserved_as_the_scheduler_gives_it_and_the_rest_comes_back(make):
    world = make({"main": replace(MAIN, walltime=2 * HOUR - 59)}, core_hours=100)
    world.cluster.cpu_step, world.cluster.keeps_history = 2, True
    world.cycle()
    assert (world.balance().spent, world.balance().reserved, world.balance().left) == (0, 20, 80)
    world.cluster.start()
    world.needs = {}
    world.cycle(wait=HOUR / 2)
    assert (world.balance().spent, world.balance().reserved) == (5, 15)
    world.cluster.end(outcome="worked")
    world.cycle()
    assert (world.balance().spent, world.balance().reserved, world.balance().left) == (5, 0, 95)


def test_the_reservation_is_known_before_the_queue_is_read(make):
    world = make(core_hours=100)
    world.cluster.cpu_step = 2
    world.cycle()
    world.restart()
    assert world.balance().reserved == 20


def test_a_budget_goes_from_well_to_low_to_spent_and_decisions_name_it(make):
    world = make(core_hours=40)
    world.cycle()
    assert world.problems() == {}
    world.run(6)
    assert world.balance().runs_out == pytest.approx(NOW + 9 * HOUR, abs=HOUR)
    assert "it runs out on" in (low := world.problems()["budget_low"])
    world.cycle()
    assert world.problems()["budget_low"] == low  # or the log would have it in each cycle
    (decision,) = world.run(60)
    assert "because the site's budget for core-hours allows no more" in describe_decision(decision)
    assert "is used up" in world.problems()["budget_spent"]
    assert world.balance().spent == 40


@pytest.mark.parametrize("need", [SMALL, LARGE])
def test_the_tail_goes_to_shorter_glideins(make, need):
    world = make({"main": replace(MAIN, walltime=20 * HOUR, max_total=1)}, [need], core_hours=250)
    world.run(140, wait=2 * HOUR if need == SMALL else HOUR / 2)
    assert 0.99 * 250 <= world.cluster.charged() <= 250
    assert world.cluster.launches[0].shape.walltime == 20 * HOUR


@pytest.mark.parametrize("one_kind", [True, False])
def test_a_spent_gpu_budget_leaves_cpu_glideins_alone(make, one_kind):
    kinds = {"cpu": MAIN, "gpu": replace(MAIN, gpu_only=True)}
    world = make({"main": replace(MAIN, max_gpus=1)} if one_kind else kinds, [GPU], gpu_hours=4)
    world.run(20)
    world.needs[SMALL] = 1000
    world.run(1)
    assert world.cluster.charged("gpus") == 4
    running = world.cluster.having("running")
    assert [(each.gpus, each.walltime) for each in running] == [(0, 2 * HOUR)] * 5


@pytest.mark.parametrize("first_release", [False, True])
def test_the_server_gives_jobs_that_the_budget_cannot_pay_for_to_other_sites(make, first_release):
    world = make(needs=[], core_hours=15)
    world.cycle()
    ours = world.factory.supply()
    if first_release:
        ours.offers[0].budget_room = None
    rich = structs.replace(ours.offers[0], sizing=MAIN.sizing, budget_room=None)
    supplies = {"cedar": ours, "other": structs.replace(ours, offers=[rich])}
    grants = allocate(Demand(0, [Need(LARGE, 4)]), supplies).grants
    assert (grants["cedar"], grants["other"][0].start) == ([], 4)
    assert ours.offers[0].cut_by == {"max_cpus": "the site's budget for core-hours"}


def test_no_more_is_granted_than_is_paid_for_and_waiting_glideins_stay(make):
    world = make(needs=[LARGE], core_hours=40)
    (first,) = world.cycle()
    assert (first.granted, first.start) == (2, 2)
    later = [decision for _ in range(5) for decision in world.cycle()]
    assert [(each.granted, each.cancel) for each in later] == [(0, 0)] * 5


def test_a_lowered_budget_cancels_the_waiting_glideins_that_do_not_fit(make):
    world = make(core_hours=100)
    world.cycle()
    world.cluster.start(1)
    world.reload(budget=BudgetSettings(core_hours=6))
    (decision,) = world.cycle()
    assert (decision.cancel, decision.limit) == (2, "the site's budget for core-hours")
    world.run(20)
    assert world.cluster.charged() == 6


def test_a_glidein_that_starts_as_it_is_cancelled_is_paid_for(make):
    world = make(core_hours=100)
    world.cycle()
    world.needs, world.cluster.before_cancel = {}, lambda: world.cluster.start(1)
    world.cycle()
    world.cycle(wait=3 * HOUR)
    assert world.balance().spent == world.cluster.charged() == 2


def test_a_glidein_that_ran_unseen_is_charged_the_rounded_walltime(make):
    world = make({"main": replace(MAIN, walltime=HOUR - 59)}, core_hours=100)
    world.run(1)
    world.cycle(wait=2 * HOUR)
    assert world.balance().spent == world.cluster.charged() == 5


def test_nothing_runs_outside_the_period_and_the_next_one_starts_afresh(make):
    world = make(core_hours=1000, from_=day(1), until=day(2))
    world.cycle()
    assert f"begins on {day(1)}" in world.problems()["budget_spent"]
    world.run(110, wait=1800)
    assert min(each.started_at for each in world.cluster.ran) >= midnight(day(1))
    assert -HOUR < max(each.ended_at for each in world.cluster.ran) - midnight(day(2)) <= 0
    assert f"ended on {day(2)}" in world.problems()["budget_spent"]
    world.reload(budget=BudgetSettings(core_hours=10, from_=day(2)))
    world.cycle()
    assert (world.balance().spent, world.balance().reserved) == (0, 10)


def test_a_glidein_that_would_outlast_the_period_is_cancelled(make):
    world = make(core_hours=1000, until=day(2))
    world.cycle()
    (decision,) = world.cycle(wait=midnight(day(2)) - world.cluster.now - HOUR)[:1]
    assert (decision.cancel, decision.limit[:10]) == (5, "the period")


@pytest.mark.parametrize("need", [SMALL, LARGE])  # one large glidein is two days' share
def test_pace_spreads_the_hours_over_the_period(make, need):
    world = make(needs=[need], core_hours=32, from_=day(1), until=day(5), pace=True)
    world.cycle(wait=midnight(day(1)) - NOW)
    for days in range(1, 5):
        world.run(24, wait=HOUR)
        assert 8 * days - 2 <= world.cluster.charged() <= min(32, 8 * days + 2 * need.cpus)


def test_an_unused_share_carries_forward(make):
    world = make(core_hours=100, from_=day(-5), until=day(5), pace=True)
    world.run(14, wait=HOUR)
    assert 50 < world.cluster.charged() < 70


def test_a_renamed_kind_keeps_its_hours_and_others_get_none_of_them(make):
    kind = replace(MAIN, budget=BudgetSettings(core_hours=10))
    world = make({"old": kind, "other": replace(kind, max_total=0)})
    world.run(15)
    world.reload(partitions={"new": kind, "other": kind})
    world.run(15)
    assert [world.cluster.charged(queue=name) for name in ("old", "new", "other")] == [10, 0, 10]


def test_what_an_admin_enters_replaces_the_count_once(make):
    world = make(core_hours=100)
    world.run(7)
    enter(world, 2)
    world.cycle(wait=0)
    assert world.balance().spent == 2
    enter(world, 50)
    world.lose("folder")
    world.cycle(wait=720)
    world.restart()
    world.cycle(wait=720)
    assert world.balance().spent == 52


def test_a_tiny_rest_is_shown_without_an_exponent(make):
    world = make(core_hours=1)
    enter(world, 0.99997)
    world.cycle()
    assert ", 0 left" in world.factory.budgets.describe()[0]


def test_what_an_admin_entered_ends_with_its_period(make):
    world = make(core_hours=100, from_=day(-5), needs=[])
    enter(world, 60)
    world.cycle()
    world.reload(budget=BudgetSettings(core_hours=100, from_=day(-6)))
    world.cycle()
    assert world.balance().spent == 60
    world.reload(budget=BudgetSettings(core_hours=100, from_=day(1)))
    assert world.balance().spent == 0


@pytest.mark.parametrize(
    ("lost", "history"), [("ledger", False), ("folder", False), ("everything", True)]
)
def test_a_lost_ledger_is_recovered_exactly_from_a_copy_or_the_history(make, lost, history):
    world = make(core_hours=100)
    world.cluster.keeps_history = history
    world.run(30)
    world.lose(lost)
    world.cycle()
    assert world.balance().spent == pytest.approx(world.cluster.charged())


def test_the_server_restores_the_hours_and_what_an_admin_entered(make):
    world = make({"main": replace(MAIN, max_cpus=1)}, server="up", core_hours=1000)
    enter(world, 500)
    world.run(30)
    world.lose("everything")
    world.server, before = "down", world.cluster.submitted
    world.run(20)
    assert "connection refused" in world.problems()["budget_unknown"]
    assert (world.cluster.submitted, world.factory.budgets.statuses()) == (before, [])
    world.server = "up"
    world.cycle()
    assert 0 <= world.balance().spent - 500 - world.cluster.charged() <= 30


def test_hours_of_which_the_server_got_no_record_or_report_are_not_spent_again(make):
    world = make({"main": replace(MAIN, max_cpus=1)}, server="up", core_hours=1000)
    world.run(20)
    world.records.clear()  # only the reports got through
    world.server = "down"  # and then they were held up, while grants went on
    world.run(20, wait=HOUR)
    world.server = "up"
    world.lose("everything")
    world.cycle()
    assert 0 <= world.balance().spent - world.cluster.charged() <= 20


def test_a_server_that_has_not_heard_of_the_site_for_days_is_not_trusted(make):
    world = make(server="up", core_hours=1000)
    world.run(3)
    world.lose("everything")
    world.cycle(wait=2 * DAY)
    assert list(world.problems()) == ["budget_unknown"]


@pytest.mark.parametrize("ran_before", [False, True])
def test_a_partial_history_stops_a_site_only_if_it_shows_glideins(make, ran_before):
    world = make(core_hours=100)
    if ran_before:
        world.run(1)
        world.cluster.wait(3 * HOUR)
        world.lose("everything")
    partial = PartialHistoryError("it is purged", world.cluster.ran)
    world.cluster.read_history = mock.Mock(side_effect=partial)
    world.cycle()
    assert ("budget_unknown" in world.problems()) == ran_before
    assert world.cluster.submitted == 5


def test_an_unreadable_history_is_asked_again_but_not_in_each_cycle(make):
    world = make(core_hours=100)
    world.cluster.read_history = mock.Mock(side_effect=[SchedulerError("no answer"), []])
    world.run(10, wait=60)
    assert "history is unreadable (no answer)" in world.problems()["budget_unknown"]
    world.cycle(wait=600)
    assert world.cluster.submitted == 5


def test_entered_hours_are_not_forgotten_with_the_report_that_had_them(make, monkeypatch):
    world = make(core_hours=100)
    world.cluster.keeps_history = True
    enter(world, 60)
    world.run(15)
    world.lose("everything")
    # The server came back between two cycles, and got the spooled reports of the empty ledger.
    last = SiteStatus(site="cedar", state="online", problems=[problem(Code.BUDGET_UNKNOWN, "")])
    monkeypatch.setattr(recovery.rpc_client, "call", lambda *_: mock.Mock(rows=[], sites=[last]))
    monkeypatch.setattr(world, "_ask_server", recovery.ask_server)
    world.cycle()
    assert "hours that an admin entered" in world.problems()["budget_unknown"]


def test_with_nothing_to_recover_from_the_admin_is_asked(make):
    world = make(core_hours=100)
    world.run(3)
    world.lose("everything")
    world.run(20)
    world.restart()
    world.cycle()
    assert world.cluster.submitted == 5
    assert "`glideway budget --spent-core-hours HOURS`" in world.problems()["budget_unknown"]
    enter(world, 96)
    world.run(20)
    assert world.cluster.charged() == 14


def test_a_damaged_copy_is_no_first_start(make):
    world = make(core_hours=10)
    world.run(20)
    (copies.folders(world.cluster.settings)[1] / "ledger.json").write_text("{")
    world.lose("folder")
    world.cycle()
    assert list(world.problems()) == ["budget_unknown"]


def test_a_home_that_cannot_be_entered_costs_only_its_copy(make, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / ("x" * 300)))  # which stops root too
    world = make(core_hours=100)
    enter(world, 50)
    world.run(7)
    world.lose("ledger")
    world.cycle()
    assert world.balance().spent == pytest.approx(50 + world.cluster.charged())
    assert "no copy of the ledger can be kept" in world.factory.budgets.copy_error.problem


def read_budget(tmp_path, table):
    file = tmp_path / "site.toml"
    file.write_text(f'[glideins]\ncollector = "c"\npartitions.a = {{}}\n[glideins.budget]\n{table}')
    return load(ClientSettings, file).glideins.budget


@pytest.mark.parametrize("text", ["2027-01-01", '" 2027-01-01"', "2027-01-01T00:00:00Z"])
def test_days_are_read_as_people_write_them(tmp_path, text):
    assert str(read_budget(tmp_path, f"gpu_hours = 1\nFrom = {text}").from_) == "2027-01-01"


@pytest.mark.parametrize(
    ("table", "error"),
    [
        ("pace = false", "needs `core_hours` or `gpu_hours`"),
        ("core_hours = nan", "out of range"),
        ("core_hours = 1\npace = true", "needs `until`"),
        ("core_hours = 1\nform = 2027-01-01", "did you mean `from`"),
        ("core_hours = 1\nfrom = 2027-01-01T08:00:00", "budget.from`.*is not a day"),
        ("core_hours = 1\nfrom = 2027-01-01\nuntil = 2027-01-01", "put it after `from`"),
    ],
)
def test_a_bad_budget_is_refused(tmp_path, table, error):
    with pytest.raises(ConfigError, match=error):
        read_budget(tmp_path, table)
