"""Chooses the glideins to cancel in one cycle: surplus, stuck and overdue ones."""

from collections import Counter
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from glideway.client.glideins.accounting import removals
from glideway.client.glideins.budgets.spending import budgets_of
from glideway.client.glideins.hooks import calling
from glideway.client.glideins.ledger import Entry, Ledger
from glideway.client.glideins.tracking import has_started, is_waiting, note_cancelled
from glideway.client.schedulers.base import Scheduler
from glideway.client.snapshot import Job, State
from glideway.common.errors import SchedulerError
from glideway.common.messages.glideins import Decision

STUCK_AFTER = 1800  # seconds on hold, or past the walltime, after which a glidein is removed
# Seconds after which a gateway has surely told of a start. Until then, a glidein that seems to be
# surplus may be the very one that took the job.
GATEWAY_LAG = 300


class Cancellations:
    """Collects the glideins to cancel in one cycle, and cancels them in at most two calls.

    `jobs` must come from `tracking.our_jobs`, so that no other job can be cancelled.
    """

    def __init__(self, ledger: Ledger, jobs: Mapping[str, list[Job]]) -> None:
        self._ledger, self._jobs = ledger, jobs
        self._pending: list[Job] = []
        self._overdue: list[Job] = []
        self._unwanted: set[str] = set()  # tags with surplus glideins at a gateway

    def choose_stuck(self) -> Iterator[Entry]:
        """Chooses the glideins that are on hold for long or for ever, or far past their walltime.

        Yields each entry that was long on hold.
        """
        long_ago = self._ledger.time - STUCK_AFTER
        for tag, entry in self._ledger.entries.items():
            jobs = self._jobs.get(tag, [])
            if not entry.adopted:  # an adopted entry's walltime is only a guess
                due = long_ago - entry.shape.walltime
                self._overdue += [
                    j
                    for j in jobs
                    if j.state is State.RUNNING and 0 < j.started_at < due and not _is_leaving(j)
                ]
            if entry.through_gateway:
                self._choose_beyond_retry(entry, jobs)
                jobs = [job for job in jobs if _is_left_on_hold(job)]
            held = _held(jobs)
            # Some schedulers cancel by holding and then deleting. Finish one that was interrupted.
            if held and entry.cancelled and not entry.through_gateway:
                self._pending += held
            elif any(job.never_starts for job in held):
                self._pending += held
                entry.cancelled += sum(job.count for job in held)
            elif held and entry.held_since is not None and entry.held_since < long_ago:
                self._pending += held
                entry.cancelled += sum(job.count for job in held)
                entry.held_since = None
                yield entry

    def _choose_beyond_retry(self, entry: Entry, jobs: list[Job]) -> None:
        """Chooses the holds that will not be released. Their endings count as failures."""
        for job in jobs:
            if job.passage and job.passage.beyond_retry:
                entry.hold_reason = job.passage.hold_reason
                (self._overdue if has_started(job) else self._pending).append(job)

    def choose_held(self) -> None:
        """Chooses all glideins that are on hold, and not chosen yet."""
        for tag, entry in self._ledger.entries.items():
            held = [job for job in _held(self._jobs.get(tag, [])) if job not in self._pending]
            self._pending += held
            entry.cancelled += sum(job.count for job in held)

    def choose_surplus(self, decision: Decision) -> int:
        """Chooses up to `decision.cancel` idle glideins, and returns how many it found.

        The newest go first, because they lose the least waiting time.
        """
        left, found = decision.cancel, 0
        for tag, entry in reversed(self._ledger.entries.items()) if left else ():
            if (entry.kind, entry.shape) == (decision.kind, decision.shape):
                for job in self._jobs.get(tag, []):
                    if left and job.state is State.IDLE and is_waiting(job):
                        count = min(left, job.count)
                        left -= count
                        if self._is_known_to_wait(tag, job):
                            self._pending.append(replace(job, count=count))
                            note_cancelled(self._ledger, entry, count)
                            found += count
        return found

    def note_wanted(self) -> None:
        """After `choose_surplus`, ends the wait of the glideins that are surplus no more."""
        for tag, entry in self._ledger.entries.items():
            if tag not in self._unwanted:
                entry.surplus_since = None

    def _is_known_to_wait(self, tag: str, job: Job) -> bool:
        """Whether a surplus glidein that is listed as idle cannot be running a pool job."""
        if not job.passage or not job.passage.heard_at:
            return True
        entry = self._ledger.entries[tag]
        entry.surplus_since = entry.surplus_since or self._ledger.time
        self._unwanted.add(tag)
        return job.passage.heard_at >= entry.surplus_since + GATEWAY_LAG

    def carry_out(self, scheduler: Scheduler) -> SchedulerError | None:
        """Cancels the chosen glideins, and returns the scheduler's error if there was one.

        It does not raise, because a glidein that cannot be cancelled must not prevent submissions.
        """
        failure = None
        for hook, jobs in ("cancel_pending", self._pending), ("remove", self._overdue):
            try:
                if jobs:
                    with calling(hook):
                        getattr(scheduler, hook)(jobs)
                    gone = self._surely_gone(scheduler, jobs) if jobs is self._pending else jobs
                    removals.note(scheduler.settings.state_dir, self._ledger.time, gone)
            except SchedulerError as error:
                failure = error
        return failure

    def _surely_gone(self, scheduler: Scheduler, cancelled: list[Job]) -> list[Job]:
        """The cancelled glideins that are charged nothing.

        One that started just in time may run unseen until the next reading. A budget must pay for
        it, so a site that has one reads the queue again.
        """
        glideins = scheduler.settings.glideins
        if not glideins or not budgets_of(glideins):
            return cancelled
        with calling("read"):
            after = scheduler.read(None).jobs
        before = {job.id for jobs in self._jobs.values() for job in jobs if has_started(job)}
        started: Counter[str] = Counter()
        for job in after:
            if job.own and has_started(job) and job.id not in before:
                started[job.label] += job.count
        gone = []
        for job in cancelled:
            spared = min(job.count, started[job.label])
            started[job.label] -= spared
            if spared < job.count:
                gone.append(replace(job, count=job.count - spared))
        return gone


def _held(jobs: list[Job]) -> list[Job]:
    waiting = (job for job in jobs if job.state is not State.IDLE and is_waiting(job))
    return [job for job in waiting if not _is_leaving(job)]


def _is_leaving(job: Job) -> bool:
    return bool(job.passage and job.passage.leaving)


def _is_left_on_hold(job: Job) -> bool:
    """Whether a glidein for a gateway waits for a release, and not merely for the gateway."""
    return bool(job.passage and job.passage.hold_reason and not job.passage.beyond_retry)
