"""Words for what stands between one job and one kind of glidein. Pure functions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from glideway.common.allocation.sizing import jobs_that_fit, size_for, usable
from glideway.common.config.units import format_duration
from glideway.common.htcondor.expressions import Ad
from glideway.common.messages.glideins import DEMAND_FILE, Cohort, Counted, Offer, Shape
from glideway.common.messages.problems import Code, Problem
from glideway.common.messages.why import SiteReason
from glideway.common.text import counted
from glideway.server.matching.messages import Mismatches
from glideway.server.matching.seen_workers import SeenKind
from glideway.server.matching.verdicts import Classes, KindAds, KindVerdicts, is_taken_on_trust
from glideway.server.why.mismatches import FailedClause, describe_clause, describe_size
from glideway.server.why.sites import OpenSite


@dataclass(frozen=True)
class Situation:
    """An idle job, and what is the same for it at every site."""

    shape: Shape
    ad: Ad
    classes: Classes  # the job alone
    now: float
    joined: Mapping[str, int]  # as in Demand
    free_slots: int = 0  # that match it
    pause: str | None = None  # why no site is granted anything


@dataclass(frozen=True)
class KindMatch:
    """The matcher's answers for the job and each of `ads.all()`."""

    ads: KindAds
    found: Sequence[Mismatches]
    seen: SeenKind


def reason_for(job: Situation, site: OpenSite, offer: Offer, match: KindMatch | None) -> SiteReason:
    """A kind's row. What will last is named before what will pass."""
    size = size_for(offer.sizing, job.shape)
    if not size:
        causes = [describe_size(offer, job.shape)]
        if job.shape.walltime > usable(offer.sizing.largest).walltime:
            causes += [p.message for p in _own(site, offer) if p.code == Code.MAINTENANCE]
        return SiteReason(site.name, offer.kind, False, "; ".join(causes))
    fault = _fault(job, site, offer, size)
    if not match:
        cause = fault or "not known yet: the server has yet to match this kind with the pool's jobs"
    else:
        cause = _mismatch(job, site, offer, match, fault or _cap(site, offer, size)) or fault
    return SiteReason(site.name, offer.kind, not cause, cause or _prospect(job, site, offer, size))


def _mismatch(job: Situation, site: OpenSite, offer: Offer, match: KindMatch, obstacle: str) -> str:
    """Why the kind is not known to run the job, or "" if it is. `obstacle` holds up a probe."""
    verdicts, seen = KindVerdicts.of(match.ads, match.found, job.classes), match.seen
    if verdicts.yes or (verdicts.doubtful and is_taken_on_trust(offer, seen, job.now)):
        return ""
    gpus = job.shape.gpus > 0
    index = 0  # the settings' ad, if that settles it, and else the latest worker that counts
    if verdicts.doubtful:
        index = -1 if gpus or not match.ads.without_gpus else len(match.ads.without_gpus)
    found = match.found[index]
    failed = FailedClause(found.clause, found.of_job, match.ads.all()[index])
    if not verdicts.doubtful:
        return describe_clause(failed, job.ad)
    probe = _probe(job, site, offer, seen, obstacle)
    if not verdicts.unknown(seen, job.classes):
        return f"{describe_clause(failed, job.ad)}; to check the nodes again, {probe}"
    worker = "worker with GPUs" if gpus else "worker"
    return f"not known yet, as no {worker} has been seen to test `{found.clause:.300}`; {probe}"


def _probe(job: Situation, site: OpenSite, offer: Offer, seen: SeenKind, obstacle: str) -> str:
    gpus = job.shape.gpus > 0
    cohorts = [c for c in site.supply.cohorts if c.kind == offer.kind and c.shape.gpus >= gpus]
    if count_starting(cohorts, job.joined):
        return "a probe is starting"
    if any(cohort.waiting_count for cohort in cohorts):
        return "a probe waits in the site's queue"
    if not seen.is_probe_due(gpus, job.now):
        return f"a probe is due in {_about(seen.next_probe(gpus) - job.now)}"
    if obstacle:
        return f"a probe is due, but {obstacle}"
    return "a probe is due, unless other glideins cover the job"


def _fault(job: Situation, site: OpenSite, offer: Offer, size: Shape) -> str:
    """What keeps the kind from starting a glidein of this size, caps apart, or ""."""
    if offer.kind in site.closed:
        return f"its glideins would run into the {site.closed[offer.kind]}"
    # These at most shorten the glideins of an offered kind. The others may also pause it.
    harmless = [Code.OUTLASTED, Code.MAINTENANCE, Code.BUDGET_LOW, Code.GATEWAY_TOKEN_EXPIRES]
    if offer.room:
        harmless += [Code.ON_HOLD, Code.NOT_IN_QUEUE, Code.BUDGET_SPENT, Code.BUDGET_UNKNOWN]
    own = [each for each in _own(site, offer) if each.code not in harmless]
    of_sizes = [
        each
        for each in own
        if each.code == Code.BACK_OFF or each.message.startswith(f"{offer.kind} (")
    ]
    if of_kind := [each for each in own if each not in of_sizes]:
        return of_kind[0].message
    cohorts = site.supply.cohorts
    if any((c.kind, c.shape) == (offer.kind, size) and c.allowed is not None for c in cohorts):
        causes = "; ".join(each.message for each in of_sizes[:3]) or "see `glideway status`"
        return f"glideins of the job's size failed, and are in back-off: {causes}"
    return f"the server grants no glideins: {job.pause}" if job.pause else ""


