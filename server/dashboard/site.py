"""The page of one site, and what the overview shares with it."""

from itertools import pairwise

from glideway.common.messages.calls import StatusQuery
from glideway.common.messages.report import QueueMetrics, Section
from glideway.common.messages.status import SiteStatus
from glideway.server.dashboard import charts
from glideway.server.dashboard import problems as triage
from glideway.server.dashboard.base import Page, PageError
from glideway.server.dashboard.history import BINS, WAIT_LIMITS, History
from glideway.server.storage.store import Store

SPANS = {"hour": 3600, "day": 86400, "month": 30 * 86400}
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
    """A site that hides its queue still shows its glideins."""
    return "glideins" if site.total and not site.total.jobs and site.total.glideins else "jobs"


def queue_of(section: Section | None, scope: str) -> QueueMetrics | None:
    return getattr(section, scope, None)


class WithHistory(Page):
    async def histories(
        self, spans: list[tuple[SiteStatus, float]], partition: str = ""
    ) -> list[History]:
        """In one trip to the thread, since each trip waits its turn on a busy server."""
        cache = self.dashboard.histories

        def read(store: Store) -> list[History]:
            return [cache.get(store, s.site, partition, scope_of(s), span) for s, span in spans]

        is_short = all(span <= LONGEST_TREND for _, span in spans)
        thread = self.dashboard.page_store if is_short else self.dashboard.archive_store
        if thread.queued >= _MAX_QUEUED:
            raise PageError(503, "Too many charts are being drawn. Try again in a moment.")
        return await thread.run(read)


class Site(WithHistory):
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
            raise PageError(400, "The span is an hour, a day or a month.")
        (past,) = await self.histories([(site, SPANS[span])], partition)
        watched = self.dashboard.watched_jobs
        jobs = await self.dashboard.page_store.run(lambda store: watched.recent(store, name, 20))
        labels = {name: charts.duration if "time" in name else charts.number for name in TITLES}
        limits = list(map(charts.duration, WAIT_LIMITS))
        bands = [f"under {limits[0]}", *map(" to ".join, pairwise(limits)), f"over {limits[-1]}"]
        step = max(SPANS[span] / BINS, site.interval or 0)
        titles = TITLES | {"submitted": f"Submitted in {charts.duration(step)}"}
        await self.render(
            "site.html",
            now=status.time,
            site=site,
            problems=triage.of_site(site, status.time),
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
            jobs=jobs,
            trusted=self.trusted,
        )
