import pytest
from msgspec.structs import replace

from glideway.common.allocation.allocator import MOST_PER_JOB, allocate
from glideway.common.allocation.sizing import size_for
from glideway.common.allocation.wording import describe_decision
from glideway.common.messages.glideins import (
    DEMAND,
    Counted,
    Decision,
    Demand,
    FreeSlot,
    Grant,
    Headroom,
    Match,
    Need,
    Starting,
)
from tests.common.test_allocator import BIG, GPU, HOUR, NODE, SIZED, SMALL, cohort, idle, site

DUE = Match("?", probe_due=True)
STARTING = (Starting("tag", 4, 4),)


def share(demand, others=(), **sites):
    """Each site is (its supply, the match or just the verdicts of its kind)."""
    matches = {
        name: {"main": Match(match) if isinstance(match, str) else match} if match else {}
        for name, (_, match) in sites.items()
    }
    return allocate(demand, {name: supply for name, (supply, _) in sites.items()}, others, matches)


def totals(demand, others=(), **sites):
    """For each site, (start, keep)."""
    return {
        name: (sum(g.start for g in grants), sum(g.keep for g in grants))
        for name, grants in share(demand, others, **sites).grants.items()
    }


def classes(*counts, **more):
    return Demand(0, [Need(SMALL, count) for count in counts], **more)


def test_classes_of_one_shape_go_to_the_sites_that_match_them():
    granted = totals(classes(3, 5, 9), a=(site(), "ynn"), b=(site(), "ny?"))
    assert granted == {"a": (3, 3), "b": (5, 5)}


def test_a_match_does_not_make_a_job_fit():
    assert totals(idle(3, GPU), a=(site(sizing=NODE), "y")) == {"a": (0, 0)}
    assert totals(idle(3, GPU), a=(site(sizing=NODE), DUE)) == {"a": (0, 0)}


@pytest.mark.parametrize(("verdicts", "needed"), [("y", 0), (None, 0), ("n", 5), ("?", 5)])
def test_a_free_slot_offsets_only_what_it_matches(verdicts, needed):
    demand = idle(5, free_slots=[FreeSlot(SMALL, 5, verdicts=verdicts)])
    assert totals(demand, a=(site(), "y")) == {"a": (needed, needed)}


def test_another_worker_that_matches_stops_counting_for_old_jobs():
    demand = idle(5, age=600, free_slots=[FreeSlot(SMALL, 5, glidein=False, verdicts="y")])
    assert totals(demand, a=(site(), "y")) == {"a": (5, 5)}


def test_glideins_that_do_not_match_cover_nothing():
    supply = site(cohort(SMALL, 5, starting=STARTING))
    assert totals(idle(9), a=(supply, "n"), b=(site(), "y")) == {"a": (0, 0), "b": (9, 9)}


@pytest.mark.parametrize(("oak", "cedar"), [("yy", "yn"), ("yy", "ny")])
def test_glideins_count_first_for_the_jobs_with_fewest_choices(oak, cedar):
    waiting = site(cohort(SMALL, 5))
    slower = site(cohort(SMALL, 5), interval=600)
    granted = totals(classes(5, 5), oak=(waiting, oak), cedar=(slower, cedar))
    assert granted == {"oak": (0, 5), "cedar": (0, 5)}


def test_a_kind_that_is_not_matched_yet_is_left_as_it_is():
    shares = share(idle(9), a=(site(cohort(SMALL, 5)), None))
    assert shares == ({"a": []}, {"a": {}}, {"a": 0})
    assert allocate(idle(9), {"a": site()}, matches={}).grants == {"a": []}


@pytest.mark.parametrize(("match", "needed"), [("y", 5), ("n", 9), (None, 9)])
def test_starting_glideins_of_a_withdrawn_kind_count_if_it_was_matched(match, needed):
    withdrawn = replace(site(cohort(SMALL, starting=STARTING)), offers=[])
    assert totals(idle(9), a=(withdrawn, match), b=(site(), "y"))["b"] == (needed, needed)


def test_pyglidein_glideins_are_not_used_up_on_jobs_that_no_kind_serves():
    demand = Demand(0, [Need(SMALL, 500), Need(BIG, 10)])
    assert totals(demand, [(10, 8)], a=(site(), "ny")) == {"a": (2, 2)}


def test_verdicts_for_another_demand_are_refused():
    with pytest.raises(ValueError, match="another demand"):
        share(classes(1, 1), a=(site(), "y"))


def test_a_probe_is_one_glidein_that_covers_nothing_and_has_no_demand_age():
    shares = share(idle(540, age=HOUR), a=(site(), DUE))
    assert shares.grants == {"a": [Grant("main", size_for(SIZED, SMALL), 1, 1, 0)]}
    assert shares.counted == {"a": {"main": Counted(idle=540, probe=True)}}


@pytest.mark.parametrize(
    "a",
    [
        (site(), Match("?")),
        (site(), Match("n", probe_due=True)),
        (site(room=0), DUE),
        (site(caps=Headroom(9, 0, 9)), DUE),
        (site(cohort(SMALL, allowed=0)), DUE),
        (site(cohort(BIG, starting=STARTING)), DUE),
    ],
)
def test_no_probe_starts_unless_it_is_due_allowed_and_of_use(a):
    assert totals(idle(9), a=a) == {"a": (0, 0)}


