import asyncio
import json
import time
from collections import Counter
from ipaddress import ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glideway.client.monitoring.metrics import summarize
from glideway.common.messages.calls import ErrorCode
from glideway.common.messages.job_events import Finished, Start
from glideway.common.messages.report import Report
from glideway.server.prediction import by_site
from glideway.server.ranking.ordering import Load, Option, order
from glideway.server.settings import Destination, Location
from tests.builders import NOW, job, node, report, request, snapshot
from tests.support import glideway, glideway_json

online = pytest.mark.gen_test(timeout=60)
KRAKOW, SYDNEY = {"latitude": 50.07, "longitude": 19.91}, {"latitude": -33.9, "longitude": 151.2}


def configured(**settings):
    return pytest.mark.parametrize(
        "server_settings", [{"no_auth": True, **settings}], indirect=True
    )


def site_report(cpus=64, free=64, idle=0, nodes=None, closed=(), **fields):
    jobs = [job("running", count=cpus - free), job(count=idle, eligible_at=NOW - 600)]
    nodes = nodes or [node((cpus, 10**6, 0), (free, 10**5, 0))]
    states = dict.fromkeys(closed, False)
    total, partitions = summarize(snapshot(*jobs, nodes=nodes, partitions=states))
    return Report(
        id=report().id, total=total, partitions=partitions, **{"time": time.time()} | fields
    )


@pytest.fixture
def send(peer):
    async def send(site, **fields):
        reply = await peer().ask(request("report", {"site": site, "report": site_report(**fields)}))
        assert "result" in reply

    return send


@pytest.fixture
def rank(peer):
    async def rank(candidates=None, dry_run=True, **job):
        params = {"job": job, "candidates": candidates, "dry_run": dry_run}
        return (await peer().ask(request("rank", params)))["result"]

    return rank


@online
@configured()
async def test_predictors_share_one_budget_of_memory(service, monkeypatch):
    monkeypatch.setattr(by_site, "SHARED", by_site.SHARED._replace(history_bytes=40_000))
    service.predictors.observe("quiet", site_report())
    for minute in range(100):
        busy = site_report(free=0, idle=5, time=NOW + 60 * minute)
        busy.total.jobs.submitted, busy.total.jobs.max_idle_time = 1, 86400
        for site in "abcd":
            service.predictors.observe(site, busy)
    quiet, *sizes = [each.history_bytes for each in service.predictors.by_place.values()]
    assert quiet == 0
    assert min(sizes) > 7_000
    assert 30_000 < sum(sizes) < 44_000


def names(answer, part="ranked"):
    return [each["site"] for each in answer[part]]


@online
@configured()
async def test_a_long_queue_on_a_large_cluster_beats_a_short_one_on_a_small(send, rank):
    await send("small", cpus=8, free=0, idle=10)
    await send("large", cpus=2000, free=0, idle=20)
    await send("empty")
    answer = await rank()
    assert names(answer) == ["empty", "large", "small"]
    assert all(each["wait"]["p50"] <= each["wait"]["p95"] for each in answer["ranked"])
    assert answer["ranked"][2]["reason"] == "10 waiting, 8 running, 0 of 8 CPUs free"


@online
@configured(
    destinations={
        "short": Destination(site="fine", max_walltime=600),
        "shut": Destination(site="fine", partition="shut"),
        "typo": Destination(site="fine", partition="mian"),
    }
)
async def test_exclusions_give_their_reason(send, rank, peer):
    gpu_node, big_node = node((8, 32000, 4)), node((128, 10**6, 0))
    await send("fine", nodes=[node((32, 10**6, 4)), node(partitions=["shut"])], closed=["shut"])
    await send("mixed", nodes=[gpu_node, big_node])
    await send("silent", time=time.time() - 3600)
    await send("drained", nodes=[node((32, 10**6, 4))])
    await peer().ask(request("drain", {"site": "drained", "reason": "new disks"}))
    candidates = ["fine", "mixed", "silent", "drained", "short", "shut", "typo", "nowhere"]
    answer = await rank(candidates, cpus=16, gpus=1, walltime=3600)
    assert names(answer) == ["fine"]
    expected = ["never fit", "offline", "new disks", "10m", "starts no", "mian", "no site"]
    for excluded, words in zip(answer["excluded"], expected, strict=True):
        assert words in excluded["reason"]
        assert excluded["unknown"] == (excluded["site"] == "nowhere")


