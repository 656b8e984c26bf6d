"""Calls while rounds are slow. Each test lets the rounds end one by one."""

import asyncio
import time

import pytest

from glideway.common.messages.glideins import Demand, Downtime, Need, Shape
from glideway.server.allocation import coordinator, rounds
from tests.server.test_coordinator import supply

pytestmark = pytest.mark.gen_test(timeout=60)


class Stepped(coordinator.Coordinator):
    """With 10 idle jobs, and cedar's report."""

    def __init__(self):
        self._may_begin, self._begun = asyncio.Queue(), asyncio.Queue()
        self._may_end, self._ended = asyncio.Queue(), asyncio.Queue()
        super().__init__(600, {}, self._ended.put_nowait, lambda _: [])
        self.set_demand(Demand(time.time(), [Need(Shape(), 10)]))
        self.reported("cedar", supply(), time.time())

    async def _round(self):
        await self._may_begin.get()
        return await super()._round()

    async def _allocate(self, live):
        self._begun.put_nowait(None)
        await self._may_end.get()
        return await super()._allocate(live)

    async def begin_round(self):
        self._may_begin.put_nowait(None)
        await self._begun.get()

    async def next_round(self):
        await self.begin_round()
        await self.end_round()

    async def end_round(self):
        self._may_end.put_nowait(None)
        await self._ended.get()

    async def at_once(self, site, **fields):
        return await asyncio.wait_for(self.ask(site, supply(**fields)), 5)

    async def call(self, site):
        task = asyncio.create_task(self.ask(site, supply()))
        await asyncio.sleep(0)
        return task


@pytest.fixture
def slow(io_loop, monkeypatch):
    """Its first round has begun."""

    async def start():
        stepped = Stepped()
        task = asyncio.create_task(stepped.run())
        await stepped.begin_round()
        return stepped, task

    async def stop():
        task.cancel()
        await asyncio.wait([task])

    monkeypatch.setattr(rounds, "SLOW_SECONDS", 0)
    stepped, task = io_loop.run_sync(start)
    yield stepped
    io_loop.run_sync(stop)


def starts(allocation):
    return sum(grant.start for grant in allocation.grants)


async def test_a_site_gets_its_share_at_once_and_nobody_gets_it_again(slow):
    await slow.end_round()
    slow._last.ended_at -= 100
    granted = await slow.at_once("cedar")
    assert starts(granted) == 10
    assert 0 < granted.valid_for <= 50
    slow.reported("oak", supply(), time.time())
    await slow.next_round()
    granted = await slow.at_once("oak")
    assert (starts(granted), granted.pause) == (0, None)


async def test_starts_are_given_once_and_other_answers_again(slow):
    await slow.end_round()
    assert [starts(await slow.at_once("cedar")) for _ in range(2)] == [10, 0]
    slow.set_demand(Demand(time.time(), []))
    await slow.next_round()
    assert [(await slow.at_once("cedar")).pause for _ in range(2)] == [None, None]


async def test_a_call_during_the_first_slow_round_is_answered_at_its_end(slow):
    call = await slow.call("cedar")
    await slow.end_round()
    assert starts(await asyncio.wait_for(call, 5)) == 10


async def test_a_site_that_calls_too_seldom_to_be_in_a_round_waits_for_the_next(slow):
    await slow.end_round()
    slow.reported("oak", supply(), time.time() - 300)
    call = await slow.call("oak")
    await slow.next_round()
    assert starts(await call) == 5


async def test_a_newcomer_is_told_to_wait_until_a_round_has_had_its_report(slow):
    await slow.end_round()
    slow.reported("oak", supply(), time.time())
    assert "yet to work out" in (await slow.at_once("oak")).pause
    await slow.next_round()
    assert starts(await slow.at_once("oak")) == 5


async def test_calls_wait_for_their_own_round_when_rounds_are_quick_again(slow, monkeypatch):
    await slow.end_round()
    monkeypatch.setattr(rounds, "SLOW_SECONDS", 1e9)
    slow.set_demand(Demand(time.time(), [Need(Shape(), 3)]))
    call = await slow.call("cedar")
    await slow.next_round()
    assert starts(await call) == 3


CHANGES = {
    "submitted": (lambda _: None, {"serial": 1}),
    "released from a hold": (lambda _: None, {"waiting": 2}),
    "another copy": (
        lambda slow: slow.reported("cedar", supply("two"), time.time()),
        {"ledger": "two"},
    ),
    "standby": (lambda slow: setattr(slow, "pause", "a standby"), {}),
    "old demand": (lambda slow: setattr(slow.demand, "time", 0), {}),
    "expired": (lambda slow: setattr(slow._last, "ended_at", time.monotonic() - 151), {}),
}


@pytest.mark.parametrize(("change", "fields"), CHANGES.values(), ids=CHANGES)
async def test_an_outdated_share_starts_and_cancels_nothing(slow, change, fields):
    await slow.end_round()
    change(slow)
    granted = await slow.at_once("cedar", **fields)
    assert granted.pause
    assert granted.grants == []


async def test_a_drain_holds_at_once(slow):
    await slow.end_round()
    slow.downtimes["cedar"] = [Downtime(reason="new disks")]
    assert starts(await slow.at_once("cedar")) == 0
    granted = await slow.at_once("cedar", waiting=2)
    assert (granted.pause, granted.grants[0].keep) == ("drained: new disks", 0)
