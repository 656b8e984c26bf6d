"""One transaction's changes to the statistics, within their limits."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence

from glideway.common.messages.report import Report
from glideway.common.messages.statistics import FinishedJob, JobsReceipt
from glideway.server.history import shares
from glideway.server.settings import ServerSettings
from glideway.server.statistics.index import ALL
from glideway.server.statistics.limits import Limits
from glideway.server.statistics.rules import INCREDIBLE, destinations_of, is_credible
from glideway.server.statistics.sketch import JobTimes
from glideway.server.statistics.tables import Key, Tables

DAY = 86400
MAX_DAILY_TALLIES = 2_000_000
MAX_JOB_IDS = 5_000_000
_KEYS_PER_STEP = 100
_LAST_DAY = 2**31 - 1


class Transaction:
    """Adds and drops jobs in one database transaction.

    Once it is committed, `changed` has the keys to read again, and `limits` has the new counts.
    """

    def __init__(
        self, tables: Tables, settings: ServerSettings, limits: Limits, now: float
    ) -> None:
        self.tables, self._settings = tables, settings
        self.limits = self._limits_before = limits
        self._today = int(now // DAY)
        self._first_day = int((now - settings.statistics_window) // DAY)
        self._notes: set[str] = set()
        self.changed: set[Key] = set()

    def add_report(self, site: str, report: Report) -> None:
        """Adds a report's finished jobs to each destination that stands for their partition."""
        day = int(report.time // DAY)
        groups: defaultdict[tuple[str, str], JobTimes] = defaultdict(JobTimes)
        for job in report.finished:
            if job.count and day >= self._first_day:
                groups[job.partition, job.tool].add(job.wait, job.run, job.succeeded, job.count)
        places = destinations_of(site, self._settings.destinations).items()
        self._add(
            ([name for name, only in places if only in (None, partition)], tool, day, times)
            for (partition, tool), times in groups.items()
        )

    def add_jobs(self, jobs: Sequence[FinishedJob], site: str = "") -> JobsReceipt:
        """Adds the jobs of an `add_jobs` call, except those that are known or too old.

        `site` is the caller, unless that is an admin.
        """
        receipt = JobsReceipt(added=0, repeated=0, too_old=0)
        groups: defaultdict[tuple[str, str, int], JobTimes] = defaultdict(JobTimes)
        for job in jobs:
            day = self._today if job.end_time is None else int(job.end_time // DAY)
            if day < self._first_day:
                receipt.too_old += 1
            elif not is_credible(job.queue_time, job.run_time):
                self._note(job.destination, f"{job.destination}: {INCREDIBLE}")
            elif self.tables.is_new_job(_digest(job), site):
                receipt.added += 1
                times = groups[job.destination, job.tool, min(day, self._today)]
                times.add(job.queue_time, job.run_time, job.succeeded, size=job.dataset_bytes)
            else:
                receipt.repeated += 1
        self._add(([name], tool, day, times) for (name, tool, day), times in groups.items())
        lanes = self.tables.job_id_lanes()
        for first, count in shares.cuts(lanes, sum(lanes.values()) - MAX_JOB_IDS):
            self.tables.drop_job_ids(first, count)
        receipt.notes = sorted(self._notes)
        return receipt

    def first_day_to_keep(self) -> int:
        """Drops old notes, and returns the window's first day."""
        self.tables.drop_notes_before(self._first_day)
        return self._first_day

    def later_first_days(self) -> dict[str, int]:
        """While the window is too full, returns a later first day for the largest destinations."""
        counts, days = self.tables.tally_counts(), {}
        limit = f"the server keeps {MAX_DAILY_TALLIES:,} sums of a tool, destination and day"
        for name, cut in shares.cuts(counts, sum(counts.values()) - MAX_DAILY_TALLIES):
            days[name] = min(self.tables.day_past(name, counts[name] - cut) + 1, self._today)
            self._note(name, f"{name}: the oldest days were dropped early, since {limit}")
        return days

    def drop_some_before(self, day: int, destination: str | None) -> bool:
        """Drops the earlier days of a few keys, and returns whether it found any."""
        keys = self.tables.keys_before(day, _KEYS_PER_STEP, destination)
        for key in keys:
            self.tables.drop_before(key, day)
            if not self.tables.has(key):
                self._count(key, -1)
        self.changed |= keys
        return bool(keys)

    def drop_some_of(self, destination: str) -> bool:
        """Drops the reported jobs of a few of a destination's keys. Returns whether it had any."""
        keys = self.tables.keys_of(destination, _KEYS_PER_STEP)
        for key in keys:
            self.tables.drop_before(key, _LAST_DAY)
            self._count(key, -1)
        self.tables.drop_notes_of(destination)
        self.changed |= keys
        return bool(keys)

    def _add(self, groups: Iterable[tuple[list[str], str, int, JobTimes]]) -> None:
        """Adds groups of jobs, each given as its destinations, tool, day and times."""
        sums: defaultdict[tuple[Key, int], JobTimes] = defaultdict(JobTimes)
        admitted: dict[Key, bool] = {}
        for names, tool, day, times in groups:
            keys = [key for name in names for key in ((name, ALL), (name, tool))]
            for key in keys:
                if key not in admitted:
                    admitted[key] = self._admit(key)
            for key in {key for key in keys if admitted[key]}:
                sums[key, day].merge(times)
        for (key, day), times in sums.items():
            self.tables.add(key, day, times)
            self.changed.add(key)

    def _admit(self, key: Key) -> bool:
        if self.tables.has(key):
            return True
        if refusal := self.limits.refusal(key):
            self._note(*refusal)
            return False
        self._count(key, 1)
        return True

    def _count(self, key: Key, change: int) -> None:
        if self.limits is self._limits_before:  # the old counts must survive a failed commit
            self.limits = self.limits.copy()
        self.limits.count(key, change)

    def _note(self, destination: str, text: str) -> None:
        if text not in self._notes:
            self._notes.add(text)
            self.tables.note(destination, text, self._today)


def _digest(job: FinishedJob) -> int:
    """Returns a hash of the job's id and destination, so that two sites' ids cannot collide."""
    text = repr((job.destination, str(job.id))).encode()
    return int.from_bytes(hashlib.sha256(text).digest()[:8], signed=True)
