"""The page of all sites."""

import asyncio
import math
import time
from typing import NamedTuple

from glideway.common.messages.calls import StatusQuery
from glideway.common.messages.status import SiteStatus, Status
from glideway.server.dashboard import charts
from glideway.server.dashboard import problems as triage
from glideway.server.dashboard.history import History
from glideway.server.dashboard.site import LONGEST_TREND, TITLES, WithHistory, queue_of, scope_of

PER_PAGE = 50
_TREND_REPORTS = 60
_REST = 20  # a survey is reused for this many times as long as it took
_WORTH_KEEPING = 0.05  # seconds that it took


class _Survey(NamedTuple):
    status: Status
    judged: list[tuple[SiteStatus, list[triage.Problem]]]
    troubled: int
    totals: dict[str, int]


class Overview(WithHistory):
    async def get(self) -> None:
        survey, wanted = await self._survey(), self.get_query_argument("find", "")
        part = wanted.casefold()
        found = [pair for pair in survey.judged if part in pair[0].site.casefold()]
        pages = max(1, math.ceil(len(found) / PER_PAGE))
        asked = self.get_query_argument("page", "1")[:9]
        page = min(pages, max(1, int(asked))) if asked.isdecimal() else 1
        shown = found[(page - 1) * PER_PAGE : page * PER_PAGE]
        pasts = await self.histories([(site, _trend_span(site)) for site, _ in shown])
        rows = [
            (site, problems, queue_of(site.total, scope_of(site)), _trends(past))
            for (site, problems), past in zip(shown, pasts, strict=True)
        ]
        await self.render(
            "overview.html",
            status=survey.status,
            troubled=survey.troubled,
            server_problems=triage.of_server(survey.status),
            totals=survey.totals,
            rows=rows,
            wanted=wanted,
            page=page,
            pages=pages,
        )

    async def _survey(self) -> _Survey:
        """With thousands of sites it holds up the event loop, so all viewers share one."""
        survey: _Survey | None = self.settings.get("survey")
        if survey:
            return survey
        started = time.thread_time()
        status = await self.dashboard.status.status(self.caller, StatusQuery())
        judged = triage.worst_first(status)
        troubled = sum(triage.is_trouble(problems) for _, problems in judged)
        survey = _Survey(status, judged, troubled, _totals(status.sites))
        if (took := time.thread_time() - started) >= _WORTH_KEEPING:
            self.settings["survey"] = survey
            asyncio.get_running_loop().call_later(_REST * took, self.settings.pop, "survey")
        return survey


def _trend_span(site: SiteStatus) -> float:
    return min(_TREND_REPORTS * (site.interval or 60), LONGEST_TREND)


def _trends(past: History) -> list[charts.Chart]:
    return [
        charts.draw(TITLES[name], past.series[name], past.since, past.until)
        for name in ("running", "idle")
    ]


def _totals(sites: list[SiteStatus]) -> dict[str, int]:
    """Of the sites that are online: old numbers are not added to new ones."""
    live = [site.total for site in sites if site.state == "online" and site.total]
    jobs = [each.jobs for each in live if each.jobs]
    glideins = [each.glideins for each in live if each.glideins]
    cpus = [each.capacity.cpus for each in live if each.capacity]
    return {
        "running": sum(each.running for each in jobs),
        "idle": sum(each.idle for each in jobs),
        "free_cpus": sum(each.free for each in cpus),
        "cpus": sum(each.total for each in cpus),
        "glideins_running": sum(each.running for each in glideins),
        "glideins_idle": sum(each.idle for each in glideins),
    }