@online
@configured()
async def test_a_site_whose_reports_fail_comes_last(send, rank):
    await send("busy", cpus=8, free=0, idle=500)
    await send("stale", time=time.time() - 300)
    await send("unreadable", error="no controller")
    assert names(await rank())[0] == "busy"


@online
@configured()
async def test_a_site_without_history_is_neither_best_nor_worst(send, rank):
    for site, run in (("slow", 5000), ("new", None), ("fast", 500)):
        await send(site, finished=[Finished(1, run, "bwa", count=50)] if run else [])
    while "ran this tool" not in str((answer := await rank(tool_id="bwa"))["ranked"][-1]):
        await asyncio.sleep(0.1)
    assert names(answer) == ["fast", "new", "slow"]
    assert answer["ranked"][0]["run"]["p50"] == pytest.approx(500, rel=0.2)


@online
@configured()
@pytest.mark.parametrize("free", [0, 2000])
async def test_a_burst_spreads_by_size_until_the_next_reports(send, rank, peer, free):
    for site, share in (("a", 1), ("b", 1), ("half", 0.5)):
        await send(site, cpus=int(2000 * share), free=int(free * share))
    socket, firsts = await peer().connect(), Counter()
    for _ in range(1000):
        await socket.write_message(json.dumps(request("rank", {"job": {"cpus": 2}})))
        firsts[names(json.loads(await socket.read_message())["result"])[0]] += 1
    assert firsts["a"] == pytest.approx(firsts["b"], abs=5)
    assert 100 < firsts["half"] < 300
    await send("a", cpus=2000, free=free)
    first = (await rank())["ranked"][0]
    assert (first["site"], "just sent" in first["reason"]) == ("a", False)


@online
@configured(
    destinations={"near": Destination(**KRAKOW), "far": Destination(**SYDNEY)},
    object_stores={"eu": Location(**KRAKOW)},
)
async def test_large_data_outweighs_a_wait_and_small_data_does_not(send, rank):
    await send("near", cpus=64, free=0, idle=30)
    await send("far")
    for size, first in ((10**6, "far"), (10**12, "near")):
        assert names(await rank(datasets=[{"object_store_id": "eu", "size": size}]))[0] == first


@online
@configured(destinations={"twin": Destination(site="few", partition="main")})
async def test_a_burst_spreads_by_what_the_job_needs_however_many_names_a_site_has(send, rank):
    await send("few", nodes=[node((10_000, 10**7, 8))])
    await send("many", nodes=[node((128, 10**6, 64))])
    answers = [await rank(["few", "twin", "many"], dry_run=False, gpus=1) for _ in range(180)]
    assert sum(names(answer)[0] == "many" for answer in answers) == pytest.approx(160, abs=10)


@online
@configured()
async def test_without_a_queue_free_room_decides(rank, peer):
    for site, free in (("full", 0), ("roomy", 64)):
        hidden = site_report(free=free)
        hidden.total.jobs = None
        await peer().ask(request("report", {"site": site, "report": hidden}))
    first, last = (await rank())["ranked"]
    assert (first["site"], first["wait"]["p50"] < last["wait"]["p50"]) == ("roomy", True)


@online
@configured()
async def test_a_job_that_would_wait_into_a_downtime_goes_elsewhere(send, rank, peer):
    await send("busy", cpus=8, free=0, idle=500)
    await send("empty")
    for site in ("busy", "empty"):
        await peer().ask(request("drain", [site, time.time() + 4000, time.time() + 10**6]))
    assert names(await rank(walltime=3600)) == ["empty"]


def tpv_request(*destinations):
    return {
        "objectstores": {"au": SYDNEY},
        "datasets": {"0": {"object_store_id": "au", "size": 1e9}, "1": {"object_store_id": None}},
        "job_info": {"tool_id": "trinity", "mem": 3.8, "cores": 2, "gpus": None},
        "destinations": [{"id": name, "queued_job_count": 1, **at} for name, at in destinations],
    }


