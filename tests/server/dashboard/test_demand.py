"""The page of the demand, its history, and a site's kinds."""

import csv
import time

import pytest
from msgspec.structs import replace

from glideway.common.errors import RpcError
from glideway.common.messages.glideins import Cohort, FreeSlot, Need, Shape, Starting
from glideway.common.messages.problems import Problem
from glideway.common.messages.why import SiteReason, Why
from glideway.server.history import demand as history
from glideway.server.matching.seen_workers import SeenWorkers
from glideway.server.sources.pool.messages import Sample, SlotGroup
from glideway.server.storage.tables.demand_history import Levels
from tests.builders import NOW, report, request
from tests.server.dashboard.scenes import GLIDEIN, HUGE, SMALL, jobs, read_pool, send, supply, words

pytestmark = pytest.mark.gen_test(timeout=60)
DAY = 86400


@pytest.fixture
def look(fetch, peer):
    reader = peer("operator", "reader").headers

    async def look(path, **headers):
        reply = await fetch(path, **reader, **headers)
        assert reply.code == 200
        return words(reply)

    return look


async def test_classes_that_nobody_serves_come_first_with_the_cause(look, service):
    cohort = Cohort("main", GLIDEIN, ((60, 3),), (Starting("tag", 1, 1),))
    await send(service, "cedar", supply=supply(cohorts=[cohort]))
    await send(service, "oak", supply=supply("oak"), problems=[Problem("pool_token", "expired")])
    await read_pool(
        service,
        jobs(count=1200),
        jobs(count=5, requirements="TARGET.HAS_typo"),
        jobs(HUGE, 7),
        jobs(count=9, desired_sites='"elm"'),
        free=[SlotGroup({"start": "isUndefined(TARGET.DESIRED_Sites)"}, [FreeSlot(SMALL, 2)])],
    )
    text = await look("demand")
    rows = [
        "Idle jobs 1,221 in 4 classes No site can serve 16 and 5 not known yet",
        "All idle jobs ask for 1,221 CPUs",
        "999999 MB Jobs of alice (7). Why is 12.0 idle? 7 2h none no glidein oak: expired "
        "[pool_token] cedar/main: the job needs 999999 MB of memory, and the kind has at most",
        'desired_sites = "elm" Jobs of alice (9)',
        "none no glidein cedar/main: the size fits, but",
        "TARGET.HAS_typo Jobs of alice (5). Why is 12.0 idle? 5 2h not known yet",
        "1,200 2h cedar 4 glideins 1 starting, 3 waiting 2 free slots",
    ]
    places = [text.index(row) for row in rows]
    assert places == sorted(places) and text.count("2 free slots") == 1


async def test_an_unknown_demand_is_not_shown_as_none(look, service):
    assert "The server reads no pool, so it knows no demand" in await look("demand")
    demand = service.coordinator.set_needs([])
    assert "No job is idle" in await look("demand")
    service.coordinator.set_demand(replace(demand, time=demand.time - DAY, needs=[Need(SMALL, 4)]))
    text = await look("demand")
    assert "the demand is 1d" in text and "it is unknown which jobs are idle" in text
    assert "No job is idle" not in text and "256 MB" not in text


async def test_pages_list_the_classes_and_sites_of_the_command(look, service, peer):
    for number in range(6):
        await send(service, f"s{number}", supply=supply(max_cpus=10 * number + 1))
    service.coordinator.set_needs([Need(Shape(cpus), 1) for cpus in range(1, 56)])
    answer = await peer("r", "reader").ask(request("demand", {"by_class": True}))
    text = " ".join([await look(f"demand?page={page}") for page in ("x", 2, 99)])
    for cpus, each in enumerate(answer["result"]["classes"], 1):
        assert text.count(f" {cpus} CPU{'s' * (cpus > 1)} 1 1s {', '.join(each['sites'][:4])}") == 1
    assert "Page 3 of 3" in text and "s3 and 2 more" in text


async def test_the_box_asks_the_pool_once_and_words_errors(look, service, monkeypatch):
    assert "No answer: '1 or 2' is no job id" in await look("demand?job=1+or+2")
    assert "start the server with --collector" in await look("demand?job=12.0")
    asked = []

    async def explain(job):
        asked.append(job)
        if job.cluster != 12:
            raise RpcError(-32602, "job 13 is not in any queue")
        rows = [SiteReason(f"s{n}", "main", False, "<b>too small</b>") for n in range(6)]
        return Why(job="sub#12.0", user="alice", summary="The job is idle.", sites=rows)

    monkeypatch.setattr(service._why, "_explain", explain)
    text = await look("demand?job=12.0")
    assert "Job sub#12.0, of alice" in text and "s3/main and 2 more no <b>too small</b>" in text
    await look("demand?job=12.0", **{"X-Refresh": "1"})
    assert len(asked) == 1
    assert "job 13 is not in any queue" in await look("demand?job=13")


