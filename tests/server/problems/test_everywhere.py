"""One cause shows alike in `status`, its table, the log, the pages and `/metrics`."""

import asyncio
import io
import logging
from types import SimpleNamespace

import msgspec
import pytest
from rich.console import Console

from glideway.cli.tables import status_view
from glideway.common.messages.glideins import Downtime, Need, Shape
from glideway.common.messages.problems import Problem
from glideway.common.messages.status import DemandStatus, SinkStatus, Status
from glideway.server import service as wiring
from glideway.server.api.methods.status import StatusMethods
from tests.builders import report, request

pytestmark = pytest.mark.gen_test(timeout=60)
EXPIRED = Problem("pool_token", "the token expired; ask for a new one")


@pytest.fixture(autouse=True)
def _quick(monkeypatch, caplog):
    monkeypatch.setattr(wiring, "_WATCH_SECONDS", 0.02)
    caplog.set_level(logging.INFO)


@pytest.fixture
def send(peer):
    cedar = peer("cedar")

    async def send(**fields):
        answer = await cedar.ask(request("report", {"site": "cedar", "report": report(**fields)}))
        assert "result" in answer

    send.caller = cedar
    return send


@pytest.fixture
def look(peer, http_client, http_port):
    reader = peer("operator", "reader")

    async def get(path):
        url = f"http://127.0.0.1:{http_port}/{path}"
        return (await http_client.fetch(url, headers=reader.headers)).body.decode()

    async def look():
        status = msgspec.convert((await reader.ask(request("status")))["result"], Status)
        table = io.StringIO()
        Console(file=table, width=200).print(status_view(status))
        pages = {"overview": await get(""), "site": await get("site?name=cedar")}
        return SimpleNamespace(
            status=status, table=table.getvalue(), metrics=await get("metrics"), **pages
        )

    return look


async def logged(caplog, text):
    while text not in caplog.text:
        await asyncio.sleep(0.02)


async def test_a_sites_problem_comes_and_goes(send, look, caplog):
    await send(problems=[EXPIRED, Problem("<b>newer", "<b>text")])
    await logged(caplog, f"site cedar: problem `pool_token`: {EXPIRED.message}")
    seen = await look()
    assert seen.status.sites[0].problems[0] == EXPIRED
    assert all(EXPIRED.message in each for each in (seen.table, seen.overview, seen.site))
    assert "is well" not in seen.overview and "<b>text" not in seen.overview + seen.site
    assert [line for line in seen.metrics.splitlines() if line.startswith("glideway_site_pro")] == [
        'glideway_site_problem{code="other",site="cedar"} 1.0',
        'glideway_site_problem{code="pool_token",site="cedar"} 1.0',
    ]

    await send()
    await logged(caplog, "site cedar: the problem `pool_token` is over")
    seen = await look()
    assert seen.status.sites[0].problems == [] and "The site is well" in seen.overview
    assert "glideway_site_problem" not in seen.metrics
    assert caplog.text.count("`pool_token`") == 2


async def test_time_alone_brings_a_problem_to_the_log(send, caplog):
    await send(interval=0.1)
    await logged(caplog, "site cedar: problem `offline`: no report for")


async def test_a_drained_site_is_neither_well_nor_in_trouble(send, look, service):
    await send()
    service.coordinator.set_downtimes("cedar", [Downtime(reason="new disks")])
    seen = await look()
    assert "paused on purpose" in seen.overview
    assert seen.table.count("new disks") == seen.site.count("new disks") == 1


async def test_jobs_that_fit_no_site_are_not_well(send, look, service, caplog, monkeypatch):
    async def demand(*_):
        return DemandStatus(1, False, [Need(Shape(), 540)], unservable=540)

    await send()
    service.coordinator.set_needs([])
    monkeypatch.setattr(StatusMethods, "demand", demand)
    cause = "can run 540 idle jobs; `glideway demand` shows which"
    await logged(caplog, cause)
    seen = await look()
    assert cause in seen.table and "is well" not in seen.overview
    assert "can run 540 idle jobs; <code>glideway demand</code> shows which" in seen.overview
    assert 'glideway_server_problem{code="unservable_jobs"} 1.0' in seen.metrics
    assert "glideway_demand_unservable_jobs 540.0" in seen.metrics


async def test_a_site_sees_neither_sinks_nor_the_pools_hosts(send, look, service):
    await send()
    service.coordinator.set_needs([])
    service.coordinator.demand.time -= 3600
    service._status.pool = SimpleNamespace(
        problem="secret.example.org is down", unread_schedds=list
    )
    service._status.sinks = lambda: [SinkStatus("graphite", "secret.example.org refuses", 3)]
    seen = await look()
    assert [each.code for each in seen.status.problems] == ["sink", "no_demand"]
    assert all("secret" in each.message for each in seen.status.problems)
    assert "glideway_demand_idle" not in seen.metrics
    own = (await send.caller.ask(request("status")))["result"]
    assert [each["code"] for each in own["problems"]] == ["no_demand"]
    assert "secret" not in str(own)
