"""The caps that hold over all sites of one client."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from glideway.client.glidein_settings import GlideinSettings
from glideway.client.glideins.ledger import Entry, Ledger
from glideway.client.glideins.limits.moved_kinds import Batch, MovedKinds
from glideway.client.glideins.tracking import is_live, is_waiting
from glideway.client.snapshot import Job
from glideway.common.allocation.tags import tag_prefix
from glideway.common.messages.glideins import Decision, Shape

# By what is counted, the setting that caps it over several kinds.
CAP_SETTINGS = {
    "total": "max_total",
    "idle": "max_idle",
    "cpus": "max_total_cpus",
    "gpus": "max_total_gpus",
}


def room_under(settings: GlideinSettings, used: Counter[str]) -> dict[str, int]:
    """What is left of each cap that is set. It is negative if the cap is exceeded."""
    caps = ((name, getattr(settings, setting)) for name, setting in CAP_SETTINGS.items())
    return {name: cap - used[name] for name, cap in caps if cap is not None}


def use_of(shape: Shape, total: int, idle: int) -> dict[str, int]:
    """What `total` glideins, of which `idle` wait, count towards each cap."""
    return {"total": total, "idle": idle, "cpus": total * shape.cpus, "gpus": total * shape.gpus}


class Neighbours(NamedTuple):
    """What a client's other sites mean for the caps of one."""

    room: Mapping[str, int] = {}  # what they leave of the client's caps
    moved: Sequence[tuple[list[str], Batch]] = ()  # their glideins that count against these kinds


class SharedCaps:
    """What each site of a client uses. The methods are safe from any thread.

    `homes` holds each kind's site, and `ledgers` what each site had saved at the start. A site
    counts by the queue until it has compared its ledger with the queue.
    """

    def __init__(
        self, settings: GlideinSettings, homes: Mapping[str, str], ledgers: Mapping[str, Ledger]
    ) -> None:
        self._settings = settings
        self.moved = MovedKinds(settings, homes, ledgers)
        self._lock = threading.Lock()
        self._used: dict[str, Counter[str]] = {}
        self._cancelled: dict[str, Counter[str]] = {}  # or waiting out a gateway's lag for that
        self._all_used: Counter[str] = Counter()
        self._all_cancelled: Counter[str] = Counter()
        self._observed: set[str] = set()
        self._saved: dict[str, Counter[str]] = {}  # by a ledger, until its site has observed
        self._tags = {site: saved.own_tags() for site, saved in ledgers.items()}
        self._left_behind: dict[str, list[Batch]] = {}  # by the site that their kind has left

    def note(
        self, site: str, used: Counter[str], entries: Mapping[str, Entry], *, observed: bool
    ) -> None:
        """Takes what a site's ledger has, as it was saved or after a reading of the queue."""
        cancelled: Counter[str] = Counter()
        for entry in entries.values():
            if entry.surplus_since and (idle := entry.waiting - entry.held):
                cancelled.update(use_of(entry.shape, idle, idle))
        batches = (
            Batch(self.moved.kind(tag, e.kind), e.gateway, e.shape, e.size, e.waiting)
            for tag, e in entries.items()
            if not self.moved.is_at(e.kind, site)
        )
        left_behind = self.moved.left_behind(site, batches)
        with self._lock:
            if observed:
                self._observed.add(site)
            else:
                self._saved[site] = used
                used = used | self._used.get(site, Counter())
                left_behind = left_behind or self._left_behind.get(site, [])
            self._replace(site, used, cancelled)
            self._leave_behind(site, left_behind)

    def go_by_queue(self, site: str) -> None:
        """Has a site that cannot use its state folder count by the next readings."""
        with self._lock:
            self._observed.discard(site)
            self._saved.pop(site, None)

    def note_queue(self, site: str, jobs: Iterable[Job]) -> None:
        """Takes a site's part of a reading, unless the site counts by its ledger."""
        if site in self._observed:
            return
        used: Counter[str] = Counter()
        batches = []
        for (tag, cpus, gpus), found in self._pilots(site, jobs).items():
            shape, total = Shape(cpus, 0, gpus=gpus), sum(job.count for job in found)
            idle = sum(job.count for job in found if is_waiting(job))
            used.update(use_of(shape, total, idle))
            batches.append(Batch(self.moved.kind(tag), "", shape, total, idle))
        left_behind = self.moved.left_behind(site, batches)
        with self._lock:
            if site in self._observed:
                return
            saved = self._saved.get(site, Counter())
            self._replace(site, used | saved, self._cancelled.get(site, Counter()))
            if not saved.total():
                self._leave_behind(site, left_behind)

    def note_plan(self, site: str, used: Counter[str], decisions: Iterable[Decision]) -> None:
        """Takes what a site has with the glideins that it will start, and what it will cancel."""
        cancelled: Counter[str] = Counter()
        for decision in decisions:
            if (count := decision.cancel) and (shape := decision.shape):
                cancelled.update(use_of(shape, count, count))
        with self._lock:
            self._replace(site, used, cancelled)

    def neighbours(self, site: str) -> Neighbours:
        """What the others use. Their cancellations lessen an excess, but make no room yet."""
        with self._lock:
            own = self._used.get(site, Counter())
            cancelled = self._all_cancelled - self._cancelled.get(site, Counter())
            room = {
                name: own[name] + max(left, min(0, left + cancelled[name]))
                for name, left in room_under(self._settings, self._all_used).items()
            }
            left_behind = [b for at, some in self._left_behind.items() if at != site for b in some]
        return Neighbours(room, self.moved.heirs(site, left_behind))

    def _pilots(self, site: str, jobs: Iterable[Job]) -> dict[tuple[str, int, int], list[Job]]:
        """The jobs that may count against the caps, by their label, CPUs and GPUs."""
        prefix, known = tag_prefix(site), self._tags.get(site, ())
        alike = defaultdict(list)
        for job in jobs:
            if job.own and is_live(job):
                alike[job.label, job.cpus, job.gpus].append(job)

        def counts(label: str) -> bool:
            others = (fnmatchcase(label, pattern) for pattern in self._settings.other_pilots)
            return label.startswith(prefix) or label in known or any(others)

        return {key: found for key, found in alike.items() if counts(key[0])}

    def _leave_behind(self, site: str, batches: list[Batch]) -> None:
        self._left_behind.pop(site, None)
        if batches:
            self._left_behind[site] = batches

    def _replace(self, site: str, used: Counter[str], cancelled: Counter[str]) -> None:
        for total, parts, new in (
            (self._all_used, self._used, used),
            (self._all_cancelled, self._cancelled, cancelled),
        ):
            total.subtract(parts.get(site, ()))
            total.update(new)
            parts[site] = new