def test_jobs_that_others_cover_draw_no_probe():
    granted = totals(idle(9), a=(site(cohort(SMALL, 1)), DUE), b=(site(), "y"))
    assert granted == {"a": (0, 0), "b": (9, 9)}


@pytest.mark.parametrize(
    ("match", "kept"),
    [(DUE, 1), (Match("?"), 1), (Match("?", True, True), 1), (Match("?", True), 0)],
)
def test_one_waiting_glidein_is_kept_as_the_probe_unless_a_node_was_just_seen(match, kept):
    assert totals(idle(9), a=(site(cohort(BIG, 5)), match)) == {"a": (0, kept)}


@pytest.mark.parametrize(("doubtful", "started"), [(BIG, 3), (GPU, 4)])
def test_other_glideins_stand_in_for_a_probe_except_of_gpus(doubtful, started):
    demand = Demand(0, [Need(SMALL, 3), Need(doubtful, 9)])
    assert totals(demand, a=(site(), Match("y?", probe_due=True))) == {"a": (started, started)}


@pytest.mark.parametrize(("gpus", "job"), [(9, GPU), (0, BIG)])
def test_a_probe_is_sized_for_gpu_jobs_or_else_the_oldest(gpus, job):
    demand = Demand(0, [Need(SMALL, 9, 50), Need(BIG, 9, 99), Need(GPU, 9, 1)])
    supply = site(caps=Headroom(9, 99, gpus))
    [grant] = share(demand, a=(supply, Match("???", probe_due=True))).grants["a"]
    assert (grant.shape, grant.start) == (size_for(SIZED, job), 1)


@pytest.mark.parametrize(("delay", "probes"), [(0, 6), (HOUR, 6 * MOST_PER_JOB)])
def test_a_few_jobs_draw_few_probes(delay, probes):
    sites = {f"s{n}": (site(start_delay=delay), Match("??", probe_due=True)) for n in range(200)}
    assert sum(start for start, _ in totals(classes(6, 2), **sites).values()) == probes


def test_probes_go_first_to_unlearnt_and_then_to_quick_kinds():
    sites = {"a": (site(), Match("?", True, True)), "b": (site(interval=600), DUE)}
    assert totals(idle(1), **sites) == {"a": (0, 0), "b": (1, 1)}
    assert totals(idle(1), **sites, c=(site(), DUE)) == {"a": (0, 0), "b": (0, 0), "c": (1, 1)}


@pytest.mark.parametrize("probe", [cohort(SMALL, 1), cohort(SMALL, starting=STARTING)])
def test_a_probe_that_is_under_way_counts_before_a_new_one(probe):
    assert totals(idle(1), a=(site(), DUE), b=(site(probe), DUE))["a"] == (0, 0)


def test_each_kind_is_told_what_was_counted():
    demand = classes(20, 540, free_slots=[FreeSlot(SMALL, 4, verdicts="yn")])
    shares = share(demand, a=(site(room=5), "yn"), b=(site(room=7), "yn"), c=(site(), "nn"))
    assert shares.counted == {
        "a": {"main": Counted(560, 20, free_slots=4, here=5, elsewhere=7)},
        "b": {"main": Counted(560, 20, free_slots=4, here=7, elsewhere=5)},
        "c": {"main": Counted(560)},
    }


@pytest.mark.parametrize(
    ("start", "counted", "reason"),
    [
        (0, Counted(), "because the pool has no idle jobs"),
        (0, Counted(540), "because none of the pool's 540 idle jobs can run on this kind"),
        (0, Counted(1), "because the pool's 1 idle job cannot run on this kind"),
        (
            0,
            Counted(540, 9, free_slots=4, elsewhere=5),
            "because 9 idle jobs can run on this kind: "
            "free slots cover 4, other sites' glideins cover 5",
        ),
        (
            0,
            Counted(9, 9),
            "because 9 idle jobs can run on this kind, "
            "but the site's caps, its budget or a back-off allow no glidein of their size",
        ),
        (
            0,
            Counted(540, 540, elsewhere=20, too_slow=True),
            "because 540 idle jobs can run on this kind: other sites' glideins cover 20; "
            "other sites will start the rest sooner than this site's queue could",
        ),
        (
            1,
            Counted(540, probe=True),
            "as a probe, to learn whether this kind's nodes suit any idle job",
        ),
        (
            0,
            Counted(540, probe=True),
            "because a waiting probe will show whether this kind's nodes suit any idle job",
        ),
        (
            1,
            Counted(9, 1, here=1, probe=True),
            "because 1 idle job can run on this kind: this site's glideins cover 1; "
            "one more glidein is a probe, to learn whether the nodes suit other jobs",
        ),
    ],
)
def test_a_decision_says_what_was_counted(start, counted, reason):
    decision = Decision("main", None, DEMAND, start, start, counted=counted)
    assert describe_decision(decision).split(", ", 1)[1] == reason
