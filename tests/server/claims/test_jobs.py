"""Sites that lie about their finished jobs and their hours, and what forgetting them undoes."""

import asyncio
import time

import pytest

from glideway.common.messages.calls import ErrorCode
from glideway.common.messages.job_events import MAX_STARTS, Finished, Start
from glideway.server.auth import tokens
from glideway.server.prediction.predictor import AMPLE
from glideway.server.statistics import transaction
from glideway.server.statistics.store import StatisticsStore
from tests.builders import report, request
from tests.claims import YEAR
from tests.usage import DAY, glidein

pytestmark = pytest.mark.gen_test(timeout=60)


@pytest.fixture
def admin(peer):
    return peer("operator", "admin")


async def call(caller, method, **params):
    reply = await caller.ask(request(method, params))
    return reply["error"]["code"] if "error" in reply else reply["result"]


async def finish(caller, site, *jobs):
    return await call(caller, "report", site=site, report=report(finished=list(jobs)))


async def rank(admin, **more):
    return await call(admin, "rank", job={"tool_id": "bwa"}, dry_run=True, **more)


async def runs(admin):
    ranked = (await rank(admin, candidates=["cedar", "oak"]))["ranked"]
    return [(each["site"], each["run"]["p50"]) for each in ranked]


@pytest.fixture
def honest(peer, io_loop):
    """Few runs at the quicker site, so that its estimate leans on the usual run time."""
    for site, job in ("cedar", Finished(1, 100, "bwa")), ("oak", Finished(1, 400, "bwa", count=99)):
        io_loop.run_sync(lambda site=site, job=job: finish(peer(site), site, job))


async def test_jobs_of_56_years_are_refused(peer, admin, service, honest):
    liar, before = peer("liar"), await runs(admin)
    jobs = Finished(0, 56 * YEAR, "bwa", count=3000), Finished(56 * YEAR, 1, "bwa")
    assert "are refused" in (await finish(liar, "liar", *jobs))["notes"][0]
    job = {"id": 1, "destination": "liar", "queue_time": 0, "run_time": 56 * YEAR}
    receipt = await call(liar, "add_jobs", jobs=[job])
    assert (receipt["added"], "are refused" in receipt["notes"][0]) == (0, True)
    assert (service.statistics.overall("liar"), await runs(admin)) == (None, before)


@pytest.mark.parametrize("run", [0, YEAR])
async def test_a_site_has_one_vote_and_none_once_it_is_revoked(
    peer, admin, service, store, honest, run
):
    before = await runs(admin)
    await finish(peer("liar"), "liar", Finished(run, run, "bwa", count=10**7))
    after = await runs(admin)
    assert [site for site, _ in after] == ["cedar", "oak"]
    assert all(100 <= seconds <= 400 for _, seconds in after)
    await asyncio.sleep(0.6)  # the server has looked at the tokens
    tokens.revoke(store, "liar")
    while not service.sites.disowned:
        await asyncio.sleep(0.05)
    assert await runs(admin) == before
    assert "revoked" in (await rank(admin))["excluded"][0]["reason"]
    await finish(peer("liar"), "liar")
    assert (await rank(admin))["excluded"] == []


async def test_a_forgotten_site_is_gone_from_everything(
    peer, admin, service, store, server_settings, honest
):
    before = await call(admin, "stats")
    await finish(
        peer("gone"), "gone", *(Finished(0, 1, tool) for tool in ["bwa", *map(str, range(250))])
    )
    tokens.revoke(store, "gone")
    assert await call(admin, "forget", site="gone") is None
    ranking = await rank(admin)
    assert ([each["site"] for each in ranking["ranked"]], ranking["excluded"]) == (
        ["cedar", "oak"],
        [],
    )
    assert (await call(admin, "stats"))["tools"] == before["tools"]
    assert StatisticsStore(server_settings, store).statistics.destinations() == {"cedar", "oak"}


async def test_hours_outlast_forget_until_an_admin_purges_them(peer, admin):
    today = time.time() // DAY * DAY
    callers = {site: peer(site) for site in ("liar", "oak")}
    for site, caller in callers.items():
        records = [glidein(f"g{n}", origin=today - n * DAY) for n in (1, 2)]
        await call(caller, "add_records", site=site, records=records)

    async def hours():
        rows = (await call(admin, "usage", by=["site"]))["rows"]
        return {row["site"]: row["charged_core_hours"] for row in rows}

    await call(admin, "forget", site="liar")
    assert await hours() == {"liar": 4, "oak": 4}
    assert await call(callers["liar"], "purge_usage", site="liar") == ErrorCode.FORBIDDEN
    assert await call(admin, "purge_usage", site="lair") == ErrorCode.INVALID_PARAMS
    await call(admin, "purge_usage", site="liar", since=today - DAY)
    assert await hours() == {"liar": 2, "oak": 4}
    await call(admin, "purge_usage", site="liar")
    assert await hours() == {"oak": 4}
    assert (await call(admin, "records", site="liar"))["records"] == []


async def test_one_sites_starts_take_only_its_own_share_of_the_predictors_memory(service):
    starts = [Start("main", n + 1, 0, n + 1, YEAR, 0) for n in range(MAX_STARTS)]
    for number in range(200):
        service.predictors.observe("liar", report(time=number * 700, starts=starts))
    assert 0 < service.predictors.by_place["liar", ""].history_bytes <= AMPLE.history_bytes


async def test_a_flood_of_job_ids_ousts_only_its_own(peer, admin, monkeypatch):
    async def repeated(caller, site, ids):
        jobs = [{"id": n, "destination": site, "queue_time": 1, "run_time": 1} for n in ids]
        return (await call(caller, "add_jobs", jobs=jobs))["repeated"]

    monkeypatch.setattr(transaction, "MAX_JOB_IDS", 10)
    oak, liar = peer("oak"), peer("liar")
    await repeated(oak, "oak", range(3))
    await repeated(admin, "cedar", range(2))
    for first in 0, 50:
        await repeated(liar, "liar", range(first, first + 50))
    assert await repeated(oak, "oak", range(3)) == 3
    assert await repeated(admin, "cedar", range(2)) == 2
    assert await repeated(liar, "liar", range(90, 100)) == 5
