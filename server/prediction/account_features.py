"""Turns a job and its account's other jobs into the numbers from which its wait is predicted."""

from math import exp, log2
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from glideway.common.messages.account import AccountJobs
from glideway.server.prediction.features import like_starts, until_free
from glideway.server.prediction.queue_state import QueueState, Recent, level, remember

FEATURES = 13  # the first three are estimates of the wait, and the last is a constant
_PEAK_FADES = 7 * 86400  # seconds in which the peak falls by a factor of e
_SITE_WEIGHT = 0.01  # of the site's median among the account's starts; a start just now has 1


class Sent(NamedTuple):
    """The account's jobs that were sent since the latest report."""

    jobs: int = 0
    cpus: int = 0

    def plus(self, jobs: int, cpus_each: int) -> "Sent":
        return Sent(self.jobs + jobs, self.cpus + jobs * cpus_each)


NOTHING_SENT = Sent()


class AccountState(Struct, array_like=True):
    """What the reports have told of the account."""

    jobs: AccountJobs | None = None  # None if the latest report does not tell
    recent: list[Recent] = []
    peak_cpus: float = 0  # the most that it has lately had running: a hint of its limit
    peak_time: float = 0

    def update(self, time: float, jobs: AccountJobs) -> None:
        self.jobs = replace(jobs, arrivals=[], starts=[])
        for start in jobs.starts:
            self.recent = remember(self.recent, start, time)
        if jobs.starts:
            faded = self.peak_cpus * exp(min(0, self.peak_time - time) / _PEAK_FADES)
            self.peak_cpus, self.peak_time = max(faded, jobs.running_cpus), time


def describe(
    site: QueueState,
    site_median: float,
    account: AccountState,
    sent: Sent,
    job: tuple[int, int, int],
    now: float,
) -> tuple[int, list[float]]:
    """Returns the case and the features of a job: its CPUs, GPUs and walltime.

    The case is 1 if the account has a job waiting, and else 0. `site_median` is the wait that the
    site's predictor expects, on the scale of `level`.
    """
    own = account.jobs
    assert own
    cpus, gpu, walltime = job[0] or 1, job[1] > 0, job[2] or site.usual_walltime
    by_starts, _, _ = like_starts(
        account.recent, now, cpus, gpu, walltime, site_median, _SITE_WEIGHT
    )
    ahead = own.idle + sent.jobs
    wanted = own.running_cpus + own.idle_cpus + sent.cpus + cpus
    queued_cpus = sum(group.count * group.max_cpus for group in site.waiting)
    return int(own.idle > 0), [
        site_median,
        by_starts,
        level(ahead * walltime / (own.running + 1)),  # if it keeps running as many jobs at once
        log2(1 + ahead),
        log2(1 + sent.jobs),
        level(own.max_idle_time),
        level(own.avg_time_left),
        max(-3, log2(wanted / (max(account.peak_cpus, own.running_cpus) + 1))),
        log2((site.free_cpus + 0.5) / (sent.cpus + cpus)),
        until_free(site, queued_cpus + cpus),
        log2(cpus),
        level(walltime),
        5,
    ]
