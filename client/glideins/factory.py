"""Submits and cancels a site's glideins. No other part of a cycle changes the queue."""

import logging
import time
from collections.abc import Callable

from msgspec.structs import replace

from glideway.client.glideins import ledger, pool, problems, stop, tracking
from glideway.client.glideins.accounting.bookkeeper import Bookkeeper
from glideway.client.glideins.activity import outlasting
from glideway.client.glideins.backoff import REFUSED, BackoffRules
from glideway.client.glideins.budgets import copies
from glideway.client.glideins.budgets.enforcer import BudgetEnforcer
from glideway.client.glideins.cancellations import Cancellations
from glideway.client.glideins.gateways import problems as gateways
from glideway.client.glideins.hooks import calling
from glideway.client.glideins.ledger import Entry
from glideway.client.glideins.limits.caps import Caps, other_pilots
from glideway.client.glideins.limits.fitting import Fit, fit_all
from glideway.client.glideins.limits.holdings import Holdings, forget_excess
from glideway.client.glideins.limits.shared import SharedCaps
from glideway.client.glideins.logs import Logs, log_folder
from glideway.client.glideins.planner import plan
from glideway.client.glideins.submissions import new_launch
from glideway.client.glideins.supply import KindAndShape, describe_supply, describe_workers
from glideway.client.glideins.tracking import is_live, is_waiting
from glideway.client.schedulers import resolve
from glideway.client.schedulers.base import Scheduler
from glideway.client.schedulers.launch import Launch
from glideway.client.snapshot import Job, Node, Snapshot
from glideway.common.allocation.sizing import allows
from glideway.common.allocation.tags import tag_prefix
from glideway.common.errors import RejectedError, SchedulerError
from glideway.common.messages.fields import MAX_TEXT
from glideway.common.messages.glideins import Allocation, Decision, Failure, Grant, Shape, Supply
from glideway.common.messages.problems import Code, Problem, problem
from glideway.common.messages.usage import GlideinRecord
from glideway.common.retry import ErrorLatch
from glideway.common.storage.sqlite import make_private_folder

log = logging.getLogger(__name__)


