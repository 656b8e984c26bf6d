"""Updates the ledger from a reading of the queue, and finds out which glideins have ended."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from typing import Protocol

from glideway.client.glidein_settings import GlideinSettings
from glideway.client.glideins.ledger import Entry, Ledger
from glideway.client.glideins.logs import Ending, GlideinOutcome
from glideway.client.glideins.pool import Owner
from glideway.client.snapshot import Job, Snapshot, State
from glideway.common.allocation.tags import prefix_of, tag_prefix
from glideway.common.messages.glideins import Shape

# A submission that timed out may still reach the queue. It counts against the caps until both
# this time and this many readings of the queue have passed.
UNCONFIRMED_SECONDS = 900
UNCONFIRMED_READINGS = 3
_MISSING_AFTER = 2  # readings; a listing may lag a little behind a submission
UNKNOWN_KIND = "?"
# If readings are further apart than this, a glidein may have started, worked and ended between
# them. So one that was never seen running does not count as failed.
_LONGEST_GAP = 900
_DELAYS_KEPT = 20
_DELAYS_MAX_AGE = 12 * 3600
_ENDED_KEPT = 1200  # longer than a collector keeps the ad of a killed worker, by default
_HALF_LIFE = 86400  # of the ledger's busy_seconds and spent_seconds


class LogReader(Protocol):
    """The part of `logs.Logs` that tells how glideins ended."""

    def take_endings(self, tag: str, limit: int) -> list[Ending]: ...

    def unfinished(self, tag: str) -> list[Ending]: ...


def our_jobs(snapshot: Snapshot, owner: Owner, known: Container[str]) -> dict[str, list[Job]]:
    """The client's glideins in the queue, by tag. No other job may ever be cancelled.

    A job must belong to our account, and carry a tag that either names the site and the pool, or
    is in the ledger. The second case covers the first release's tags, and renamed sites and pools.
    """
    jobs = defaultdict(list)
    for job in snapshot.jobs:
        if job.own and owner.owns(job.label, known):
            jobs[job.label].append(job)
    return dict(jobs)


def is_live(job: Job) -> bool:
    return job.state is not State.ENDED


def has_started(job: Job) -> bool:
    """Whether the job is running, or has started and is now suspended or the like."""
    return job.state is State.RUNNING or (job.state is not State.ENDED and job.started_at > 0)


def is_waiting(job: Job) -> bool:
    """Whether the job has yet to start. It may be idle or on hold."""
    return job.state is not State.ENDED and not has_started(job)


def left_at(job: Job) -> float:
    """When an ended job left the queue. That is its end, unless a gateway told of it late."""
    return job.passage.left_at if job.passage else job.ended_at


def is_missing(entry: Entry) -> bool:
    """Whether a submission should have shown in the queue by now, and has not."""
    return not entry.seen and entry.readings_missed >= _MISSING_AFTER


def reconcile(
    ledger: Ledger,
    snapshot: Snapshot,
    settings: GlideinSettings,
    owner: Owner,
    logs: LogReader,
) -> list[tuple[Entry, Ending]]:
    """Updates the ledger, and returns the glideins that ended without being cancelled."""
    now, ended = snapshot.time, []
    for tag in ledger.entries.keys() - ledger.own_tags():
        del ledger.entries[tag]
    jobs = our_jobs(snapshot, owner, ledger.entries)
    for tag, found in jobs.items():
        if tag not in ledger.entries and any(map(is_live, found)):
            ledger.entries[tag] = adopt(tag, found[0], settings, owner.site, now)
    for tag, entry in list(ledger.entries.items()):
        if entry.seen or tag in jobs:
            endings = _follow_seen(ledger, tag, jobs.get(tag, []), logs, now)
        else:
            endings = _follow_unseen(entry, logs.take_endings(tag, entry.waiting), now)
        ended += [(entry, ending) for ending in endings]
        if endings:
            ledger.ended.pop(tag, None)
            ledger.ended[tag] = now
        if not entry.size:
            del ledger.entries[tag]
    ledger.ended = {tag: at for tag, at in ledger.ended.items() if now - at < _ENDED_KEPT}
    _count_work(ledger, ended, now)
    ledger.time = now
    return ended


def start_delay(ledger: Ledger, kind: str) -> float | None:
    """The median time that the kind's recent glideins waited in the queue, if known."""
    recent = [
        s for at, s in ledger.start_delays.get(kind, []) if ledger.time - at < _DELAYS_MAX_AGE
    ]
    return statistics.median(recent) if recent else None


