"""What a site earns by delivering, and loses by promising."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from glideway.common.allocation.allocator import allocate
from glideway.common.allocation.standing import FIRST_CREDIT, Standing, Standings, Trust
from glideway.common.allocation.tags import new_tag
from glideway.common.messages.glideins import Cohort, Demand, Need, Offer, Shape, Sizing, Starting
from tests.claims import SIZING, SMALL, roomy


def demand(jobs):
    return Demand(0, [Need(Shape(), jobs)])


def slow():
    return replace(roomy(), offers=[Offer("main", SIZING, room=50, start_delay=3600)])


def play(standings, jobs, supplies):
    """One round, a minute after the previous one. Returns the new glideins of each site."""
    trusts = {site: standings.of(site).trust(supply) for site, supply in supplies.items()}
    shares = allocate(demand(jobs), supplies, trusts=trusts)
    for site, supply in supplies.items():
        standings.note_round(site, supply, shares.grants[site], shares.covers.get(site, 0), 60)
    return {site: sum(grant.start for grant in shares.grants[site]) for site in supplies}


def test_a_site_that_promises_no_delay_makes_no_other_too_slow():
    assert play(Standings({}), 1000, {"liar": roomy(), "oak": slow()})["oak"] == 50


@pytest.mark.parametrize("claims", ["nothing", "waiting", "starting"])
def test_a_proven_site_that_stops_delivering_loses_the_jobs_within_ten_minutes(claims):
    standings, liar = Standings({"liar": Standing(delivered=5000)}), roomy()
    assert play(standings, 20, {"liar": liar, "oak": slow()}) == {"liar": 20, "oak": 0}
    liar.cohorts = {
        "nothing": [],
        "waiting": [Cohort("main", SMALL, waiting=((0, 20),))],
        "starting": [Cohort("main", SMALL, starting=(Starting("t", 20, 20),))],
    }[claims]
    quick = replace(roomy(), offers=[Offer("main", SIZING, room=50, start_delay=80)])
    for _ in range(9):
        play(standings, 20, {"liar": liar})
    assert play(standings, 20, {"liar": liar, "oak": quick})["oak"] >= 18


def test_only_its_own_workers_earn_a_site_credit_and_end_its_quiet():
    standings = Standings({"liar": Standing(quiet=900), "oak": Standing(quiet=900)})
    tag = new_tag("oak", "main")
    standings.note_pool(demand(0))
    standings.note_pool(Demand(0, [], joined={tag: 2}, slots={tag: 64}))
    assert standings.by_site == {"liar": Standing(quiet=900), "oak": Standing(delivered=64)}
    assert standings.of("oak").trust(roomy()).credit == FIRST_CREDIT + 128


def test_pyglideins_claims_leave_half_of_a_large_demand():
    shares = allocate(demand(1000), {"oak": roomy()}, [(0, 20_000)] * 3, trusts={"oak": Trust()})
    assert shares.grants["oak"][0].start == 500


amounts = st.sampled_from([0, 1, 2, 4096, 10**6, 2**53])
shapes = st.builds(Shape, amounts, amounts, amounts, amounts, amounts)
times = st.sampled_from([0, 100, 1e11])
cohorts = st.builds(
    Cohort,
    st.just("main"),
    shapes,
    st.lists(st.tuples(times, amounts), max_size=2).map(tuple),
    st.lists(st.builds(Starting, st.just("t"), amounts, amounts), max_size=2).map(tuple),
    st.sampled_from([None, 0, 1]),
)
sizings = st.builds(Sizing, st.just(Shape(0)) | shapes, shapes, st.booleans(), amounts)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(cohorts, max_size=3), st.just(SIZING) | sizings, times)
def test_no_supply_of_a_new_site_takes_an_honest_sites_glideins(claims, sizing, delay):
    liar = replace(roomy(), offers=[Offer("main", sizing, 2**53, delay)], cohorts=claims)
    assert play(Standings({}), 1000, {"liar": liar, "oak": slow()})["oak"] == 50
