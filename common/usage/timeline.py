"""The arithmetic of one glidein: what it was charged, and what it did, in any period."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from glideway.common.messages.usage import GlideinRecord, Work
from glideway.common.usage.amounts import (
    CHARGED,
    COMPLETED,
    COMPLETED_JOBS,
    DAY,
    ESTIMATED,
    GLIDEINS,
    GPU,
    KILLED,
    KILLED_JOBS,
    NOBODY,
    STARTING,
    TICKS,
    UNKNOWN,
    Amounts,
    Owner,
    day_of,
    nothing,
)

MAX_SECONDS = 100 * DAY  # for which one glidein can run
_MAX_JOBS = 1_000_000  # in one `Work`


class Part(NamedTuple):
    """A glidein's amounts in a period, and the shares of these that named users' jobs had."""

    whole: Amounts
    shares: dict[Owner, Amounts]


class _Span(NamedTuple):
    """A `Work`, cut to the glidein's time and size."""

    start: float
    end: float
    cores: float
    work: Work


def deadline(record: GlideinRecord) -> float:
    """Returns when a started glidein's walltime is over."""
    return (record.started or 0) + min(record.walltime, MAX_SECONDS)


class Timeline:
    """A glidein's life as it is known at `now`.

    Each amount is a function of time that never falls, and a period gets the difference between
    its two ends. So periods add up exactly, however they are cut.

    A running glidein's charge is an estimate once its walltime is over, or if its site is `silent`.
    """

    def __init__(self, record: GlideinRecord, now: float = math.inf, silent: bool = False) -> None:
        self._record = record
        self._estimate, self._activity = record.estimate, record.activity
        self.start = record.started or 0.0
        if record.ended is None:
            self.end = max(self.start, min(now, deadline(record)))
            self._estimate = record.estimate or silent or now > deadline(record)
            self._activity = None
        else:
            self.end = max(self.start, record.ended)
        self._length = self.end - self.start
        self._joined, self._spans = self._clamped_activity()

    def days(self, since: float = -math.inf, until: float = math.inf) -> Iterator[tuple[int, Part]]:
        """Yields the part of each UTC day that lies in the period."""
        if self._record.started is None or since > self.end or until <= self.start:
            return
        for day in range(day_of(max(since, self.start)), day_of(min(until, self.end)) + 1):
            part = self.between(max(since, day * DAY), min(until, (day + 1) * DAY))
            if any(part.whole):
                yield day, part

    def between(self, since: float, until: float) -> Part:
        """Returns what falls in a period, which includes `since` but not `until`."""
        record, whole = self._record, nothing()
        if record.started is None:
            return Part(whole, {})
        first, last = self._elapsed(since), self._elapsed(until)
        whole[GLIDEINS] = int(since <= self.start < until)
        whole[CHARGED] = _ticks(record.cpus, first, last)
        whole[GPU] = _ticks(record.gpus, first, last)
        whole[ESTIMATED] = whole[CHARGED] * self._estimate
        if self._activity is None:
            whole[UNKNOWN] = whole[CHARGED]
            return Part(whole, {})
        whole[STARTING] = _ticks(record.cpus, min(first, self._joined), min(last, self._joined))

        shares: dict[Owner, Amounts] = {}
        first, last = self._log_time(first), self._log_time(last)
        gpus_a_core = record.gpus / record.cpus if record.cpus else 0
        for start, end, cores, work in self._spans:
            jobs = min(work.jobs, _MAX_JOBS) * (since <= min(self.start + end, self.end) < until)
            if not jobs and (end < first or start > last):
                continue
            done = min(max(first, start), end) - start, min(max(last, start), end) - start
            busy = _ticks(cores, *done)
            completed = work.fate == "completed"
            fate, count = (COMPLETED, COMPLETED_JOBS) if completed else (KILLED, KILLED_JOBS)
            whole[fate] += busy
            whole[count] += jobs
            if (busy or jobs) and (owner := (work.group, work.user)) != NOBODY:
                share = shares.setdefault(owner, nothing())
                share[fate] += busy
                share[count] += jobs
                share[CHARGED] += busy
                share[ESTIMATED] += busy * self._estimate
                share[GPU] += _ticks(cores * gpus_a_core, *done)
        return Part(whole, shares)

    def _elapsed(self, time: float) -> float:
        return min(max(time, self.start), self.end) - self.start

    def _clamped_activity(self) -> tuple[float, list[_Span]]:
        """Returns when it joined, and its work, which holds no more than the glidein had."""
        if self._activity is None:
            return 0, []
        length, cpus = self._length, self._record.cpus
        spans = []
        for work in self._activity.work:
            start = min(work.start, length)
            spans.append(_Span(start, min(max(work.end, start), length), work.cores, work))
        joined = length if self._activity.joined is None else self._activity.joined
        joined = min(joined, length, *(span.start for span in spans))
        spans = [span._replace(cores=cpus) if span.cores > cpus else span for span in spans]
        claimed, room = _core_seconds(spans), cpus * (length - joined)
        if claimed > room:
            spans = [span._replace(cores=span.cores * room / claimed) for span in spans]
        return joined, spans

    def _log_time(self, elapsed: float) -> float:
        """Returns how far into the log's work the glidein can have been after this time.

        That is the same time, unless work overlaps by more than the glidein's cores, as honest
        averages may. The excess then moves to the next free cores, so that none of it is lost and
        no period is more than fully busy.
        """
        if not self._spans or not self._joined < elapsed < self._length:
            return elapsed
        times, totals = self._claimed
        cpus = self._record.cpus
        claimed = sum(s.cores * (min(max(elapsed, s.start), s.end) - s.start) for s in self._spans)
        done = min(
            claimed,
            *(
                total + cpus * (elapsed - time)
                for time, total in zip(times, totals, strict=True)
                if time <= elapsed
            ),
        )
        done = max(done, totals[-1] - cpus * (self._length - elapsed))
        if done == claimed:
            return elapsed
        after = min(max(bisect_left(totals, done), 1), len(times) - 1)
        rise = totals[after] - totals[after - 1]
        share = (done - totals[after - 1]) / rise if rise > 0 else 0
        return times[after - 1] + share * (times[after] - times[after - 1])

    @cached_property
    def _claimed(self) -> tuple[list[float], list[float]]:
        """The times at which work starts or ends, and the core-seconds claimed until each."""
        steps = [(span.start, span.cores) for span in self._spans]
        steps += [(span.end, -span.cores) for span in self._spans]
        times, totals, cores = [self._joined], [0.0], 0.0
        for time, change in sorted(steps):
            totals.append(totals[-1] + max(0, cores) * (time - times[-1]))
            times.append(time)
            cores += change
        return times, totals


def _core_seconds(spans: list[_Span]) -> float:
    return sum(span.cores * (span.end - span.start) for span in spans)


def _ticks(size: float, first: float, last: float) -> int:
    return round(size * last * TICKS) - round(size * first * TICKS)