def note_cancelled(ledger: Ledger, entry: Entry, count: int) -> None:
    """Records that the client cancels waiting glideins.

    If they have waited longer than the kind's start delay, their wait counts towards it, because it
    shows that the site is at least that slow.
    """
    entry.cancelled += count
    if (waited := ledger.time - entry.submitted_at) > (start_delay(ledger, entry.kind) or 0):
        note_delays(ledger, entry.kind, [waited])


def adopt(tag: str, job: Job, settings: GlideinSettings, site: str, now: float) -> Entry:
    """Makes an entry for a tag that is in the queue but not in the ledger, as after its loss."""
    shape, name, gateway = Shape(job.cpus, job.memory_mb, 0, job.gpus), UNKNOWN_KIND, ""
    for candidate, kind in settings.partitions.items():
        if prefix_of(tag) == tag_prefix(site, candidate):
            most = kind.sizing.largest
            sized = Shape(job.cpus, job.memory_mb, most.disk_mb, job.gpus, most.walltime, most.os)
            shape, name = most if kind.sizing.fixed else sized, candidate
            gateway = kind.gateway or ""
    return Entry(name, shape, job.submitted_at or now, 0, seen=True, adopted=True, gateway=gateway)


def _follow_seen(
    ledger: Ledger, tag: str, jobs: list[Job], logs: LogReader, now: float
) -> list[Ending]:
    """Updates an entry that is or was in the queue, and returns its endings."""
    entry = ledger.entries[tag]
    ids = entry.job_ids
    gone, lifetimes = _follow(ledger, entry, jobs, now)
    if gone <= 0:
        entry.cancelled = min(entry.cancelled, entry.waiting)
        return []
    endings = logs.take_endings(tag, gone)
    guessed, unstarted = _guess_endings(entry, gone, lifetimes, endings)
    unstarted *= now - ledger.time <= _LONGEST_GAP
    unfinished = logs.unfinished(tag) if guessed or unstarted else []
    records = [j for j in jobs if _ended_since(j, ledger.time)]
    starts = max(
        sum(job.count for job in records if job.started_at) - len(endings),
        len(unfinished) - len(entry.started),
    )
    guessed += _never_seen_running(unstarted, starts - len(guessed), records)
    if entry.through_gateway and guessed:
        _judge_by_gateway(guessed, endings, records, entry, now)
    gone_ids = sorted(set(ids) - {j.id for j in jobs if is_live(j)})
    if guessed and guessed[0].outcome == "unknown":
        _add_last_words(guessed[0], unfinished, entry, gone_ids)
    endings += guessed
    _name_jobs(endings, gone_ids)
    return endings


def _follow(ledger: Ledger, entry: Entry, jobs: list[Job], now: float) -> tuple[int, list[float]]:
    """Updates an entry from its jobs in the queue.

    Returns how many of its glideins have left the queue, and the lifetimes of those that had been
    seen running.
    """
    size_before, before = entry.size, Counter(entry.started)
    entry.seen = True
    entry.through_gateway |= any(job.passage for job in jobs)
    started, waiting = list(filter(has_started, jobs)), list(filter(is_waiting, jobs))
    entry.started = [job.started_at or now for job in started for _ in range(job.count)]
    entry.waiting = sum(job.count for job in waiting)
    entry.held = sum(job.count for job in waiting if job.state is not State.IDLE)
    on_hold = entry.held and any(not job.passage or job.passage.hold_reason for job in jobs)
    entry.held_since = (entry.held_since or now) if on_hold else None
    entry.job_ids = [job.id for job in (started + waiting if entry.size == 1 else started)]
    after = Counter(entry.started)
    note_delays(ledger, entry.kind, [at - entry.submitted_at for at in (after - before).elements()])
    return size_before - entry.size, [now - at for at in (before - after).elements()]


def _guess_endings(
    entry: Entry, gone: int, lifetimes: list[float], logged: Sequence[Ending]
) -> tuple[list[Ending], int]:
    """Accounts for the glideins that left the queue without an ending line in their log.

    Returns endings for those that were seen running, of which only the lifetime is known, and the
    number of the others that the client did not cancel.
    """
    unlogged = max(0, gone - len(logged))
    for ending in logged:
        if lifetimes:
            lifetimes.remove(min(lifetimes, key=lambda seconds: abs(seconds - ending.seconds)))
    del lifetimes[unlogged:]
    never_seen_running = unlogged - len(lifetimes)
    cancelled = min(never_seen_running, entry.cancelled)
    entry.cancelled = min(entry.cancelled - cancelled, entry.waiting)
    return [Ending("unknown", seconds) for seconds in lifetimes], never_seen_running - cancelled


