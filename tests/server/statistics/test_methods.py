import time

import msgspec
import pytest

from glideway.common.errors import StateError
from glideway.common.messages.calls import ErrorCode
from glideway.common.messages.job_events import Finished
from glideway.common.messages.statistics import ImportedRow, Spread, Summary
from glideway.server.ranking.usual_runs import UsualRuns
from glideway.server.settings import Destination
from glideway.server.statistics import limits, transaction
from glideway.server.statistics.store import StatisticsStore
from glideway.server.statistics.tables import Tables
from tests.builders import report, request

pytestmark = pytest.mark.gen_test(timeout=60)
DAY = 86400
BWA = "toolshed.g2.bx.psu.edu/repos/devteam/bwa/bwa_mem"
DESTINATIONS = {"all": Destination(site="cedar"), "gpu": Destination(site="cedar", partition="g")}
mapped = pytest.mark.parametrize("server_settings", [{"destinations": DESTINATIONS}], indirect=True)


@pytest.fixture
def admin(peer):
    return peer("root", "admin")


async def call(caller, method, **params):
    reply = await caller.ask(request(method, params))
    return reply["result"] if "result" in reply else reply["error"]["code"]


async def counts(caller, **query):
    rows = (await call(caller, "stats", **query))["tools"]
    return {(row["destination"], row["tool"]): row["count"] for row in rows}


def job(id, tool="bwa", destination="cedar", **fields):
    times = {"queue_time": 10, "run_time": 100}
    return {"id": id, "tool": tool, "destination": destination, **times, **fields}


def imported(tool="bwa", destination="cedar", count=500, seconds=7):
    return ImportedRow(destination, tool, count, Spread(*[seconds] * 6), Spread(*[seconds] * 6))


async def import_rows(admin, *rows):
    return await call(admin, "import_times", id="i", offset=0, total=len(rows), rows=rows)


def usual_run(service, tool):
    summaries = service.statistics.summaries(tool)
    return UsualRuns(service.settings.destinations).of(tool, summaries, set())


@mapped
async def test_a_report_counts_once_under_each_name_of_its_site(peer, admin, service):
    cedar = peer("cedar")
    sent = report(finished=[Finished(1, 50, "bwa", "main", count=3), Finished(2, 900, "bwa", "g")])
    for _ in range(2):
        await call(cedar, "report", site="cedar", report=sent)
    assert await counts(admin) == {("all", "bwa"): 4, ("cedar", "bwa"): 4, ("gpu", "bwa"): 1}
    assert service.statistics.summaries("bwa")["gpu"] == Summary(1, 2, 2, 900, 900)
    assert usual_run(service, "bwa") == pytest.approx((50, 772.5), rel=0.01)


async def test_a_failed_commit_counts_nothing_and_the_repeat_counts(
    peer, admin, service, monkeypatch
):
    def full_disk(*_):
        raise StateError("the disk is full")

    cedar, sent = peer("cedar"), report(finished=[Finished(1, 50, "bwa")])
    with monkeypatch.context() as patch:
        patch.setattr(Tables, "summary", full_disk)
        assert await call(cedar, "report", site="cedar", report=sent) == ErrorCode.UNAVAILABLE
    assert await counts(admin) == service.statistics.summaries("bwa") == {}
    assert not (await call(cedar, "report", site="cedar", report=sent))["duplicate"]
    assert await counts(admin) == {("cedar", "bwa"): 1}


async def test_failed_jobs_give_their_wait_and_not_their_run_time(admin, service):
    await call(admin, "add_jobs", jobs=[job(1, queue_time=30, run_time=1, succeeded=False)])
    (row,) = (await call(admin, "stats"))["tools"]
    assert (row["failed"], row["queue_time"]["max"], row["run_time"]) == (1, 30, None)
    assert service.statistics.summaries("bwa") == {}
    await call(admin, "add_jobs", jobs=[job(2, dataset_bytes=4000)])
    assert service.statistics.summaries("bwa") == {"cedar": Summary(1, 20, 29, 100, 100, 4000)}


async def test_jobs_without_a_tool_count_in_the_total_alone(admin, service):
    await call(admin, "add_jobs", jobs=[job(1, tool=""), job(2)])
    assert await counts(admin) == {("cedar", "bwa"): 1}
    assert service.statistics.overall("cedar").count == 2
    assert (service.statistics.summaries(""), usual_run(service, "")) == ({}, None)


