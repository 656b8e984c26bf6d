import pytest
from msgspec.structs import replace

from glideway.common.allocation.allocator import MOST_PER_JOB, allocate
from glideway.common.allocation.sizing import size_for
from glideway.common.messages.glideins import (
    Cohort,
    Demand,
    FreeSlot,
    Grant,
    Headroom,
    Need,
    Offer,
    Shape,
    Sizing,
    Starting,
    Supply,
)

HOUR = 3600
PLENTY = Headroom(10**6, 10**6, 10**6)
SIZED = Sizing(Shape(0), Shape(16, 64_000, 100_000, 2, 20 * HOUR))
NODE = Sizing(Shape(0), Shape(8, 16_000, 100_000, 0, 20 * HOUR), fixed=True)
GPU_NODE = Sizing(Shape(0), replace(NODE.largest, gpus=2), fixed=True)
SMALL, BIG, GPU = Shape(1, 1000), Shape(4, 8000), Shape(1, 1000, gpus=1)


def site(*cohorts, sizing=SIZED, room=1000, caps=PLENTY, interval=60, **offer):
    offers = [Offer("main", sizing, room, **offer)]
    return Supply(
        ledger="l", serial=0, interval=interval, room=caps, offers=offers, cohorts=list(cohorts)
    )


def cohort(job, waiting=0, age=10, sizing=SIZED, **more):
    return Cohort("main", size_for(sizing, job), ((age, waiting),) if waiting else (), **more)


def idle(count, shape=SMALL, age=0, **more):
    return Demand(0, [Need(shape, count, age)], **more)


def starts(demand, others=(), **supplies):
    granted = allocate(demand, supplies, others).grants
    return {name: sum(grant.start for grant in grants) for name, grants in granted.items()}


@pytest.mark.parametrize("age", [0, 10 * HOUR])
def test_fresh_sites_share_the_demand_once(age):
    assert starts(idle(40, age=age), a=site(), b=site()) == {"a": 20, "b": 20}


def test_fresh_sites_that_ask_seldom_share_the_demand_once():
    assert starts(idle(40), a=site(interval=600), b=site(interval=600)) == {"a": 20, "b": 20}


@pytest.mark.parametrize("age", [0, 10 * HOUR])
def test_what_one_site_has_no_room_for_goes_to_another(age):
    assert starts(idle(40, age=age), a=site(), b=site(room=5)) == {"a": 35, "b": 5}


def test_only_sites_that_can_run_a_shape_get_it():
    assert starts(idle(6, GPU), a=site(sizing=NODE), b=site()) == {"a": 0, "b": 6}


@pytest.mark.parametrize("slow", [{"start_delay": HOUR}, {"interval": HOUR}])
def test_an_untried_site_goes_before_a_slow_one(slow):
    assert starts(idle(40), a=site(**slow), b=site()) == {"a": 0, "b": 40}


def test_others_take_the_demand_of_glideins_that_sit_waiting():
    assert starts(idle(40), a=site(cohort(SMALL, 40)), b=site()) == {"a": 0, "b": 0}
    granted = allocate(idle(40), {"a": site(cohort(SMALL, 40, age=HOUR)), "b": site()}).grants
    assert [(g.start, g.keep) for g in granted["a"] + granted["b"]] == [(0, 40), (38, 38)]


def test_slow_sites_are_asked_for_more_within_bounds():
    granted = starts(idle(10), **{f"s{n}": site(start_delay=9 * HOUR) for n in range(100)})
    assert 10 < sum(granted.values()) <= 10 * MOST_PER_JOB
    assert starts(idle(10), a=site(start_delay=9 * HOUR)) == {"a": 10}


# Its 200 waiting glideins start a job every 3 seconds.
BUSY = site(cohort(SMALL, 200), room=0, start_delay=540)


@pytest.mark.parametrize(("jobs", "started"), [(500, 0), (5000, 50)])
def test_a_slow_site_gets_only_jobs_that_will_outlast_its_queue(jobs, started):
    shares = allocate(idle(jobs), {"a": BUSY, "b": site(room=50, start_delay=HOUR)})
    assert sum(grant.start for grant in shares.grants["b"]) == started
    assert shares.counted["b"]["main"].too_slow == (not started)


def test_a_site_that_is_too_slow_for_new_glideins_keeps_those_that_wait():
    slow = site(cohort(SMALL, 30), start_delay=HOUR)
    [grant] = allocate(idle(500), {"a": BUSY, "b": slow}).grants["b"]
    assert (grant.start, grant.keep) == (0, 30)


def test_no_site_is_too_slow_beside_its_own_glideins():
    alone = site(cohort(SMALL, 900), start_delay=100)
    assert starts(idle(1000), a=alone) == {"a": 100}


def test_one_job_does_not_depend_on_one_slow_site():
    granted = starts(idle(1), **{f"s{n}": site(start_delay=HOUR) for n in range(100)})
    assert sum(granted.values()) == MOST_PER_JOB


def test_a_slot_near_its_end_does_not_offset_a_long_job():
    job = replace(SMALL, walltime=8 * HOUR)
    for left, needed in (20 * 60, 1), (9 * HOUR, 0):
        free = [FreeSlot(Shape(1, 4000, walltime=left))]
        assert starts(idle(1, job, free_slots=free), a=site()) == {"a": needed}


