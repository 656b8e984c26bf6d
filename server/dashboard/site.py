"""The page of one site, and what the overview shares with it."""

import re
from collections.abc import Iterator
from itertools import pairwise

from glideway.common.messages.status import SiteStatus
from glideway.common.text import format_time
from glideway.server.dashboard import charts, kinds, privacy, problems
from glideway.server.dashboard.base import PageError, ReaderPage, link
from glideway.server.dashboard.charts import PERIODS, Chart, Line, Panel
from glideway.server.dashboard.charts.export import as_csv
from glideway.server.dashboard.history import ChartData
from glideway.server.history.points import WAIT_LIMITS
from glideway.server.storage.store import Store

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
_GLIDEIN_TITLES = {
    "running": "Glideins running",
    "idle": "Glideins idle",
    "submitted": "Glideins submitted",
    "min_idle_time": "Glideins' min idle time",
    "avg_idle_time": "Glideins' avg idle time",
    "max_idle_time": "Glideins' max idle time",
}


def scope_of(site: SiteStatus) -> str:
    """Returns which numbers to show: "jobs", or "glideins" if the site hides its queue."""
    return "glideins" if site.total and not site.total.jobs and site.total.glideins else "jobs"


class ChartPage(ReaderPage):
    """A page with charts."""

    def span(self, default: str = "hour") -> str:
        """Returns the period that was asked for, as a key of PERIODS."""
        span = self.get_query_argument("span", default)
        if span not in PERIODS:
            raise PageError(400, "The span must be hour, day, month or year.")
        return span

    def sent_csv(self, *panels: Panel) -> bool:
        """Answers with a panel's data, if that was asked for in the place of the page."""
        if not (wanted := self.get_query_argument("csv", "")):
            return False
        if not (panel := next((each for each in panels if each.id == wanted), None)):
            raise PageError(404, f"This page has no charts named {wanted[:200]}.")
        words = re.findall(r"\w+", f"{panel.id} {panel.subject[:100]} {panel.span}", re.ASCII)
        self.set_header("Content-Type", "text/csv; charset=utf-8")
        self.set_header("Content-Disposition", f'attachment; filename="{"-".join(words)}.csv"')
        self.write(as_csv(panel))
        return True

    async def chart_data(
        self, spans: list[tuple[SiteStatus, float]], partition: str = "", scope: str | None = None
    ) -> list[ChartData]:
        """Returns the chart data of each site, for its span in seconds.

        All are read in one call to the store's thread, since each call queues on a busy server.
        """
        cache = self.dashboard.chart_cache

        def read(store: Store) -> list[ChartData]:
            return [
                cache.get(store, s.site, partition, scope or scope_of(s), span) for s, span in spans
            ]

        is_short = all(span <= LONGEST_TREND for _, span in spans)
        thread = self.dashboard.page_store if is_short else self.dashboard.archive_store
        if thread.queued >= _MAX_QUEUED:
            raise PageError(503, "Too many charts are being drawn. Try again in a moment.")
        return await thread.run(read)


def _queue_panel(site: SiteStatus, partition: str, scope: str, span: str, past: ChartData) -> Panel:
    """Returns the charts of the six queue metrics."""

    def chart(metric: str, title: str) -> Chart:
        lines, step = [Line(title, past.series[metric])], charts.in_words(past.step)
        if metric == "submitted":  # a sum's peak would depend on the length of the step
            meaning = f"The sum over {step}" if past.stepped else "Since the report before"
            return Chart(title, lines, meaning=meaning, headline=("total", sum))
        unit = charts.DURATION if metric.endswith("time") else charts.NUMBER
        meaning = f"The highest in {step}" if past.stepped else "At each report"
        return Chart(title, lines, unit, meaning)

    of_glideins = scope == "glideins"
    titles = _GLIDEIN_TITLES if of_glideins else TITLES
    return Panel(
        "queue",
        [chart(metric, title) for metric, title in titles.items()],
        past.since,
        past.until,
        past.step if past.stepped else site.interval or past.step,
        link("site", name=site.site, partition=partition),
        span,
        title=(partition or "Whole site") + ": glideins only" * of_glideins,
        notes=list(_history_notes(past)),
        stepped=past.stepped,
        subject=f"{site.site} {partition}",
    )


def _history_notes(past: ChartData) -> Iterator[str]:
    if past.begins is not None:
        cause = ", because the server's history_limit has deleted what came before"
        begins = format_time(past.begins)
        yield f"This site's history begins on {begins}{cause * past.is_shortened}."
    if past.is_coarsened:
        yield "The steps are longer than usual, because history_limit has deleted the finer ones."


class SitePage(ChartPage):
    """`/site`: the state, charts, glideins and watched jobs of one site or partition."""

    async def get(self) -> None:
        name = self.get_query_argument("name", "", strip=False)
        status = await self.read_status(name)
        if not status.sites:
            raise PageError(404, f"No site is named {name[:200]}.")
        site, partition = status.sites[0], self.get_query_argument("partition", "", strip=False)
        record = self.dashboard.sites.get(name)
        if partition and not (record and partition in record.partitions_seen):
            raise PageError(404, f"This site has no partition {partition[:200]}.")
        span = self.span()
        scope, past = await self._past(site, partition, PERIODS[span])
        panel = _queue_panel(site, partition, scope, span, past)
        if self.sent_csv(panel):
            return
        watched = self.dashboard.watched_jobs
        jobs = await self.dashboard.page_store.run(lambda store: watched.recent(store, name, 20))
        limits = list(map(charts.duration, WAIT_LIMITS))
        bands = [f"under {limits[0]}", *map(" to ".join, pairwise(limits)), f"over {limits[-1]}"]
        await self.render(
            "site.html",
            now=status.time,
            site=site,
            problems=problems.of_site(site, status.time),
            tone=problems.tone(site),
            scope=scope,
            partition=partition,
            section=site.partitions.get(partition) if partition else site.total,
            span=span,
            panel=panel,
            waits=list(zip(bands, past.waits, strict=True)),
            actions=[(at, d if self.trusted else privacy.decision(d)) for at, d in past.actions],
            jobs=jobs if self.trusted else [],
            kinds=kinds.of_site(site, self.dashboard.status, status.time, trusted=self.trusted),
        )

    async def _past(self, site: SiteStatus, partition: str, span: float) -> tuple[str, ChartData]:
        """Returns the scope and its data. If the queue is unreadable, the history tells which."""
        (past,) = await self.chart_data([(site, span)], partition)
        if not site.total and not past.series["running"]:
            (ours,) = await self.chart_data([(site, span)], partition, "glideins")
            if ours.series["running"]:
                return "glideins", ours
        return scope_of(site), past
