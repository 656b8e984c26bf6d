"""No mix of crashes, timeouts and grants ever passes a cap or a budget, or touches another job."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from glideway.client.glidein_settings import BudgetSettings, Kind
from glideway.client.glideins import ledger
from glideway.client.glideins.budgets import copies, recovery
from glideway.client.glideins.budgets.balances import Balances
from glideway.client.snapshot import State
from glideway.common.allocation.sizing import size_for
from glideway.common.allocation.tags import tag_prefix
from glideway.common.messages.glideins import Allocation, Grant, Shape
from tests.builders import NOW, job
from tests.client.glideins.metered import MeteredWorld, no_fsync  # noqa: F401
from tests.client.glideins.world import World

SHAPES = [Shape(1, 1024), Shape(2, 4096), Shape(4, 2048, gpus=1), Shape(1, 512, gpus=2)]
FAULTS = ["crash before", "crash after", "timeout before", "timeout after", "late", "rejected"]
faults = st.lists(st.sampled_from([None, None, *FAULTS]), max_size=4)
cap = st.integers(1, 8)
kinds = st.builds(
    Kind, max_total=cap, max_idle=cap, max_per_cycle=cap, arrays=st.booleans(), max_gpus=st.just(2)
)


class Site(RuleBasedStateMachine):
    @initialize(a=kinds, b=kinds, total=st.integers(1, 12), cpus=st.integers(1, 30), gpus=cap)
    def set_up(self, a, b, total, cpus, gpus):
        self.folder = Path(tempfile.mkdtemp())
        self.kinds, self.caps = {"a": a, "b": b}, (total, cpus, gpus)
        self.world = World(
            self.folder, self.kinds, max_total=total, max_total_cpus=cpus, max_total_gpus=gpus
        )
        self.watch()

    def watch(self):
        self.world.needs = dict.fromkeys(SHAPES, 20)
        self.cluster = self.world.cluster
        self.strangers = [job(own=True, label="mine"), job(label=tag_prefix("cedar", "a") + "0")]
        self.cluster.jobs += self.strangers
        self.cluster.after_change = self.caps_hold
        self.cluster.before_cancel = lambda: self.start(1)

    def teardown(self):
        if hasattr(self, "folder"):
            shutil.rmtree(self.folder)

    def caps_hold(self):
        assert all(stranger in self.cluster.jobs for stranger in self.strangers)
        ours = [each for each in self.cluster.jobs if each not in self.strangers]
        used = len(ours), sum(each.cpus for each in ours), sum(each.gpus for each in ours)
        assert all(amount <= most for amount, most in zip(used, self.caps, strict=True))
        for name, kind in self.kinds.items():
            jobs = [each for each in ours if each.partitions == (name,)]
            assert len(jobs) <= kind.max_total
            assert sum(each.state != "running" for each in jobs) <= kind.max_idle

    def ours(self, state):
        return [each for each in self.cluster.having(state) if each.own]

    def run_cycle(self, faults, allocation, wait):
        self.cluster.faults, before = faults, self.cluster.submitted
        running = {each.id for each in self.ours("running")}
        self.world.cycle(allocation, wait)
        assert self.cluster.submitted - before <= sum(k.max_per_cycle for k in self.kinds.values())
        assert running <= {each.id for each in self.cluster.jobs}

    @rule(faults=faults, wait=st.sampled_from([1, 60, 60, 400, 1000]))
    def cycle(self, faults, wait):
        self.run_cycle(faults, None, wait)

    @rule(faults=faults, start=st.integers(0, 100), keep=st.sampled_from([0, 1000]))
    def cycle_with_a_reckless_server(self, faults, start, keep, wait=1):
        grants = [
            Grant(name, size_for(kind.sizing, shape), start, keep, 5)
            for name, kind in self.kinds.items()
            for shape in SHAPES
        ]
        self.run_cycle(
            faults,
            lambda s: Allocation(ledger=s.ledger, serial=s.serial, valid_for=9, grants=grants),
            wait,
        )

    @rule(needs=st.dictionaries(st.sampled_from(SHAPES), st.integers(0, 30)))
    def demand_changes(self, needs):
        self.world.needs = needs

    @rule(count=cap)
    def start(self, count):
        for each in self.ours("idle")[:count]:
            each.state, each.started_at = State.RUNNING, self.cluster.now

    @rule(count=cap, outcome=st.sampled_from([None, "worked", "worked", "unjoined"]))
    def end(self, count, outcome):
        self.cluster.end(count, outcome)

    @rule()
    def one_is_put_on_hold(self):
        for each in self.ours("idle")[:1]:
            each.state = State.HELD

    @rule()
    def restart(self):
        self.world.restart()


TestCapsHold = Site.TestCase
TestCapsHold.settings = settings(settings.default, max_examples=150, stateful_step_count=40)


class BudgetedSite(Site):
    """The same site with budgets, whose ledger may be lost. The cluster keeps the true account."""

    @initialize(
        a=kinds,
        b=kinds,
        hours=st.tuples(st.integers(1, 12), st.integers(0, 4), st.integers(1, 6)),
        walltime=st.sampled_from([301, 900, 1790]),
        cpu_step=st.sampled_from([1, 2]),
        history=st.booleans(),
        server=st.sampled_from([None, "up"]),
    )
    def set_up(self, a, b, hours, walltime, cpu_step, history, server):
        self.folder, self.hours, self.caps = Path(tempfile.mkdtemp()), hours, (99, 999, 99)
        own = BudgetSettings(core_hours=hours[2])
        self.kinds = {"a": replace(a, walltime=walltime, budget=own), "b": replace(b, walltime=600)}
        self.world = MeteredWorld(
            self.folder, self.kinds, server, budget=BudgetSettings(*hours[:2])
        )
        self.world.cluster.cpu_step, self.world.cluster.keeps_history = cpu_step, history
        self.watch()

    def teardown(self):
        try:
            if hasattr(self, "cluster"):  # what has been submitted runs to its end
                self.cluster.wait(600)
                self.start(99)
                self.cluster.wait(1800)
        finally:
            super().teardown()

    def caps_hold(self):
        super().caps_hold()
        charged = self.cluster.charged
        for true, most in zip(
            (charged(), charged("gpus"), charged(queue="a")), self.hours, strict=True
        ):
            assert true <= most + 1e-9, "the budget is exceeded"

    @rule(faults=faults, wait=st.sampled_from([60, 400, 2000]))
    def all_start_and_time_passes(self, faults, wait):
        self.start(99)
        self.run_cycle(faults, None, wait)

    @rule(what=st.sampled_from(["ledger", "folder"]), down=st.booleans())
    def the_ledger_is_lost(self, what, down):
        self.world.lose(what)
        if down:  # the glideins run to their end before the client is back
            self.start(99)
            self.cycle_with_a_reckless_server([], 100, 1000, wait=2000)

    # Nothing else that is left could tell of a submission that has yet to reach the queue.
    @precondition(lambda self: self.cluster.keeps_history or self.world.server)
    @precondition(lambda self: not self.cluster.late)
    @rule(down=st.booleans())
    def its_copies_are_lost_too(self, down):
        self.the_ledger_is_lost("everything", down)

    def run_cycle(self, faults, allocation, wait):
        self.cluster.wait(wait)  # glideins reach their walltime meanwhile
        super().run_cycle(faults, allocation, 0)


BUDGETED = settings(
    settings.default, max_examples=60, stateful_step_count=40, phases=[Phase.generate]
)
TestBudgetsHold = BudgetedSite.TestCase
TestBudgetsHold.settings = BUDGETED


def without_recovery(monkeypatch):
    monkeypatch.setattr(
        recovery, "recover", lambda known, *_: setattr(known.budgets, "recovered", True)
    )


PLANTED_FAULTS = {
    "no limit": lambda patch: patch.setattr(Balances, "limits", lambda *_: {"none": 99}),
    "no reservation": lambda patch: patch.setattr(Balances, "_reserve", lambda *_: None),
    "no copies": lambda patch: patch.setattr(
        copies, "load_ledger", lambda s: ledger.load(s.state_dir)
    ),
    "no recovery": without_recovery,
}


@pytest.mark.parametrize("fault", PLANTED_FAULTS)
def test_the_budgets_fail_without_each_guard(monkeypatch, fault):
    PLANTED_FAULTS[fault](monkeypatch)
    quickly = settings(BUDGETED, max_examples=200, report_multiple_bugs=False)
    with pytest.raises(AssertionError, match="the budget is exceeded"):
        run_state_machine_as_test(BudgetedSite, settings=quickly)


@settings(max_examples=10)
@given(
    kind=kinds,
    shape=st.sampled_from(SHAPES),
    hours=st.integers(25, 50),
    history=st.booleans(),
    steps=st.lists(st.sampled_from([*FAULTS, "ledger", "folder", "early end"]), max_size=8),
)
def test_steady_demand_uses_the_budget(tmp_path_factory, kind, shape, hours, history, steps):
    kinds = {"a": replace(kind, walltime=4 * 3600)}
    world = MeteredWorld(tmp_path_factory.mktemp("site"), kinds, budget=BudgetSettings(hours))
    world.needs, world.cluster.keeps_history = {shape: 100}, history
    for step in steps:
        if step in ("ledger", "folder"):
            world.lose(step)
        elif step == "early end":
            world.cluster.end(1, "worked")
        elif history:  # without it, a submission that may have run is charged as if it had
            world.cluster.faults = [step]
        world.run(1, wait=60)
    while world.cluster.charged() < 0.95 * hours and world.cluster.now < NOW + 5 * 86400:
        world.run(1, wait=1800)
    world.run(10, wait=1800)
    assert 0.95 * hours <= world.cluster.charged() <= hours + 1e-9
