import asyncio
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glideway.common.errors import SinkError
from glideway.common.messages.glideins import Need, Shape
from glideway.common.messages.problems import Code, Problem
from glideway.common.messages.status import DemandStatus, SiteStatus, Status
from glideway.server.dashboard.overview import search
from glideway.server.dashboard.overview.headline import headline, tally
from glideway.server.problems.codes import OF_SERVER, rank, severity
from glideway.server.sinks.base import Sink
from glideway.server.sinks.forwarder import Forwarder
from glideway.server.storage.store import Store
from tests.builders import report, request

online = pytest.mark.gen_test(timeout=60)


def site(*codes, message=""):
    problems = sorted((Problem(code, message) for code in codes), key=lambda each: rank([each]))
    return SiteStatus(site="cedar", state="online", scheduler="slurm", problems=problems)


def status(sites, server=()):
    return Status(0, [site(*codes) for codes in sites], problems=site(*server).problems)


@given(
    st.lists(st.lists(st.sampled_from([*Code, "newer"]), max_size=2), max_size=3),
    st.lists(st.sampled_from(OF_SERVER), max_size=2),
    st.sampled_from([[], ["whether a sink works"]]),
)
def test_green_means_nothing_is_wrong_and_red_means_a_fault(sites, server, unchecked):
    levels = {severity(Problem(code, "")) for codes in [*sites, server] for code in codes}
    tone = headline(status(sites, server), unchecked, None).tone
    assert (tone == "good") == (bool(sites) and not levels and not unchecked)
    assert (tone == "bad") == ("fault" in levels)


@pytest.mark.parametrize(
    ("sites", "server", "text", "title"),
    [
        ([[], []], [], "All 2 sites are well", "All well"),
        ([[], []], ["history_cut"], "No faults, but history is cut short", "1 warning"),
        (
            [["pool_token"], ["stale"]],
            ["history_cut"],
            "1 of 2 sites needs attention",
            "1 in trouble",
        ),
        (
            [["stale"], ["stopped"]],
            ["unservable_jobs"],
            "No faults, but 1 of 2 sites has a warning and some idle jobs fit no site",
            "2 warnings",
        ),
        (
            [["offline"], []],
            ["sink"],
            "The server or the pool, and 1 of 2 sites need attention",
            "Server and 1 in trouble",
        ),
    ],
)
def test_a_standing_warning_does_not_read_like_a_fault(sites, server, text, title):
    found = headline(status(sites, server), [], None)
    assert (found.text, found.title) == (text, title)


@pytest.mark.parametrize(
    ("name", "idle", "has_offers", "tone"),
    [
        ("cedar", 1, False, "note"),
        ("cedar", 1, True, "good"),
        ("cedar", 0, False, "good"),
        ("pyglidein:cedar", 1, False, "good"),
    ],
)
def test_idle_jobs_are_not_well_while_no_site_offers_glideins(name, idle, has_offers, tone):
    demand = DemandStatus(0, False, [Need(Shape(), idle)], [])
    whole = Status(0, [SiteStatus(site=name, state="online")], demand=demand)
    assert headline(whole, [], None, has_offers=has_offers).tone == tone


def test_each_count_of_the_tally_is_what_its_search_finds():
    sites = [site("stopped"), site("refused", "refused", message="stopped by default"), site("new")]
    rows = tally(Status(0, sites))
    assert rows == [("fault", "other", 1), ("fault", "refused", 1), ("planned", "stopped", 1)]
    for _, code, count in rows:
        assert sum(search.matches(each, [code]) for each in sites) == count
    assert not search.matches(site("stale", message="by default"), ["fault"])


@pytest.fixture
def overview(peer, http_client, http_port):
    cedar, reader = peer("cedar"), peer("operator", "reader")

    async def overview():
        await cedar.ask(request("report", {"site": "cedar", "report": report()}))
        reply = await http_client.fetch(f"http://127.0.0.1:{http_port}/", headers=reader.headers)
        return reply.body.decode()

    return overview


@online
@pytest.mark.parametrize(("works", "then"), [(True, "is well"), (False, "needs attention")])
async def test_a_sink_that_has_yet_to_answer_is_not_well(service, overview, works, then):
    answers = threading.Event()

    class Slow(Sink):
        def send(self, reports):
            answers.wait(60)
            if not works:
                raise SinkError("timed out")

    store = Store(service.settings.state_dir)
    service.forwarders.append(Forwarder("slow", Slow(service.settings), store).start())
    page = await overview()
    answers.set()
    assert "still checking" in page and "whether the sink slow works" in page
    while "still checking" in (page := await overview()):
        await asyncio.sleep(0.1)
    assert then in page


@online
async def test_a_demand_is_not_well_until_a_round_has_looked_at_it(service, overview):
    async with service.coordinator._allocating:
        service.coordinator.set_needs([Need(Shape(), 1)])
        assert "whether all idle jobs fit a site" in await overview()
    while "still checking" in (page := await overview()):
        await asyncio.sleep(0.1)
    assert "jobs are idle and no site offers glideins" in page


@online
async def test_a_standby_says_so(service, overview):
    service.standby.active.clear()
    service._follow_role()
    page = await overview()
    assert "the server is a standby" in page and "is well" not in page
