"""Stops a kind and shape whose glideins fail: a growing pause, then one probe at a time."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from glideway.client.glidein_settings import GlideinSettings
from glideway.client.glideins.ledger import BackoffState, Entry, Ledger
from glideway.client.glideins.logs import Ending
from glideway.common.config.units import format_duration
from glideway.common.messages.fields import MAX_TEXT
from glideway.common.messages.glideins import MAX_LOG_TAIL, Failure, Shape

FAILURES_TO_PAUSE = 3
FIRST_PAUSE_INTERVALS = 5
LONGEST_PAUSE = 3600
_EARLY_DEATH = 300
_FORGET_AFTER = 86400
_CAUSES = {
    "unhealthy": "failed a health check or its set-up",
    "unjoined": "never joined the pool",
    "unclaimed": "was never claimed, though jobs that fit were idle",
    "unknown": "died early",
}


class BackoffRules:
    """The rules, at the time of the ledger's latest reading. They change its `health`."""

    def __init__(self, ledger: Ledger, settings: GlideinSettings, interval: float) -> None:
        self._ledger, self._settings, self._interval = ledger, settings, interval

    def judge(self, ended: Sequence[tuple[Entry, Ending]]) -> list[Failure]:
        groups = defaultdict(list)
        for entry, ending in ended:
            if not entry.removed:
                groups[entry.kind, entry.shape].append((entry, ending))
        failures = [self._judge_group(kind, shape, each) for (kind, shape), each in groups.items()]
        self.release()
        return [failure for failure in failures if failure]

    def trip(self, kind: str, shape: Shape, cause: str) -> Failure:
        """Pauses at once, without waiting for more failures."""
        self._fail(kind, shape, cause, FAILURES_TO_PAUSE)
        return Failure(self._ledger.time, kind, shape, cause[:MAX_TEXT])

    def refused(self, kind: str, shape: Shape, cause: str) -> Failure:
        """Where equal glideins were accepted and still wait, we have only met a quota."""
        entries = self._ledger.entries.values()
        if not any(e.kind == kind and e.shape == shape and e.seen and e.waiting for e in entries):
            return self.trip(kind, shape, cause)
        until = self._ledger.time + FIRST_PAUSE_INTERVALS * self._interval
        self._ledger.refusals[kind] = until, cause
        return Failure(self._ledger.time, kind, shape, cause)

    def release(self, claimed: Collection[str] = (), unwanted: Collection[object] = ()) -> None:
        """`claimed` are tags that run jobs; `unwanted` are (kind, shape) that no job waits for."""
        self._ledger.health = [
            health
            for health in self._ledger.health
            if not self._is_proven(health, claimed)
            and not (health.only_unclaimed and (health.kind, health.shape) in unwanted)
            and self._ledger.time < max(health.since, health.resume_at) + _FORGET_AFTER
        ]

    def allowed(self, kind: str, shape: Shape) -> int | None:
        """How many may wait, or None for no limit."""
        health = self._find(kind, shape)
        if not health or not health.pauses:
            return None
        probe_runs = any(e.started and e.submitted_at >= health.since for _, e in self._of(health))
        return 0 if probe_runs or self._ledger.time < health.resume_at else 1

    def explain(self, kind: str, shape: Shape) -> str:
        health = self._find(kind, shape)
        assert health
        step = "paused" if self._ledger.time < health.resume_at else "probing with one"
        return f"back-off, {step}: {health.cause}"[:MAX_TEXT]

    def _judge_group(
        self, kind: str, shape: Shape, ended: list[tuple[Entry, Ending]]
    ) -> Failure | None:
        now, health = self._ledger.time, self._find(kind, shape)
        bad = [(entry, ending) for entry, ending in ended if self._is_failure(entry, ending)]
        paused_since = health.since if health and health.pauses else 0
        successes = sum(
            now - ending.seconds >= paused_since
            for entry, ending in ended
            if ending.outcome != "unclaimed" and not self._is_failure(entry, ending)
        )
        did_well = successes and len(bad) < FAILURES_TO_PAUSE * successes
        if did_well and health:
            self._ledger.health.remove(health)
        if not bad:
            return None
        example = max((ending for _, ending in bad), key=lambda ending: bool(ending.log_tail))
        cause = f"a glidein {_CAUSES[example.outcome]}"
        since_pause = sum(entry.submitted_at >= paused_since for entry, _ in bad)
        if since_pause and not did_well:
            health = self._fail(kind, shape, cause, since_pause)
            health.needs_claim = example.outcome in ("unjoined", "unclaimed")
            health.only_unclaimed = example.outcome == "unclaimed"
        if example.code:
            cause += f" (exit code {example.code} after {format_duration(example.seconds)})"
        return Failure(now, kind, shape, cause, len(bad), example.log_tail[-MAX_LOG_TAIL:])

    def _is_failure(self, entry: Entry, ending: Ending) -> bool:
        if ending.outcome == "unknown":
            return ending.seconds < self._shortest_life(entry.shape)
        if ending.outcome == "unclaimed":  # a failure only if jobs for it have long been idle
            return entry.demand_age >= self._settings.idle_exit / 2
        return ending.outcome != "worked"

    def _fail(self, kind: str, shape: Shape, cause: str, count: int) -> BackoffState:
        now = self._ledger.time
        if not (health := self._find(kind, shape)):
            health = BackoffState(kind, shape, now)
            self._ledger.health.append(health)
        health.cause, health.needs_claim, health.only_unclaimed = cause, False, False
        health.failures += count
        if health.failures >= FAILURES_TO_PAUSE:
            first = FIRST_PAUSE_INTERVALS * self._interval
            pause = min(first * 2 ** min(health.pauses, 30), max(first, LONGEST_PAUSE))
            health.since, health.resume_at = now, now + pause
            health.pauses += 1
        return health

    def _is_proven(self, health: BackoffState, claimed: Collection[str]) -> bool:
        settings, patience = self._settings, self._shortest_life(health.shape)
        if health.needs_claim:  # without a job it would have left by then
            patience = 1.5 * (settings.join_timeout + settings.idle_exit)
        return any(
            (tag in claimed and entry.submitted_at >= health.since)
            or any(health.since <= at <= self._ledger.time - patience for at in entry.started)
            for tag, entry in self._of(health)
        )

    def _shortest_life(self, shape: Shape) -> float:
        """Even a glidein that gets no job lives this long."""
        return min(_EARLY_DEATH, self._settings.idle_exit, shape.walltime / 2 or _EARLY_DEATH)

    def _find(self, kind: str, shape: Shape) -> BackoffState | None:
        return next((h for h in self._ledger.health if (h.kind, h.shape) == (kind, shape)), None)

    def _of(self, health: BackoffState) -> list[tuple[str, Entry]]:
        entries = self._ledger.entries.items()
        return [(t, e) for t, e in entries if e.kind == health.kind and e.shape == health.shape]
