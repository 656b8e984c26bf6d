"""Submits and cancels a site's glideins. No other part of a cycle changes the queue."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping

from msgspec.structs import replace

from glideway.client.glideins import ledger, stop, tracking
from glideway.client.glideins.backoff import BackoffRules
from glideway.client.glideins.caps import Caps, other_pilots
from glideway.client.glideins.ledger import Entry, Ledger
from glideway.client.glideins.logs import Logs
from glideway.client.glideins.planner import plan
from glideway.client.glideins.supply import describe_supply, describe_workers
from glideway.client.glideins.tracking import is_waiting, note_cancelled
from glideway.client.glideins.worker import job_script, pool_token
from glideway.client.schedulers.base import Scheduler
from glideway.client.schedulers.launch import Launch
from glideway.client.snapshot import Job, Snapshot, State
from glideway.common.allocation.tags import new_tag
from glideway.common.errors import ConfigError, RejectedError, SchedulerError
from glideway.common.messages.fields import MAX_TEXT
from glideway.common.messages.glideins import Allocation, Decision, Failure, Supply
from glideway.common.retry import ErrorLatch
from glideway.common.storage.sqlite import make_private_folder

log = logging.getLogger(__name__)

STUCK_AFTER = 1800  # seconds on hold, or past the walltime, after which a glidein is removed


class Factory:
    """Manages one site's glideins. A cycle calls `observe`, `supply`, `decide` and `act`.

    The methods block. `check_lock` must raise if another client may have taken over the state
    folder. It is called before each submission and before the ledger is saved.
    """

    def __init__(self, scheduler: Scheduler, check_lock: Callable[[], None]) -> None:
        self._scheduler, self._check_lock = scheduler, check_lock
        self._client = client = scheduler.settings
        assert client.glideins
        self._settings, self._site = client.glideins, client.required_site()
        self._workers = describe_workers(self._settings, self._site)
        self.logs = Logs(self._settings.log_dir or client.state_dir / "glidein-logs", self._site)
        self.ledger = ledger.load(client.state_dir)
        self._backoff = BackoffRules(self.ledger, self._settings, client.interval)
        self._jobs: dict[str, list[Job]] = {}
        self._others: list[Job] = []
        self._tidy_error = ErrorLatch(log, "tidying up after glideins works again")
        self._blocker: str | None = None
        self.failures: list[Failure] = []  # since the latest observe()

    def observe(self, snapshot: Snapshot, *, dry_run: bool = False) -> None:
        """Updates the ledger from a reading of the queue. A dry run reads no logs."""
        if not dry_run:
            self._tidy_up(snapshot)
            self.logs.scan()
            for tag in stop.take_removed_tags(self._client.state_dir):
                if entry := self.ledger.entries.get(tag):
                    entry.seen = entry.removed = True
        ended = tracking.reconcile(self.ledger, snapshot, self._settings, self._site, self.logs)
        self._jobs = tracking.our_jobs(snapshot, self._site, self.ledger.entries)
        self._others = other_pilots(snapshot.jobs, self._settings, self.ledger)
        self._blocker = self._find_blocker()
        self.failures = self._backoff.note_endings(ended)
        self.logs.tidy(self.ledger.entries)

    def supply(self) -> Supply:
        """The site's supply. It offers no kinds while something blocks all submission."""
        caps, interval = self._caps(), self._client.interval
        supply = describe_supply(
            self.ledger, self._settings, caps, self._backoff, interval, self._workers
        )
        return replace(supply, offers=[]) if self._blocker else supply

    def decide(self, allocation: Allocation) -> list[Decision]:
        """Plans what to start and cancel, without touching the queue.

        An allocation counts only if it answers the ledger's current id and serial number. The
        serial rises whenever glideins are granted, so the same allocation cannot start glideins
        twice.
        """
        if (allocation.ledger, allocation.serial) != (self.ledger.id, self.ledger.serial):
            pause = "the allocation answers an earlier request, and is ignored"
            allocation = replace(allocation, grants=[], claimed=[], pause=pause)
        if self._blocker:
            grants = [replace(grant, start=0, demand_age=0) for grant in allocation.grants]
            allocation = replace(allocation, grants=grants, pause=self._blocker)
        else:
            ages = {(grant.kind, grant.shape): grant.demand_age for grant in allocation.grants}
            for entry in self.ledger.entries.values():
                entry.demand_age = ages.get((entry.kind, entry.shape), 0)
            self._backoff.release(allocation.claimed, [key for key, age in ages.items() if not age])
        if any(grant.start for grant in allocation.grants):
            self.ledger.serial += 1
        return plan(self.ledger, self._settings, self._caps(), self._backoff, allocation)

    def launches(self, decision: Decision) -> list[Launch]:
        """A decision's submissions, each with a new tag: one array, or one for each glidein."""
        if not decision.start or not (shape := decision.shape):
            return []
        name, launches = decision.kind, []
        kind, queue = self._settings.partitions[name], self._settings.queue_of(name)
        as_array = kind.arrays and self._scheduler.has_arrays
        for count in [decision.start] if as_array else [1] * decision.start:
            tag, shared = new_tag(self._site, name), self._scheduler.shares_files
            body, inputs = job_script.render(self._client, name, shape, tag, shares_files=shared)
            launches.append(Launch(tag, kind, queue, shape, count, body, self.logs.folder, inputs))
        return launches

    def act(self, decisions: list[Decision], deadline: float) -> None:
        """Cancels and submits, and corrects the decisions to what was actually done.

        All submissions are saved in the ledger first, so that a crash cannot leave a glidein
        uncounted. Those that were never tried, or were refused, are taken out again afterwards.
        Nothing is submitted after `deadline`, which is a time.monotonic() value.
        """
        cancellations = Cancellations(self.ledger, self._jobs)
        for entry, cause in cancellations.choose_stuck():
            self.failures.append(self._backoff.pause_now(entry.kind, entry.shape, cause))
        for decision in decisions:
            decision.cancel = cancellations.choose_surplus(decision)
        work = [(decision, launch) for decision in decisions for launch in self.launches(decision)]
        unsubmitted = {launch.tag for _, launch in work}
        for decision, launch in work:
            entry = Entry(decision.kind, launch.shape, self.ledger.time, launch.count)
            self.ledger.entries[launch.tag] = entry
        try:
            self._save()
            failure = cancellations.carry_out(self._scheduler)
            self._submit(work, unsubmitted, deadline)
        finally:
            for decision, launch in work:
                if launch.tag in unsubmitted:
                    decision.start -= launch.count
                    del self.ledger.entries[launch.tag]
            if work:
                self._save()
            # `glideway stop` may have run during this cycle, and missed the newest glideins.
            if stop.is_stopped(self._client.state_dir) and self.ledger.entries:
                stop.remove_all(self._scheduler)
        if failure:
            raise failure

    def _tidy_up(self, snapshot: Snapshot) -> None:
        try:
            self._scheduler.tidy_up(snapshot, self.logs.folder)
        except SchedulerError as error:
            self._tidy_error.update(f"cannot tidy up after glideins: {error}")
        else:
            self._tidy_error.update(None)

    def _submit(
        self, work: list[tuple[Decision, Launch]], unsubmitted: set[str], end: float
    ) -> None:
        """Submits each launch, and takes its tag out of `unsubmitted` if its glideins may exist.

        A refusal skips the rest of that decision. Any other error ends all submission for this
        cycle, and the tag stays in the ledger, because the scheduler may have accepted the job.
        """
        halt, refused = None, set()
        for decision, launch in work:
            halt = halt or self._reason_to_halt(end)
            if halt:
                _overrule(decision, halt)
                continue
            if id(decision) in refused:
                continue
            make_private_folder(self.logs.folder)
            self._check_lock()
            unsubmitted.remove(launch.tag)
            try:
                self._scheduler.submit(launch)
            except RejectedError as error:
                unsubmitted.add(launch.tag)
                refused.add(id(decision))
                _overrule(decision, f"the scheduler refused: {error}")
                self.failures.append(
                    self._backoff.note_refusal(decision.kind, launch.shape, decision.limit)
                )
            except SchedulerError as error:
                halt = f"the scheduler did not confirm a submission: {error}"
                _overrule(decision, halt)

    def _reason_to_halt(self, deadline: float) -> str | None:
        if stop.is_stopped(self._client.state_dir):
            return stop.STOPPED
        if self._scheduler.runner.stopping:
            return "the client is stopping"
        return (
            "the allocation expired before all glideins were submitted"
            if time.monotonic() > deadline
            else None
        )

    def _find_blocker(self) -> str | None:
        """Why no glidein may be submitted at all: `glideway stop`, or a bad token or file."""
        if stop.is_stopped(self._client.state_dir):
            return stop.STOPPED
        try:
            pool_token.check(self._settings, time.time())
        except ConfigError as error:
            return str(error)
        return None

    def _caps(self) -> Caps:
        return Caps(self._settings, self.ledger, self._others)

    def _save(self) -> None:
        self._check_lock()
        ledger.save(self.ledger, self._client.state_dir)


