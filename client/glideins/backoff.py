"""Back-off: stops submitting a kind and shape whose glideins keep failing.

After three failures the kind and shape is paused. After the pause, one glidein at a time is
submitted as a retry. Each failed retry doubles the pause, and a good one ends the back-off.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from glideway.client.glidein_settings import GlideinSettings
from glideway.client.glideins.ledger import BackoffState, Entry, Ledger
from glideway.client.glideins.logs import Ending
from glideway.common.config.units import format_duration
from glideway.common.messages.fields import MAX_TEXT
from glideway.common.messages.glideins import MAX_LOG_TAIL, Counted, Failure, Shape

FAILURES_TO_PAUSE = 3
FIRST_PAUSE_INTERVALS = 5
LONGEST_PAUSE = 3600
REFUSED = "the scheduler refused"  # how the cause of a refusal begins
HOPELESS = "a glidein would have waited for ever"  # and that of `note_hopeless`
_EARLY_DEATH = 300  # seconds, like the other times
_FORGET_AFTER = 86400
_CAUSES = {
    "unhealthy": "failed a health check or its set-up",
    "unjoined": "never joined the pool",
    "unclaimed": "was never claimed, though jobs that fit were idle",
    "unknown": "died early",
    "cancelled": "was cancelled from outside, and never started",
    "vanished": (
        "left the queue with no sign of a start: it was cancelled from outside, "
        "or its node cannot write in `log_dir`"
    ),
    "lost": "was submitted, but never showed in the queue",
}


def with_remedy(text: str) -> str:
    """A message about a back-off or refusal, with the command that ends it. It fits a `Text`."""
    remedy = "; `glideway resume` clears it"
    return text[: MAX_TEXT - len(remedy)] + remedy


class BackoffRules:
    """Applies the back-off rules to the states in `ledger.health`, and updates them.

    The time is always that of the ledger's latest reading of the queue.
    """

    def __init__(self, ledger: Ledger, settings: GlideinSettings, interval: float) -> None:
        self._ledger, self._settings, self._interval = ledger, settings, interval

    def note_endings(self, ended: Sequence[tuple[Entry, Ending]]) -> list[Failure]:
        """Counts the glideins that ended, and returns one Failure per failing kind and shape."""
        groups = defaultdict(list)
        for entry, ending in ended:
            if not entry.removed:
                groups[entry.kind, entry.shape].append((entry, ending))
        failures = [self._note_group(kind, shape, each) for (kind, shape), each in groups.items()]
        self.release()
        return [failure for failure in failures if failure]

    def pause_now(self, kind: str, shape: Shape, cause: str) -> Failure:
        """Pauses a kind and shape at once, without waiting for more failures."""
        self._fail(kind, shape, cause, FAILURES_TO_PAUSE)
        return Failure(self._ledger.time, kind, shape, cause[:MAX_TEXT])

    def note_stuck(self, entry: Entry) -> Failure:
        """Counts an entry's glideins on hold as failed."""
        cause = "a glidein was stuck on hold in the queue"
        self._fail(entry.kind, entry.shape, cause, entry.held)
        return Failure(self._ledger.time, entry.kind, entry.shape, cause, entry.held)

    def note_hopeless(self, kind: str, shape: Shape, reason: str) -> Failure | None:
        """Pauses a kind and shape that cannot start, unless it is paused already.

        Only a person can change that, so the pause is from an hour to a day long.
        """
        if (state := self._find(kind, shape)) and self._ledger.time < state.resume_at:
            return None
        cause = f"{HOPELESS} ({reason}); change the kind's settings, or ask the cluster's admin"
        state = self._fail(kind, shape, cause, FAILURES_TO_PAUSE)
        pause = min(LONGEST_PAUSE * 2 ** min(state.pauses - 1, 30), _FORGET_AFTER)
        state.resume_at = max(state.resume_at, self._ledger.time + pause)
        return Failure(self._ledger.time, kind, shape, cause[:MAX_TEXT])

    def note_refusal(self, kind: str, shape: Shape, cause: str) -> Failure:
        """Pauses after the scheduler refused a submission.

        If it accepted equal glideins that still wait, the account has probably reached a quota.
        Then the kind only stops submitting for a while. A back-off would also cancel the waiting
        glideins.
        """
        entries = self._ledger.entries.values()
        if not any(e.kind == kind and e.shape == shape and e.seen and e.waiting for e in entries):
            return self.pause_now(kind, shape, cause)
        until = self._ledger.time + FIRST_PAUSE_INTERVALS * self._interval
        self._ledger.refusals[kind] = until, cause
        return Failure(self._ledger.time, kind, shape, cause)

    def release(self, claimed: Collection[str] = (), unwanted: Collection[object] = ()) -> None:
        """Ends the back-offs whose retry succeeded, whose demand has gone, or that are a day old.

        `claimed` holds the tags of glideins that are running pool jobs. `unwanted` holds the (kind,
        shape) pairs for which no pool job is idle.
        """
        self._ledger.health = [
            state
            for state in self._ledger.health
            if not self._retry_succeeded(state, claimed)
            and not (state.only_unclaimed and (state.kind, state.shape) in unwanted)
            and self._ledger.time < max(state.since, state.resume_at) + _FORGET_AFTER
        ]

    def note_demand(self, counted: Mapping[str, Counted]) -> None:
        """Cuts short the pause of glideins that only got no job, once more jobs have come.

        The jobs that never took them may be one user's, and held back by a limit in the pool.
        Others' jobs must not wait for that. Only a retry follows, so little can be wasted.
        """
        for state in self._ledger.health:
            if state.only_unclaimed and state.kind in counted:
                before, state.runnable = state.runnable, counted[state.kind].runnable
                if before is not None and state.runnable > before:
                    state.resume_at = min(state.resume_at, self._ledger.time)

    def allowed(self, kind: str, shape: Shape) -> int | None:
        """How many glideins may wait: 0 in a pause or while a retry runs, else 1.

        None means that the kind and shape is not backing off.
        """
        state = self._find(kind, shape)
        if not state or not state.pauses:
            return None
        retry_runs = any(
            e.started and e.submitted_at >= state.since for _, e in self._entries_of(state)
        )
        return 0 if retry_runs or self._ledger.time < state.resume_at else 1

    def explain(self, kind: str, shape: Shape) -> str:
        """The `limit` text for a decision. Older servers rely on its prefix "back-off"."""
        state = self._find(kind, shape)
        assert state
        step = "paused" if self._ledger.time < state.resume_at else "retrying with one"
        return with_remedy(f"back-off, {step}: {state.cause}")

    def _note_group(
        self, kind: str, shape: Shape, ended: list[tuple[Entry, Ending]]
    ) -> Failure | None:
        """Counts the endings of one kind and shape.

        Enough successes end its back-off. Failures of glideins that were submitted before the
        latest pause are reported, but do not lengthen the pause.
        """
        now, state = self._ledger.time, self._find(kind, shape)
        bad = [(entry, ending) for entry, ending in ended if self._is_failure(entry, ending)]
        paused_since = state.since if state and state.pauses else 0
        successes = sum(
            now - ending.seconds >= paused_since
            for entry, ending in ended
            if ending.outcome not in ("unclaimed", "retired")
            and (ending.outcome == "worked" or not entry.retiring)
            and not self._is_failure(entry, ending)
        )
        did_well = successes and len(bad) < FAILURES_TO_PAUSE * successes
        if did_well and state:
            self._ledger.health.remove(state)
        if not bad:
            return None
        example = max(
            (ending for _, ending in bad),
            key=lambda ending: (ending.outcome != "unclaimed", bool(ending.log_tail)),
        )
        cause = f"a glidein {_CAUSES[example.outcome]}"
        if reason := next((ending.hold_reason for _, ending in bad if ending.hold_reason), ""):
            cause = f"a glidein went on hold at its gateway ({reason})"
        since_pause = sum(entry.submitted_at >= paused_since for entry, _ in bad)
        if since_pause and not did_well:
            state = self._fail(kind, shape, cause, since_pause)
            state.needs_claim = example.outcome in ("unjoined", "unclaimed")
            state.only_unclaimed = example.outcome == "unclaimed"
        if example.code:
            cause += f" (exit code {example.code} after {format_duration(example.seconds)})"
        tail, job = example.log_tail[-MAX_LOG_TAIL:], example.job[:MAX_TEXT]
        return Failure(now, kind, shape, cause, len(bad), tail, example.node, job)

    def _is_failure(self, entry: Entry, ending: Ending) -> bool:
        if entry.retiring:  # it was asked to leave, perhaps before it could do anything
            return ending.outcome == "unhealthy"
        if ending.outcome == "unknown":
            return ending.seconds < self._shortest_life(entry.shape)
        if ending.outcome == "unclaimed":  # a failure only if jobs that fit it were waiting
            return not entry.probe and entry.demand_age >= self._settings.idle_exit / 2
        return ending.outcome not in ("worked", "retired")

    def _fail(self, kind: str, shape: Shape, cause: str, count: int) -> BackoffState:
        """Counts failures, and begins a pause once there are enough."""
        now = self._ledger.time
        if not (state := self._find(kind, shape)):
            state = BackoffState(kind, shape, now)
            self._ledger.health.append(state)
        state.cause, state.needs_claim, state.only_unclaimed = cause, False, False
        state.failures += count
        if state.failures >= FAILURES_TO_PAUSE:
            first = FIRST_PAUSE_INTERVALS * self._interval
            pause = min(first * 2 ** min(state.pauses, 30), max(first, LONGEST_PAUSE))
            state.since, state.resume_at = now, now + pause
            state.pauses += 1
        return state

    def _retry_succeeded(self, state: BackoffState, claimed: Collection[str]) -> bool:
        """Whether a glidein from after the pause began has run a job, or lived long enough."""
        settings, long_enough = self._settings, self._shortest_life(state.shape)
        if state.needs_claim:  # a glidein that got no job would have exited by then
            long_enough = 1.5 * (settings.join_timeout + settings.idle_exit)
        return any(
            (tag in claimed and entry.submitted_at >= state.since)
            or any(state.since <= at <= self._ledger.time - long_enough for at in entry.started)
            for tag, entry in self._entries_of(state)
        )

    def _shortest_life(self, shape: Shape) -> float:
        """A glidein that ends sooner than this has failed: even an idle one lives this long."""
        return min(_EARLY_DEATH, self._settings.idle_exit, shape.walltime / 2 or _EARLY_DEATH)

    def _find(self, kind: str, shape: Shape) -> BackoffState | None:
        return next((h for h in self._ledger.health if (h.kind, h.shape) == (kind, shape)), None)

    def _entries_of(self, state: BackoffState) -> list[tuple[str, Entry]]:
        entries = self._ledger.entries.items()
        return [(t, e) for t, e in entries if e.kind == state.kind and e.shape == state.shape]
