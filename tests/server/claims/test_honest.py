"""Honest sites, which the guards against lies must leave alone."""

import contextlib
import dataclasses
import time

import pytest
from msgspec.structs import replace

from glideway.common.errors import StateError
from glideway.common.messages.glideins import Cohort
from glideway.server.allocation import saver
from glideway.server.service import Service
from tests.builders import report
from tests.claims import SMALL, lie, roomy
from tests.server.claims.test_supply import ask, tell
from tests.server.test_coordinator import set_demand, starts

pytestmark = pytest.mark.gen_test(timeout=60)


@pytest.fixture
def admin(peer):
    return peer("operator", "admin")


def waiting(count):
    return replace(roomy(), serial=1, cohorts=[Cohort("main", SMALL, waiting=((5, count),))])


async def test_a_crash_forgets_no_large_grant(peer, admin, server_settings):
    await set_demand(admin, 90)
    assert starts(await ask(peer("cedar"), "cedar", roomy())) == 90
    with contextlib.closing(Service(server_settings)) as again:
        assert again.coordinator.standings.of("cedar").trust(waiting(90)).believed


async def test_a_failing_disk_stops_no_grant(peer, admin, monkeypatch):
    def fail(*_, **__):
        raise StateError("the disk is full")

    monkeypatch.setattr(saver, "_write", fail)
    await set_demand(admin, 90)
    assert starts(await ask(peer("cedar"), "cedar", roomy())) == 90


async def test_a_lease_that_is_lost_while_saving_grants_nothing(peer, admin, service):
    async def holds():
        return not service.coordinator.standings.of("cedar").granted

    service.coordinator.confirm_lease = holds
    await set_demand(admin, 90)
    assert starts(await ask(peer("cedar"), "cedar", roomy())) == 0


@pytest.mark.parametrize(("role", "away"), [("primary", 0), ("primary", 900), ("standby", 900)])
async def test_another_servers_grants_are_believed_once(
    peer, service, server_settings, monkeypatch, role, away
):
    await tell(peer("cedar"), "cedar", roomy())
    await tell(peer("liar"), "liar", lie())
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + away)
    primary = "http://127.0.0.1:1" if role == "standby" else None  # never called
    settings = dataclasses.replace(server_settings, standby_for=primary)
    with contextlib.closing(Service(settings)) as again:
        if primary:
            again.standby.active.set()
            again._follow_role()

        def believes(site, supply):
            record = replace(again.sites[site], latest=report(time=time.time(), supply=supply))
            again.coordinator.on_report(record, record.latest)
            return again.coordinator.cover_of(site).believed

        assert believes("cedar", waiting(500)) == bool(away)
        assert not believes("cedar", waiting(1000))
        assert not believes("liar", lie())


@pytest.mark.parametrize(
    ("server_settings", "kept"),
    [({}, 900), ({"credit": {"cedar": 5000}}, 1000)],
    indirect=["server_settings"],
)
async def test_credit_from_the_operator_keeps_a_large_sites_place_in_line(peer, admin, kept):
    cedar = peer("cedar")
    await set_demand(admin, 1000)
    assert starts(await ask(cedar, "cedar", roomy())) == 1000
    assert starts(await ask(peer("oak"), "oak", roomy())) == 1000 - kept
    assert (await ask(cedar, "cedar", waiting(1000)))["grants"][0]["keep"] == kept
