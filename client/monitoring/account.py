"""Summarises the jobs of the router's account, for wait prediction. Pure functions."""

from collections import Counter
from collections.abc import Sequence, Set

from msgspec.structs import replace

from glideway.client.monitoring.job_events import sample, start_of
from glideway.client.monitoring.metrics import by_partition, reported_name
from glideway.client.snapshot import Job, Snapshot, State
from glideway.common.messages.account import (
    MAX_ACCOUNT_EVENTS,
    Account,
    AccountJobs,
    AccountStart,
    Arrival,
)
from glideway.common.messages.fields import MAX_COUNT
from glideway.common.messages.job_events import Start

_MAX_TIME_LEFT = 365 * 86400


def why_unknown(snapshot: Snapshot) -> str | None:
    """Returns why a snapshot cannot tell one account's jobs, or None if it can."""
    if not snapshot.all_users:
        return "other users' jobs are hidden"
    if snapshot.jobs and not any(job.user for job in snapshot.jobs):
        return "the scheduler's adapter does not tell whose the jobs are"
    return None


def summarize_account(
    snapshot: Snapshot, user: str, arrived: Set[str], started: Sequence[Job]
) -> Account:
    """Returns the numbers of one user's jobs.

    `arrived` holds the origins of the jobs that are new since the previous reading, and `started`
    the jobs that have started since then. Both may include other users' jobs.
    """
    jobs, started = ([job for job in each if job.user == user] for each in (snapshot.jobs, started))
    started_in = by_partition(started)
    return Account(
        _summarize(jobs, snapshot.time, arrived, started),
        {
            reported_name(name): _summarize(members, snapshot.time, arrived, started_in[name])
            for name, members in by_partition(jobs).items()
        },
    )


def _summarize(
    jobs: Sequence[Job], now: float, arrived: Set[str], started: Sequence[Job]
) -> AccountJobs:
    idle = [job for job in jobs if job.state is State.IDLE and job.count]
    running = [job for job in jobs if job.state is State.RUNNING]
    oldest = min((job.eligible_at or job.submitted_at or now for job in idle), default=now)
    return AccountJobs(
        idle=sum(job.count for job in idle),
        idle_cpus=_cpus(idle),
        max_idle_time=max(0, int(now - oldest)),
        running=sum(job.count for job in running),
        running_cpus=_cpus(running),
        avg_time_left=_avg_time_left(running, now),
        arrivals=_arrivals([job for job in jobs if job.origin in arrived], now),
        starts=_starts(started, now),
    )


def _cpus(jobs: Sequence[Job]) -> int:
    return min(MAX_COUNT, sum(job.cpus * job.count for job in jobs))


def _avg_time_left(running: Sequence[Job], now: float) -> int:
    limited = [job for job in running if job.walltime and job.started_at]
    total = sum(max(0, job.started_at + job.walltime - now) * job.count for job in limited)
    return int(min(_MAX_TIME_LEFT, total / (sum(job.count for job in limited) or 1)))


def _arrivals(jobs: Sequence[Job], now: float) -> list[Arrival]:
    """Leaves out held jobs, whose wait has not begun, and jobs with no time of submission."""
    alike: Counter[Arrival] = Counter()
    for job in sorted(jobs, key=lambda job: job.submitted_at):
        if job.submitted_at and job.state is not State.HELD:
            cpus, gpus, walltime = (min(n, MAX_COUNT) for n in (job.cpus, job.gpus, job.walltime))
            ago = max(0, round(now - job.submitted_at))
            alike[Arrival(job.submitted_at, cpus, gpus, walltime, ago)] += job.count
    return sample([replace(each, count=n) for each, n in alike.items()], MAX_ACCOUNT_EVENTS)


def _starts(jobs: Sequence[Job], now: float) -> list[AccountStart]:
    alike: Counter[tuple[Start, float]] = Counter()
    for job in sorted(jobs, key=lambda job: job.started_at):
        alike[start_of(job, now), job.submitted_at] += job.count
    starts = [
        AccountStart(s.partition, s.cpus, s.gpus, s.walltime, s.wait, s.ago, count, submitted_at)
        for (s, submitted_at), count in alike.items()
    ]
    return sample(starts, MAX_ACCOUNT_EVENTS)
