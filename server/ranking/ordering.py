"""Orders destinations by when a job would finish at each.

    finish = transfer time + median wait + median run time

These are pure functions. docs/operator/ranking.md gives the reasons.
"""

from collections.abc import Iterable, Sequence
from operator import itemgetter
from statistics import median

from msgspec import Struct

from glideway.common.messages.ranking import Estimate, Ranked
from glideway.common.messages.statistics import Summary

Percentiles = tuple[float, float]  # p50 and p95
ResourceVector = tuple[float, ...]  # CPUs, megabytes and GPUs; a total of 0 is unknown

ASSUMED_CPUS = 32
UNKNOWN_WAIT: Percentiles = 60, 600
UNKNOWN_RUN: Percentiles = 600, 3600
_TRUSTED_AFTER = 3  # runs, at which a destination's own run time has half of the weight
_DISPATCH_SECONDS = 60  # assumed for filling an empty cluster, so a burst spreads over free sites


class Load(Struct, gc=False):
    """The jobs that were routed to a destination since its latest report."""

    jobs: int = 0
    amounts: ResourceVector = 0, 0, 0
    work: ResourceVector = 0, 0, 0  # the sum of amount * run time over the jobs

    def add(self, job: ResourceVector, run: float) -> None:
        self.jobs += 1
        self.amounts = tuple(a + need for a, need in zip(self.amounts, job, strict=True))
        self.work = tuple(w + need * run for w, need in zip(self.work, job, strict=True))


class Option(Struct, gc=False):
    """What is known about one destination that could run the job. None means unknown."""

    name: str
    reason: str  # the state of its queue, in words; `order` adds to it
    wait: Percentiles | None = None
    tool_times: Summary | None = None  # of the job's tool at this destination
    transfer: float | None = None
    free: ResourceVector = 0, 0, 0
    total: ResourceVector = ASSUMED_CPUS, 0, 0
    load: Load | None = None
    wait_behind_load: Percentiles | None = None  # as predicted with `load`; `wait` is without it
    unreliable: bool = False  # its reports have stopped, or its queue is unreadable


def order(options: Sequence[Option], job: ResourceVector, usual_run: Percentiles) -> list[Ranked]:
    """Returns the options with their estimates, the best first and the unreliable ones last.

    An unknown wait or transfer time is taken to be the median of the other options'.
    """
    usual_wait = UNKNOWN_WAIT
    if any(option.wait is None for option in options):
        waits = [option.wait for option in options if option.wait]
        usual_wait = consensus(waits, UNKNOWN_WAIT)
    usual_transfer = _median_or_zero(o.transfer for o in options if o.transfer is not None)
    scored = []
    for option in options:
        wait, reason = option.wait or usual_wait, option.reason
        added_wait = 0.0
        if load := option.load:
            added_wait = _added_wait(option, load, job)
            if behind := option.wait_behind_load:
                # Both count the load. A prediction alone need not grow with it, or spread a burst.
                added_wait = max(added_wait, behind[0] - wait[0])
            reason += f"; {load.jobs} just sent there"
        run = usual_run
        if past := option.tool_times:
            run = _blend(past, usual_run)
            reason += f"; ran this tool {past.count} times"
        transfer = usual_transfer if option.transfer is None else option.transfer
        if transfer >= 1 and option.transfer is not None:
            reason += "; the data is far"
        ranked = Ranked(
            option.name,
            Estimate(round(wait[0] + added_wait), round(wait[1] + added_wait)),
            Estimate(round(run[0]), round(run[1])),
            round(transfer),
            reason,
        )
        # The data moves before the job is queued. A tie goes to the lower p95 of the wait.
        finish = transfer + wait[0] + added_wait + run[0]
        scored.append(((option.unreliable, finish, wait[1], -option.free[0]), ranked))
    scored.sort(key=itemgetter(0))
    return [ranked for _, ranked in scored]


def consensus(votes: Sequence[Percentiles], default: Percentiles) -> Percentiles:
    """Returns the median of the votes. `default` breaks a tie, where a mean would follow a liar."""
    odd = votes if len(votes) % 2 else [*votes, default]
    return median(each[0] for each in odd), median(each[1] for each in odd)


def _added_wait(option: Option, load: Load, job: ResourceVector) -> float:
    """Returns how much longer the job waits because of routed jobs that no report shows yet.

    It is the largest of these, over the resources that the job needs:

        (work * overflow / sent + _DISPATCH_SECONDS * sent) / total

    `sent` is the amount that the routed jobs take, and `overflow` is the part of it that must
    finish before this job fits.
    """
    longest = 0.0
    for need, sent, work, free, total in zip(
        job, load.amounts, load.work, option.free, option.total, strict=True
    ):
        if need and sent and total:
            overflow = min(sent, max(0, sent + need - free))
            longest = max(longest, (work * overflow / sent + _DISPATCH_SECONDS * sent) / total)
    return longest


def _blend(past: Summary, usual: Percentiles) -> Percentiles:
    """Blends a tool's run time at one destination with its usual run time everywhere.

    Run times span orders of magnitude, so this is a weighted geometric mean:

        weight = runs / (runs + _TRUSTED_AFTER)
        result = (here + 1) ** weight * (usual + 1) ** (1 - weight) - 1
    """
    own = past.count / (past.count + _TRUSTED_AFTER)
    return (
        (past.run_p50 + 1) ** own * (usual[0] + 1) ** (1 - own) - 1,
        (past.run_p95 + 1) ** own * (usual[1] + 1) ** (1 - own) - 1,
    )


def _median_or_zero(values: Iterable[float]) -> float:
    return median(list(values) or [0])
