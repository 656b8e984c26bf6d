import asyncio
import time
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from glideway.common.messages.glideins import Need, Shape
from glideway.server.allocation import takeover
from glideway.server.allocation.coordinator import Coordinator
from tests.server.test_coordinator import supply


def test_the_sites_that_were_live_are_awaited_for_a_bounded_time():
    intervals = {"quick": 10, "slow": 86400, "gone": 60}
    supplies = {site: replace(supply(), interval=each) for site, each in intervals.items()}
    heard = {"quick": 5000, "slow": 0, "gone": 4000}
    assert takeover.waits(supplies, heard, now=1e6) == {"quick": 50, "slow": 120}
    assert takeover.waits({}, {}, now=0) == {}


def report(coordinator, site, age, **fields):
    latest = SimpleNamespace(supply=supply(**fields), time=time.time() - age)
    coordinator.on_report(SimpleNamespace(name=site, latest=latest), latest)


async def starts(coordinator, site):
    return sum(grant.start for grant in (await coordinator.ask(site, supply())).grants)


@pytest.fixture
def restarted(io_loop):
    """A coordinator after an hour's outage, in which `oak` has queued glideins for all jobs."""
    coordinator = Coordinator(300, {}, push=lambda _: None, other_waiting=lambda _: [])
    for site in ("cedar", "oak"):
        report(coordinator, site, age=3600)
    coordinator.set_needs([Need(Shape(), 5)])
    running = io_loop.asyncio_loop.create_task(coordinator.run())
    yield coordinator
    running.cancel()
    io_loop.run_sync(lambda: asyncio.wait([running]))


@pytest.mark.gen_test(timeout=60)
async def test_the_first_site_to_return_is_not_granted_the_jobs_of_the_others(restarted):
    waiting = asyncio.create_task(takeover.Takeover(restarted).run())
    assert await starts(restarted, "cedar") == 0
    report(restarted, "oak", age=1800)  # from its spool
    await asyncio.sleep(0.5)
    assert restarted.pause == takeover.PAUSE
    report(restarted, "oak", age=0, waiting=5)
    await waiting
    assert (await starts(restarted, "cedar"), restarted.pause) == (0, None)


@pytest.mark.gen_test(timeout=60)
async def test_a_site_that_stays_away_is_given_up(restarted, monkeypatch, caplog):
    monkeypatch.setattr(takeover, "LONGEST_WAIT", 0.1)
    await takeover.Takeover(restarted).run()
    assert await starts(restarted, "cedar") > 0
    assert "without 2 sites (cedar, oak)" in caplog.text