async def test_an_id_counts_once_for_its_destination(admin):
    jobs = [job(1), job("1"), job(1, destination="elm"), job(2, end_time=1)]
    receipt = await call(admin, "add_jobs", jobs=jobs)
    assert receipt == {"added": 2, "repeated": 1, "too_old": 1, "notes": []}
    assert (await call(admin, "add_jobs", jobs=jobs))["added"] == 0


@mapped
async def test_a_site_reads_and_writes_only_its_own_destinations(peer, admin):
    cedar, reader = peer("cedar"), peer("galaxy", "reader")
    await call(admin, "add_jobs", jobs=[job(1, destination="elm")])
    await call(cedar, "add_jobs", jobs=[job(1, destination="gpu")])
    refused = [
        await call(cedar, "add_jobs", jobs=[job(2), job(2, destination="elm")]),
        await call(cedar, "stats", destination="elm"),
        await call(cedar, "import_queue", rows=[]),
        await import_rows(cedar, imported()),
        await call(reader, "add_jobs", jobs=[job(3)]),
    ]
    assert set(refused) == {ErrorCode.FORBIDDEN}
    assert await counts(cedar) == {("gpu", "bwa"): 1}
    assert await counts(reader) == {("elm", "bwa"): 1, ("gpu", "bwa"): 1}


async def test_the_window_slides_by_day(admin, service, server_settings, store):
    now = time.time()
    old = {"end_time": now - 80 * DAY, "run_time": 9000}
    await call(admin, "add_jobs", jobs=[job(1, **old), job(2, "gone", **old), job(3)])
    await import_rows(admin, imported("theirs", "elm"))
    await service.statistics_store.slide(service.store, now + 9 * DAY)
    assert sum((await counts(admin, destination="cedar")).values()) == 3

    await service.statistics_store.slide(service.store, now + 12 * DAY)
    for statistics in (service.statistics, StatisticsStore(server_settings, store).statistics):
        assert statistics.summaries("bwa") == {"cedar": Summary(1, 10, 10, 100, 100)}
        assert statistics.summaries("gone") == {}
        assert statistics.overall("elm").count == 500

    await service.statistics_store.slide(service.store, now + 92 * DAY)
    assert (await call(admin, "stats"))["destinations"] == []
    assert service.statistics.overall("cedar") is service.statistics.overall("elm") is None


@pytest.mark.parametrize("limit", ["MAX_TOOLS_PER_DESTINATION", "MAX_PAIRS"])
async def test_tools_past_a_limit_count_in_the_total_until_there_is_room(
    admin, service, monkeypatch, limit
):
    monkeypatch.setattr(limits, limit, 2)
    jobs = [job(name, name, end_time=time.time() - 80 * DAY) for name in "abc"]
    (note,) = (await call(admin, "add_jobs", jobs=jobs))["notes"]
    assert "only in its total" in note
    assert (await call(admin, "stats"))["notes"] == [note]
    assert (len(await counts(admin)), service.statistics.overall("cedar").count) == (2, 3)
    await service.statistics_store.slide(service.store, time.time() + 12 * DAY)
    await call(admin, "add_jobs", jobs=[job(4, "c")])
    assert await counts(admin) == {("cedar", "c"): 1}


async def test_destinations_days_and_ids_are_bounded(admin, service, monkeypatch):
    monkeypatch.setattr(limits, "MAX_DESTINATIONS", 1)
    monkeypatch.setattr(transaction, "MAX_DAILY_TALLIES", 5)  # a job makes two
    monkeypatch.setattr(transaction, "MAX_JOB_IDS", 2)
    jobs = [job(days, end_time=time.time() - days * DAY) for days in (30, 20, 10)]
    await call(admin, "add_jobs", jobs=[*jobs, job(1, destination="elm")])
    await service.statistics_store.slide(service.store, time.time())
    assert await counts(admin) == {("cedar", "bwa"): 2}
    assert len((await call(admin, "stats"))["notes"]) == 2
    assert (await call(admin, "add_jobs", jobs=jobs))["repeated"] == 1


