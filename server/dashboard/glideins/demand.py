"""The page of the pool's demand."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from glideway.common.errors import RpcError
from glideway.common.messages.glideins import Demand
from glideway.common.messages.problems import Code
from glideway.common.messages.why import ServedClass, Why, WhyQuery
from glideway.common.text import counted, some_of
from glideway.server.api.methods.status import StatusMethods
from glideway.server.dashboard import privacy, problems
from glideway.server.dashboard.base import link
from glideway.server.dashboard.glideins import history
from glideway.server.dashboard.glideins.paging import page_of
from glideway.server.dashboard.site import ChartPage
from glideway.server.matching.matchmaker import Matched
from glideway.server.why import answers
from glideway.server.why.prospects import Prospects
from glideway.server.why.sites import Survey, surveyor

PER_PAGE = 20
REFRESH = "X-Refresh"  # the header with which live.js asks for a page again
_REUSE_FACTOR = 10  # the classes are reused for this many times as long as they took to list
_REUSE_ABOVE_SECONDS = 0.05  # those that took less are listed anew for each viewer


@dataclass
class _SharedProspects:
    """The classes, listed for one viewer at a time. Viewers share a list that was slow to make."""

    latest: Prospects | None = None
    good_until: float = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def get(self, status: StatusMethods) -> Prospects | None:
        """Returns None if the demand is unknown or too old."""
        async with self.turn:
            coordinator = status.coordinator
            if not (demand := coordinator.current_demand()):
                return None
            if time.monotonic() >= self.good_until:
                survey = surveyor(status.sites, coordinator, status.problems, time.time())
                await asyncio.to_thread(self._renew, demand, survey, coordinator.matched)
            return self.latest

    def _renew(self, demand: Demand, survey: Callable[[], Survey], matched: Matched | None) -> None:
        began = time.thread_time()
        self.latest = Prospects(demand, survey(), matched)
        if (took := time.thread_time() - began) >= _REUSE_ABOVE_SECONDS:
            self.good_until = time.monotonic() + _REUSE_FACTOR * took


class DemandPage(ChartPage):
    """`/demand`: the classes of idle jobs, their history, and why one job is idle."""

    async def get(self) -> None:
        span, job = self.span(), self.get_query_argument("job", "")
        # A refresh leaves the box as it is, so it need not ask the pool again.
        answer = await self._why(job) if job and REFRESH not in self.request.headers else None
        methods = self.dashboard.status
        status, _ = await methods.of_server()
        status.problems = [each for each in status.problems if each.code == Code.NO_DEMAND]
        shared = self.settings.setdefault("prospects", _SharedProspects())
        prospects: Prospects | None = await shared.get(methods)
        order = prospects.order if prospects else []
        page = page_of(order, self.get_query_argument("page", "1"), PER_PAGE)
        rows = await asyncio.to_thread(lambda: [*map(prospects.of, page.rows)] if prospects else [])
        panel = await self.dashboard.page_store.run(
            lambda store: history.panel(store, span, time.time(), page.number)
        )
        if self.sent_csv(panel):
            return
        await self.render(
            "demand.html",
            panel=panel,
            changed=partial(link, "demand", span=span, page=page.number > 1 and page.number),
            demand=status.demand,
            age=time.time() - prospects.time if prospects else status.demand and status.demand.age,
            has_pool=bool(methods.pool),
            banners=problems.of_server(status if self.trusted else privacy.status(status)),
            totals=_totals(prospects.classes) if prospects else None,
            page=page,
            rows=rows,
            job=job,
            answer=answer if isinstance(answer, Why) else None,
            error=answer if isinstance(answer, str) else None,
            answers=answers,
            counted=counted,
            some_of=some_of,
            now=time.time(),
        )

    async def _why(self, job: str) -> Why | str | None:
        """Returns the answer, or the error in words. A visitor gets neither."""
        if not self.trusted:
            return None
        try:
            return await self.dashboard.why.why(self.caller, WhyQuery(job))
        except RpcError as error:
            return str(error)


def _totals(classes: list[ServedClass]) -> dict[str, float]:
    unserved = [each for each in classes if not each.sites]
    return {
        "classes": len(classes),
        "idle": sum(each.need.count for each in classes),
        "cpus": sum(each.need.count * each.need.shape.cpus for each in classes),
        "gpus": sum(each.need.count * each.need.shape.gpus for each in classes),
        "unserved": sum(each.need.count for each in unserved if not each.undecided),
        "undecided": sum(each.need.count for each in unserved if each.undecided),
        "longest": max((each.need.age for each in classes), default=0),
    }