class Factory:
    """Manages one site's glideins. A cycle calls `observe`, `supply`, `decide` and `act`.

    The methods block. `check_lock` must raise if another client may have taken over the state
    folder. It is called before each submission and before the ledger is saved. `shared` is for a
    site that shares its client with others.
    """

    def __init__(
        self, scheduler: Scheduler, check_lock: Callable[[], None], shared: SharedCaps | None = None
    ) -> None:
        self._scheduler, self._check_lock, self._shared = scheduler, check_lock, shared
        self._client = client = scheduler.settings
        assert client.glideins
        self._settings, self._site = client.glideins, client.required_site()
        self._workers = describe_workers(self._settings, self._site)
        self.ledger = copies.load_ledger(client)
        self._owner = pool.owner_of(client)
        self.logs = Logs(log_folder(client), self._owner, self.ledger.own_tags())
        problems.check_scheduler(client, self.ledger)
        self.ledger.scheduler = resolve(client.scheduler)
        self._fits = {name: Fit(kind) for name, kind in self._settings.partitions.items()}
        self._nodes: list[Node] | None = None  # as they were last read
        self._backoff = BackoffRules(self.ledger, self._settings, client.interval)
        self.budgets = BudgetEnforcer(scheduler, self.ledger)
        self._jobs: dict[str, list[Job]] = {}
        self._others: list[Job] = []
        self._doubtful: list[Job] = []  # glideins that may be ours or another pool's
        self._serving = False  # an allocation has shown that no other client serves in our place
        self._tidy_error = ErrorLatch(log, "tidying up after glideins works again")
        self._history = ErrorLatch(log, "the scheduler's history is readable again")
        self._blockers: list[Problem] = []
        self._warnings: list[Problem] = []
        self._of_tokens: list[Problem] = []
        self._of_gateways: list[Problem] = []
        self._unconfirmed: list[Problem] = []  # of the latest act()
        self._resumed = False  # the back-offs are cleared, but that is not yet saved
        self._retiring = False
        self._demand_ages: dict[KindAndShape, float] = {}  # by the latest allocation
        self._elapsed = 0.0  # between the last two readings of the queue
        self.failures: list[Failure] = []  # since the latest observe()
        self.budgets.note_moves(shared.moved.charged_elsewhere(self._site) if shared else {})
        self._count_for_client(observed=False)

    def observe(self, snapshot: Snapshot, *, dry_run: bool = False) -> None:
        """Updates the ledger from a reading of the queue. A dry run touches no logs."""
        books = Bookkeeper(self.ledger, self._scheduler, self.logs, snapshot, self._history)
        books.open_bills()
        if not dry_run:
            self._tidy_up(snapshot)
            self.logs.scan()
            for tag in stop.take_removed_tags(self._client.state_dir):
                if entry := self.ledger.entries.get(tag):
                    entry.seen = entry.removed = True
        is_first = not self.ledger.time
        self._elapsed = max(0, snapshot.time - self.ledger.time)
        ended = tracking.reconcile(self.ledger, snapshot, self._settings, self._owner, self.logs)
        self._jobs = tracking.our_jobs(snapshot, self._owner, self.ledger.entries)
        self._others = other_pilots(snapshot.jobs, self._settings, self.ledger)
        self._doubtful = self._owner.doubtful(snapshot.jobs, self.ledger.entries)
        counted = {job.id for job in self._others}
        self._others += [job for job in self._doubtful if job.id not in counted]
        self.failures = self._backoff.note_endings(ended)
        outlasting.note_kills(self.ledger, [(entry, ending.outlasted) for entry, ending in ended])
        self.check()
        self._fit_kinds(snapshot)
        holdings = Holdings(self.ledger, self._fits)
        holdings.observe(self._jobs)
        tags = {*self.ledger.entries, *self.ledger.bills}
        books.update(tracking.our_jobs(snapshot, self._owner, tags), holdings, dry_run=dry_run)
        self._fits = self.budgets.observe(self._fits, self._jobs, self._owner, is_first=is_first)
        self._workers = describe_workers(self._settings, self._site, self._fits)
        if not dry_run:
            self.logs.tidy(self.ledger.entries)
        for tag, entry in self.ledger.entries.items():
            jobs = filter(is_waiting, self._jobs.get(tag, []))
            if reason := next((job.never_starts for job in jobs if job.never_starts), None):
                self._note_hopeless(entry.kind, entry.shape, reason)
        self._count_for_client(observed=True)

    def check(self) -> None:
        """Takes up the admin's commands, and checks the token and files. It needs no queue."""
        now, shared = time.time(), self._scheduler.shares_files
        self._unconfirmed = []
        self.budgets.take_notes()
        self._blockers = problems.blockers(self._client, now)
        self._warnings = problems.token_warnings(
            self._settings, self.ledger, now, shares_files=shared
        )
        self._of_tokens = gateways.of_tokens(self._settings, now)
        if stop.is_resumed(self._client.state_dir):
            self._resumed = True
            self.ledger.clear_backoffs()
            self.ledger.kills = {}
            forget_excess(self.ledger, self._settings)

    def problems(self) -> list[Problem]:
        """What keeps glideins from starting or retiring, or soon will. The gravest comes first."""
        found = [*self._blockers, *self._unconfirmed, *self._warnings]
        jobs = (job for each in self._jobs.values() for job in each)
        if self._retiring and (deaf := stop.unreachable(jobs, self.ledger.entries)):
            found.append(problem(Code.RETIRING, stop.describe_unreachable(deaf)))
        if self._doubtful:
            found.append(problem(Code.UNKNOWN_POOL, stop.describe_doubtful(self._doubtful)))
        found += self.budgets.problems()
        found += gateways.gravest_first([*self._of_tokens, *self._of_gateways])
        found += [f.problem for f in self._fits.values() if f.problem and not f.kind.gateway]
        found += problems.on_hold(self.ledger) + problems.not_in_queue(self.ledger)
        found += outlasting.problems(self.ledger, self._settings.partitions)
        return found + problems.backoffs(self.ledger, self._settings.partitions)

    def supply(self) -> Supply:
        """The site's supply. It offers no kinds while something blocks all submission."""
        caps, interval = self._caps(), self._client.interval
        supply = describe_supply(
            self.ledger, self._settings, caps, self._backoff, interval, self._workers
        )
        return replace(supply, offers=[]) if self._blockers else supply

    def decide(self, allocation: Allocation) -> list[Decision]:
        """Plans what to start and cancel, without touching the queue.

        An allocation counts only if it answers the ledger's current id and serial number. The
        serial rises whenever glideins are granted, so the same allocation cannot start glideins
        twice.
        """
        if (allocation.ledger, allocation.serial) != (self.ledger.id, self.ledger.serial):
            pause = "the allocation answers an earlier request, and is ignored"
            allocation = Allocation(ledger="", serial=0, valid_for=0, pause=pause)
        self._serving |= not allocation.pause
        self._retiring = allocation.retire or any(p.code == Code.RETIRING for p in self._blockers)
        if self._blockers or self._retiring:
            reason = self._blockers[0].message if self._blockers else allocation.pause
            grants = [replace(grant, start=0, demand_age=0) for grant in allocation.grants]
            if self._retiring:
                grants = [Grant(e.kind, e.shape, 0, 0) for e in self.ledger.entries.values()]
            allocation = replace(allocation, grants=grants, pause=reason, counted={})
        self._note_demand(allocation)
        if not self._blockers and not self._retiring:
            unwanted = [key for key, age in self._demand_ages.items() if not age]
            self._backoff.release(allocation.claimed, unwanted)
            self._backoff.note_demand(allocation.counted)
        for grant in allocation.grants:
            # Each amount may be within the largest node's, and yet no node has them all.
            fit = self._fits.get(grant.kind)
            asked = grant.start and fit and fit.offered and allows(fit.kind.sizing, grant.shape)
            if fit and asked and (obstacle := fit.obstacle(grant.shape)):
                self._note_hopeless(grant.kind, grant.shape, obstacle)
        if any(grant.start for grant in allocation.grants):
            self.ledger.serial += 1
        caps = self._caps()
        decisions = plan(self.ledger, self._settings, caps, self._backoff, allocation)
        if self._shared:
            self._shared.note_plan(self._site, caps.used(), decisions)
        return decisions

    def launches(self, decision: Decision) -> list[Launch]:
        """A decision's submissions, each with a new tag: one array, or one for each glidein."""
        if not decision.start or not (shape := decision.shape):
            return []
        kind = self._fits[decision.kind].kind
        as_array = kind.arrays and self._scheduler.has_arrays
        counts = [decision.start] if as_array else [1] * decision.start
        return [new_launch(self._scheduler, decision.kind, kind, shape, count) for count in counts]

    def act(self, decisions: list[Decision], deadline: float) -> None:
        """Cancels and submits, and corrects the decisions to what was actually done.

        All submissions are saved in the ledger first, so that a crash cannot leave a glidein
        uncounted. Those that were never tried, or were refused, are taken out again afterwards.
        Nothing is submitted after `deadline`, which is a time.monotonic() value.
        """
        cancellations = Cancellations(self.ledger, self._jobs)
        self.failures += map(self._backoff.note_stuck, cancellations.choose_stuck())
        for decision in decisions:
            decision.cancel = cancellations.choose_surplus(decision)
        cancellations.note_wanted()
        if self._retiring:
            cancellations.choose_held()
        work = [(decision, launch) for decision in decisions for launch in self.launches(decision)]
        # Kinds whose submissions went unconfirmed come last, so that they hold up no other.
        entries = self.ledger.entries.values()
        doubtful = {entry.kind for entry in entries if not (entry.seen or entry.accepted_as)}
        work.sort(key=lambda pair: pair[0].kind in doubtful)
        unsubmitted = {launch.tag for _, launch in work}
        for decision, launch in work:
            entry = Entry(decision.kind, launch.shape, self.ledger.time, launch.count)
            entry.demand_age = self._demand_ages.get((entry.kind, entry.shape), 0)
            entry.probe = bool(decision.counted and decision.counted.probe)
            entry.can_retire = launch.can_retire and not self._settings.start_script
            entry.gateway = launch.kind.gateway or ""
            self.ledger.entries[launch.tag] = entry
            self.ledger.budgets.last_submitted[entry.kind] = self.ledger.time
        try:
            self._save()
            not_asked = self._ask_to_retire()
            failure = cancellations.carry_out(self._scheduler) or not_asked
            self._submit(work, unsubmitted, deadline)
        finally:
            for decision, launch in work:
                if launch.tag in unsubmitted:
                    decision.start -= launch.count
                    del self.ledger.entries[launch.tag]
            if work:
                self._save()
            # `glideway stop` or `retire` may have run meanwhile, and missed the newest glideins.
            if stop.is_stopped(self._client.state_dir) and self.ledger.entries:
                stop.remove_all(self._scheduler)
            elif work and stop.is_retiring(self._client.state_dir):
                stop.retire_all(self._scheduler)
        if failure:
            raise failure

    def hand_over_records(self, keep: Callable[[list[GlideinRecord]], None]) -> None:
        """Empties the outbox once `keep` has stored it. After a crash, `keep` gets it again."""
        if self.ledger.outbox:
            keep(list(self.ledger.outbox.values()))
            self.ledger.outbox.clear()
            self._save()

    def _note_demand(self, allocation: Allocation) -> None:
        """Notes in each entry how long jobs have been waiting for it, and whether it is a probe.

        A job may be old and yet new to the demand, so an entry's `demand_age` grows no faster than
        time passes.
        """
        ages = {(grant.kind, grant.shape): grant.demand_age for grant in allocation.grants}
        self._demand_ages = ages
        probing = {kind for kind, counted in allocation.counted.items() if counted.probe}
        for entry in self.ledger.entries.values():
            age = ages.get((entry.kind, entry.shape), 0)
            entry.demand_age = min(age, entry.demand_age + self._elapsed)
            entry.probe |= entry.kind in probing and entry.waiting > 0 and not age

    def _fit_kinds(self, snapshot: Snapshot) -> None:
        if snapshot.nodes is not None:
            self._nodes = snapshot.nodes
        self._of_gateways = gateways.of_glideins(self.ledger, self._jobs)
        fits = fit_all(self._scheduler, replace(snapshot, nodes=self._nodes))
        self._fits = gateways.withhold(fits, [*self._of_gateways, *self._of_tokens])

    def _note_hopeless(self, kind: str, shape: Shape, reason: str) -> None:
        """Pauses a shape, which cancels its waiting glideins. A known cause needs no pause."""
        explained = kind in self._fits and not self._fits[kind].offered
        if not explained and (failure := self._backoff.note_hopeless(kind, shape, reason)):
            self.failures.append(failure)

    def _ask_to_retire(self) -> SchedulerError | None:
        """Asks each glidein once while the site retires. Returns the scheduler's error."""
        unasked = {tag: e for tag, e in self.ledger.entries.items() if not e.retiring}
        jobs = [job for tag in unasked for job in self._jobs.get(tag, []) if is_live(job)]
        if not self._retiring or not jobs:
            return None
        try:
            with calling("ask_to_retire"):
                self._scheduler.ask_to_retire(jobs, self.logs.folder)
        except SchedulerError as error:
            return SchedulerError(f"cannot ask glideins to retire: {error}")
        for job in jobs:
            unasked[job.label].retiring = True
        self._save()
        return None

    def _tidy_up(self, snapshot: Snapshot) -> None:
        """Lets the adapter tidy up. It is shown no other pool's glideins."""
        known, glidein = {*self.ledger.own_tags(), *self.ledger.ended}, tag_prefix(None)
        jobs = [
            job
            for job in snapshot.jobs
            if not job.label.startswith(glidein) or self._owner.owns(job.label, known)
        ]
        try:
            with calling("tidy_up"):
                self._scheduler.tidy_up(replace(snapshot, jobs=jobs), self.logs.folder)
        except SchedulerError as error:
            self._tidy_error.update(f"cannot tidy up after glideins: {error}")
        else:
            self._tidy_error.update(None)

    def _submit(
        self, work: list[tuple[Decision, Launch]], unsubmitted: set[str], end: float
    ) -> None:
        """Submits each launch, and takes its tag out of `unsubmitted` if its glideins may exist.

        A refusal skips the rest of that decision. After any other error the tag stays in the
        ledger, because the scheduler may have accepted the job, and the kind submits no more in
        this cycle. A second such error ends all submission.
        """
        halt, refused = None, set()
        failed: dict[str, str] = {}  # by kind
        for decision, launch in work:
            halt = halt or self._reason_to_halt(end)
            if reason := failed.get(decision.kind, halt):
                _overrule(decision, reason)
                continue
            if id(decision) in refused:
                continue
            make_private_folder(self.logs.folder)
            self._check_lock()
            unsubmitted.remove(launch.tag)
            try:
                with calling("submit"):
                    job_id = self._scheduler.submit(launch)
                self.ledger.entries[launch.tag].accepted_as = str(job_id)[:100]
            except RejectedError as error:
                unsubmitted.add(launch.tag)
                refused.add(id(decision))
                _overrule(decision, f"{REFUSED}: {error}")
                self.failures.append(
                    self._backoff.note_refusal(decision.kind, launch.shape, decision.limit)
                )
            except SchedulerError as error:
                reason = f"the scheduler did not confirm a submission: {error}"
                halt, failed[decision.kind] = reason if failed else None, reason
                _overrule(decision, reason)
                self._unconfirmed.append(problem(Code.GLIDEIN_ERROR, reason, decision.kind))

    def _reason_to_halt(self, deadline: float) -> str | None:
        if order := stop.admins_order(self._client.state_dir):
            return order.message
        if self._scheduler.runner.stopping:
            return "the client is stopping"
        return (
            "the allocation expired before all glideins were submitted"
            if time.monotonic() > deadline
            else None
        )

    def _caps(self) -> Caps:
        neighbours = self._shared.neighbours(self._site) if self._shared else None
        balances = self.budgets.balances()
        return Caps(self._settings, self.ledger, self._others, self._fits, balances, neighbours)

    def _count_for_client(self, *, observed: bool) -> None:
        if self._shared:
            used = Caps(self._settings, self.ledger, self._others, self._fits).used()
            self._shared.note(self._site, used, self.ledger.entries, observed=observed)

    def _save(self) -> None:
        self._check_lock()
        self.budgets.note_reserved()
        ledger.save(self.ledger, self._client.state_dir)
        self.budgets.save_copies()
        if self._serving and self._owner.since is None:
            self._owner = pool.note_serving(self._client, self.ledger.time)
        if self._resumed:
            stop.set_resumed(self._client.state_dir, False)
            self._resumed = False


def _overrule(decision: Decision, reason: str) -> None:
    """Replaces the limit that the planner found by what stopped the submission."""
    decision.limit, decision.backing_off = reason[:MAX_TEXT], False