async def test_the_destination_with_the_most_daily_sums_loses_its_own(admin, service, monkeypatch):
    monkeypatch.setattr(transaction, "MAX_DAILY_TALLIES", 8)  # a job makes two
    jobs = [job(days, end_time=time.time() - days * DAY) for days in range(1, 11)]
    oldest = job(0, destination="elm", end_time=time.time() - 30 * DAY)
    await call(admin, "add_jobs", jobs=[*jobs, oldest])
    await service.statistics_store.slide(service.store, time.time())
    assert await counts(admin) == {("cedar", "bwa"): 3, ("elm", "bwa"): 1}


async def test_an_import_is_shown_until_enough_jobs_were_reported(admin, service):
    async def shown():
        (row,) = (await call(admin, "stats"))["tools"]
        summary = service.statistics.summaries("bwa")["cedar"]
        assert (summary.count, summary.dataset_bytes) == (row["count"], row["dataset_bytes"])
        return row["source"], row["count"], row["dataset_bytes"]

    await call(admin, "add_jobs", jobs=[job(id, dataset_bytes=5) for id in range(99)])
    for _ in range(2):
        await import_rows(admin, imported())
        assert await shown() == ("gxadmin", 500, 5)
    await call(admin, "add_jobs", jobs=[job(99)])
    assert await shown() == ("reported", 100, 5)


async def test_an_import_replaces_the_last_only_once_it_is_whole(admin, service):
    await import_rows(admin, imported("old"))
    part = {"id": "new", "total": 2}
    assert await call(admin, "import_times", **part, offset=0, rows=[imported("a")]) is False
    stray = await call(admin, "import_times", id="other", total=2, offset=1, rows=[imported("x")])
    assert (stray, await counts(admin)) == (ErrorCode.INVALID_PARAMS, {("cedar", "old"): 500})
    assert await call(admin, "import_times", **part, offset=1, rows=[imported("b", count=9)])
    assert await counts(admin) == {("cedar", "a"): 500, ("cedar", "b"): 9}
    assert service.statistics.summaries("old") == {}
    assert service.statistics.overall("cedar") == Summary(509, 7, 7, 7, 7)


async def test_a_new_version_gets_the_answers_of_the_one_that_ran_most(admin, service):
    rows = imported(f"{BWA}/1", seconds=1), imported(f"{BWA}/2", count=3, seconds=2)
    await import_rows(admin, *rows, imported(f"{BWA}2/1"), imported(f"{BWA}-x/1"))
    asked = [f"{BWA}/2", f"{BWA}/3", BWA]
    assert [usual_run(service, tool)[0] for tool in asked] == [2, 1, 1]
    assert [service.statistics.summaries(tool)["cedar"].count for tool in asked] == [3, 500, 500]
    assert service.statistics.summaries(f"{BWA}3/1") == {}
    assert list(await counts(admin, tool=BWA)) == [("cedar", f"{BWA}/1"), ("cedar", f"{BWA}/2")]


async def test_the_queue_is_the_newer_of_report_and_import(peer, admin, service):
    async def queues():
        states = (await call(admin, "stats"))["destinations"]
        return {each["destination"]: (each["queued"], each["source"]) for each in states}

    await call(peer("cedar"), "report", site="cedar", report=report(idle=7, time=time.time() - 99))
    rows = [{"destination": "cedar", "queued": 1}, {"destination": "elm", "queued": 2}]
    await call(admin, "import_queue", rows=rows, age=3600)
    assert await queues() == {"cedar": (7, "reported"), "elm": (2, "gxadmin")}
    await call(admin, "import_queue", rows=rows[:1])
    assert await queues() == {"cedar": (1, "gxadmin"), "elm": (0, "gxadmin")}
    assert msgspec.structs.astuple(service.statistics.imported_queue("cedar"))[:2] == (1, 0)


@pytest.mark.parametrize("limit", [1, 2, 4, 5])
async def test_pages_hold_everything_once(admin, limit):
    await import_rows(admin, *(imported(tool, name) for tool in "abc" for name in "xyz"))
    whole, pages = await call(admin, "stats"), [await call(admin, "stats", limit=limit)]
    while pages[-1]["next"]:
        pages.append(await call(admin, "stats", limit=limit, after=pages[-1]["next"]))
    assert len(pages) == -(-12 // limit)
    for part in ("tools", "destinations"):
        assert [each for page in pages for each in page[part]] == whole[part]
