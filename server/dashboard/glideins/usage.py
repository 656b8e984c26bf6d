"""The page of the glideins' hours, and of the budgets."""

import asyncio
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import cast, get_args

from glideway.common.config.times import parse_time
from glideway.common.errors import ConfigError, RpcError
from glideway.common.messages.usage import Grouping, UsageQuery, UsageRow, UsageTable
from glideway.common.usage import budgets as budget_words
from glideway.common.usage import wording
from glideway.common.usage.queries import groupings
from glideway.server.dashboard.base import PageError, link
from glideway.server.dashboard.charts import Panel
from glideway.server.dashboard.glideins import budgets
from glideway.server.dashboard.glideins.paging import page_of
from glideway.server.dashboard.site import ChartPage

PER_PAGE = 50
BUDGETS_PER_PAGE = 6
_NAMING_USERS = {"group", "user"}  # an accounting group often ends in its user's name
_ARGUMENTS = "from", "until", "site", "by", "page", "budgets"
PARTS = "completed", "killed", "starting", "idle", "unknown"  # they add up to the charge


class UsagePage(ChartPage):
    """`/usage`: the table of `glideway usage` for a period, and each budget's burn-down."""

    async def get(self) -> None:
        self._given = given = {name: self.get_query_argument(name, "") for name in _ARGUMENTS}
        given["site"] = self.get_query_argument("site", "", strip=False)
        self._errors: dict[str, str] = {}
        now = time.time()
        query = self._query(now)
        by = groupings(query)
        withheld = not self.trusted and not _NAMING_USERS.isdisjoint(by)
        table = None if self._errors or withheld else await self._read(query)
        if self.get_query_argument("csv", "") == "hours":
            if withheld:
                raise PageError(403, "Sign in to see the hours of groups and users.")
            await self._send_hours(table, by)
            return
        listed = budgets.listed(self.dashboard.sites, query.site, now)
        budget_page = page_of(listed, given["budgets"], BUDGETS_PER_PAGE)
        panels = [await self._burn_down(each) for each in budget_page.rows]
        if self.sent_csv(*filter(None, panels)):
            return
        found = table.rows if table else []
        rows, total = await asyncio.to_thread(lambda: (_sorted(found, by), wording.total_of(found)))
        self.set_status(400 if self._errors else 200)
        await self.render(
            "usage.html",
            given=given,
            changed=self._changed,
            errors=self._errors,
            periods=_periods(now),
            groupings=get_args(Grouping),
            by=by,
            withheld=withheld,
            table=table,
            total=total,
            most=max((row.charged_core_hours for row in rows), default=0),
            page=page_of(rows, given["page"], PER_PAGE),
            budget_page=budget_page,
            panels=panels,
            words=wording,
            budget_words=budget_words,
            parts=PARTS,
            bar=_bar,
            wasted=_wasted,
            now=now,
        )

    async def _send_hours(self, table: UsageTable | None, by: list[str]) -> None:
        if not table:
            raise PageError(400, " ".join(self._errors.values()))
        self.set_header("Content-Type", "text/csv; charset=utf-8")
        self.set_header("Content-Disposition", f'attachment; filename="usage-by-{by[-1]}.csv"')
        self.write(await asyncio.to_thread(wording.as_csv, table, by))

    async def _burn_down(self, each: budgets.SiteBudget) -> Panel | None:
        days = await self._read(budgets.days_query(each))
        page = link("usage", site=self._given["site"], budgets=self._given["budgets"])
        return await asyncio.to_thread(budgets.burn_down, each, days.rows, page) if days else None

    def _changed(self, **changes: object) -> str:
        """Returns this page's URL with some arguments changed. A change leads to the first rows."""
        return link("usage", **self._given | {"page": ""} | changes)

    def _query(self, now: float) -> UsageQuery:
        if (by := self._given["by"] or "site") not in get_args(Grouping):
            raise PageError(400, "The hours are by site, kind, group, user, day or month.")
        since, until = self._time("from", now) or 0, self._time("until", now)
        if until is None and since > now:
            self._errors["from"] = "From: that is in the future."
        elif until is not None and until <= since:
            self._errors["until"] = (
                "Until: the period is empty. It ends where Until begins, so one day is from "
                "2027-01-30 until 2027-01-31."
            )
        return UsageQuery(since, until, [cast(Grouping, by)], self._given["site"] or None)

    def _time(self, name: str, now: float) -> float | None:
        try:
            return parse_time(text[:100], now) if (text := self._given[name]) else None
        except ValueError as error:
            self._errors[name] = f"{name.title()}: {error}."
            return None

    async def _read(self, query: UsageQuery) -> UsageTable | None:
        try:
            return await self.dashboard.accounting.whole_usage(self.caller.name, query)
        except ConfigError as error:
            self._errors["by"] = f"Too much to show: {error}."
            return None
        except RpcError as error:
            raise PageError(429, f"Too many requests: {error}.") from None


def _sorted(rows: list[UsageRow], by: list[str]) -> list[UsageRow]:
    """The latest days and months come first, and else the largest charges."""
    if by[0] in ("day", "month"):
        return rows[::-1]
    return sorted(rows, key=lambda row: -row.charged_core_hours)


def _wasted(row: UsageRow) -> float:
    """The core-hours that are known to have completed no job."""
    return row.killed_core_hours + row.starting_core_hours + row.idle_core_hours


def _bar(row: UsageRow, most: float) -> Iterator[tuple[str, str, str]]:
    """Each part of a row's bar, with its start and width. `most` core-hours are 100 wide."""
    start = 0.0
    for part in PARTS if most else ():
        width = 100 * getattr(row, f"{part}_core_hours") / most
        yield part, f"{start:.2f}", f"{width:.2f}"
        start += width


def _periods(now: float) -> dict[str, dict[str, str]]:
    """The usual periods, each with what it puts into the form."""
    today = datetime.fromtimestamp(now, UTC)
    before = today.replace(day=1) - timedelta(days=1)
    edges = {
        "7 days": ("-7d", ""),
        "This month": (f"{today:%Y-%m}", ""),
        "Last month": (f"{before:%Y-%m}", f"{today:%Y-%m}"),
        "This year": (f"{today:%Y}", ""),
        "All": ("", ""),
    }
    return {name: {"from": since, "until": until} for name, (since, until) in edges.items()}