@pytest.mark.parametrize("span", ["hour", "day", "month", "year"])
async def test_the_chart_keeps_a_peak_and_leaves_the_unknown_empty(fetch, peer, store, span):
    for age, idle in (900, 3), (600, 5000), (300, None), (60, 4):
        history.add(store, time.time() - age, Levels(idle, None, 7, 0))
    reply = await fetch(f"demand?span={span}&csv=history", **peer("r", "reader").headers)
    _, *rows = csv.reader(reply.body.decode().splitlines())
    assert max(int(row[2] or 0) for row in rows) == 5000
    assert {tuple(row[3:]) for row in rows} == {("", "7", "0")}
    assert span != "hour" or [row[2] for row in rows] == ["3", "5000", "", "4"]


def test_the_history_is_bounded(store):
    for days in 400, 300, 20, 1, 0:
        history.add(store, NOW - days * DAY, Levels(days))
    history.prune(store, NOW)
    with store.transaction() as database:
        query = "SELECT step, count(*), max(idle_jobs) FROM demand_history GROUP BY 1 ORDER BY 1"
        kept = [tuple(row) for row in database.execute(query).fetchall()]
    assert kept[:3] == [(20, 1, 0), (600, 2, 1), (14400, 3, 20)] and kept[3][2] == 300


async def test_samples_count_only_what_is_known(service):
    assert service._demand_levels() is None
    demand = service.coordinator.set_needs([Need(SMALL, 4)])
    assert service._demand_levels() == (4, None, None, None)
    await send(service, "elm", supply=supply("elm"))
    assert service._demand_levels()[:2] == (4, 0)
    total = report(idle=2).total
    total.glideins = total.jobs
    await send(service, "cedar", total=total)
    await send(service, "oak", total=total, time=time.time() - 3600)
    service.coordinator.set_demand(replace(demand, time=demand.time - DAY))
    assert service._demand_levels() == (None, None, 0, 2)


async def test_a_sites_page_shows_its_kinds(look, service):
    await send(service, "oak")
    assert "This site runs no glideins" in await look("site?name=oak")
    offered = supply(min_cpus=2, attributes={"Region": "eu"}, start='TARGET.Owner == "alice"')
    offered.offers[0].cut_by = {"max_cpus": "its MaxTRES"}
    gpu = Problem("never_starts", "there is no partition `gpu`", "gpu")
    await send(service, "cedar", supply=offered, problems=[gpu])
    await read_pool(service, seen=(seen := SeenWorkers({})))
    text = await look("site?name=cedar")
    for part in (
        "main 2 to 8 CPUs up to 16 GB memory",
        "max_cpus: its MaxTRES 1h 50m for jobs 0 max_idle allows 5 more",
        'No worker has been seen yet. START: TARGET.Owner == "alice" 5 attributes',
        'Region = "eu"',
        "gpu Not offered: there is no partition `gpu`",
    ):
        assert part in text
    kind = seen._to_change("cedar", offered.offers[0], time.time())
    ad = {"opsysandver": '"Alma9"', "has_avx2": "true"}
    kind.add(Sample("g", "t", "w", "p", False, ad), set(), time.time())
    text = await look("site?name=cedar")
    assert "Learnt from real workers" in text and 'OpSysAndVer = "Alma9"' in text
    assert "has_avx2 = true" in text
    await send(service, "cedar", error="squeue timed out", total=None)
    assert "the kinds that it last offered" in await look("site?name=cedar")


@pytest.mark.parametrize("code", ["never_starts", "gateway_down", "gateway_token"])
async def test_a_kind_that_is_not_offered_has_its_cause(look, service, code):
    problems = [Problem(code, "the cause", "main")]
    await send(service, "cedar", supply=replace(supply(), offers=[]), problems=problems)
    service.coordinator.set_needs([Need(SMALL, 4)])
    assert "main Not offered: the cause" in await look("site?name=cedar")
    assert "cedar/main: the cause" in await look("demand")
