"""No mix of crashes, timeouts and grants ever passes a cap or touches another job."""

import shutil
import tempfile
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from glideway.client.glidein_settings import Kind
from glideway.client.snapshot import State
from glideway.common.allocation.sizing import size_for
from glideway.common.allocation.tags import tag_prefix
from glideway.common.messages.glideins import Allocation, Grant, Shape
from tests.builders import job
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
    def cycle_with_a_reckless_server(self, faults, start, keep):
        grants = [
            Grant(name, size_for(kind.sizing, shape), start, keep, 5)
            for name, kind in self.kinds.items()
            for shape in SHAPES
        ]
        self.run_cycle(
            faults,
            lambda s: Allocation(ledger=s.ledger, serial=s.serial, valid_for=9, grants=grants),
            1,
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
