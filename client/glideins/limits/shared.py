"""The caps that hold over all sites of one client, and the glideins of kinds that changed sites."""

import threading
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from fnmatch import fnmatchcase
from typing import NamedTuple

from glideway.client.glidein_settings import GlideinSettings
from glideway.client.glideins.ledger import Entry
from glideway.client.glideins.tracking import is_live, is_waiting
from glideway.client.snapshot import Job
from glideway.common.allocation.tags import tag_prefix
from glideway.common.messages.glideins import Decision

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


def _used_by(jobs: Iterable[Job]) -> Counter[str]:
    """What jobs count towards the caps, where no ledger knows them."""
    used: Counter[str] = Counter()
    for job in filter(is_live, jobs):
        count, idle = job.count, job.count * is_waiting(job)
        used.update(total=count, idle=idle, cpus=count * job.cpus, gpus=count * job.gpus)
    return used


class Neighbours(NamedTuple):
    """What a client's other sites mean for the caps of one."""

    room: Mapping[str, int] = {}  # what they leave of the client's caps
    moved: Sequence[tuple[list[str], Entry]] = ()  # their glideins that count against these kinds


class SharedCaps:
    """What each site of a client uses. The methods are safe from any thread.

    `homes` holds each kind's site. `charged` holds, by site, the kinds that its ledger knows.
    """

    def __init__(
        self, settings: GlideinSettings, homes: Mapping[str, str], charged: Mapping[str, Set[str]]
    ) -> None:
        self._settings, self._homes = settings, homes
        self._lock = threading.Lock()
        self._used: dict[str, Counter[str]] = {}
        self._cancelled: dict[str, Counter[str]] = {}  # since the site last read the queue
        self._all_used: Counter[str] = Counter()
        self._all_cancelled: Counter[str] = Counter()
        self._left_behind: dict[str, list[Entry]] = {}  # by the site that their kind has left
        self._charged_elsewhere: dict[str | None, set[str]] = {}
        for site, kinds in charged.items():
            for kind in (kind for kind in kinds if homes.get(kind) != site):
                self._charged_elsewhere.setdefault(homes.get(kind), set()).add(kind)

    def note(self, site: str, used: Counter[str], entries: Iterable[Entry] = ()) -> None:
        """Takes what a site has, by the latest reading of the queue."""
        left_behind = [entry for entry in entries if self._homes.get(entry.kind) != site]
        with self._lock:
            self._replace(site, used, Counter())
            self._left_behind.pop(site, None)
            if left_behind:
                self._left_behind[site] = left_behind

    def note_queue(self, site: str, jobs: Iterable[Job]) -> None:
        """Takes the jobs of a site that has no ledger to go by."""
        patterns = [f"{tag_prefix(site)}*", *self._settings.other_pilots]
        used = _used_by(j for j in jobs if j.own and any(fnmatchcase(j.label, p) for p in patterns))
        with self._lock:
            self._replace(site, used, Counter())

    def note_plan(self, site: str, used: Counter[str], decisions: Iterable[Decision]) -> None:
        """Takes what a site has with the glideins that it will start, and what it will cancel."""
        cancelled: Counter[str] = Counter()
        for decision in decisions:
            if (count := decision.cancel) and (shape := decision.shape):
                cancelled.update(
                    total=count, idle=count, cpus=count * shape.cpus, gpus=count * shape.gpus
                )
        with self._lock:
            self._replace(site, used, cancelled)

    def neighbours(self, site: str) -> Neighbours:
        """What the others use. Their cancellations lessen an excess, but make no room yet."""
        with self._lock:
            own = self._used.get(site, Counter())
            room = {
                name: own[name] + max(left, min(0, left + self._all_cancelled[name]))
                for name, left in room_under(self._settings, self._all_used).items()
            }
            left_behind = [e for at, some in self._left_behind.items() if at != site for e in some]
        kinds = [kind for kind, home in self._homes.items() if home == site] if left_behind else []
        heirs = (([kind for kind in kinds if self._inherits(kind, e)], e) for e in left_behind)
        return Neighbours(room, [pair for pair in heirs if pair[0]])

    def charged_elsewhere(self, site: str) -> Set[str]:
        """The site's kinds that have had glideins at another site."""
        return self._charged_elsewhere.get(site, set())

    def _inherits(self, kind: str, entry: Entry) -> bool:
        """Whether a kind is the entry's own or, if that was renamed, has the same gateway."""
        if entry.kind in self._homes:
            return entry.kind == kind
        return entry.gateway == self._settings.partitions[kind].gateway

    def _replace(self, site: str, used: Counter[str], cancelled: Counter[str]) -> None:
        for total, parts, new in (
            (self._all_used, self._used, used),
            (self._all_cancelled, self._cancelled, cancelled),
        ):
            total.subtract(parts.get(site, ()))
            total.update(new)
            parts[site] = new
