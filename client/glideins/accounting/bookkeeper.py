"""Keeps the ledger's bills, charges and outbox, from one reading of the queue to the next."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from enum import Enum, auto
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from glideway.client.glideins import tracking
from glideway.client.glideins.accounting import charges, removals
from glideway.client.glideins.accounting.billing import Billing
from glideway.client.glideins.accounting.log_match import find_logs
from glideway.client.glideins.accounting.records import UNNAMED, to_record
from glideway.client.glideins.hooks import calling
from glideway.client.glideins.ledger import Bill, Entry, Ledger, Run
from glideway.client.glideins.limits.holdings import Holdings, enforced_walltime
from glideway.client.glideins.logs import Logs
from glideway.client.schedulers.base import PartialHistoryError, Scheduler
from glideway.client.snapshot import Job, Snapshot
from glideway.common.errors import SchedulerError
from glideway.common.messages.glideins import Shape
from glideway.common.retry import ErrorLatch

LAG = 900  # seconds by which a scheduler's history, or a log, may lag behind a glidein's end
# While the history fails, an estimate stands only after both this time and this many tries.
_FAILING_SECONDS = 86400
_FAILING_TRIES = 10
_MARGIN = 120  # seconds of history from before the reading that last showed a glidein
_KEPT_WHILE_LISTED = 3700  # seconds; more than a clock may be set back
_TIME_TO_END = 300  # seconds that a scheduler may take to end a job that it was told to remove


class _Answer(Enum):
    """What came of asking for the scheduler's history."""

    MISSING = auto()  # it was not asked, or it failed
    KEEPS_NONE = auto()
    PARTIAL = auto()  # older jobs may have been deleted from it
    WHOLE = auto()