def _ended_since(job: Job, time: float) -> bool:
    return job.state is State.ENDED and not 0 < left_at(job) < int(time)


def _never_seen_running(count: int, starts: int, records: list[Job]) -> list[Ending]:
    """Endings for glideins that waited at one reading, and were gone at the next.

    Logs or the scheduler's `records` of ended jobs show that `starts` of them did start.
    """
    outcome: GlideinOutcome = "vanished"
    if any(not job.started_at for job in records):
        outcome = "cancelled"
    return [Ending("unknown" if index < starts else outcome, 0) for index in range(count)]


def _judge_by_gateway(
    guessed: list[Ending], logged: list[Ending], records: list[Job], entry: Entry, now: float
) -> None:
    """Corrects the endings of glideins whose log has not come back from their gateway.

    The readings say little of how long they lived, since starts and ends show late or never. One
    of which the scheduler has no record gets the longest life that it can have had.
    """
    told = [job.passage for job in records if job.passage]
    ran = sorted(job.passage.known_seconds for job in records if job.passage and job.started_at)
    for ending in logged[: len(ran)]:
        ran.remove(min(ran, key=lambda seconds: abs(seconds - ending.seconds)))
    reason = next((each.hold_reason for each in told if each.hold_reason), "")
    for ending in guessed:
        ending.hold_reason = reason or ("" if told else entry.hold_reason)
        if ran:
            ending.outcome, ending.seconds = "unknown", ran.pop()
        elif told or (ending.hold_reason and ending.outcome != "unknown"):
            ending.outcome = ending.outcome if ending.seconds else "cancelled"
        elif not ending.seconds:
            ending.outcome, ending.seconds = "unknown", now - entry.submitted_at


def _add_last_words(ending: Ending, logs: list[Ending], entry: Entry, gone_ids: list[str]) -> None:
    """Gives a guessed ending the tail, node and job of a log that has no ending line.

    While others of the submission run, their logs have none either, so the job's id must match.
    """
    matching = [log for log in logs if log.job in gone_ids]
    if log := next(iter(matching if matching or entry.started else logs), None):
        ending.log_tail, ending.node, ending.job = log.log_tail, log.node, log.job


def _name_jobs(endings: list[Ending], gone_ids: list[str]) -> None:
    """Gives the endings the ids that left the queue, wherever it is clear which is whose."""
    if len(endings) == len(gone_ids) == 1:
        endings[0].job = gone_ids[0]
    elif all(ending.job in gone_ids for ending in endings if ending.log_tail):
        named = {ending.job for ending in endings}
        unlogged = [ending for ending in endings if not ending.log_tail]
        for ending, job in zip(unlogged, (j for j in gone_ids if j not in named), strict=False):
            ending.job = job


def _follow_unseen(entry: Entry, logged: list[Ending], now: float) -> list[Ending]:
    """Updates an entry that has never appeared in the queue, and returns its endings.

    The submission may be late or lost, or its glideins may have come and gone between readings.
    """
    entry.waiting -= len(logged)
    entry.readings_missed += 1
    if (
        entry.readings_missed < UNCONFIRMED_READINGS
        or now - entry.submitted_at < UNCONFIRMED_SECONDS
    ):
        return logged
    lost, entry.waiting = entry.waiting, 0
    return logged + [Ending("lost", 0, job=entry.accepted_as)] * lost


def note_delays(ledger: Ledger, kind: str, delays: list[float]) -> None:
    """Records how long glideins of a kind waited in the queue. Only the latest are kept."""
    if delays:
        known = ledger.start_delays.get(kind, []) + [(ledger.time, max(0, s)) for s in delays]
        ledger.start_delays[kind] = known[-_DELAYS_KEPT:]


def _count_work(ledger: Ledger, ended: list[tuple[Entry, Ending]], now: float) -> None:
    """Adds ended glideins to the totals from which the share of useful time is reported."""
    fade = 0.5 ** (max(0, now - ledger.time) / _HALF_LIFE)
    known = [(entry.shape.cpus, ending) for entry, ending in ended if ending.outcome != "unknown"]
    ledger.busy_seconds = ledger.busy_seconds * fade + sum(n * e.busy for n, e in known)
    ledger.spent_seconds = ledger.spent_seconds * fade + sum(n * e.seconds for n, e in known)
