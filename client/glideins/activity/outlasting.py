"""Finds the pool jobs that a kind's glideins kill at the end of their time, again and again.

Any busy glidein kills its last jobs, and these then finish elsewhere. So what counts is the same
job being killed once more.
"""

from collections.abc import Collection, Iterable

from glideway.client.glideins.activity.lines import OutlastedJob
from glideway.client.glideins.ledger import Entry, Kills, Ledger
from glideway.common.config.units import format_duration
from glideway.common.messages.problems import Code, Problem, problem

JOBS_KEPT = 500  # for each kind
_STATE_IT = "have the job state its run time in `+MaxRuntime`, so it starts only where it fits"


def note_kills(ledger: Ledger, ended: Iterable[tuple[Entry, list[OutlastedJob]]]) -> None:
    """Counts the jobs that outlasted these glideins, and forgets those of long ago."""
    for entry, jobs in ended:
        for job in jobs:
            known = ledger.kills.setdefault(entry.kind, {})
            before = known.get(job.id)
            count = before.count + 1 if before else 1
            kills = Kills(count, ledger.time, entry.shape.walltime, job.seconds, job.stated)
            # A job that had most of a glidein may have met its other ends at other sites.
            endless = _had_most(kills) and (count >= 2 or job.earlier_starts >= 2)
            kills.repeated = endless or count >= 3 or bool(before and before.repeated)
            known[job.id] = kills
    kept = {kind: _worth_keeping(known, ledger.time) for kind, known in ledger.kills.items()}
    ledger.kills = {kind: known for kind, known in kept.items() if known}


def problems(ledger: Ledger, kinds: Collection[str]) -> list[Problem]:
    """A problem for each of these kinds that has lately killed some job once more."""
    found = []
    for kind, known in ledger.kills.items():
        jobs = [
            job
            for job, kills in known.items()
            if kills.repeated and ledger.time < kills.at + 2 * kills.walltime + 3600
        ]
        if jobs and kind in kinds:
            worst = max(jobs, key=lambda job: known[job].count * known[job].seconds)
            text = _describe(kind, len(jobs), worst.rpartition(".")[0], known[worst])
            found.append(problem(Code.OUTLASTED, text, kind))
    return found


def _had_most(kills: Kills) -> bool:
    return kills.seconds >= kills.walltime / 2


def _worth_keeping(known: dict[str, Kills], now: float) -> dict[str, Kills]:
    """The kills that another could still follow. If they are many, those that wasted the most."""
    recent = [(job, k) for job, k in known.items() if now < k.at + 3 * k.walltime + 86400]
    recent.sort(key=lambda pair: (pair[1].count * pair[1].seconds, pair[1].at), reverse=True)
    return dict(recent[:JOBS_KEPT])


def _describe(kind: str, count: int, job: str, kills: Kills) -> str:
    if kills.stated:
        remedy = (
            "It runs longer than its `+MaxRuntime` says: have its owner raise that, and raise "
            "`walltime` if the job then fits no glidein"
        )
    elif _had_most(kills):
        remedy = (
            f"Raise `walltime`, or {_STATE_IT}. If a whole glidein is long enough for it, set "
            "`accept_jobs_for` to what the walltime has to spare"
        )
    else:
        remedy = f"It started too late: set or lower `accept_jobs_for`, or {_STATE_IT}"
    jobs = f"the pool job {job}" if count == 1 else f"{count} pool jobs"
    return (
        f"glideins of {kind} reach their walltime of {format_duration(kills.walltime)} and kill "
        f"{jobs} again and again; job {job} last lost {format_duration(kills.seconds)} of work. "
        f"{remedy}"
    )
