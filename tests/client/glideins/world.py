"""The real factory and allocator, on a stand-in batch system with its own clock and faults."""

import contextlib
import itertools
import time
from dataclasses import dataclass, replace

from glideway.client.glidein_settings import GlideinSettings, Kind
from glideway.client.glideins import ledger
from glideway.client.glideins.factory import Factory
from glideway.client.schedulers.base import Scheduler
from glideway.client.settings import ClientSettings
from glideway.client.snapshot import State
from glideway.common.allocation.allocator import allocate
from glideway.common.errors import RejectedError, SchedulerError
from glideway.common.messages.glideins import Allocation, Demand, Need, Shape
from glideway.common.runner import Runner
from tests.builders import NOW, job, snapshot

SMALL = Shape(1, 1024)


class Crash(BaseException):
    """Stands for kill -9: whatever the client writes afterwards is undone."""


@dataclass
class Late:
    due: float
    jobs: list


class Cluster(Scheduler):
    """`faults` says what the next submissions, cancellations and readings meet, in turn."""

    installed = classmethod(lambda _: True)

    def __init__(self, settings):
        super().__init__(settings, Runner(1))
        self.now, self.jobs, self.late, self.faults = NOW, [], [], []
        self.submitted = self.calls = 0
        self.before_cancel = self.after_change = lambda: None
        self.facts = {}  # the rest of each snapshot, such as its limits
        self.launches = []
        self._ids = itertools.count()

    def read(self, ended_since):
        self.calls += 1
        return snapshot(*(each.__copy__() for each in self.jobs), time=self.now, **self.facts)

    def render(self, launch):
        return launch.body

    def new_job(self, launch):
        size = {"cpus": launch.shape.cpus, "gpus": launch.shape.gpus, "memory_mb": launch.memory_mb}
        return job(
            label=launch.tag, own=True, partitions=[launch.queue], submitted_at=self.now, **size
        )

    def submit(self, launch):
        jobs = [self.new_job(launch) for _ in range(launch.count)]
        with self._call() as fault:
            if fault == "rejected":
                raise RejectedError("invalid account")
            self.submitted += len(jobs)
            self.launches.append(launch)
            if fault == "late":
                self.late.append(Late(self.now + 600, jobs))
            elif fault != "dropped":
                self.jobs += jobs
        return launch.tag

    def cancel_pending(self, jobs):
        self.before_cancel()
        self._drop(jobs, unless=State.RUNNING)

    def remove(self, jobs):
        self._drop(jobs, unless=None)

    def _drop(self, jobs, unless):
        ids = {each.id for each in jobs}
        with self._call():
            self.jobs = [each for each in self.jobs if each.id not in ids or each.state is unless]

    @contextlib.contextmanager
    def _call(self):
        self.calls += 1
        fault = self.faults.pop(0) if self.faults else None
        if isinstance(fault, Exception):
            raise fault
        self._suffer(fault, "crash before", "timeout before")
        yield fault
        self.after_change()
        self._suffer(fault, "crash after", "timeout after", "late")

    def _suffer(self, fault, crash, *timeouts):
        if fault == crash:
            file = self.settings.state_dir / ledger.FILE_NAME
            raise Crash(file.read_bytes())
        if fault in timeouts:
            raise SchedulerError("no answer within 60 s")

    def wait(self, seconds):
        self.now += seconds
        self.jobs += [each for late in self.late if late.due <= self.now for each in late.jobs]
        self.late = [late for late in self.late if late.due > self.now]
        self.after_change()

    def having(self, state):
        return [each for each in self.jobs if each.state == state and each.label[:9] == "glideway."]

    def start(self, count=None):
        for each in self.having("idle")[:count]:
            each.state, each.started_at = State.RUNNING, self.now

    def end(self, count=None, outcome=None, code=0, busy=0, says="", node="n1"):
        """Ends running glideins; with an outcome they leave a log."""
        for each in self.having("running")[:count]:
            self.jobs.remove(each)
            if outcome:
                life = f"seconds={int(self.now - each.started_at)} busy={busy}"
                log = self.settings.state_dir / "glidein-logs" / f"{each.label}.{each.id}.log"
                ending = f"glideway-ending outcome={outcome} code={code} {life}"
                log.write_text(f"{says}\n{ending} node={node} job=-\n")


class World:
    cluster_class = Cluster

    def __init__(self, folder, kinds=None, site="cedar", **glideins):
        folder.mkdir(exist_ok=True)
        (folder / "start.sh").touch()
        glideins = {"start_script": folder / "start.sh"} | glideins
        kinds = kinds or {"main": Kind(max_total=50, max_idle=5, max_per_cycle=5)}
        glideins = GlideinSettings(kinds, **glideins)
        settings = ClientSettings(site=site, state_dir=folder, glideins=glideins)
        self.cluster = self.cluster_class(settings)
        self.needs, self.claimed, self.failures = {}, [], []
        self.restart()

    def restart(self, **changes):
        self.cluster.settings = replace(self.cluster.settings, **changes)
        self.factory = Factory(self.cluster, check_lock=lambda: None)

    def allocation(self, supply):
        needs = [Need(shape, count, age=1500) for shape, count in self.needs.items()]
        joined = {tag: len(entry.started) for tag, entry in self.factory.ledger.entries.items()}
        grants = allocate(Demand(0, needs, joined=joined), {"cedar": supply}).grants["cedar"]
        identity = {"ledger": supply.ledger, "serial": supply.serial}
        return Allocation(**identity, valid_for=60, grants=grants, claimed=self.claimed)

    def cycle(self, allocation=None, wait=60):
        self.cluster.wait(wait)
        factory = self.factory
        factory.observe(self.cluster.read(None))
        decisions = factory.decide((allocation or self.allocation)(factory.supply()))
        try:
            factory.act(decisions, time.monotonic() + 600)
        except Crash as crash:
            (self.cluster.settings.state_dir / ledger.FILE_NAME).write_bytes(crash.args[0])
            self.restart()
        except SchedulerError:
            pass  # the client notes it, and goes on
        self.failures += factory.failures
        return decisions

    def problems(self):
        """The messages of the site's problems, by code."""
        return {each.code: each.message for each in self.factory.problems()}

    def cycles(self, count):
        return [self.cycle() for _ in range(count)][-1]