def _overrule(decision: Decision, reason: str) -> None:
    """Replaces the limit that the planner found by what stopped the submission."""
    decision.limit, decision.backing_off = reason[:MAX_TEXT], False


class Cancellations:
    """Collects the glideins to cancel in one cycle, and cancels them in at most two calls.

    `jobs` must come from `tracking.our_jobs`, so that no other job can be cancelled.
    """

    def __init__(self, ledger: Ledger, jobs: Mapping[str, list[Job]]) -> None:
        self._ledger, self._jobs = ledger, jobs
        self._pending: list[Job] = []
        self._overdue: list[Job] = []

    def choose_stuck(self) -> Iterator[tuple[Entry, str]]:
        """Chooses the glideins that are long on hold, or far past their walltime.

        Yields each entry that was long on hold, with the cause, so that its kind and shape can be
        paused.
        """
        long_ago = self._ledger.time - STUCK_AFTER
        for tag, entry in self._ledger.entries.items():
            jobs = self._jobs.get(tag, [])
            if not entry.adopted:  # an adopted entry's walltime is only a guess
                due = long_ago - entry.shape.walltime
                self._overdue += [
                    j for j in jobs if j.state is State.RUNNING and 0 < j.started_at < due
                ]
            held = [job for job in jobs if job.state is not State.IDLE and is_waiting(job)]
            # Some schedulers cancel by holding and then deleting. Finish one that was interrupted.
            if held and entry.cancelled:
                self._pending += held
            elif held and entry.held_since is not None and entry.held_since < long_ago:
                self._pending += held
                entry.cancelled += sum(job.count for job in held)
                entry.held_since = None
                yield entry, "a glidein was stuck on hold in the queue"

    def choose_surplus(self, decision: Decision) -> int:
        """Chooses up to `decision.cancel` idle glideins, and returns how many it found.

        The newest go first, because they lose the least waiting time.
        """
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
        """Cancels the chosen glideins, and returns the scheduler's error if there was one.

        It does not raise, because a glidein that cannot be cancelled must not prevent submissions.
        """
        failure = None
        work = (scheduler.cancel_pending, self._pending), (scheduler.remove, self._overdue)
        for cancel, jobs in work:
            try:
                if jobs:
                    cancel(jobs)
            except SchedulerError as error:
                failure = error
        return failure
