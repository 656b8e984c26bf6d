"""The methods of accounting, and how their tables live in the server's database."""

import asyncio
import threading
import time
from contextlib import closing
from functools import partial

import msgspec
import pytest

from glideway.common.errors import RpcError
from glideway.common.messages.calls import ErrorCode, ReportCall
from glideway.common.messages.usage import RecordsCall, RecordsQuery, UsageQuery
from glideway.common.storage.usage import UsageTables
from glideway.common.usage import booking, queries
from glideway.server.storage.backup import back_up
from glideway.server.storage.store import SiteRecord, Store
from glideway.server.usage import paging, turns
from tests import usage
from tests.builders import report
from tests.databases import settings_of
from tests.usage import DAY, HOUR, work

glidein = partial(usage.glidein, origin=(time.time() // DAY - 5) * DAY)


async def ask(caller, method, params=None):
    call = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params or {}}
    reply = await caller.ask(msgspec.json.encode(call))
    return reply.get("result") or reply["error"]


async def send(caller, site, *records):
    return await ask(caller, "add_records", RecordsCall(site, list(records)))


def charged(store):
    with store.transaction() as database:
        table = queries.usage_table(UsageTables(database), UsageQuery(), time.time())
    return {row.site: row.charged_core_hours for row in table.rows}


@pytest.mark.gen_test(timeout=60)
async def test_a_site_writes_and_reads_only_its_own_and_a_reader_reads_all(peer, service):
    cedar, fir, reader = peer("cedar"), peer("fir"), peer("grafana", "reader")
    await service.auth.refresh()
    assert await send(cedar, "cedar", glidein(work=[work(user="ann")])) == {"notes": []}
    assert await send(fir, "fir", glidein(work=[work(user="bo")])) == {"notes": []}
    for stranger in (fir, reader):
        assert (await send(stranger, "cedar", glidein("h")))["code"] == ErrorCode.FORBIDDEN
    for caller, users in ((cedar, ["ann"]), (reader, ["ann", "bo"])):
        rows = (await ask(caller, "usage", {"by": ["user"]}))["rows"]
        assert [row["user"] for row in rows] == ["", *users]
        found = (await ask(caller, "records"))["records"]
        assert sorted(each["record"]["activity"]["work"][0][5] for each in found) == users
    for method in ("usage", "records"):
        assert (await ask(cedar, method, {"site": "fir"}))["code"] == ErrorCode.FORBIDDEN
        assert "no site named 'fri'" in (await ask(reader, method, {"site": "fri"}))["notes"][0]
        backwards = await ask(reader, method, {"since": 2, "until": 1})
        assert backwards["code"] == ErrorCode.INVALID_PARAMS


@pytest.mark.gen_test(timeout=60)
async def test_bad_records_spoil_no_others_and_are_logged(peer, service, store, caplog):
    cedar = peer("cedar")
    await service.auth.refresh()
    receipt = await send(
        cedar, "cedar", glidein("a", cpus=-1), 7, glidein("b", started=0), glidein()
    )
    assert [note.split(" is not")[0] for note in receipt["notes"]] == [
        "record 1 of the call",
        "record 2 of the call",
        "the glidein 'b'",
    ]
    assert charged(store) == {"cedar": 2}
    assert "site cedar: record 1 of the call" in caplog.text


@pytest.mark.gen_test(timeout=60)
async def test_a_large_table_comes_in_pages_and_never_in_part(peer, service, monkeypatch):
    cedar = peer("cedar")
    await service.auth.refresh()
    await send(cedar, "cedar", glidein(hours=70, work=[work(0, 70, 1)]))
    query = {"by": ["user", "day"]}
    whole = (await ask(cedar, "usage", query))["rows"]
    monkeypatch.setattr(paging, "PAGE_BYTES", 500)
    assert "`after`" in (await ask(cedar, "usage", query))["data"]
    pages, after = [], []
    while after is not None:
        pages.append(await ask(cedar, "usage", {**query, "after": after}))
        after = pages[-1]["next"]
    assert (len(pages), [row for page in pages for row in page["rows"]]) == (3, whole)


@pytest.mark.gen_test(timeout=60)
async def test_the_running_glideins_of_a_silent_site_are_an_estimate(peer, service):
    reader, now = peer("grafana", "reader"), time.time()
    await service.auth.refresh()
    for site, age in (("cedar", 0), ("fir", DAY)):
        await service.sites.accept(ReportCall(site, report(time=now - age, interval=HOUR)))
        await service.accounting.add(site, [glidein(hours=None, walltime=10 * DAY)])
    cedar, fir = (await ask(reader, "usage"))["rows"]
    assert cedar["estimated_core_hours"] == 0
    assert fir["estimated_core_hours"] == fir["charged_core_hours"] > 0
    (note,) = (await ask(reader, "usage"))["notes"]
    assert "not online" in note and note.endswith(": fir")
    assert not (await ask(reader, "usage", {"until": 1}))["notes"]


@pytest.mark.gen_test(timeout=60)
async def test_notes_name_the_sites_whose_glideins_have_no_records(peer, service):
    reader, cedar = peer("grafana", "reader"), peer("cedar")
    await service.auth.refresh()
    for site, since in (("cedar", 0), ("old", None), ("upgraded", 5000), ("watcher", None)):
        sent = report(records_since=since)
        sent.total.glideins.running = int(site != "watcher")
        await service.sites.accept(ReportCall(site, sent))

    async def named(caller, method, **query):
        return [note.rpartition(": ")[2] for note in (await ask(caller, method, query))["notes"]]

    for method in ("usage", "records"):
        assert await named(reader, method) == ["old", "upgraded (1970-01-01)"]
        assert await named(reader, method, since=5000) == ["old"]
        assert await named(cedar, method) == []


@pytest.mark.gen_test(timeout=60)
async def test_long_queries_hold_up_no_writes_and_take_turns(service, monkeypatch):
    go_on, asked, real = threading.Event(), [], queries.usage_table

    def slow(tables, query, *rest):
        asked.append(query.site)
        table = real(tables, query, *rest)
        go_on.wait(50)  # with its transaction open
        return table

    monkeypatch.setattr(queries, "usage_table", slow)
    monkeypatch.setattr(turns, "MAX_WAITING", 3)
    accounting = service.accounting
    calls = [asyncio.create_task(accounting.usage(n, UsageQuery(site=n))) for n in "aaab"]
    try:
        await service.sites.accept(ReportCall("cedar", report()))
        assert await accounting.add("cedar", [glidein()]) == []
        with pytest.raises(RpcError, match="still waiting"):
            await accounting.usage("a", UsageQuery())
    finally:
        go_on.set()
    await asyncio.gather(*calls)
    assert asked == list("abaa")


@pytest.mark.parametrize("server_settings", [{"retention": 1}], indirect=True)
@pytest.mark.gen_test(timeout=60)
async def test_sums_outlive_retention_and_forget_and_are_in_backups(service, store, tmp_path):
    await service.sites.accept(ReportCall("cedar", report()))
    await service.accounting.add("cedar", [glidein()])
    while (await service.accounting.records("a", RecordsQuery())).records:
        await asyncio.sleep(0.1)
    await service.sites.forget("cedar")
    await service.accounting.add("cedar", [glidein(), glidein("h")])
    assert service.accounting.totals.of_site("cedar", time.time())[0].charged_core_hours == 4
    (restored := tmp_path / "restored").mkdir()
    back_up(settings_of(store), restored / Store.FILE_NAME)
    with closing(Store(restored)) as copy:
        with copy.transaction() as database:
            booking.add_records(UsageTables(database), "cedar", [glidein()], time.time())
        assert charged(copy) == {"cedar": 4}


def test_accounting_and_reports_take_no_room_from_each_other(store):
    def add_reports(count):
        store.append(
            [(SiteRecord("cedar", each), each) for each in [report() for _ in range(count)]], 1
        )

    add_reports(1)
    sent = [glidein(str(n), work=[work(user=str(n))]) for n in range(5000)]
    with store.lasting_transaction() as database:
        booking.add_records(UsageTables(database), "cedar", sent, time.time())
        limit = database.used_bytes() // 2
    assert store.limited_bytes() < limit
    add_reports(3000)
    assert store.limited_bytes() > limit
    assert charged(store) == {"cedar": 10_000}
