"""Works out how many more glideins a site's caps allow.

Every glidein that may exist counts, even if its submission is unconfirmed. So do the jobs that
match `other_pilots`.
"""

import copy
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase

from glideway.client.glidein_settings import GlideinSettings
from glideway.client.glideins.backoff import with_remedy
from glideway.client.glideins.ledger import Ledger
from glideway.client.glideins.tracking import is_waiting
from glideway.client.snapshot import Job, State
from glideway.common.messages.glideins import Headroom, Shape

_NO_CAP = 10**9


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


def _pauses(ledger: Ledger) -> dict[str, str]:
    """The kinds that may submit nothing for now, each with the reason.

    While a kind's latest glideins are on hold, or it has reached a quota, it submits no more. Its
    waiting glideins stay in the queue.
    """
    latest = {entry.kind: entry for entry in ledger.entries.values()}
    on_hold = [kind for kind, entry in latest.items() if entry.held == entry.size > 0]
    refusals = ledger.refusals.items()
    refused = {kind: with_remedy(why) for kind, (until, why) in refusals if ledger.time < until}
    return dict.fromkeys(on_hold, "the latest glideins of this kind are on hold") | refused


class Caps:
    """What the site and each kind use of their caps. The planner updates it as it decides."""

    def __init__(self, settings: GlideinSettings, ledger: Ledger, others: Iterable[Job] = ()):
        self._settings = settings
        self._site: Counter[str] = Counter()
        self._kinds: dict[str, Counter[str]] = {name: Counter() for name in settings.partitions}
        for entry in ledger.entries.values():
            # If its kind was renamed or removed, it counts against every kind, to be safe.
            kinds = [entry.kind] if entry.kind in self._kinds else list(self._kinds)
            self._add(kinds, entry.shape, entry.size, entry.waiting)
        self._pauses = _pauses(ledger)
        for job in others:
            # It counts against each kind that may share its partition, or else against all.
            kinds = [name for name in self._kinds if settings.queue_of(name) in job.partitions]
            kinds += [name for name in self._kinds if kinds and not settings.queue_of(name)]
            shape = Shape(cpus=job.cpus, gpus=job.gpus)
            self._add(kinds or list(self._kinds), shape, job.count, job.count * is_waiting(job))

    def copy(self) -> "Caps":
        twin = copy.copy(self)
        twin._site = self._site.copy()
        twin._kinds = {name: used.copy() for name, used in self._kinds.items()}
        return twin

    def limits(self, kind: str, shape: Shape | None = None) -> dict[str, int]:
        """How many more glideins each cap allows, by its name. Negative if it is exceeded.

        A paused kind has one more entry, which maps the reason to 0.
        """
        own, used, room = self._settings.partitions[kind], self._kinds[kind], self._site_room()
        limits = {
            "max_total": own.max_total - used["total"],
            "max_idle": own.max_idle - used["idle"],
            "max_per_cycle": own.max_per_cycle - used["new"],
            "the site's max_total": room["total"],
            "the site's max_idle": room["idle"],
            "max_total_cpus": room["cpus"] // (max(1, shape.cpus) if shape else 1),
        }
        if kind in self._pauses:
            limits[self._pauses[kind]] = 0
        if shape and shape.gpus:
            limits["max_total_gpus"] = room["gpus"] // shape.gpus
        return limits

    def tightest(self, kind: str) -> tuple[str, int]:
        """The name of the cap that allows the fewest more glideins of a kind, and that number."""
        return min(self.limits(kind).items(), key=lambda item: item[1])

    def room(self) -> Headroom:
        """What the caps of the whole site still allow."""
        left = {name: max(0, amount) for name, amount in self._site_room().items()}
        return Headroom(min(left["total"], left["idle"]), left["cpus"], left["gpus"])

    def take(self, kind: str, shape: Shape, count: int) -> None:
        """Counts glideins that are about to be submitted."""
        self._add([kind], shape, count, count)
        self._kinds[kind]["new"] += count

    def give_back(self, kind: str, shape: Shape, count: int) -> None:
        """Stops counting waiting glideins that are about to be cancelled."""
        self._add([kind] if kind in self._kinds else list(self._kinds), shape, -count, -count)

    def _site_room(self) -> dict[str, int]:
        site = self._settings
        caps = site.max_total, site.max_idle, site.max_total_cpus, site.max_total_gpus
        return {
            name: (_NO_CAP if cap is None else cap) - self._site[name]
            for name, cap in zip(("total", "idle", "cpus", "gpus"), caps, strict=True)
        }

    def _add(self, kinds: list[str], shape: Shape, total: int, idle: int) -> None:
        for used in (self._site, *(self._kinds[name] for name in kinds)):
            used["total"] += total
            used["idle"] += idle
            used["cpus"] += total * shape.cpus
            used["gpus"] += total * shape.gpus
