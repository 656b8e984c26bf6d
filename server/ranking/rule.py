"""Orders destinations by when a job would finish.

Pure; docs/operator/ranking.md gives the reasons.
"""

from collections.abc import Iterable, Sequence
from operator import itemgetter
from statistics import median

from msgspec import Struct

from glideway.common.messages.ranking import Estimate, Ranked
from glideway.common.messages.statistics import Summary

Times = tuple[float, float]  # p50 and p95
Amounts = tuple[float, ...]  # CPUs, megabytes and GPUs; a total of 0 is unknown

ASSUMED_CPUS = 32
UNKNOWN_WAIT: Times = 60, 600
UNKNOWN_RUN: Times = 600, 3600
_TRUSTED_AFTER = 3  # with so many runs, a destination's own times count as much as everybody's
_DISPATCH_SECONDS = 60  # to fill an empty cluster, so that a burst spreads even over free sites


class Load(Struct, gc=False):
    """The jobs that we have sent somewhere since its latest report."""

    jobs: int = 0
    amounts: Amounts = 0, 0, 0
    work: Amounts = 0, 0, 0  # the amounts, each times its job's run

    def add(self, job: Amounts, run: float) -> None:
        self.jobs += 1
        self.amounts = tuple(a + need for a, need in zip(self.amounts, job, strict=True))
        self.work = tuple(w + need * run for w, need in zip(self.work, job, strict=True))


class Option(Struct, gc=False):
    """What is known of one destination. None is unknown."""

    name: str
    situation: str  # the start of the reason
    wait: Times | None = None
    history: Summary | None = None  # of this tool here
    transfer: float | None = None
    free: Amounts = 0, 0, 0
    total: Amounts = ASSUMED_CPUS, 0, 0
    load: Load | None = None
    doubtful: bool = False  # its reports have stopped or failed


def order(options: Sequence[Option], job: Amounts, usual_run: Times) -> list[Ranked]:
    """What is unknown of a destination is taken to be in the middle of the others'."""
    usual_wait = UNKNOWN_WAIT
    if any(option.wait is None for option in options):
        waits = [option.wait for option in options if option.wait] or [UNKNOWN_WAIT]
        usual_wait = _middle(wait[0] for wait in waits), _middle(wait[1] for wait in waits)
    usual_transfer = _middle(o.transfer for o in options if o.transfer is not None)
    scored = []
    for option in options:
        wait, reason = option.wait or usual_wait, option.situation
        behind = 0.0
        if load := option.load:
            behind = _behind(option, load, job)
            reason += f"; {load.jobs} just sent there"
        run = usual_run
        if history := option.history:
            run = _blend(history, usual_run)
            reason += f"; ran this tool {history.count} times"
        transfer = usual_transfer if option.transfer is None else option.transfer
        if transfer >= 1 and option.transfer is not None:
            reason += "; the data is far"
        ranked = Ranked(
            option.name,
            Estimate(round(wait[0] + behind), round(wait[1] + behind)),
            Estimate(round(run[0]), round(run[1])),
            round(transfer),
            reason,
        )
        # The data moves before the job is queued. The tail decides between equals.
        finish = transfer + wait[0] + behind + run[0]
        scored.append(((option.doubtful, finish, wait[1], -option.free[0]), ranked))
    scored.sort(key=itemgetter(0))
    return [ranked for _, ranked in scored]


def _behind(option: Option, load: Load, job: Amounts) -> float:
    """How much longer a job waits for those that no report shows yet, by its scarcest need."""
    longest = 0.0
    for need, sent, work, free, total in zip(
        job, load.amounts, load.work, option.free, option.total, strict=True
    ):
        if need and sent and total:
            overflow = min(sent, max(0, sent + need - free))
            longest = max(longest, (work * overflow / sent + _DISPATCH_SECONDS * sent) / total)
    return longest


def _blend(history: Summary, usual: Times) -> Times:
    """Run times spread over orders of magnitude, so the mean is a geometric one."""
    own = history.count / (history.count + _TRUSTED_AFTER)
    return (
        (history.run_p50 + 1) ** own * (usual[0] + 1) ** (1 - own) - 1,
        (history.run_p95 + 1) ** own * (usual[1] + 1) ** (1 - own) - 1,
    )


def _middle(values: Iterable[float]) -> float:
    return median(list(values) or [0])
