"""Records from the outbox to a server. A stand-in connection supplies the faults."""

import asyncio
import logging
import sqlite3
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from glideway.client.delivery import record_sender, sender
from glideway.client.delivery.spool import ask_to_resend
from glideway.client.glideins import ledger
from glideway.client.settings import ClientSettings
from glideway.common.errors import LinkError, RpcError, StateError
from glideway.common.messages.calls import MAX_MESSAGE_BYTES, ErrorCode, Receipt
from glideway.common.messages.usage import (
    Activity,
    GlideinRecord,
    RecordsReceipt,
    UsageQuery,
    Work,
)
from glideway.common.storage.usage import USAGE_TABLES, UsageTables
from glideway.common.usage.booking import add_records
from glideway.common.usage.queries import usage_table
from tests.builders import report
from tests.client.glideins.world import Crash, World
from tests.client.test_spool import opened

FIRST, STANDBY = "ws://127.0.0.1:1/jsonrpc", "ws://127.0.0.1:2/jsonrpc"
START = round(time.time()) - 7200


def record(number, **fields):
    """A glidein that was charged one core-hour."""
    known = {"cpus": 1, "submitted": START, "started": START, "ended": START + 3600} | fields
    return GlideinRecord(id=f"g{number}", kind="main", walltime=86400, **known)


class Connection:
    """Stands in for an RpcClient. Its server has the real tables."""

    transport_name, clock_offset = "WebSocket", 0

    def __init__(self, url=FIRST):
        self.url, self.calls, self.ids = url, [], []
        self.error = self.after_storing = None
        database = sqlite3.connect(":memory:")
        database.executescript(USAGE_TABLES)
        self.tables = UsageTables(database)

    async def connect(self):
        pass

    async def send(self, _):
        self.calls.append("report")
        return Receipt(0)

    async def call(self, method, call, _):
        self.calls.append(method)
        assert len(msgspec.json.encode(call)) < MAX_MESSAGE_BYTES
        if self.error:
            raise self.error
        self.ids += [each.id for each in call.records]
        notes = add_records(self.tables, call.site, call.records, time.time()).notes
        if self.after_storing:
            self.after_storing()
        return RecordsReceipt(notes)

    def hours(self):
        rows = usage_table(self.tables, UsageQuery(), time.time()).rows
        return sum(row.charged_core_hours for row in rows)


def sender_to(connection, spool, **changes):
    known = ClientSettings(**{"site": "cedar", "server": (FIRST, STANDBY)} | changes)
    with mock.patch.object(sender, "RpcClient", lambda *_, **__: connection):
        return sender.Sender(known, spool)


def deliver(connection, spool, **changes):
    asyncio.run(sender_to(connection, spool, **changes).deliver())


def keep(spool, *records):
    spool.add_records("cedar", list(records), must_deliver=True)


def raising(error):
    return mock.Mock(side_effect=error)


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(record_sender, "_PAUSE", 0)


@pytest.fixture
def spool(tmp_path):
    with opened(tmp_path, max_bytes=3000) as spool:
        yield spool


STEPS = ["start", "end", "keep", "full disk", "crash once kept", "send", "lost receipt", "resend"]


@settings(max_examples=15)
@given(st.lists(st.sampled_from(STEPS), min_size=6, max_size=16))
def test_each_glidein_counts_once_whatever_fails(steps):
    def keep_all(records):
        keep(spool, *records)

    def keep_and_crash(records):
        keep_all(records)
        raise Crash

    keepers = {"keep": keep_all, "crash once kept": keep_and_crash}
    keepers["full disk"] = raising(StateError("full"))
    server, started, ended = Connection(), 0, 0
    with tempfile.TemporaryDirectory() as folder:
        world = World(Path(folder))
        state_dir = world.cluster.settings.state_dir
        with opened(state_dir) as spool:
            for step in [*steps, *["end"] * steps.count("start"), "keep", "send"]:
                outbox = world.factory.ledger.outbox
                if step == "start":
                    started += 1
                    outbox[f"g{started}"] = record(started, ended=None)
                    ledger.save(world.factory.ledger, state_dir)
                elif step == "end" and ended < started:
                    ended += 1
                    outbox[f"g{ended}"] = record(ended)
                    ledger.save(world.factory.ledger, state_dir)
                elif step in keepers:
                    with suppress(StateError, Crash):
                        world.factory.hand_over_records(keepers[step])
                    world.restart()
                elif step == "resend":
                    ask_to_resend(state_dir)
                elif step in ("send", "lost receipt"):
                    server.after_storing = step != "send" and raising(LinkError("closed"))
                    deliver(server, spool)
            assert (server.hours(), ledger.load(state_dir).outbox) == (started, {})
            assert spool.unsent_records(FIRST, [FIRST])[0] == []