def _own(site: OpenSite, offer: Offer) -> list[Problem]:
    return [each for each in site.problems if each.kind == offer.kind]


def _cap(site: OpenSite, offer: Offer, size: Shape) -> str:
    """The cap that allows no further glidein of this size, or ""."""
    room = site.supply.room
    if offer.cap == DEMAND_FILE:
        return "the site starts glideins by its own `demand_file`, not by this server's grants"
    if not offer.room or not room.glideins:
        return f"{offer.cap or 'a cap of the site'} allows no more glideins for now"
    if room.cpus < size.cpus or room.gpus < size.gpus:
        cap = "max_total_cpus" if room.cpus < size.cpus else "max_total_gpus"
        return f"{cap} leaves no room for a glidein of the job's size for now"
    if (paid := offer.budget_room) and (paid.cpus < size.cpus or paid.gpus < size.gpus):
        return "the budget leaves no room for a glidein of the job's size for now"
    return ""


def _prospect(job: Situation, site: OpenSite, offer: Offer, size: Shape) -> str:
    """What the job waits for at a kind that can run it."""
    jobs, cap = site.counted.get(offer.kind, Counted()), _cap(site, offer, size)
    if coming := _coming(job, site, offer):
        if jobs.runnable > jobs.free_slots + jobs.here + jobs.elsewhere:
            coming += f"; {counted(jobs.runnable, 'idle job')} can run here, and may go first"
        return f"{coming}; {cap}" if cap else coming
    if cap:
        return cap
    if refused := [each for each in site.problems if each.code == Code.NO_ALLOCATION]:
        return f"the kind can run it, but in the site's last cycle {refused[0].message}"
    if jobs.runnable and jobs.runnable <= jobs.free_slots + jobs.elsewhere + jobs.here:
        if job.free_slots and jobs.free_slots:
            return "no glidein is needed here, as free slots cover the job"
        if jobs.elsewhere:
            return "no glidein is needed here, as other sites' glideins cover the job"
    cycle = f"the site asks for glideins every {format_duration(site.supply.interval)}"
    return f"no glidein for it has been submitted yet; {cycle}"


def _coming(job: Situation, site: OpenSite, offer: Offer) -> str:
    """The kind's glideins that the job would fit, and when the first may start, or ""."""
    cohorts = [
        cohort
        for cohort in site.supply.cohorts
        if cohort.kind == offer.kind and jobs_that_fit(usable(cohort.shape), job.shape)
    ]
    if starting := count_starting(cohorts, job.joined):
        return f"{counted(starting, 'glidein')} that it fits started, and will join the pool soon"
    if not (waiting := [batch for cohort in cohorts for batch in cohort.waiting if batch[1]]):
        return ""
    count, age = sum(count for _, count in waiting), max(age for age, _ in waiting)
    text = f"the site's queue has {counted(count, 'waiting glidein')} that it fits"
    if offer.start_delay is None:
        return f"{text}; none has started lately, so the wait is unknown"
    if age < offer.start_delay:
        return f"{text}; the first should start in about {_about(offer.start_delay - age)}"
    usual = format_duration(offer.start_delay)
    return f"{text}; the first has waited {_about(age)}, and the usual wait is {usual}"


def count_starting(cohorts: Sequence[Cohort], joined: Mapping[str, int]) -> int:
    """How many of the cohorts' glideins have just started, and are not yet in the pool."""
    return sum(
        max(0, min(each.recent, each.running - joined.get(each.tag, 0)))
        for cohort in cohorts
        for each in cohort.starting
    )


def _about(seconds: float) -> str:
    """A duration, rounded so that sites with much the same wait give the same reason."""
    return format_duration(round(seconds / 60) * 60 if seconds > 60 else max(1, round(seconds)))


def summary(rows: Sequence[SiteReason], free_slots: int) -> str:
    """Completes "The job ...", for a job that is demand."""
    if free_slots:
        return (
            f"matches {counted(free_slots, 'free slot')}, but HTCondor's negotiator has yet to give"
            " it one. If that lasts, its user's priority, a group's quota or a concurrency limit"
            " may hold it back; see `condor_q -better-analyze` and `condor_userprio`"
        )
    if sites := {row.site for row in rows if row.can_run}:
        return f"is idle, and {counted(len(sites), 'site')} can run it"
    if not rows:
        return "is idle, and no site offers glideins to this server"
    return "is idle, and no site is known to be able to run it now"
