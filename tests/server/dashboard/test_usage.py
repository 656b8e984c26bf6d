"""The page of the hours and the budgets."""

import csv
import time

import msgspec
import pytest

from glideway.common.messages.budgets import BudgetStatus
from glideway.common.messages.problems import Problem
from glideway.common.messages.usage import UsageTable
from glideway.common.usage.budgets import format_day
from glideway.common.usage.wording import as_csv
from glideway.server.dashboard.glideins import budgets
from tests.builders import request
from tests.server.dashboard.scenes import send, words
from tests.usage import DAY, glidein, work

pytestmark = pytest.mark.gen_test(timeout=60)
THEN = (time.time() // DAY - 10) * DAY


@pytest.fixture
def get(fetch, peer):
    reader = peer("operator", "reader").headers
    return lambda path: fetch(path, **reader)


async def fill(service):
    jobs = [work(0, 5, group="=cmd()"), work(5, 7, fate="killed")]
    guess = glidein("b", 48, 3, origin=THEN, gpus=1, kind="gpu", estimate=True)
    await service.accounting.add("cedar", [glidein("a", 0, 10, jobs, origin=THEN), guess])
    await service.accounting.add("oak", [glidein("c", 24, 1, origin=THEN)])


async def test_hours_are_split_and_unknown_is_not_zero(get, service):
    assert "No glidein is known to have run" in words(await get("usage"))
    await fill(service)
    text = words(await get("usage"))
    assert "cedar 2 26.0 6.0 estimated 10.0 50% 10.0 4.0 killed 6.0 idle 6.0" in text
    assert "oak 1 2.0 ? ? 2.0 0.0 Total 3 28.0" in text
    text = words(
        await get(f"usage?from={format_day(THEN + DAY)}&until={format_day(THEN + 2 * DAY)}")
    )
    assert "Charged 2.0 core-hours Completed ?" in text and "cedar" not in text
    assert "=cmd() 0 10.0 10.0 100%" in words(await get("usage?by=group&site=cedar"))


@pytest.mark.parametrize("by", ["site", "group", "user", "day", "month"])
async def test_the_csv_is_that_of_the_command(get, service, peer, by):
    await fill(service)
    answer = await peer("r", "reader").ask(request("usage", {"by": [by]}))
    reply = await get(f"usage?by={by}&csv=hours")
    assert reply.body.decode() == as_csv(msgspec.convert(answer["result"], UsageTable), [by])
    assert b"\n=" not in reply.body and reply.headers["Content-Type"].startswith("text/csv")


@pytest.mark.parametrize(
    ("query", "code", "said"),
    [
        ("from=soon", 400, "From: 'soon' is not a time"),
        ("from=soon&csv=hours", 400, "From: 'soon' is not a time"),
        ("from=2020-01-02&until=2020-01-02", 400, "Until: the period is empty"),
        ("from=3000", 400, "in the future"),
        ("until=9999", 400, "out of range"),
        ("by=colour", 400, "by site, kind"),
        ("site=nobody&page=-1&budgets=999", 200, "no site named 'nobody'"),
        ("site=%00", 200, "No glidein"),
        ("csv=nothing", 404, "no charts named"),
    ],
)
async def test_bad_input_is_named(get, query, code, said):
    reply = await get(f"usage?{query}")
    assert reply.code == code and said in words(reply)


async def test_a_burn_down_ends_at_the_sites_own_count(get, service):
    await fill(service)
    figures = {"unit": "core_hours", "total": 200, "spent": 36, "reserved": 14, "left": 150}
    budget = BudgetStatus(**figures, start=THEN, end=THEN + 20 * DAY, runs_out=THEN + 15 * DAY)
    await send(service, "cedar", budgets=[budget])
    await send(service, "oak", problems=[Problem("budget_unknown", "?")])
    reply = await get("usage")
    text = words(reply)
    assert f"Spent 36 Reserved 14 Left 150 Runs out (UTC) {format_day(budget.runs_out)}" in text
    assert "counts 10 core-hours more than the server's records" in text
    assert "oak A budget of this site has an unknown balance" in text
    name = reply.body.decode().partition("csv=budget-")[2][:8]
    _, *rows = csv.reader((await get(f"usage?csv=budget-{name}")).body.decode().splitlines())
    assert [row[1:3] for row in rows[:4]] == [["10", "0"], ["30", "10"], ["30", "20"], ["36", "30"]]
    assert rows[-1][1] == "36"


@pytest.mark.parametrize(
    ("period", "said"),
    [
        ({}, "not at this rate"),
        ({"kind": "gpu", "end": THEN + 99 * DAY}, "lasts until"),
        ({"start": THEN + 99 * DAY}, "begins"),
        ({"start": 1, "end": THEN}, "ended"),
        ({"start": THEN, "end": THEN, "total": 0}, "ended"),
        ({"start": THEN, "end": 1e11}, "lasts until"),
    ],
)
async def test_budgets_of_any_period(get, service, period, said):
    await fill(service)
    figures = {"unit": "gpu_hours", "total": 9, "spent": 3, "reserved": 0, "left": 6}
    await send(service, "cedar", budgets=[BudgetStatus(**figures | period)], time=time.time() - 999)
    text = words(await get("usage"))
    assert f"Runs out (UTC) {said}" in text and "last known" in text
    assert "the server's records" not in text
    assert not budgets.listed(service.sites, "oak", THEN)
