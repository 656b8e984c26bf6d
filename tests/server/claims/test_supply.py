"""Sites that lie about their glideins, beside an honest one."""

import asyncio
import time

import pytest
from msgspec.structs import replace

from glideway.common.allocation.standing import FIRST_CREDIT
from glideway.common.messages.calls import ReportCall
from glideway.common.messages.glideins import Cohort, Starting
from glideway.server.auth import tokens
from glideway.server.service import Service
from tests.builders import report, request
from tests.claims import LIES, SMALL, lie, roomy
from tests.server.test_coordinator import allocation, set_demand, starts, supply

pytestmark = pytest.mark.gen_test(timeout=60)


@pytest.fixture
def admin(peer):
    return peer("operator", "admin")


async def tell(caller, site, claim):
    call = request("report", {"site": site, "report": report(supply=claim, interval=86400)})
    assert "result" in await caller.ask(call)


async def ask(caller, site, claim):
    return (await caller.ask(request("allocation", {"site": site, "supply": claim})))["result"]


async def status(admin, site):
    return (await admin.ask(request("status", {"site": site})))["result"]["sites"][0]


@pytest.mark.parametrize("name", LIES)
async def test_glideins_that_were_never_granted_cover_nothing(peer, admin, name):
    liar, oak = peer("liar"), peer("oak")
    await set_demand(admin, 10)
    await tell(liar, "liar", lie(name))
    assert starts(await allocation(oak, "oak")) == 10
    granted = await allocation(oak, "oak", serial=1, waiting=10)
    assert (granted["grants"][0]["keep"], granted["counted"]["main"].get("elsewhere")) == (10, None)
    honest, false = await status(admin, "oak"), await status(admin, "liar")
    assert (honest["cover"]["jobs"], false["cover"]["jobs"]) == (10, 0)
    assert (honest["notes"], "more than it was granted" in false["notes"][0]) == ([], True)


async def test_a_small_lie_cancels_no_granted_glidein(peer, admin):
    liar, oak = peer("liar"), peer("oak")
    await set_demand(admin, 10)
    await allocation(oak, "oak")
    cohort = Cohort("main", SMALL, starting=(Starting("t", 10, 10),))
    await tell(liar, "liar", replace(supply(), cohorts=[cohort]))
    assert (await allocation(oak, "oak", serial=1, waiting=10))["grants"][0]["keep"] == 10


async def test_a_huge_room_takes_only_what_others_leave(peer, admin):
    liar, oak = peer("liar"), peer("oak")
    await set_demand(admin, 1000)
    assert starts(await ask(liar, "liar", roomy())) == 1000  # alone, a new site is not held back
    assert starts(await allocation(oak, "oak")) == 99


@pytest.mark.parametrize("ending", ["revoke", "drain", "forget", "revoke and add"])
async def test_an_admin_ends_a_claim_at_once(peer, admin, store, service, ending):
    liar, oak = peer("liar"), peer("oak")
    await set_demand(admin, FIRST_CREDIT // 2)
    count = starts(await ask(liar, "liar", roomy()))
    cohort = Cohort("main", SMALL, starting=(Starting("t", count, count),))
    await tell(liar, "liar", replace(roomy(), serial=1, interval=86400, cohorts=[cohort]))
    assert starts(await allocation(oak, "oak")) == 0
    if ending.startswith("revoke"):
        await asyncio.sleep(0.6)  # the server has looked at the tokens
        tokens.revoke(store, "liar")
        if ending.endswith("add"):
            peer("liar")
        while "liar" in service.coordinator.live_supplies():
            await asyncio.sleep(0.05)
    else:
        await admin.ask(request(ending, {"site": "liar"}))
    assert starts(await allocation(oak, "oak")) == count


async def test_a_lie_does_not_lock_the_true_client_out(peer, admin):
    cedar = peer("cedar")
    await set_demand(admin, 10)
    await tell(cedar, "cedar", lie())
    assert starts(await allocation(cedar, "cedar")) == 10


async def test_a_long_interval_locks_nobody_out_for_long(peer, service, monkeypatch):
    await tell(peer("cedar"), "cedar", replace(supply("false"), interval=86400))
    assert service.coordinator.is_duplicate_client("cedar", supply())
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + 301)
    assert not service.coordinator.is_duplicate_client("cedar", supply())


async def test_a_restart_keeps_the_demand_and_believes_no_more(
    peer, admin, service, store, server_settings, monkeypatch
):
    await set_demand(admin, 10)
    await tell(peer("liar"), "liar", lie())
    await tell(peer("gone"), "gone", supply(waiting=1))
    tokens.revoke(store, "gone")
    again = Service(server_settings)
    try:
        assert again.coordinator.current_demand() == service.coordinator.demand
        assert again.coordinator.live_supplies().keys() == {"liar"}
        assert [g.start for g in (await again.coordinator.dry_run("oak", supply())).grants] == [10]
        monkeypatch.setattr(time, "time", lambda real=time.time: real() + 86400)
        assert again.coordinator.why_no_demand() == "the demand is too old"
        assert again.coordinator.current_demand() is None
    finally:
        again.close()


async def test_a_report_from_the_future_is_not_fresh(peer, admin, service, monkeypatch):
    cedar, real = peer("cedar"), time.time
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: real() + 40 * 86400)
        await service.sites.accept(ReportCall("cedar", report(supply=supply())))
    assert (await status(admin, "cedar"))["state"] == "stale"
    assert not service.coordinator.live_supplies()
    assert not service.coordinator.is_duplicate_client("cedar", supply("two"))
    await tell(cedar, "cedar", None)
    assert (await status(admin, "cedar"))["state"] == "online"
    assert service.predictors.by_place["cedar", ""].time <= time.time()
