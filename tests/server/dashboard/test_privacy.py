"""With `public_pages`, no page and no CSV file tells a visitor a user's name or a job's id."""

import html
import re
import time

import pytest

from glideway.common.messages.budgets import BudgetStatus
from glideway.common.messages.glideins import Decision, Failure, Shape
from glideway.common.messages.jobwatch import Request, Sample, Trace
from glideway.common.messages.problems import Code, Problem
from glideway.server.dashboard import routes
from glideway.server.dashboard.overview import page as overview
from glideway.server.problems.codes import SEEN_BY_SERVER
from tests.server.dashboard.scenes import HUGE, jobs, read_pool, send, supply, words
from tests.usage import glidein, work

pytestmark = [
    pytest.mark.gen_test(timeout=120),
    pytest.mark.parametrize(
        "server_settings", [{"public_pages": True, "max_calls_per_second": 10_000}], indirect=True
    ),
]
PRIVATE = re.compile(r"alice|(?<![\d.,])987654")  # a user, and a job
QUOTED = "the scheduler refused: job 987654 of alice is over quota"
WITHOUT_QUOTES = {"stopped", "budget_low", "budget_spent"}  # as the client words them
WATCHED = "job?site=cedar&cluster=main&id=987654"


async def fill(service):
    now, shape = time.time(), Shape()
    await send(
        service,
        "cedar",
        supply=supply(start='TARGET.Owner != "alice"', attributes={"Contact": "alice"}),
        notes=["the history is unreadable: /home/alice/log", "cannot read /home/alice"],
        decisions=[Decision("main", shape, QUOTED, start=1)],
        failures=[
            Failure(now, "main", shape, QUOTED, 1, "alice", "n1", "987654"),
            Failure(now, "main", shape, "a glidein would have waited for ever (alice is barred)"),
        ],
        watched=[
            Trace("main", "987654", "n1", Request(1), [Sample(int(now), 60, 1, 9)], False, now)
        ],
        budgets=[BudgetStatus(unit="core_hours", total=9, spent=2, reserved=0, left=7)],
    )
    codes = sorted({*Code, "of_a_later_release"} - WITHOUT_QUOTES)
    await send(service, "oak", supply=supply("oak"), problems=[Problem(c, QUOTED) for c in codes])
    await send(
        service, "fir", supply=supply("fir"), problems=[Problem("never_starts", QUOTED, "k")]
    )
    await send(service, "elm", error="squeue: no such user alice", total=None)
    record = glidein(work=[work(user="alice", group="group_ice.alice")], origin=now - 7200)
    await service.accounting.add("cedar", [record])
    await read_pool(
        service,
        jobs(requirements='MY.Owner == "alice"', owner='"alice"', example="sub#987654.0"),
        jobs(HUGE, example="sub#987654.1"),
        notes=["schedd alice@sub: jobs are left out: 1, such as 987654.2"],
    )
    service._status.pool.problem = "the query failed on job 987654"


async def crawl(fetch, **headers):
    """Returns what each page says, and each that a page links to, and so on once more."""
    found, paths = {}, {path[1:] for path in routes.PAGES} - {"site", "job"} | {"site?name=cedar"}
    for _ in range(2):
        for path in sorted(paths - found.keys()):
            found[path] = (await fetch(path, **headers)).body.decode()
            links = map(html.unescape, re.findall(r'<a [^>]*href="([^"#]+)', found[path]))
            paths |= {each for each in links if not each.startswith(("sign-in", "."))}
    return found


async def test_no_page_that_a_visitor_reaches_is_private(fetch, peer, service):
    await fill(service)
    public = await crawl(fetch)
    assert {path: found for path, text in public.items() if (found := PRIVATE.findall(text))} == {}
    whole = await crawl(fetch, **peer("operator", "reader").headers)
    telling = {path for path, text in whole.items() if PRIVATE.search(text)}
    assert {"", "demand", "site?name=cedar", "site?name=elm", "usage?by=group", WATCHED} <= telling
    assert "usage?csv=hours" in public and "Signing in" in public["demand"]
    assert "Signing in" not in whole["demand"]
    assert "its pool token has expired or cannot be used" in public["site?name=oak"]


async def test_each_known_problem_has_words_for_a_visitor(fetch, service):
    codes = sorted({*Code} - SEEN_BY_SERVER)
    await send(service, "oak", problems=[Problem(code, code) for code in codes])
    assert "it reports a problem" not in words(await fetch("site?name=oak"))


async def test_what_a_visitor_could_guess_is_refused(fetch, peer, service, monkeypatch):
    monkeypatch.setattr(overview, "_REUSE_ABOVE_SECONDS", 0)  # viewers share summaries
    monkeypatch.setattr(overview, "_REUSE_FACTOR", 10**9)
    monkeypatch.setattr(service._why, "_explain", None)
    await fill(service)
    assert "elm" in words(await fetch("?find=alice", **peer("operator", "reader").headers))
    assert "elm" not in words(await fetch("?find=alice"))
    for path in WATCHED, f"{WATCHED}&csv=use", "job?site=cedar&cluster=main&id=1":
        assert (await fetch(path)).code == 401
    for by in "user", "group":
        assert (await fetch(f"usage?by={by}&csv=hours")).code == 403
    assert "Sign in to ask" in words(await fetch("demand?job=987654"))
