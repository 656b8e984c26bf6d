"""The page of one site, and what the overview shares with it."""

from itertools import pairwise

from glideway.common.messages.calls import StatusQuery
from glideway.common.messages.report import QueueMetrics, Section
from glideway.common.messages.status import SiteStatus
from glideway.server.dashboard import charts, problems
from glideway.server.dashboard.base import PageError, ReaderPage
from glideway.server.dashboard.history import ChartData
from glideway.server.history.points import WAIT_LIMITS
from glideway.server.storage.store import Store

SPANS = {"hour": 3600, "day": 86400, "month": 30 * 86400, "year": 365 * 86400}
LONGEST_TREND = 10 * 3600
_MAX_QUEUED = 20
TITLES = {
    "running": "Running",
    "idle": "Idle",
    "submitted": "Submitted",
    "min_idle_time": "Shortest idle time",
    "avg_idle_time": "Average idle time",
    "max_idle_time": "Longest idle time",
}


def scope_of(site: SiteStatus) -> str:
    """Returns which numbers to show: "jobs", or "glideins" if the site hides its queue."""
    return "glideins" if site.total and not site.total.jobs and site.total.glideins else "jobs"


def queue_of(section: Section | None, scope: str) -> QueueMetrics | None:
    return getattr(section, scope, None)


class ChartPage(ReaderPage):
    """A page that draws charts from stored reports."""

    async def chart_data(
        self, spans: list[tuple[SiteStatus, float]], partition: str = ""
    ) -> list[ChartData]:
        """Returns the chart data of each site, for its span in seconds.

        All are read in one call to the store's thread, since each call queues on a busy server.
        """
        cache = self.dashboard.chart_cache

        def read(store: Store) -> list[ChartData]:
            return [cache.get(store, s.site, partition, scope_of(s), span) for s, span in spans]

        is_short = all(span <= LONGEST_TREND for _, span in spans)
        thread = self.dashboard.page_store if is_short else self.dashboard.archive_store
        if thread.queued >= _MAX_QUEUED:
            raise PageError(503, "Too many charts are being drawn. Try again in a moment.")
        return await thread.run(read)


class SitePage(ChartPage):
    """`/site`: the state, charts, glideins and watched jobs of one site or partition."""

    async def get(self) -> None:
        name = self.get_query_argument("name", "", strip=False)
        status = await self.dashboard.status.status(self.caller, StatusQuery(name))
        if not status.sites:
            raise PageError(404, f"No site is named {name[:200]}.")
        site, partition = status.sites[0], self.get_query_argument("partition", "", strip=False)
        record = self.dashboard.sites.get(name)
        if partition and not (record and partition in record.partitions_seen):
            raise PageError(404, f"This site has no partition {partition[:200]}.")
        span = self.get_query_argument("span", "hour")
        if span not in SPANS:
            raise PageError(400, "The span must be hour, day, month or year.")
        (past,) = await self.chart_data([(site, SPANS[span])], partition)
        watched = self.dashboard.watched_jobs
        jobs = await self.dashboard.page_store.run(lambda store: watched.recent(store, name, 20))
        labels = {name: charts.duration if "time" in name else charts.number for name in TITLES}
        limits = list(map(charts.duration, WAIT_LIMITS))
        bands = [f"under {limits[0]}", *map(" to ".join, pairwise(limits)), f"over {limits[-1]}"]
        step = max(past.step, site.interval or 0)
        titles = TITLES | {"submitted": f"Submitted in {charts.duration(step)}"}
        await self.render(
            "site.html",
            now=status.time,
            site=site,
            problems=problems.of_site(site, status.time),
            scope=scope_of(site),
            partition=partition,
            section=site.partitions.get(partition) if partition else site.total,
            span=span,
            spans=SPANS,
            charts=[
                charts.draw(title, past.series[name], past.since, past.until, labels[name])
                for name, title in titles.items()
            ],
            waits=list(zip(bands, past.waits, strict=True)),
            actions=list(past.actions),
            begins=past.begins,
            jobs=jobs,
            trusted=self.trusted,
        )