def test_free_cores_without_memory_offset_nothing():
    for memory, needed in (3 * 1024, 6), (11 * 1024, 4):
        free = [FreeSlot(Shape(6, memory))]
        assert starts(idle(6, Shape(1, 5 * 1024), free_slots=free), a=site()) == {"a": needed}


@pytest.mark.parametrize(
    "lacking", [{"cpus": 1}, {"disk_mb": 9}, {"gpus": 0}, {"os": "el8"}, {"memory_mb": 9}]
)
def test_a_free_slot_must_suit_in_every_way(lacking):
    job = Shape(2, 1000, 1000, 1, os="el9")
    assert starts(idle(1, job, free_slots=[FreeSlot(replace(job, os="EL9"))]), a=site()) == {"a": 0}
    assert starts(idle(1, job, free_slots=[FreeSlot(replace(job, **lacking))]), a=site()) == {
        "a": 1
    }


def test_a_free_slot_is_used_once():
    demand = Demand(0, [Need(SMALL, 4), Need(BIG, 1)], [FreeSlot(Shape(5, 64_000))])
    assert starts(demand, a=site()) == {"a": 3}


def test_other_workers_count_only_for_young_jobs():
    free = [FreeSlot(SMALL, 5, glidein=False)]
    assert starts(idle(5, age=30, free_slots=free), a=site()) == {"a": 0}
    assert starts(idle(5, age=600, free_slots=free), a=site()) == {"a": 5}


@pytest.mark.parametrize(("joined", "needed"), [(0, 6), (7, 7), (10, 10), (99, 10)])
def test_starting_glideins_count_until_they_join(joined, needed):
    supply = site(cohort(SMALL, starting=(Starting("tag", recent=4, running=10),)))
    assert starts(idle(10, joined={"tag": joined}), a=supply) == {"a": needed}


def test_pyglidein_glideins_count_less_as_they_wait():
    assert starts(idle(40), [(10, 30)], a=site()) == {"a": 10}
    assert 30 < starts(idle(40), [(HOUR, 30)], a=site())["a"] < 40


def test_a_fixed_glidein_holds_jobs_of_mixed_shapes():
    assert starts(Demand(0, [Need(BIG, 3), Need(SMALL, 4)]), a=site(sizing=NODE)) == {"a": 2}


def test_a_larger_waiting_glidein_covers_smaller_jobs():
    granted = allocate(idle(4, age=70), {"a": site(cohort(BIG, 3))}).grants
    assert granted == {"a": [Grant("main", size_for(SIZED, BIG), 0, 1, 70)]}


def test_gpu_nodes_go_to_cpu_jobs_last():
    demand = Demand(0, [Need(BIG, 20), Need(GPU, 2)])
    assert starts(demand, a=site(sizing=GPU_NODE), b=site(sizing=NODE)) == {"a": 1, "b": 10}
    assert starts(idle(16), a=site(sizing=GPU_NODE)) == {"a": 2}


def test_a_waiting_gpu_glidein_is_counted_for_the_gpu_job():
    demand = Demand(0, [Need(SMALL, 1), Need(GPU, 1)])
    [grant] = allocate(demand, {"a": site(cohort(GPU, 1), room=0), "b": site()}).grants["b"]
    assert grant.shape == size_for(SIZED, SMALL)


@pytest.mark.parametrize(("priority", "first"), [("memory", BIG), ("-memory", SMALL)])
def test_scarce_room_follows_the_priorities(priority, first):
    demand = Demand(0, [Need(SMALL, 9), Need(BIG, 9)])
    [grant] = allocate(demand, {"a": site(room=5, priorities=(priority,))}).grants["a"]
    assert (grant.shape, grant.start) == (size_for(SIZED, first), 5)


@pytest.mark.parametrize("allowed", [0, 1])
def test_a_shape_that_backs_off_leaves_its_demand_to_others(allowed):
    failing = site(cohort(SMALL, allowed=allowed))
    assert starts(idle(9), a=failing, b=site()) == {"a": allowed, "b": 9}
    assert starts(idle(9), a=failing, b=site(cohort(SMALL, 9))) == {"a": allowed, "b": 0}
    assert starts(idle(9, free_slots=[FreeSlot(SMALL, 9)]), a=failing) == {"a": 0}


@pytest.mark.parametrize("allowed", [0, 1])
def test_only_one_glidein_waits_while_a_shape_backs_off(allowed):
    [grant] = allocate(idle(9), {"a": site(cohort(SMALL, 5, allowed=allowed))}).grants["a"]
    assert (grant.start, grant.keep) == (0, allowed)


def test_a_drained_kind_keeps_nothing():
    granted = allocate(
        idle(5), {"a": replace(site(cohort(SMALL, 5)), offers=[]), "b": site()}
    ).grants
    assert [(g.start, g.keep) for g in granted["a"] + granted["b"]] == [(0, 0), (5, 5)]


@pytest.mark.parametrize("jobs", [1, 2, 41])
@pytest.mark.parametrize(
    "liar",
    [
        site(room=2**53, start_delay=0, interval=1e-9),
        site(cohort(SMALL, 2**53, age=0)),
        site(cohort(SMALL, starting=(Starting("tag", 2**53, 2**53),))),
    ],
)
def test_no_site_holds_on_to_overdue_jobs(liar, jobs):
    assert starts(idle(jobs, age=HOUR), a=liar, b=site(start_delay=HOUR))["b"] >= max(1, jobs // 2)