@pytest.fixture
def process_data(http_server, http_client, http_port):
    async def post(body, **headers):
        url = f"http://127.0.0.1:{http_port}/process_data"
        options = {"method": "POST", "body": json.dumps(body), "headers": headers}
        reply = await http_client.fetch(url, raise_error=False, **options)
        return json.loads(reply.body).get("sorted_destinations", reply.code)

    return post


@online
@configured()
async def test_process_data(process_data, send):
    await send("gone", time=time.time() - 3600)
    body = tpv_request(("gone", SYDNEY), ("poland", KRAKOW), ("australia", SYDNEY))
    assert await process_data(body) == ["australia", "poland"]
    assert await process_data(tpv_request(("gone", {}))) == ["gone"]
    earlier = {"current_dest_info": body["destinations"][1:2], "static_job_info": body["job_info"]}
    assert await process_data(earlier) == ["poland"]
    assert await process_data({"destinations": 5}) == 422


@online
@configured()
@pytest.mark.parametrize(("place", "first"), [(SYDNEY, "australia"), (KRAKOW, "poland")])
async def test_the_data_counts_in_the_metaschedulers_own_example(process_data, send, place, first):
    for site in "poland", "australia":
        await send(site)
    body = {
        "destinations": [{"id": "poland", **KRAKOW}, {"id": "australia", **SYDNEY}],
        "objectstores": {"store": place},
        "dataset_attributes": {"7": {"object_store_id": "store", "size": 1e11}},
    }
    assert (await process_data(body))[0] == first


@online
async def test_routers_need_a_readers_token(process_data, peer):
    body, site, reader = tpv_request(("a", {})), peer("cedar"), peer("galaxy", "reader")
    assert await process_data(body) == 401
    assert await process_data(body, **site.headers) == 403
    assert await process_data(body, **reader.headers) == ["a"]
    assert await process_data(tpv_request(("cedar", {}), ("a", {})), **reader.headers) == ["a"]
    assert (await site.ask(request("rank")))["error"]["code"] == ErrorCode.FORBIDDEN


@online
@configured(no_auth=False, router_addresses=[ip_network("127.0.0.0/8")])
async def test_listed_routers_need_no_token_and_get_nothing_else(process_data, peer):
    assert await process_data(tpv_request(("a", {}))) == ["a"]
    assert (await peer().post(request("status"))).code == 401


_TIMES = st.tuples(st.floats(0, 1e6), st.floats(0, 1e6)).map(lambda pair: tuple(sorted(pair)))


@given(st.lists(st.none() | _TIMES, min_size=1, max_size=8), st.integers(1, 1000))
def test_sending_jobs_somewhere_never_moves_it_up(waits, sent):
    options = [
        Option(str(n), "", wait, free=(8, 0, 0), total=(16, 0, 0)) for n, wait in enumerate(waits)
    ]
    before = [each.site for each in order(options, (1, 0, 0), (60, 600))]
    options[0].load = Load(sent, (sent, 0, 0), (sent * 60, 0, 0))
    after = order(options, (1, 0, 0), (60, 600))
    assert [each.site for each in after].index("0") >= before.index("0")
    assert all(0 <= each.wait.p50 <= each.wait.p95 for each in after)


def test_the_command_and_what_was_learnt_outlive_a_restart(start_server):
    server = start_server("--no-auth")
    for minute in range(-20, 1):
        starts = [Start("main", 1, 0, 0, wait=300, ago=5)]
        server.send(
            "cedar", site_report(free=0, idle=3, starts=starts, time=time.time() + 60 * minute)
        )
    question = ["rank", "--server", server.url, "--memory", "8 GB", "--dry-run"]
    before = glideway_json(*question)["ranked"][0]["wait"]["p50"]
    server.stop()
    server.start()
    assert glideway_json(*question)["ranked"][0]["wait"]["p50"] == pytest.approx(before, rel=0.1)
    assert "excluded: no site" in glideway(*question, "cedar", "oak").stdout
