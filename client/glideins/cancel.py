"""Chooses which of our glideins to take back in one cycle, and does so in two calls."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from glideway.client.glideins.ledger import Entry, Ledger
from glideway.client.glideins.tracking import is_waiting, note_cancelled
from glideway.client.schedulers.base import Scheduler
from glideway.client.snapshot import Job, State
from glideway.common.errors import SchedulerError
from glideway.common.messages.glideins import Decision

STUCK_AFTER = 1800  # held for this long, or running this far past its walltime


class Cancellations:
    """Only jobs that bear our tag and belong to our account ever get here."""

    def __init__(self, ledger: Ledger, jobs: Mapping[str, list[Job]]) -> None:
        self._ledger, self._jobs = ledger, jobs
        self._pending: list[Job] = []
        self._overdue: list[Job] = []

    def choose_stuck(self) -> Iterator[tuple[Entry, str]]:
        """Yields the entries whose long hold points to a fault, with the cause."""
        long_ago = self._ledger.time - STUCK_AFTER
        for tag, entry in self._ledger.entries.items():
            jobs = self._jobs.get(tag, [])
            if not entry.adopted:  # else we do not know its walltime
                due = long_ago - entry.shape.walltime
                self._overdue += [
                    j for j in jobs if j.state is State.RUNNING and 0 < j.started_at < due
                ]
            held = [job for job in jobs if job.state is not State.IDLE and is_waiting(job)]
            if held and entry.cancelled:  # a cancellation was cut short after its hold
                self._pending += held
            elif held and entry.held_since is not None and entry.held_since < long_ago:
                self._pending += held
                entry.cancelled += sum(job.count for job in held)
                entry.held_since = None
                yield entry, "a glidein was stuck on hold in the queue"

    def choose_surplus(self, decision: Decision) -> int:
        """The youngest, which have least to lose. Returns how many it found."""
        left = decision.cancel
        for tag, entry in reversed(self._ledger.entries.items()) if left else ():
            if (entry.kind, entry.shape) == (decision.kind, decision.shape):
                for job in self._jobs.get(tag, []):
                    if left and job.state is State.IDLE and is_waiting(job):
                        count = min(left, job.count)
                        self._pending.append(replace(job, count=count))
                        note_cancelled(self._ledger, entry, count)
                        left -= count
        return decision.cancel - left

    def carry_out(self, scheduler: Scheduler) -> SchedulerError | None:
        """Returns a failure, since one glidein that will not go must hold up nothing else."""
        failure = None
        work = (scheduler.cancel_pending, self._pending), (scheduler.remove, self._overdue)
        for withdraw, jobs in work:
            try:
                if jobs:
                    withdraw(jobs)
            except SchedulerError as error:
                failure = error
        return failure
