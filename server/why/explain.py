"""Matches one job with every kind and free slot, as allocation does, and gathers the reasons."""

import asyncio
import time
from collections.abc import Callable
from itertools import islice

from glideway.common.allocation.sizing import jobs_that_fit
from glideway.common.htcondor.expressions import asked_of_target
from glideway.common.messages.glideins import Need
from glideway.common.messages.problems import Code
from glideway.common.messages.why import SiteReason, Why
from glideway.server.matching.kind_ads import with_sizes
from glideway.server.matching.matchmaker import Matched, key_of
from glideway.server.matching.process import TOO_COSTLY, MatcherProcess
from glideway.server.matching.verdicts import Classes, KindAds
from glideway.server.sources.pool.messages import FoundJob
from glideway.server.why.reasons import KindMatch, Situation, reason_for, summary
from glideway.server.why.sites import Survey, withheld


async def explain(
    job: FoundJob,
    matched: Matched,
    process: MatcherProcess,
    survey: Callable[[], Survey],
    pause: str | None,
) -> Why:
    """Says why a job waits. Raises SchedulerError if the matcher fails."""
    if job.not_demand:
        return Why(job=job.id, user=job.user, summary=f"The job {job.not_demand}.")
    ad = with_sizes(job.ad, job.shape)
    sites, asked = await asyncio.to_thread(lambda: (survey(), asked_of_target([ad])))
    kinds = await asyncio.to_thread(_kind_ads, sites, matched, asked | matched.asked)
    # The slots' ads hold only the attributes that the last reading's jobs refer to.
    slots = [g for g in matched.reading.state.free if g.ad] if asked <= matched.asked else []
    machines = [each for ads in kinds.values() for each in ads.all()]
    answers = iter(await process.match([ad], machines + [g.ad for g in slots if g.ad]))
    if process.is_too_costly(ad):
        cause = f"The job draws no glideins: {TOO_COSTLY}; simplify them."
        return Why(job=job.id, user=job.user, summary=cause)

    def word() -> Why:
        found = {key: list(islice(answers, len(ads.all()))) for key, ads in kinds.items()}
        free = sum(
            slot.count
            for group, answer in zip(slots, answers, strict=True)
            for slot in group.slots
            if not answer.jobs and jobs_that_fit(slot.shape, job.shape)
        )
        alone, joined = Classes([Need(job.shape, 1)]), matched.demand.joined
        situation = Situation(job.shape, ad, alone, time.time(), joined, free, pause)
        rows = [SiteReason(name, None, False, cause) for name, cause in sites.out.items()]
        for site in sites.open:
            for kind, cause in withheld(site.supply, site.problems).items():
                rows.append(SiteReason(site.name, kind, False, cause))
            for offer in site.supply.offers:
                key, seen = (site.name, offer.kind), matched.seen.of(site.name, offer)
                match = KindMatch(kinds[key], found[key], seen) if key in kinds else None
                rows.append(reason_for(situation, site, offer, match))
        return Why(
            job=job.id,
            user=job.user,
            shape=job.shape,
            servable=any(row.can_run for row in rows),
            summary=f"The job {summary(rows, free)}.",
            free_slots=free,
            sites=sorted(rows, key=lambda row: (not row.can_run, row.site, row.kind or "")),
        )

    return await asyncio.to_thread(word)


def _kind_ads(sites: Survey, matched: Matched, asked: set[str]) -> dict[tuple[str, str], KindAds]:
    """The ads of the kinds that allocation has verdicts for, by site and kind."""
    return {
        (site.name, offer.kind): KindAds.of(
            site.name, offer, matched.seen.of(site.name, offer), asked
        )
        for site in sites.open
        for offer in site.supply.offers
        if key_of(site.name, offer) in matched.kinds
        and not any(p.code == Code.BAD_POLICY and p.kind == offer.kind for p in site.problems)
    }
