import msgspec
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from glideway.common.allocation.allocator import MOST_PER_JOB, allocate
from glideway.common.allocation.job_classes import JobClasses
from glideway.common.allocation.sizing import jobs_that_fit, size_for, usable
from glideway.common.messages.glideins import (
    Cohort,
    Counted,
    Demand,
    FreeSlot,
    Headroom,
    Match,
    Need,
    Offer,
    Shape,
    Sizing,
    Starting,
    Supply,
)

seeded = settings(
    derandomize=True,
    deadline=None,
    max_examples=100,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
of = st.sampled_from
JOBS = [Shape(1, 1000), Shape(1, 4000), Shape(4, 2000), Shape(2, 4000, gpus=1)]
SIZINGS = [
    Sizing(Shape(0), Shape(8, 16_000, 9000, 1, 7200)),
    Sizing(Shape(0), Shape(8, 16_000, 9000, 0, 7200), memory_per_core=2000),
    Sizing(Shape(0), Shape(8, 16_000, 9000, 0, 7200), fixed=True),
    Sizing(Shape(0), Shape(8, 16_000, 9000, 2, 7200), fixed=True),
]
ages = of([0, 100, 500, 4000, 1e11])
counts = st.integers(0, 40) | st.just(2**53)
amounts = of([0, 1, 4000, 2**53])
odd_shapes = st.builds(Shape, amounts, amounts, amounts, amounts, amounts, of(["", "el9"]))
shapes = of(JOBS) | odd_shapes
sizings = of(SIZINGS) | st.builds(Sizing, st.just(Shape(0)), odd_shapes, st.booleans(), amounts)
demands = st.builds(
    Demand,
    st.just(0),
    st.lists(st.builds(Need, shapes, counts, ages), min_size=1, max_size=4),
    st.lists(st.builds(FreeSlot, shapes, counts, st.booleans()), max_size=2),
)
plain_demands = st.builds(
    Demand, st.just(0), st.lists(st.builds(Need, of(JOBS), st.integers(1, 60), ages), min_size=1)
)


@st.composite
def supplies(draw, honest=False):
    offers, cohorts = [], {}
    for kind in "ab"[: draw(st.integers(1, 2))]:
        sizing = draw(of(SIZINGS) if honest else sizings)
        if honest or draw(st.integers(0, 5)):
            offers.append(Offer(kind, sizing, draw(counts), draw(st.none() | ages)))
        for job in [] if honest else draw(st.lists(shapes, max_size=3)):
            shape = size_for(sizing, job) or job
            waiting = draw(st.lists(st.tuples(ages, counts), max_size=2))
            starting = draw(st.lists(st.builds(Starting, st.just("t"), counts, counts), max_size=1))
            allowed = draw(of([None, 0, 1]))
            cohorts[kind, shape] = Cohort(kind, shape, tuple(waiting), tuple(starting), allowed)
    room = Headroom(999, 9999, 999) if honest else draw(st.builds(Headroom, counts, counts, counts))
    return Supply(ledger="l", serial=0, room=room, offers=offers, cohorts=list(cohorts.values()))


def pools(sites):
    return st.dictionaries(of("uvwxyz"), sites, min_size=1, max_size=4)


@seeded
@given(demands, pools(supplies()), st.lists(st.tuples(ages, counts), max_size=2))
def test_any_supply_is_answered_within_its_limits(demand, pool, others):
    before = msgspec.json.encode([demand, pool])
    granted = allocate(demand, pool, others).grants
    assert msgspec.json.encode([demand, pool]) == before
    assert granted == allocate(demand, dict(reversed(pool.items())), others).grants
    for name, supply in pool.items():
        grants = {(grant.kind, grant.shape): grant for grant in granted[name]}
        assert len(grants) == len(granted[name])
        assert sum(g.start for g in grants.values()) <= supply.room.glideins
        assert sum(g.start * g.shape.cpus for g in grants.values()) <= supply.room.cpus
        assert sum(g.start * g.shape.gpus for g in grants.values()) <= supply.room.gpus
        offers = {offer.kind: offer for offer in supply.offers}
        for kind, offer in offers.items():
            assert sum(g.start for g in grants.values() if g.kind == kind) <= offer.room
        for grant in grants.values():
            assert 0 <= grant.start <= grant.keep
            if grant.keep:
                assert grant.kind in offers
                assert any(jobs_that_fit(usable(grant.shape), n.shape) for n in demand.needs)
        for cohort in supply.cohorts:
            grant = grants[cohort.kind, cohort.shape]
            assert grant.keep <= cohort.waiting_count + grant.start
            if cohort.allowed is not None:
                assert grant.keep <= cohort.allowed
                assert not grant.start or cohort.waiting_count + grant.start <= cohort.allowed


@seeded
@given(pools(supplies()))
def test_without_demand_nothing_is_kept(pool):
    for name, grants in allocate(Demand(0, []), pool).grants.items():
        assert [(g.start, g.keep, g.demand_age) for g in grants] == [(0, 0, 0)] * len(
            pool[name].cohorts
        )


@seeded
@given(st.lists(st.integers(0, 30), min_size=1, max_size=9), st.integers(1, 99), of(JOBS))
def test_fresh_sites_cover_the_demand_once(rooms, count, job):
    pool = {
        str(n): Supply(
            ledger="l", serial=0, room=Headroom(99, 999, 99), offers=[Offer("a", SIZINGS[0], room)]
        )
        for n, room in enumerate(rooms)
    }
    granted = allocate(Demand(0, [Need(job, count)]), pool).grants
    assert sum(g.start for grants in granted.values() for g in grants) == min(count, sum(rooms))


def obey(supply, grants, age):
    cohorts = [Cohort(g.kind, g.shape, ((age, g.keep),)) for g in grants if g.keep]
    return replace(supply, cohorts=cohorts)


@seeded
@given(plain_demands, pools(supplies(honest=True)), ages)
def test_repeated_calls_settle_with_bounded_asking(demand, pool, age):
    jobs = sum(need.count for need in demand.needs)
    for _ in range(jobs + 50):  # a site may have room for one a cycle
        granted = allocate(demand, pool).grants
        previous, pool = pool, {name: obey(pool[name], granted[name], age) for name in pool}
        if pool == previous:
            break
    assert pool == previous
    assert not any(grant.start for grants in granted.values() for grant in grants)
    waiting = [sum(c.waiting_count for c in supply.cohorts) for supply in pool.values()]
    assert max(waiting) <= jobs
    assert sum(waiting) <= MOST_PER_JOB * jobs


@seeded
@given(st.lists(shapes, max_size=9), shapes, sizings, shapes)
def test_the_index_agrees_with_the_rules_of_size(jobs, room, sizing, smallest):
    classes = JobClasses([Need(shape, 1) for shape in jobs], [])
    assert classes.that_fit(room) == classes.where(lambda j: jobs_that_fit(room, j.shape))
    for each in sizing, replace(sizing, smallest=smallest):
        assert classes.served_by(each) == classes.where(lambda j, s=each: size_for(s, j.shape))


@st.composite
def matched(draw, honest=False, letters="yyn??"):
    """A demand, supplies, and the matches of all their kinds."""
    demand = draw(plain_demands if honest else plain_demands | demands)
    pool = draw(pools(supplies(honest)))
    verdicts = st.lists(of(letters), min_size=len(demand.needs), max_size=len(demand.needs))
    verdicts = verdicts.map("".join)
    slots = [replace(slot, verdicts=draw(verdicts)) for slot in demand.free_slots]
    match = st.builds(Match, verdicts, st.booleans(), of([True, True, False]))
    matches = {site: {kind: draw(match) for kind in "ab"} for site in pool}
    return replace(demand, free_slots=slots), pool, matches


def with_verdicts(matches, change):
    return {
        site: {kind: replace(m, verdicts=change(m.verdicts)) for kind, m in kinds.items()}
        for site, kinds in matches.items()
    }


@seeded
@given(matched())
def test_glideins_are_only_for_matching_jobs_but_for_one_probe(case):
    demand, pool, matches = case
    shares = allocate(demand, pool, (), matches)
    sure = allocate(demand, pool, (), with_verdicts(matches, lambda v: v.replace("?", "n")))
    msgspec.json.decode(msgspec.json.encode(shares.counted), type=dict[str, dict[str, Counted]])
    for site, supply in pool.items():
        for grant in sure.grants[site]:
            verdicts = zip(demand.needs, matches[site][grant.kind].verdicts, strict=True)
            jobs = [replace(n.shape, cpus=n.shape.cpus or 1) for n, v in verdicts if v == "y"]
            if grant.keep or grant.demand_age:
                assert any(jobs_that_fit(usable(grant.shape), job) for job in jobs)
        assert sum(g.start for g in shares.grants[site]) <= supply.room.glideins
        assert sum(g.start * g.shape.cpus for g in shares.grants[site]) <= supply.room.cpus
        assert sum(g.start * g.shape.gpus for g in shares.grants[site]) <= supply.room.gpus
        for offer in supply.offers:
            match, counted = matches[site][offer.kind], shares.counted[site][offer.kind]
            own, own_sure = (
                [g for g in each.grants[site] if g.kind == offer.kind] for each in (shares, sure)
            )
            assert sum(g.keep for g in own) - sum(g.keep for g in own_sure) == counted.probe
            started = sum(g.start for g in own)
            assert started - sum(g.start for g in own_sure) <= match.probe_due
            assert started <= offer.room
            assert "?" in match.verdicts or not counted.probe
            assert counted.runnable <= counted.idle
            if counted.runnable < 2**53:
                assert counted.free_slots + counted.here + counted.elsewhere <= counted.runnable
        grants = {(g.kind, g.shape): g for g in shares.grants[site]}
        for cohort in (cohort for cohort in supply.cohorts if cohort.allowed is not None):
            grant = grants[cohort.kind, cohort.shape]
            assert grant.keep <= cohort.allowed
            assert not grant.start or not cohort.waiting_count


@seeded
@given(matched(), st.builds(Need, shapes, counts, ages), st.lists(st.tuples(ages, counts)))
def test_a_class_that_nothing_matches_changes_no_grant(case, need, others):
    demand, pool, matches = case
    slots = [replace(slot, verdicts="n" + slot.verdicts) for slot in demand.free_slots]
    more = Demand(0, [need, *demand.needs], slots)
    granted = allocate(more, pool, others, with_verdicts(matches, lambda v: "n" + v)).grants
    assert granted == allocate(demand, pool, others, matches).grants


@seeded
@given(matched(letters="y"))
def test_without_matches_everything_matches(case):
    demand, pool, matches = case
    assert allocate(demand, pool, (), matches) == allocate(demand, pool)


@seeded
@given(matched(honest=True), ages)
def test_repeated_calls_settle_with_site_lists_and_probes(case, age):
    demand, pool, matches = case
    for _ in range(sum(need.count for need in demand.needs) + 50):
        granted = allocate(demand, pool, (), matches).grants
        previous, pool = pool, {name: obey(pool[name], granted[name], age) for name in pool}
        if pool == previous:
            break
    assert pool == previous
    assert not any(grant.start for grants in granted.values() for grant in grants)
