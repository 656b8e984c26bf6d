"""A world whose scheduler knows what really ran, and tells as much of it as a test allows."""

from collections import Counter

import pytest
from msgspec.structs import replace

from glideway.client.glidein_settings import Kind
from glideway.client.glideins import ledger
from glideway.client.snapshot import State
from tests.client.glideins.world import SMALL, Cluster, World

WALLTIME = 7200
DAY = 86400


class TrueCluster(Cluster):
    """It lists ended jobs for `keeps` seconds, and has them in its history after `lag` seconds."""

    def __init__(self, settings, keeps, lag):
        super().__init__(settings)
        self.keeps, self.lag = keeps, lag
        self.past, self.asked, self.history_fault = [], [], None

    def read(self, ended_since):
        found = super().read(ended_since)
        found.jobs += [each for each in self.past if self.now - each.ended_at < self.keeps]
        return found

    def read_history(self, since):
        self.asked.append(since)
        if self.history_fault:
            raise self.history_fault
        if self.lag is None:
            return None
        return [each for each in self.past if since <= each.ended_at <= self.now - self.lag]

    def wait(self, seconds):
        super().wait(seconds)
        for each in self.having("running"):
            if (due := each.started_at + WALLTIME) <= self.now:
                self.finish(each, "timed_out", due)

    def finish(self, job, cause="", at=None, log=None):
        self.jobs.remove(job)
        self.past.append(replace(job, state=State.ENDED, ended_at=at or self.now, end_cause=cause))
        if log:
            file = self.settings.state_dir / "glidein-logs" / f"{job.label}.{job.id}.log"
            file.write_text(f"glideway-began node=n1 job={job.id}\n{log}\n")

    def _drop(self, jobs, unless):
        ids = {each.id for each in jobs}
        with self._call():
            for each in [each for each in self.jobs if each.id in ids and each.state is not unless]:
                self.finish(each, "cancelled")

    def ran(self, until):
        """The core-seconds that were really held."""
        ran = [each for each in self.jobs + self.past if each.started_at]
        return sum(j.cpus * max(0, min(until, j.ended_at or until) - j.started_at) for j in ran)


class TrueWorld(World):
    """It stands in for the spool and the server, too: `records` has the latest of each id."""

    def __init__(self, folder, keeps=0, lag=None, kinds=None, **kind):
        kind = Kind(max_total=12, max_idle=4, max_per_cycle=3, walltime=WALLTIME, **kind)
        super().__init__(folder, kinds or {"main": kind})
        self.cluster = TrueCluster(self.cluster.settings, keeps, lag)
        self.records = {}
        self.restart()

    def cycle(self, allocation=None, wait=60):
        decisions = super().cycle(allocation, wait)
        self.records |= self.saved().outbox
        self.factory.ledger.outbox.clear()
        return decisions

    def saved(self):
        return ledger.load(self.cluster.settings.state_dir)

    def submit(self, count=1):
        """Submits glideins, and ends the demand without cancelling them."""
        self.needs = {SMALL: count}
        self.cycle()
        self.allocation = lambda supply: replace(World.allocation(self, supply), grants=[])
        return self.cluster.having("idle")

    def run(self, count=1):
        """Starts glideins, which a reading shows 60 seconds later."""
        jobs = self.submit(count)
        self.cluster.start()
        self.cycle()
        return jobs

    def charged(self):
        days = (day for kind in self.saved().charges.values() for day in kind.values())
        return sum(day.core_seconds for day in days)

    def only_record(self):
        (record,) = self.records.values()
        return record

    def check_records_add_up(self):
        """The records of a settled ledger give its charges, day by day."""
        saved, expected = self.saved(), Counter()
        for record in self.records.values():
            start, end = record.started, record.ended or saved.time
            for day in range(int(start // DAY), int(end // DAY) + 1) if start else ():
                seconds = min(end, (day + 1) * DAY) - max(start, day * DAY)
                expected[record.kind, day] += record.cpus * seconds
        found = {(k, d): c.core_seconds for k, ds in saved.charges.items() for d, c in ds.items()}
        assert found == pytest.approx(dict(+expected))
