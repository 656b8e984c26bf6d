"""Counts submissions: the one metric that needs a memory of earlier readings."""

from collections.abc import Callable

from msgspec import Struct

from glideway.client.monitoring.metrics import reported_name, summarize
from glideway.client.snapshot import Snapshot
from glideway.common.messages.report import Section

_REMEMBER_GONE = 900  # seconds; a job may be missing from one reading and ended in the next
_OLDEST_ARRIVAL = 3600  # an older job that comes into view was hidden, and is not new
_REPORT_VANISHED = 86400  # how long a partition that vanished with its jobs is reported as 0
_MAX_COUNTERS = 1000
_SITE = ""  # the key of the whole site's counter; no partition has this name


class Counter(Struct):
    """The jobs and glideins submitted so far to one partition, or to the whole site."""

    last_seen: float
    jobs: int = 0
    glideins: int = 0


class Tally(Struct):
    """What the client remembers of the last good reading, to tell what is new in the next."""

    time: float
    present: set[str]  # the origins of the jobs in that reading
    gone: dict[str, float]  # origins that vanished lately, and when
    counters: dict[str, Counter]
    scheduler: str = ""
    told: set[str] = set()  # the latest starts and ends that were reported
    usage_period: int = 0  # the start of the last period that had a machine report

    def unseen(self, origins: set[str]) -> set[str]:
        """Returns those of the jobs' origins that no recent reading had."""
        return origins.difference(self.present, self.gone)


def advance(
    before: Tally | None, snapshot: Snapshot, site: str, ours: Callable[[str], bool] | None = None
) -> tuple[Tally, Section, dict[str, Section]]:
    """Returns the next tally, and the snapshot's metrics with the counts of submissions."""
    now = snapshot.time
    present = {job.origin for job in snapshot.jobs}
    before = before or Tally(now, present, {}, {})
    unseen = before.unseen(present)
    earliest = min(before.time, now) - _OLDEST_ARRIVAL
    arrived = {
        job.origin
        for job in snapshot.jobs
        if job.origin in unseen and (job.submitted_at or now) >= earliest
    }
    recent = [n for n, c in before.counters.items() if n and now - c.last_seen < _REPORT_VANISHED]
    total, partitions = summarize(snapshot, site, arrived, also=recent, ours=ours)

    existing = {_SITE} | {reported_name(name) for name in snapshot.partition_names()}
    counters = dict(before.counters)
    for name, section in {_SITE: total, **partitions}.items():
        counters[name] = _add(counters.get(name, Counter(now)), section)
        if name in existing:
            counters[name].last_seen = now
    kept = sorted(counters, key=lambda name: (name != _SITE, -counters[name].last_seen))

    gone = {origin: at for origin, at in before.gone.items() if now - at < _REMEMBER_GONE}
    gone |= dict.fromkeys(before.present - present, now)
    after = Tally(now, present, gone, {name: counters[name] for name in kept[:_MAX_COUNTERS]})
    return after, total, partitions


def _add(counter: Counter, section: Section) -> Counter:
    """Adds a section's submissions to its counter, and writes the sums into the section."""
    after = Counter(counter.last_seen, counter.jobs, counter.glideins)
    if jobs := section.jobs:
        after.jobs = jobs.submitted_total = counter.jobs + (jobs.submitted or 0)
    if glideins := section.glideins:
        after.glideins = glideins.submitted_total = counter.glideins + (glideins.submitted or 0)
    return after