class Bookkeeper:
    """Takes in one reading: `open_bills` before `tracking.reconcile`, `update` after."""

    def __init__(
        self,
        ledger: Ledger,
        scheduler: Scheduler,
        logs: Logs,
        snapshot: Snapshot,
        errors: ErrorLatch,
    ) -> None:
        self._history_error = errors
        self._ledger, self._scheduler, self._logs = ledger, scheduler, logs
        self._now, self._before = snapshot.time, ledger.billed_until or ledger.time
        self._lists_all_runs = 0 < snapshot.ended_whole_since <= self._before <= self._now
        self._inherited: dict[str, list[float]] = {}  # by tag: the starts of running glideins

    def open_bills(self) -> None:
        """Opens a bill for each entry that has none: a new one, or one from a format-1 ledger."""
        own = self._ledger.own_tags()
        for tag, entry in self._ledger.entries.items():
            if tag in own and tag not in self._ledger.bills:
                self._ledger.bills[tag] = bill = _bill_for(entry, self._before)
                bill.waiting = entry.waiting
                walltime = enforced_walltime(self._scheduler, entry.kind, entry.shape.walltime)
                bill.shape = replace(entry.shape, walltime=walltime)
                self._inherited[tag] = entry.started

    def update(self, jobs: Mapping[str, list[Job]], holdings: Holdings, *, dry_run: bool) -> None:
        """Updates the bills and charges, and fills the outbox. `jobs` are our own, by tag."""
        ledger = self._ledger
        charges.advance(ledger, self._now)
        self._adopt(jobs)
        cancelled = self._take_removals(dry_run=dry_run)
        billings = {}
        for tag, bill in ledger.bills.items():
            billings[tag] = billing = Billing(ledger, bill, holdings, self._before)
            billing.guess_running(self._inherited.get(tag, ()))
            if tag not in jobs and self._may_arrive(bill, self._before):
                billing.stretch()
            if tag in jobs and self._lists_all_runs:  # Slurm shows a cancelled array as one job
                cancelled[tag] = max(cancelled[tag], bill.waiting)
            billing.follow(jobs.get(tag, []), cancelled[tag])
            if bill.missed is not None:
                bill.missed += 1
        doubtful = {tag: bill for tag, bill in ledger.bills.items() if _doubts(bill)}
        answer, history = self._ask_history(list(doubtful.values()))
        for tag, found in history.items():
            if tag in doubtful:
                live = {job.id for job in jobs.get(tag, []) if tracking.is_live(job)}
                billings[tag].correct(found, live)
        for tag, bill in list(ledger.bills.items()):
            changed = billings[tag].changed
            if tag in doubtful:
                changed |= self._settle(bill, answer)
            self._send(tag, bill, changed)
            if tag not in ledger.entries and self._is_closed(bill, jobs.get(tag, [])):
                del ledger.bills[tag]

    def _is_closed(self, bill: Bill, listed: list[Job]) -> bool:
        """Whether a bill can go. Lately ended jobs keep it, or they could be charged again."""
        return (
            not bill.guesses
            and all(run.settled for run in bill.runs.values())
            and all(job.ended_at < self._now - _KEPT_WHILE_LISTED for job in listed)
        )

    def _adopt(self, jobs: Mapping[str, list[Job]]) -> None:
        """Opens bills for the tags that only the queue knows, as after a lost ledger."""
        client = self._scheduler.settings
        assert client.glideins
        for tag in jobs.keys() - self._ledger.bills.keys():
            first = jobs[tag][0]
            if not (entry := self._ledger.entries.get(tag)):
                if not any(job.started_at and job.ended_at > self._before for job in jobs[tag]):
                    continue  # its bill may have been closed already
                site = client.required_site()
                entry = tracking.adopt(tag, first, client.glideins, site, self._now)
            self._ledger.bills[tag] = bill = _bill_for(entry, self._now)
            walltime = first.walltime or entry.shape.walltime
            bill.shape = Shape(first.cpus, first.memory_mb, gpus=first.gpus, walltime=walltime)

    def _take_removals(self, *, dry_run: bool) -> Counter[str]:
        """Notes when `glideway stop` ran. Returns how many waiting glideins were cancelled."""
        cancelled: Counter[str] = Counter()
        state_dir = self._scheduler.settings.state_dir
        for removal in removals.since(state_dir, self._before, self._now, dry_run=dry_run):
            cancelled.update(removal.waiting)
            emptied = set(removal.emptied)
            for tag in (emptied | removal.waiting.keys()) & self._ledger.bills.keys():
                bill = self._ledger.bills[tag]
                bill.missed, bill.confirmed = None, True  # the command's reading showed it
                if tag in emptied:
                    bill.gone_by = min(removal.time + _TIME_TO_END, bill.gone_by or math.inf)
        return cancelled

    def _may_arrive(self, bill: Bill, time: float) -> bool:
        """Whether a submission that no reading until `time` has shown may still reach the queue."""
        return bill.missed is not None and (
            bill.missed < tracking.UNCONFIRMED_READINGS
            or time - bill.submitted < tracking.UNCONFIRMED_SECONDS
        )

    def _age(self, run: Run) -> float:
        """How long ago a glidein's end was noticed. A clock that is set back makes it older."""
        return abs(self._now - (run.gap[1] if run.gap else run.ended or 0))

    def _ask_history(self, bills: list[Bill]) -> tuple[_Answer, dict[str, list[Job]]]:
        """Returns the scheduler's history by tag, if it is time to ask about these bills.

        It is asked at once about a glidein, then at doubling intervals, and again after `LAG`.
        """
        due, since = False, self._now
        for bill in bills:
            for run in _doubts(bill):
                assert run.gap
                since, waited = min(since, *run.gap), abs(self._now - bill.asked_at)
                age = self._age(run)
                due |= waited >= min(age / 2, LAG) or age - waited < LAG <= age
        if not due:
            return _Answer.MISSING, {}
        for bill in bills:
            bill.asked_at = self._now
        try:
            with calling("read_history"):
                found = self._scheduler.read_history(since - _MARGIN)
            answer = _Answer.KEEPS_NONE if found is None else _Answer.WHOLE
        except PartialHistoryError as partial:
            answer, found = _Answer.PARTIAL, partial.jobs
        except SchedulerError as error:
            self._history_error.update(f"some glideins' times stay estimates for now: {error}")
            for bill in bills:
                bill.failures += 1
            return _Answer.MISSING, {}
        self._history_error.update(None)
        history = defaultdict(list)
        for job in found or ():
            history[job.label].append(job)
        return answer, history

    def _settle(self, bill: Bill, answer: _Answer) -> set[str]:
        """Lets the estimates stand that nothing will correct. Returns the guesses' new names."""

        def stands(run: Run) -> bool:
            if answer is _Answer.MISSING:
                return self._age(run) >= _FAILING_SECONDS and bill.failures >= _FAILING_TRIES
            return self._age(run) >= LAG

        for run in bill.runs.values():
            if run.gap and not run.requeued and not run.settled and stands(run):
                run.settled, run.logged = True, None
        if self._may_arrive(bill, self._now):
            return set()
        named: set[str] = set()
        number = sum(name.startswith(UNNAMED) for name in bill.runs)
        guesses, bill.guesses = bill.guesses, []
        for guess in guesses:
            if answer is not _Answer.KEEPS_NONE and not stands(guess):
                bill.guesses.append(guess)
                continue
            if not bill.confirmed and answer is _Answer.WHOLE:  # it never reached the scheduler
                charges.refund(self._ledger, bill.kind, guess)
                guess.started, guess.outcome = None, "lost"
            elif answer is _Answer.WHOLE and bill.missed is None and _only_waited(guess):
                charges.refund(self._ledger, bill.kind, guess)  # qacct lists only what ran
                guess.started, guess.outcome = None, "cancelled"
            named.add(name := f"{UNNAMED}{number + len(named) + 1}")
            bill.runs[name] = guess
        return named

    def _send(self, tag: str, bill: Bill, changed: set[str]) -> None:
        """Puts the changed runs into the outbox, and those whose log has come late."""
        ended = {n: r for n, r in bill.runs.items() if r.ended is not None and not r.settled}
        unread = {n: r for n, r in ended.items() if r.started and not (r.logged or r.requeued)}
        files = self._log_files.get(tag, []) if unread else []
        for name, ending in find_logs(tag, bill, list(unread), files):
            unread[name].logged = ending.outcome, ending.node, ending.activity
            changed.add(name)
        for name in sorted(changed):
            run = bill.runs[name]
            if name.startswith(UNNAMED) and not run.logged:
                run.outcome = run.outcome or ("vanished" if bill.missed is None else "lost")
            record = to_record(tag, name, bill, run)
            self._ledger.outbox[record.id] = record
        for name, run in ended.items():
            complete = run.logged or run.started is None or self._age(run) >= LAG
            if name.startswith(UNNAMED) or (complete and not run.gap and not run.requeued):
                run.settled, run.logged = True, None

    @cached_property
    def _log_files(self) -> dict[str, list[Path]]:
        return self._logs.by_tag()


def _bill_for(entry: Entry, now: float) -> Bill:
    bill = Bill(entry.kind, entry.shape, entry.submitted_at)
    if entry.seen:
        bill.adopted_at = now
    else:
        bill.missed, bill.confirmed = 0, bool(entry.accepted_as)
    return bill


def _only_waited(guess: Run) -> bool:
    """Whether no reading showed it running, so that its start is only that of the gap."""
    return guess.gap is not None and guess.started == guess.gap[0]


def _doubts(bill: Bill) -> list[Run]:
    """The glideins that have left the queue, and whose times the scheduler may yet give."""
    runs = [run for run in bill.runs.values() if run.gap and not run.settled and not run.requeued]
    return runs + bill.guesses
