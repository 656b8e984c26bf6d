"""Works out how many more glideins a site's caps allow.

Every glidein that may exist counts, even if its submission is unconfirmed. So do the jobs that
match `other_pilots`. CPUs and GPUs count as the scheduler hands them out; see holdings.py.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Protocol, Self

from glideway.client.glidein_settings import GlideinSettings, Kind
from glideway.client.glideins.backoff import with_remedy
from glideway.client.glideins.ledger import Entry, Ledger
from glideway.client.glideins.limits.fitting import Fit, smallest_glidein
from glideway.client.glideins.limits.holdings import Holdings
from glideway.client.glideins.limits.shared import CAP_SETTINGS, Neighbours, room_under, use_of
from glideway.client.glideins.tracking import is_missing, is_waiting
from glideway.client.snapshot import Job, State
from glideway.common.messages.glideins import Headroom, Shape

_NO_CAP = 10**9


class BudgetLimits(Protocol):
    """The part of `budgets.balances.Balances` that limits glideins as the caps do."""

    def copy(self) -> Self: ...

    def limits(self, kind: str, shape: Shape) -> dict[str, int]: ...

    def take(self, kind: str, shape: Shape, count: int) -> None: ...

    def headroom(self, name: str, kind: Kind) -> Headroom | None: ...


def other_pilots(jobs: Iterable[Job], settings: GlideinSettings, ledger: Ledger) -> list[Job]:
    """The account's jobs that match the setting `other_pilots` and are not our glideins."""
    return [
        job
        for job in (jobs if settings.other_pilots else ())
        if job.own
        and job.state is not State.ENDED
        and job.label not in ledger.entries
        and any(fnmatchcase(job.label, pattern) for pattern in settings.other_pilots)
    ]


def _kinds_of(pilot: Job, settings: GlideinSettings) -> list[str]:
    """The kinds that another tool's pilot counts against: those that it is most like.

    Each test narrows the choice, unless it would leave no kind.
    """
    queues = {name: settings.queue_of(name) for name in settings.partitions}

    def could_have(name: str, amount: str) -> bool:
        sizing = settings.partitions[name].sizing
        least = sizing.largest if sizing.fixed else sizing.smallest
        return bool(
            getattr(least, amount) <= getattr(pilot, amount) <= getattr(sizing.largest, amount)
        )

    tests: list[Callable[[str], bool]] = [
        lambda name: queues[name] in ("", *pilot.partitions),
        lambda name: could_have(name, "gpus"),
        lambda name: could_have(name, "cpus"),
        lambda name: could_have(name, "memory_mb"),
    ]
    kinds = list(queues)
    for test in tests:
        kinds = list(filter(test, kinds)) or kinds
    return kinds


def _pauses(ledger: Ledger) -> dict[str, str]:
    """The kinds that may submit nothing for now, each with the reason.

    Their waiting glideins stay in the queue.
    """
    by_kind: dict[str, list[Entry]] = {}
    for entry in ledger.entries.values():
        by_kind.setdefault(entry.kind, []).append(entry)
    pauses = {}
    for kind, entries in by_kind.items():
        if _new_ones_are_held_too(entries):
            pauses[kind] = "the latest glideins of this kind are on hold"
        elif _keep_going_missing(entries):
            pauses[kind] = "the latest glideins of this kind do not show in the queue"
    refusals = ledger.refusals.items()
    return pauses | {k: with_remedy(why) for k, (until, why) in refusals if ledger.time < until}


def _new_ones_are_held_too(entries: list[Entry]) -> bool:
    """Whether a kind's latest submission is on hold, and was made when another already was."""
    *earlier, latest = entries
    return latest.held == latest.size > 0 and any(
        entry.held_since and entry.held_since <= latest.submitted_at for entry in earlier
    )


def _keep_going_missing(entries: list[Entry]) -> bool:
    """Whether a kind's submissions of two cycles are missing, and no later one has shown."""
    last_seen = max((entry.submitted_at for entry in entries if entry.seen), default=0)
    return (
        len({e.submitted_at for e in entries if is_missing(e) and e.submitted_at > last_seen}) > 1
    )