def test_an_end_that_comes_during_a_call_is_sent_too(spool):
    keep(spool, record(1, ended=None))
    server = Connection()
    server.after_storing = lambda: keep(spool, record(1))
    deliver(server, spool)
    assert (server.ids, server.hours()) == (["g1", "g1"], 1)


def test_a_full_spool_drops_no_record_and_reports_pass_a_backlog(spool):
    keep(spool, *map(record, range(450)))
    for _ in range(30):
        spool.add(report(), None)
    waiting, server = len(spool.oldest(100)), Connection()
    server.after_storing = lambda: spool.add(report(), None)
    deliver(server, spool)
    assert waiting < 30
    assert server.calls == ["report"] * waiting + ["add_records", "report"] * 3
    assert server.hours() == 450


def test_the_largest_records_fit_in_messages(spool):
    work = [Work(0, 1, 1, "completed", user="\1" * 128, group="\1" * 128)] * 100
    keep(spool, *(record(number, activity=Activity(0, work)) for number in range(10)))
    deliver(server := Connection(), spool)
    assert server.hours() == 10


def test_a_bad_record_costs_no_other(spool, caplog):
    forged = record(2, activity=Activity(joined=-1))
    keep(spool, record(0, cpus=-1), record(1, cpus=10**9), forged, record(3))
    deliver(server := Connection(), spool)
    assert (server.ids, server.hours()) == (["g2", "g3"], 2)
    for text in "'g0' loses its record", "'g1' is not counted", "'g2' loses its activity":
        assert text in caplog.text


@pytest.mark.parametrize(
    ("error", "level"),
    [
        (RpcError(ErrorCode.METHOD_NOT_FOUND, "no such method"), "INFO"),
        (RpcError(ErrorCode.UNAVAILABLE, "no disk"), "WARNING"),
        (LinkError("HTTP 413"), "WARNING"),
    ],
)
def test_records_that_fail_wait_and_hold_up_no_report(spool, caplog, error, level):
    async def cycles(count):
        for _ in range(count):
            spool.add(report(), None)
            await sending.deliver()

    keep(spool, record(1))
    server = Connection()
    server.error, sending = error, sender_to(server, spool)
    with caplog.at_level(logging.INFO, logger=record_sender.__name__):
        asyncio.run(cycles(4))
    assert server.calls == ["report", "add_records", "report", "report", "report"]
    assert [each.levelname for each in caplog.records] == [level]
    assert not sending.failure.problem  # which would keep the client from asking for grants
    server.error = None
    deliver(server, spool)
    assert server.hours() == 1


def test_the_first_server_gets_what_went_to_the_standby(spool):
    first, standby = Connection(), Connection(STANDBY)
    for number, server in enumerate([first, standby, first]):
        keep(spool, record(number))
        deliver(server, spool)
    assert (first.ids, standby.ids) == (["g0", "g1", "g2"], ["g0", "g1"])


def test_another_server_gets_earlier_records_only_on_request(spool, tmp_path):
    keep(spool, record(1))
    deliver(Connection(), spool, server=FIRST)
    keep(spool, record(2))
    deliver(other := Connection(STANDBY), spool, server=STANDBY)
    assert other.ids == ["g2"]
    ask_to_resend(tmp_path)
    deliver(other, spool, server=STANDBY)
    assert other.hours() == 2


@pytest.mark.parametrize(("delivered", "must_deliver", "left"), [(0, 1, 1), (1, 1, 0), (0, 0, 0)])
def test_an_old_record_is_pruned_unless_it_waits(spool, delivered, must_deliver, left):
    keep(spool, record(1))
    if delivered:
        deliver(Connection(), spool)
    with mock.patch("time.time", return_value=START + 400 * 86400):
        spool.add_records("cedar", [], must_deliver=must_deliver)
    assert len(spool.unsent_records(STANDBY, [FIRST, STANDBY])[0]) == left
