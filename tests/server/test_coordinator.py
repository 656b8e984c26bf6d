import asyncio
import json
import time

import pytest

from glideway.client.glidein_settings import Kind
from glideway.common.allocation.sizing import size_for
from glideway.common.messages.calls import ErrorCode
from glideway.common.messages.glideins import Cohort, Headroom, Offer, Shape, Supply
from glideway.server.allocation import downtimes
from tests.builders import report, request

pytestmark = pytest.mark.gen_test(timeout=60)
SIZING = Kind(walltime=3600).sizing


def supply(ledger="one", serial=0, waiting=0):
    cohorts = [Cohort("main", size_for(SIZING, Shape()), ((5, waiting),))] if waiting else []
    offers = [Offer("main", SIZING, room=100)]
    return Supply(
        ledger=ledger, serial=serial, room=Headroom(99, 99, 0), offers=offers, cohorts=cohorts
    )


@pytest.fixture
def admin(peer):
    return peer("operator", "admin")


async def set_demand(admin, count):
    needs = [{"shape": {"cpus": 1}, "count": count}]
    assert "result" in await admin.ask(request("set_demand", {"needs": needs}))


async def allocation(caller, site, dry_run=False, **fields):
    params = {"site": site, "supply": supply(**fields), "dry_run": dry_run}
    return (await caller.ask(request("allocation", params)))["result"]


def starts(granted):
    return sum(grant["start"] for grant in granted["grants"])


async def test_allocations_are_pushed_and_an_empty_queue_ends_them(peer, admin):
    socket = await peer("cedar").connect()
    call = request("report", {"site": "cedar", "report": report(supply=supply(waiting=1))})
    await socket.write_message(json.dumps(call))

    async def pushed(start, keep):
        while True:
            message = json.loads(await socket.read_message())
            grants = message.get("params", {}).get("grants", [])
            if [(grant["start"], grant["keep"]) for grant in grants] == [(start, keep)]:
                return message

    await set_demand(admin, 3)
    assert (await pushed(2, 3)).keys() == {"jsonrpc", "method", "params"}
    await set_demand(admin, 0)
    await pushed(0, 0)


@pytest.mark.parametrize("server_settings", [{"demand_max_age": 0.2}], indirect=True)
async def test_old_demand_starts_nothing(peer, admin):
    await set_demand(admin, 3)
    await asyncio.sleep(0.3)
    granted = await allocation(peer("cedar"), "cedar")
    assert (granted["grants"], granted["pause"].endswith("old")) == ([], True)


async def test_jobs_that_one_site_was_given_go_to_no_other(peer, admin):
    cedar, oak = peer("cedar"), peer("oak")
    await set_demand(admin, 10)
    assert starts(await allocation(oak, "oak", dry_run=True)) == 10
    assert starts(await allocation(cedar, "cedar")) == 10
    await cedar.ask(request("report", {"site": "cedar", "report": report(supply=supply())}))
    assert starts(await allocation(oak, "oak")) == 0


async def test_a_second_copy_of_a_client_gets_nothing(peer, admin):
    cedar = peer("cedar")
    await set_demand(admin, 10)
    await allocation(cedar, "cedar")
    await cedar.ask(request("report", {"site": "cedar", "report": report(supply=supply("two"))}))
    assert "another client" in (await allocation(cedar, "cedar", ledger="two"))["pause"]


@pytest.mark.parametrize("demand_is_known", [True, False])
async def test_a_drained_site_gives_up_its_waiting_glideins(peer, admin, store, demand_is_known):
    cedar = peer("cedar")
    if demand_is_known:
        await set_demand(admin, 10)
    await admin.ask(request("drain", {"site": "cedar", "reason": "new disks"}))
    granted = await allocation(cedar, "cedar", waiting=2)
    assert (granted["pause"], granted["grants"][0]["keep"]) == ("drained: new disks", 0)
    assert downtimes.load(store)["cedar"][0].reason == "new disks"
    await admin.ask(request("undrain", ["cedar"]))
    await set_demand(admin, 10)
    assert starts(await allocation(cedar, "cedar")) == 10


@pytest.mark.parametrize(("begins_in", "expected"), [(7200, 10), (1800, 0)])
async def test_no_glidein_runs_into_a_downtime(peer, admin, begins_in, expected):
    cedar, start = peer("cedar"), time.time() + begins_in
    await set_demand(admin, 10)
    await admin.ask(request("drain", ["cedar", start, start + 600]))
    assert starts(await allocation(cedar, "cedar")) == expected


async def test_only_admins_steer_and_sites_ask_only_for_themselves(peer):
    cedar, reader = peer("cedar"), peer("grafana", "reader")
    calls = [request(method, ["cedar"]) for method in ("drain", "undrain", "forget")]
    calls += [request("set_demand", [[]]), request("allocation", ["oak", supply()])]
    for caller in (cedar, reader):
        assert {reply["error"]["code"] for reply in await caller.ask(calls)} == {
            ErrorCode.FORBIDDEN
        }


async def test_of_two_calls_in_one_round_the_later_gets_the_grants(service, admin):
    await set_demand(admin, 5)
    calls = (service.coordinator.ask("cedar", supply()) for _ in range(2))
    earlier, later = await asyncio.gather(*calls)
    assert (earlier.pause, earlier.grants) == ("the site asked twice at once", [])
    assert [grant.start for grant in later.grants] == [5]
