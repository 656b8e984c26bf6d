"""A server whose clock is wrong deletes nothing, and a long outage still ends in pruning."""

import asyncio
import time
from unittest import mock

import pytest

from glideway.common.messages.calls import ReportCall
from glideway.common.messages.job_events import Finished
from glideway.common.messages.jobwatch import Request, Sample, Trace
from glideway.server.history import clock, keeper, reader
from glideway.server.service import Service
from glideway.server.settings import ServerSettings
from glideway.server.storage.store import Store
from tests.builders import report, request
from tests.server.history.support import add, tidy
from tests.usage import glidein

DAY = 86400
TABLES = ("reports", "watched_jobs", "job_days", "usage_records")


def shifted(days):
    real = time.time
    return mock.patch("time.time", lambda: real() + days * DAY)


def counts(store):
    with store.transaction() as database:
        return [database.value(f"SELECT count(*) FROM {table}") for table in TABLES]


async def run_once(settings, work):
    service = Service(settings)
    task = asyncio.create_task(service.run())
    try:
        await work(service)
    finally:
        task.cancel()
        service.close()
        await asyncio.sleep(0.01)


async def fill(service):
    now = time.time()
    trace = Trace("main", "42", "node1", Request(4, 2000), [Sample(int(now), 60, 1, 9)], True, now)
    sent = report(finished=[Finished(30, 600, "bwa")], watched=[trace])
    await service.sites.accept(ReportCall("cedar", sent))
    await service.accounting.add("cedar", [glidein(origin=now - 7200)])
    await service.store.run(service.history.step)


async def prune_everything(service):
    """Gives each background task its first turn, and waits for what it has queued."""
    for _ in range(10):
        await asyncio.sleep(0.03)
        await service.store.run(lambda _: None)
        await service.accounting.add("cedar", [])
    await service.store.run(service._prune)


def test_a_start_with_the_clock_far_ahead_deletes_only_after_a_day(tmp_path, caplog, monkeypatch):
    settings = ServerSettings(state_dir=tmp_path, statistics_window=10 * DAY)
    asyncio.run(run_once(settings, fill))
    store = Store(tmp_path)
    assert all(before := counts(store))
    with shifted(40):
        asyncio.run(run_once(settings, prune_everything))
        assert (counts(store), "the clock has jumped 40" in caplog.text) == (before, True)
        monkeypatch.setattr(clock, "DOUBT_SECONDS", 0)
        asyncio.run(run_once(settings, prune_everything))
    assert counts(store) == [0] * len(TABLES)
    store.close()


@pytest.mark.parametrize("days", [40, -40])
def test_a_brief_jump_deletes_and_misplaces_nothing(store, days):
    add(store, "cedar", [report()])
    running = tidy(store)
    with shifted(days):
        running.step(store)
    running.step(store)
    past = reader.read(store, "cedar", "", time.time() - DAY, time.time(), 180)
    assert (len(store.history("cedar", 0, 9)), len(past.slots)) == (1, 1)


def test_a_report_from_the_future_neither_stays_there_nor_holds_up_pruning(store):
    now = time.time()
    add(store, "cedar", [report(time=now + 40 * DAY) for _ in range(600)], now + 40 * DAY)
    add(store, "cedar", [report(time=now - 100)], now - 100)
    tidy(store, retention=10)
    assert store.last_position() == 600
    past = reader.read(store, "cedar", "", now - DAY, time.time(), 180)
    assert sum(slot.jobs.reports for _, slot in past.slots) == 601


def test_restarts_do_not_put_off_the_pruning_for_ever(store):
    tidy(store)
    with shifted(40):
        first = tidy(store)
        later = time.monotonic() + 3600
        with mock.patch("time.monotonic", lambda: later):
            first.step(store)
        assert keeper.Keeper(ServerSettings(), store).clock.belief.doubted >= 3600


@pytest.mark.gen_test(timeout=60)
async def test_a_drain_during_a_jump_keeps_the_other_downtimes(service, peer):
    admin, now = peer("root", "admin"), time.time()
    await service.sites.accept(ReportCall("cedar", report()))
    await admin.ask(request("drain", {"site": "cedar", "start": now + 60, "end": now + DAY}))
    with mock.patch("glideway.server.api.methods.glideins.time") as wrong:
        wrong.time.return_value = now + 40 * DAY
        plans = await admin.ask(request("drain", {"site": "cedar", "start": now + 40 * DAY}))
    assert len(plans["result"]) == 2
