"""Brings one submission's bill up to date with the queue, and with the scheduler's history.

It reads no log. Every change to a run refunds the old charge before it adds the new one.
"""

import math
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from glideway.client.glideins.accounting.charges import charge, refund
from glideway.client.glideins.ledger import Bill, Ledger, Run
from glideway.client.glideins.limits.holdings import Holdings
from glideway.client.glideins.tracking import has_started, is_waiting, left_at
from glideway.client.snapshot import Job, State

SLACK = 10  # seconds by which a scheduler's listings may differ on the time of one event


class Billing:
    """Updates a bill, which was last updated at `before`. The present is `ledger.billed_until`."""

    def __init__(self, ledger: Ledger, bill: Bill, holdings: Holdings, before: float) -> None:
        self._ledger, self._bill, self._holdings = ledger, bill, holdings
        self._before, self._now = before, ledger.billed_until
        self.changed: set[str] = set()  # the ids of the runs that need a record

    def follow(self, jobs: Sequence[Job], cancelled: int) -> None:
        """Takes in the submission's jobs. `cancelled` waiting ones were cancelled meanwhile."""
        bill = self._bill
        if jobs:
            bill.missed, bill.confirmed = None, True
            if (walltime := max(job.walltime for job in jobs)) > bill.shape.walltime:
                bill.shape = replace(bill.shape, walltime=walltime)
        live = {job.id for job in jobs if job.state is not State.ENDED}
        if live and bill.gone_by and bill.gone_by < self._now:
            bill.gone_by = None
        waiting = 0
        for job in jobs:
            if has_started(job):
                for name in _names(job):
                    self._running(name, job)
                    live.add(name)
            elif is_waiting(job) and (run := bill.runs.get(job.id)) and run.started:
                self._requeued(job.id, run)
            elif is_waiting(job):
                waiting += job.count
        for name, job in _ended(jobs, live):
            if name in bill.runs:
                self._ended(name, job)
            elif self._take_place(job) or job.started_at:
                self._ended(name, job)
                cancelled -= not job.started_at
        for name, run in bill.runs.items():
            if name not in live and (run.ended is None or run.requeued):
                cancelled -= run.requeued
                self._vanished(name, run, cancelled=cancelled >= 0)
        self._count_waiting(waiting, cancelled)

    def correct(self, history: Sequence[Job], live: set[str]) -> None:
        """Takes in the submission's jobs from the scheduler's history, after `follow`."""
        bill = self._bill
        for name, job in _ended(history, live):
            if name in bill.runs:
                self._ended(name, job)
            elif job.started_at > self._now:
                continue  # the reading showed it waiting, so the next one will miss it
            elif self._take_guess(job):
                self._ended(name, job)
            elif job.started_at and bill.guesses and self._left_unseen(job):
                self._drop_guesses(1)  # it was evicted before it left, or the clock was set
                self._ended(name, job)

    def stretch(self) -> None:
        """Widens the guesses of a submission that may have come and gone in this gap instead."""
        bill, longer = self._bill, self._guess()
        for place, guess in enumerate(bill.guesses):
            kept = max(guess, longer, key=_seconds)
            wider = replace(kept, gap=(min(bill.submitted, self._now), self._now))
            refund(self._ledger, bill.kind, guess)
            charge(self._ledger, bill.kind, wider)
            bill.guesses[place] = wider

    def guess_running(self, starts: Iterable[float]) -> None:
        """Takes over glideins that ran at the last reading, known only by their start."""
        for start in starts:
            self._add_guess(replace(self._guess(), started=start, ended=self._latest_end(start)))

    def _left_unseen(self, job: Job) -> bool:
        """Whether an ended job is neither older than the bill, nor among its waiting glideins."""
        bill = self._bill
        return bill.adopted_at <= job.ended_at and (not bill.waiting or job.ended_at < self._before)

    def _running(self, name: str, job: Job) -> None:
        old = self._bill.runs.get(name)
        if not old or not old.started:
            self._take_place(job)
        elif old.ended is None and _is_unchanged(old, job):
            return
        start = job.started_at or (old and old.started) or min(self._before, self._now)
        run = self._from_job(old, job, start)
        run.suspended |= job.state is not State.RUNNING
        run.logged = None
        self._put(name, run)

    def _requeued(self, name: str, run: Run) -> None:
        if run.ended is None:
            run = self._stopped(run)
        self._put(name, replace(run, requeued=True, settled=False))

    def _vanished(self, name: str, run: Run, *, cancelled: bool) -> None:
        if not run.requeued:
            self._put(name, self._stopped(run))
        else:  # it may have run once more
            again = 0 if cancelled else _seconds(self._guess())
            gap = self._before, self._now
            self._put(name, replace(run, requeued=False, earlier=run.earlier + again, gap=gap))

    def _ended(self, name: str, job: Job) -> None:
        old = self._bill.runs.get(name)
        if old and old.started is not None and not job.started_at:  # requeued, and then cancelled
            if old.ended is None or old.requeued:
                run = self._stopped(old) if old.ended is None else old
                self._put(name, replace(run, requeued=False, outcome=job.end_cause))
            return
        if old and old.started and max(job.started_at + SLACK, job.ended_at - SLACK) < old.started:
            return  # an earlier run
        if old and old.ended and not old.gap and job.started_at <= (old.started or 0) + SLACK:
            return  # it is known already
        run = self._from_job(old, job, job.started_at or None)
        run.ended, run.outcome = job.ended_at, job.end_cause
        if run.started is None:
            run.outcome = run.outcome or "cancelled"
        elif job.passage and job.passage.estimate:
            longest = self._bill.shape.walltime or math.inf
            run.ended = max(run.started, min(job.ended_at, run.started + longest))
            run.estimate = True
        elif job.ended_at < run.started - SLACK:  # the clock was set back while it ran
            run.ended, run.gap = run.started + self._bill.shape.walltime, (self._before, self._now)
            if old and old.gap and old.ended == run.ended:
                return
        self._put(name, run)

    def _from_job(self, old: Run | None, job: Job, start: float | None) -> Run:
        """A running glidein. Some queues show less of a job as it ends, so the most counts."""
        held = self._holdings.held(self._bill.kind, self._bill.shape, job)
        if not old:
            return Run(start, held.cpus, held.gpus, job.memory_mb, job.node)
        run = Run(
            start,
            max(held.cpus, old.cpus),
            max(held.gpus, old.gpus),
            job.memory_mb or old.memory_mb,
            job.node or old.node,
            earlier=old.earlier,
            suspended=old.suspended,
            logged=old.logged,
        )
        if start is not None and old.started is not None and start > old.started + SLACK:
            last_seen = self._before if old.ended is None else (old.gap or (old.ended,))[0]
            if start >= last_seen or old.requeued:  # if not, the scheduler only amended the start
                end = self._latest_end(old.started, old) if old.ended is None else old.ended
                run.earlier += max(0, min(start, end) - old.started)
        return run

    def _stopped(self, run: Run) -> Run:
        """The estimate for a glidein that ran at the last reading, and does not at this one."""
        end = self._latest_end(run.started or 0, run)
        return replace(run, ended=end, gap=(self._before, self._now))

    def _latest_end(self, start: float, run: Run | None = None) -> float:
        """The latest time at which a glidein that was there at the last reading can have ended."""
        bill, walltime = self._bill, self._bill.shape.walltime
        ends = [bill.gone_by] if bill.gone_by else []
        if walltime:
            ends.append((self._before if run and run.suspended else start) + walltime)
        if self._now >= self._before:  # if not, the clock does not say how much time has passed
            ends.append(self._now)
        return max(start, self._before, min(ends, default=0))

    def _guess(self) -> Run:
        """The estimate for a glidein that waited at the last reading, and is gone."""
        bill, start = self._bill, self._before
        held = self._holdings.expected(bill.kind, bill.shape)
        size = held.cpus, held.gpus, bill.shape.memory_mb
        gap = min(start, self._now), self._now
        return Run(start, *size, ended=self._latest_end(start), gap=gap)

    def _count_waiting(self, waiting: int, cancelled: int) -> None:
        """Makes a guess for each waiting glidein that is gone, and drops any that is back."""
        bill = self._bill
        gone, bill.waiting = bill.waiting - waiting, waiting
        self._drop_guesses(-gone)
        for place in range(gone):
            guess = self._guess()
            if place < cancelled:
                guess.started, guess.ended, guess.outcome = None, self._now, "cancelled"
            self._add_guess(guess)

    def _take_place(self, job: Job) -> bool:
        """Counts off the glidein that a job with a new id is. False if none was expected."""
        bill = self._bill
        if self._take_guess(job):
            return True
        if 0 < job.ended_at < bill.adopted_at - SLACK:
            return False
        if not job.started_at and bill.waiting <= 0:
            return False
        bill.waiting -= 1
        return True

    def _take_guess(self, job: Job) -> bool:
        """Drops the guess that stood for a job, if there is one."""
        fitting = [guess for guess in self._bill.guesses if _stands_for(guess, job)]
        if not fitting:
            return False
        self._drop(
            min(
                fitting,
                key=lambda guess: (
                    (guess.started is None) != (not job.started_at),
                    guess.started != job.started_at,
                    _seconds(guess),
                ),
            )
        )
        return True

    def _drop_guesses(self, count: int) -> None:
        for guess in sorted(self._bill.guesses, key=_seconds)[:count] if count > 0 else ():
            self._drop(guess)

    def _add_guess(self, guess: Run) -> None:
        self._bill.guesses.append(guess)
        charge(self._ledger, self._bill.kind, guess)

    def _drop(self, guess: Run) -> None:
        self._bill.guesses.remove(guess)
        refund(self._ledger, self._bill.kind, guess)

    def _put(self, name: str, run: Run) -> None:
        bill = self._bill
        if (old := bill.runs.get(name)) == run:
            return
        if old:
            refund(self._ledger, bill.kind, old)
        charge(self._ledger, bill.kind, run)
        bill.runs[name] = run
        self.changed.add(name)


def _names(job: Job) -> list[str]:
    """An id for each of the tasks that a job stands for."""
    return [job.id, *(f"{job.id}#{place}" for place in range(1, job.count))]


def _ended(jobs: Iterable[Job], live: set[str]) -> list[tuple[str, Job]]:
    """The tasks whose end is known, by id. Those that ran come first, in the order of time."""
    ended = [job for job in jobs if job.state is State.ENDED and job.ended_at]
    ended.sort(key=lambda job: (not job.started_at, job.ended_at))
    return [(name, job) for job in ended for name in _names(job) if name not in live]


def _is_unchanged(run: Run, job: Job) -> bool:
    return (
        job.started_at == run.started
        and job.cpus <= run.cpus
        and job.gpus <= run.gpus
        and job.node in ("", run.node)
        and (job.state is State.RUNNING or run.suspended)
    )


def _stands_for(guess: Run, job: Job) -> bool:
    if job.state is not State.ENDED:
        return guess.started == job.started_at
    assert guess.gap
    return guess.gap[0] - SLACK <= left_at(job) <= guess.gap[1] + 1


def _seconds(run: Run) -> float:
    return 0 if run.started is None or run.ended is None else run.ended - run.started
