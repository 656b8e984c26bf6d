"""A world whose batch system enforces walltimes, and knows what it really charged."""

import math
import os
import shutil
from dataclasses import replace
from unittest import mock

import pytest

from glideway.client.glideins import ledger
from glideway.client.glideins.accounting.charges import add_time
from glideway.client.glideins.budgets import copies, recovery
from glideway.client.snapshot import Limits, State
from glideway.common.errors import LinkError
from tests.client.glideins.world import Cluster, World


@pytest.fixture(autouse=True)
def no_fsync(monkeypatch):
    """Import it to save half of the time. No crash in these worlds takes the page cache."""
    monkeypatch.setattr(os, "fsync", lambda _: None)


class MeteredCluster(Cluster):
    """It rounds walltimes up to minutes, and CPUs up to a multiple of `cpu_step`."""

    keeps_history, cpu_step = False, 1

    def __init__(self, settings):
        super().__init__(settings)
        self.ran, self.frozen = [], {}

    def limits_for(self, kind, queue, snapshot):
        return Limits(cpu_step=self.cpu_step)

    def read_history(self, since):
        return [j for j in self.ran if j.ended_at >= since] if self.keeps_history else None

    def new_job(self, launch):
        new = super().new_job(launch)
        new.cpus = math.ceil(new.cpus / self.cpu_step) * self.cpu_step
        new.walltime = math.ceil(launch.shape.walltime / 60) * 60
        return new

    def wait(self, seconds):
        for each in self._running():
            if (end := each.started_at + each.walltime) <= self.now + seconds:
                self._finish(each, end)
                self.jobs.remove(each)
        super().wait(seconds)

    def end(self, count=None, *ending, **details):
        before = self._running()
        super().end(count, *ending, **details)
        self._finish_the_gone(before)

    def remove(self, jobs):
        before = self._running()
        try:
            super().remove(jobs)
        finally:
            self._finish_the_gone(before)

    def charged(self, unit="cpus", queue=None, since=0):
        """The true core-hours or GPU-hours so far."""
        jobs = [j for j in self.ran + self._running() if queue in (None, *j.partitions)]
        spans = ((j, (j.ended_at or self.now) - max(since, j.started_at)) for j in jobs)
        return sum(getattr(j, unit) * max(0, seconds) for j, seconds in spans) / 3600

    def _running(self):
        return [each for each in self.having("running") if each.own]

    def _finish_the_gone(self, before):
        for each in before:
            if each not in self.jobs:
                self._finish(each, self.now)

    def _finish(self, job, end):
        job.state, job.ended_at = State.ENDED, end
        self.ran.append(job)

    def _suffer(self, fault, crash, *timeouts):
        if fault == crash:
            files = (folder / ledger.FILE_NAME for folder in copies.folders(self.settings))
            self.frozen = {file: file.read_bytes() for file in files if file.exists()}
        super()._suffer(fault, crash, *timeouts)


class MeteredWorld(World):
    """`server` is "up", "down", or None. It gets the records of a cycle at that cycle's end."""

    cluster_class = MeteredCluster

    def __init__(self, folder, kinds=None, server=None, **glideins):
        super().__init__(folder, kinds, **glideins)
        self.server, self.records, self.reported = server, {}, (0, [])

    def restart(self, **changes):
        for file, content in self.cluster.frozen.items():
            file.write_bytes(content)
        self.cluster.frozen = {}
        super().restart(**changes)

    def reload(self, **changes):
        self.restart(glideins=replace(self.cluster.settings.glideins, **changes))

    def cycle(self, allocation=None, wait=60):
        with mock.patch.object(recovery, "ask_server", self._ask_server):
            decisions = super().cycle(allocation, wait)
        if self.server != "down":
            self.records |= self.factory.ledger.outbox
            self.factory.ledger.outbox.clear()
            self.reported = self.cluster.now, self.factory.budgets.statuses()
        return decisions

    def run(self, cycles, wait=600):
        """Cycles in which every waiting glidein starts at once."""
        for _ in range(cycles):
            decisions = self.cycle(wait=wait)
            self.cluster.start()
        return decisions

    def lose(self, what):
        """Takes the "ledger", the state "folder", or "everything" away from a stopped client."""
        settings = self.cluster.settings
        (settings.state_dir / ledger.FILE_NAME).unlink(missing_ok=True)
        if what != "ledger":
            shutil.rmtree(settings.state_dir)
            (settings.state_dir / "glidein-logs").mkdir(parents=True)
            (settings.state_dir / "start.sh").touch()
        if what == "everything":
            shutil.rmtree(copies.folders(settings)[1], ignore_errors=True)
        self.restart()

    def balance(self):
        return self.factory.budgets.statuses()[0]

    def _ask_server(self, settings, until):
        if self.server == "down":
            raise LinkError("connection refused")
        when, budgets = self.reported
        usage = self._usage(until), budgets, self._usage(when)
        return self.server and recovery.ServerMemory(*usage, reported_at=when)

    def _usage(self, until):
        charges = {}
        for record in self.records.values():
            if record.started:
                end = min(until, record.ended or record.started + record.walltime)
                add_time(charges, record.kind, record.started, end, record.cpus, record.gpus)
        return charges
