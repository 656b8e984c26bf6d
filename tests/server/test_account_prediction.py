import math
import random
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glideway.client.monitoring.metrics import summarize
from glideway.common.messages.account import Account, AccountJobs, AccountStart, Arrival
from glideway.common.messages.fields import MAX_COUNT
from glideway.common.messages.report import Report
from glideway.server.prediction.account_features import Sent
from glideway.server.prediction.account_predictor import AccountPredictor
from glideway.server.prediction.by_site import Predictors
from glideway.server.prediction.predictor import AMPLE, Predictor
from glideway.server.settings import Destination
from tests.builders import NOW, node, report, request, snapshot

ROOMY, _ = summarize(snapshot(nodes=[node((1000, 0, 0))]))
PLACE = "cedar", ""


def seen(now, jobs=None, **fields):
    made = Report(id=report().id, time=now, total=ROOMY, **fields)
    if jobs:
        made.account = Account(jobs)
    return made


def bursts(rounds, wait_of=lambda place: 5 if place < 2 else 3600, now=NOW):
    """Reports of a site with room, where an account sends 8 jobs at once and may run only 2."""
    for _ in range(rounds):
        yield seen(now, AccountJobs())
        arrival = Arrival(now + 30, 1, 0, 3600, ago=30, count=8)
        yield seen(now + 60, AccountJobs(idle=8, max_idle_time=30, arrivals=[arrival]))
        starts = [
            AccountStart("", 1, 0, 3600, wait, 4000 - wait, submitted_at=now + 30)
            for wait in map(wait_of, range(8))
        ]
        yield seen(now + 4030, AccountJobs(starts=starts))
        now += 7200
    yield seen(now, AccountJobs())


def fed(store, reports):
    predictors = Predictors(store, {})
    for each in reports:
        predictors.observe("cedar", each)
    return predictors, each.time


def test_it_learns_that_jobs_behind_others_of_the_account_wait(store):
    predictors, now = fed(store, bursts(60))
    first, late = (predictors.predict(PLACE, 1, 0, 3600, now, Sent(n, n))[0] for n in (0, 6))
    assert first < 120
    assert 1800 < late < 7200
    assert predictors.by_place[PLACE].predict(1, 0, 3600, now)[0] < 30


def test_the_p95_covers_most_waits_but_not_all(store):
    chance = random.Random(1)
    predictors, now = fed(store, bursts(200, lambda _: chance.uniform(0, 60) ** 2))
    _, p95 = predictors.predict(PLACE, 1, 0, 3600, now, Sent(4, 4))
    assert 2500 < p95 < 6000


@pytest.mark.parametrize("last", [None, AccountJobs()], ids=["no longer told", "never had a job"])
def test_the_sites_prediction_stands_if_the_account_tells_nothing(store, last):
    reports = [] if last else list(bursts(5))
    predictors, now = fed(store, [*reports, seen(NOW + 10**6, last)])
    site = predictors.by_place[PLACE].predict(1, 0, 3600, now)
    assert predictors.predict(PLACE, 1, 0, 3600, now, Sent(6, 6)) == site


def test_a_partition_is_predicted_from_the_accounts_jobs_in_it(store):
    predictors = Predictors(
        store, {name: Destination(site="cedar", partition=name) for name in "ab"}
    )
    stuck = AccountJobs(idle=500, idle_cpus=500, max_idle_time=9000)
    account = Account(stuck, {"a": stuck})
    predictors.observe("cedar", seen(NOW, partitions={"a": ROOMY, "b": ROOMY}, account=account))
    a, b = (predictors.predict(("cedar", name), 1, 0, 3600, NOW)[0] for name in "ab")
    assert a > 10 * b


def test_it_goes_on_after_a_restart_until_the_site_is_forgotten(store):
    *before, starts, last = bursts(5)
    running, _ = fed(store, before)
    running.save_rest(store)
    restarted = Predictors(store, {})
    for predictors in running, restarted:
        predictors.observe("cedar", starts)
        predictors.observe("cedar", last)
    question = PLACE, 1, 0, 3600, last.time, Sent(3, 3)
    assert restarted.predict(*question) == running.predict(*question)
    running.forget("cedar")
    assert running.predict(*question) is None


def test_a_damaged_state_of_the_account_leaves_the_sites_predictor(store, caplog):
    fed(store, bursts(2))[0].save_rest(store)
    with store.transaction() as database:
        database.execute("UPDATE account_predictors SET state = ?", (b"\1\2",))
    predictors = Predictors(store, {})
    assert (list(predictors.by_place), predictors.accounts) == ([PLACE], {})
    assert "damaged" in caplog.text


@pytest.mark.parametrize(("cancelled", "most"), [(True, 10_000), (False, AMPLE.history_bytes)])
def test_jobs_that_never_start_take_bounded_memory(store, cancelled, most):
    def arriving(now):
        arrivals = [Arrival(now, 1, 0, 0, ago=0, count=10**6)]
        return AccountJobs(idle=1, max_idle_time=0 if cancelled else 10**6, arrivals=arrivals)

    predictors, _ = fed(store, (seen(now, arriving(now)) for now in range(NOW, NOW + 9000, 90)))
    assert most / 3 < predictors.accounts[PLACE].history_bytes <= most


@pytest.mark.gen_test(timeout=60)
@pytest.mark.parametrize("server_settings", [{"no_auth": True}], indirect=True)
async def test_ranking_counts_the_jobs_that_it_sent_against_the_account(service, peer):
    async def waits(count):
        call = request("rank", {"job": {"walltime": 3600}})
        return [
            (await peer().ask(call))["result"]["ranked"][0]["wait"]["p50"] for _ in range(count)
        ]

    *past, last = bursts(60, now=int(time.time()) - 60 * 7200 - 1)
    for each in past:
        service.predictors.observe("cedar", each)
    assert "result" in await peer().ask(request("report", {"site": "cedar", "report": last}))
    first, *_, late = await waits(7)
    assert first < 120
    assert late > 1800


_COUNTS = st.sampled_from([0, 1, 7, 10**6, MAX_COUNT])
_TIMES = st.sampled_from([0, 0.1, 30, 5000, 1e11])
_SHAPE = _COUNTS, _COUNTS, st.sampled_from([0, MAX_COUNT])
_KEYS = st.sampled_from([0, 1e11])
_ARRIVALS = st.lists(st.builds(Arrival, _KEYS, *_SHAPE, _TIMES, _COUNTS), max_size=3)
_STARTS = st.builds(AccountStart, st.just(""), *_SHAPE, _TIMES, _TIMES, _COUNTS, _KEYS)
_JOBS = st.builds(
    AccountJobs, *(_COUNTS, _COUNTS, _TIMES) * 2, _ARRIVALS, st.lists(_STARTS, max_size=3)
)
_ODD = st.sampled_from([0, 1e-320, 60, -5, 1e308, math.inf, math.nan])


@given(
    st.lists(st.tuples(_TIMES, _JOBS | st.none()), min_size=1, max_size=6),
    st.tuples(_COUNTS, _COUNTS, _ODD, _ODD, st.builds(Sent, _COUNTS, _COUNTS)),
)
def test_absurd_values_give_finite_answers(reports, question):
    site = Predictor()
    predictor = AccountPredictor(site)
    for now, jobs in reports:
        predictor.observe(now, jobs)
        site.observe(now, ROOMY, [])
        p50, p95 = predictor.predict(*question)
        assert 0 <= p50 < p95 < math.inf
    assert AccountPredictor.load(predictor.dump(), site).predict(*question) == (p50, p95)
