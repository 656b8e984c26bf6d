"""The handler of the overview."""

import asyncio
import math
import time
from typing import NamedTuple

from glideway.common.messages.status import SiteStatus, Status
from glideway.server.dashboard import charts, problems
from glideway.server.dashboard.history import ChartData
from glideway.server.dashboard.overview import search
from glideway.server.dashboard.overview.headline import Headline, headline, tally
from glideway.server.dashboard.overview.totals import Total, totals
from glideway.server.dashboard.site import LONGEST_TREND, TITLES, ChartPage, scope_of
from glideway.server.problems.codes import Severity

PER_PAGE = 50
_TREND_REPORTS = 60
_REUSE_FACTOR = 20  # a summary is reused for this many times as long as it took to make
_REUSE_ABOVE_SECONDS = 0.05  # one that took less is made anew for each viewer


class _Summary(NamedTuple):
    """The status of all sites, before it is searched and split into pages."""

    status: Status
    worst_first: list[tuple[SiteStatus, list[problems.Line]]]
    headline: Headline
    unchecked: list[str]
    tally: list[tuple[Severity, str, int]]
    totals: dict[str, Total]


class OverviewPage(ChartPage):
    """`/`: the totals, and a row for each site, with the worst problems first."""

    async def get(self) -> None:
        summary, wanted = await self._summary(), self.get_query_argument("find", "")
        words = search.words_of(wanted)
        found = [pair for pair in summary.worst_first if search.matches(pair[0], words)]
        pages = max(1, math.ceil(len(found) / PER_PAGE))
        asked = self.get_query_argument("page", "1")[:9]
        page = min(pages, max(1, int(asked))) if asked.isdecimal() else 1
        shown = found[(page - 1) * PER_PAGE : page * PER_PAGE]
        pasts = await self.chart_data([(site, _trend_span(site)) for site, _ in shown])
        rows = [
            (site, its_problems, _trends(past) if scope_of(site) == "jobs" else [None, None])
            for (site, its_problems), past in zip(shown, pasts, strict=True)
        ]
        await self.render(
            "overview.html",
            status=summary.status,
            headline=summary.headline,
            unchecked=summary.unchecked,
            tally=[(problems.LEVELS[level], *rest) for level, *rest in summary.tally],
            tone=problems.tone,
            found=len(found),
            server_problems=problems.of_server(summary.status),
            totals=summary.totals,
            rows=rows,
            wanted=wanted,
            page=page,
            pages=pages,
        )

    async def _summary(self) -> _Summary:
        """Returns the summary of all sites.

        With thousands of sites, making it holds up the event loop, so viewers then share one.
        """
        key = "summary" if self.trusted else "public summary"
        summary: _Summary | None = self.settings.get(key)
        if summary:
            return summary
        started = time.thread_time()
        unchecked = self.dashboard.unchecked()  # first, so that a failure meanwhile is not missed
        status, coordinator = await self.read_status(), self.dashboard.status.coordinator
        has_offers = bool(coordinator.live_supplies())
        summary = _Summary(
            status,
            problems.worst_first(status),
            headline(status, unchecked, coordinator.pause, has_offers=has_offers),
            unchecked,
            tally(status),
            totals(status.sites),
        )
        if (took := time.thread_time() - started) >= _REUSE_ABOVE_SECONDS:
            self.settings[key] = summary
            asyncio.get_running_loop().call_later(_REUSE_FACTOR * took, self.settings.pop, key)
        return summary


def _trend_span(site: SiteStatus) -> float:
    return min(_TREND_REPORTS * (site.interval or 60), LONGEST_TREND)


def _trends(past: ChartData) -> list[charts.Trend]:
    return [
        charts.draw(TITLES[name], past.series[name], past.since, past.until)
        for name in ("running", "idle")
    ]