class Caps:
    """What the site and each kind use of their caps. The planner updates it as it decides.

    `fits` is by kind. Without it, the kinds are as their settings say. `neighbours` is for a
    site that shares its client with others.
    """

    def __init__(
        self,
        settings: GlideinSettings,
        ledger: Ledger,
        others: Iterable[Job] = (),
        fits: Mapping[str, Fit] | None = None,
        budgets: BudgetLimits | None = None,
        neighbours: Neighbours | None = None,
    ) -> None:
        self._settings, self._budgets = settings, budgets
        self.fits = fits or {name: Fit(kind) for name, kind in settings.partitions.items()}
        self._expected = Holdings(ledger, self.fits).expected
        self._site: Counter[str] = Counter()
        self._kinds: dict[str, Counter[str]] = {name: Counter() for name in settings.partitions}
        alike: dict[tuple[str, Shape], list[Entry]] = {}
        for entry in ledger.entries.values():
            alike.setdefault((entry.kind, entry.shape), []).append(entry)
            self._site["cpus"] += entry.extra_cpus
            self._site["gpus"] += entry.extra_gpus
        for (kind, shape), entries in alike.items():
            self._add(self._own(kind), shape, sum(len(entry.started) for entry in entries), 0)
            if waiting := sum(entry.waiting for entry in entries):
                self._add_waiting(kind, shape, waiting)
        self._pauses = _pauses(ledger)
        for name, fit in self.fits.items():
            if fit.problem and not fit.offered:
                self._pauses[name] = fit.problem.message
        for job in others:
            kinds, shape = _kinds_of(job, settings), Shape(job.cpus, job.memory_mb, gpus=job.gpus)
            if waiting := job.count * is_waiting(job):
                shape = self._expected(kinds[0], shape)
            self._add(kinds, shape, job.count, waiting)
        self._neighbours = neighbours or Neighbours()
        before = self._site.copy()
        for kinds, batch in self._neighbours.moved:
            self._add(kinds, batch.shape, batch.total, batch.idle)
        self._moved = self._site - before

    def used(self) -> Counter[str]:
        """What the site counts towards the caps of its client: total, idle, cpus and gpus."""
        return self._site - self._moved

    def copy(self) -> "Caps":
        twin = copy.copy(self)
        twin._site = self._site.copy()
        twin._kinds = {name: used.copy() for name, used in self._kinds.items()}
        twin._budgets = self._budgets and self._budgets.copy()
        return twin

    def limits(self, kind: str, shape: Shape | None = None) -> dict[str, int]:
        """How many more glideins each cap or budget allows, by name. Negative if it is exceeded.

        Without `shape`, it is for the kind's smallest glideins. A paused kind has one more entry,
        which maps the reason to 0.
        """
        own, used, room = self._settings.partitions[kind], self._kinds[kind], self._site_room()
        shape = shape or smallest_glidein(self.fits[kind].kind)
        held = self._expected(kind, shape)
        limits = {
            **(self._budgets.limits(kind, shape) if self._budgets else {}),
            "max_total": own.max_total - used["total"],
            "max_idle": own.max_idle - used["idle"],
            "max_per_cycle": own.max_per_cycle - used["new"],
            "the site's max_total": room["total"],
            "the site's max_idle": room["idle"],
            "max_total_cpus": room["cpus"] // max(1, held.cpus),
        }
        if kind in self._pauses:
            limits[self._pauses[kind]] = 0
        if held.gpus:
            limits["max_total_gpus"] = room["gpus"] // held.gpus
        each = {"total": 1, "idle": 1, "cpus": max(1, held.cpus), "gpus": held.gpus}
        for name, left in self._client_room().items():
            if each[name]:
                limits[f"the client's {CAP_SETTINGS[name]}"] = left // each[name]
        return limits

    def tightest(self, kind: str) -> tuple[str, int]:
        """The name of the cap that allows the fewest more glideins of a kind, and that number."""
        return min(self.limits(kind).items(), key=lambda item: item[1])

    def room(self) -> Headroom:
        """What the caps of the whole site still allow."""
        shared = self._client_room()
        left = {n: max(0, min(own, shared.get(n, own))) for n, own in self._site_room().items()}
        return Headroom(min(left["total"], left["idle"]), left["cpus"], left["gpus"])

    def budget_room(self, kind: str) -> Headroom | None:
        """What the budgets still pay for of one kind, or None if none applies to it."""
        return self._budgets.headroom(kind, self.fits[kind].kind) if self._budgets else None

    def take(self, kind: str, shape: Shape, count: int) -> None:
        """Counts glideins that are about to be submitted."""
        self._add_waiting(kind, shape, count)
        self._kinds[kind]["new"] += count
        if self._budgets:
            self._budgets.take(kind, shape, count)

    def give_back(self, kind: str, shape: Shape, count: int) -> None:
        """Stops counting waiting glideins that are about to be cancelled."""
        self._add_waiting(kind, shape, -count)
        if self._budgets:
            self._budgets.take(kind, shape, -count)

    def _own(self, kind: str) -> list[str]:
        """The kinds that a glidein counts against: all, if its own was renamed or removed."""
        return [kind] if kind in self._kinds else list(self._kinds)

    def _add_waiting(self, kind: str, shape: Shape, count: int) -> None:
        self._add(self._own(kind), self._expected(kind, shape), count, count)

    def _site_room(self) -> dict[str, int]:
        unlimited = {name: _NO_CAP - self._site[name] for name in CAP_SETTINGS}
        return unlimited | room_under(self._settings, self._site)

    def _client_room(self) -> dict[str, int]:
        room = self._neighbours.room
        return {name: left - self._site[name] + self._moved[name] for name, left in room.items()}

    def _add(self, kinds: list[str], shape: Shape, total: int, idle: int) -> None:
        for used in (self._site, *(self._kinds[name] for name in kinds)):
            used.update(use_of(shape, total, idle))
