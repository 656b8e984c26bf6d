"""The matchmaker with its real matcher, on readings that the tests make up."""

import asyncio
import time
from itertools import pairwise
from unittest import mock

import htcondor2  # noqa: F401
import pytest
from classad2 import ClassAd, ExprTree
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from glideway.client.glidein_settings import GlideinSettings, Kind
from glideway.client.glideins.worker.profile import profile
from glideway.common.allocation.allocator import allocate
from glideway.common.allocation.sizing import size_for
from glideway.common.allocation.tags import new_tag
from glideway.common.messages.glideins import (
    Cohort,
    Failure,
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
from glideway.server.allocation.servable import count_unservable
from glideway.server.matching import kind_ads
from glideway.server.matching.matchmaker import Matchmaker
from glideway.server.matching.seen_workers import (
    ASK_AGAIN,
    OUTDATED_AFTER,
    RECHECK,
    UNSEEN_AFTER,
    SeenWorkers,
)
from glideway.server.sources.pool.messages import JobClass, PoolState, Reading, Sample, SlotGroup
from glideway.server.sources.pool.slots import sample_of
from tests.server.matching.test_matcher import bomb

SMALL = Shape(1, 100)


def job(requirements='TARGET.OpSys == "LINUX"', shape=SMALL, age=0, **ad):
    return JobClass(Need(shape, 5, age), {"requirements": requirements} | ad)


PLAIN, CVMFS = job(), job("TARGET.HAS_CVMFS_x =?= true")
FAST_GPU = job(
    "countMatches(MY.RequireGPUs, TARGET.AvailableGPUs) >= RequestGPUs",
    Shape(1, 100, gpus=1),
    requestgpus="1",
    requiregpus="Capability >= 8",
)


class Site:
    """One site with one kind, and a matchmaker that knows it."""

    def __init__(self, run, stored=None):
        self.run, self.pool = run, mock.Mock()
        self.seen = SeenWorkers(stored or {})
        self.matchmaker = Matchmaker(self.pool, mock.Mock(), self.seen)

    def offer(self, old=False, start_script=None, **kind):
        settings = GlideinSettings(
            {"main": Kind(**kind)}, collector="cm", start_script=start_script
        )
        worker = None if old else profile(settings, "cedar", "main")
        self.kind = Offer("main", settings.partitions["main"].sizing, 10, worker=worker)
        self.report()

    def report(self, starting=None, **more):
        cohorts = [Cohort("main", starting, starting=(Starting("t", 1, 1),))] if starting else []
        self.supply = Supply(
            ledger="l",
            serial=0,
            room=Headroom(9, 9, 9),
            offers=[self.kind],
            cohorts=cohorts,
            **more,
        )
        self.matchmaker.note_supply("cedar", self.supply)

    def worker(self, name="w", gpu=None, **ad):
        own = self.kind.worker
        ad = kind_ads.assumed_ad("cedar", self.kind) | ad | ({"gpus_1": gpu} if gpu else {})
        return Sample("", new_tag("cedar", "main"), name, own.id if own else "", bool(gpu), ad)

    def match(self, *classes, samples=(), free=(), later=0):
        """Reads the pool twice, as the server does when a policy names new attributes."""
        for state in PoolState(samples=list(samples)), PoolState(free=list(free)):
            asked = set(self.matchmaker._interest().job_attributes)
            reading = Reading(time.time(), state, list(classes), asked, [])
            self.matched = self.matchmaker.matched = self.run(self.matchmaker.match(reading))
        return self.matched.matches({"cedar": self.supply}, time.time() + later)["cedar"]["main"]

    def starts(self, *classes, samples=()):
        """The size of each glidein that the allocator grants."""
        matches = {"cedar": {"main": self.match(*classes, samples=samples)}}
        shares = allocate(self.matched.demand, {"cedar": self.supply}, matches=matches)
        return [grant.shape for grant in shares.grants["cedar"] for _ in range(grant.start)]

    def unservable(self):
        return count_unservable(self.matched.demand, {"cedar": self.supply}, self.matched)


@pytest.fixture
def site():
    with asyncio.Runner() as runner:
        site = Site(runner.run)
        yield site
        runner.run(site.matchmaker.process.close())


@pytest.mark.parametrize("old", [False, True])
def test_the_settings_decide_what_they_can_and_a_probe_is_due_for_the_rest(site, old):
    site.offer(old)
    lists = [job(desired_sites='"oak"'), job(desired_sites='"oak, Cedar"')]
    both = job("TARGET.HAS_CVMFS_x", undesired_sites='"cedar"')
    assert site.match(PLAIN, CVMFS, *lists, both) == Match("y?nyn", probe_due=True)
    assert site.unservable() == 10


def test_a_sites_policy_selects_the_demand_once_its_attributes_are_read(site):
    site.offer(start='TARGET.AcctGroup =?= "ice"')
    assert site.match(job(acctgroup='"ice"'), PLAIN).verdicts == "yn"
    site.pool.hurry.assert_called_once()


@pytest.mark.parametrize("start", ["TARGET.X +", " || ".join(f"TARGET.A{n}" for n in range(70))])
def test_a_policy_that_cannot_be_used_is_the_sites_problem(site, start):
    site.offer()
    site.kind.worker.start = start
    assert site.match(PLAIN).verdicts == "n"
    [problem] = site.matchmaker.problems("cedar")
    assert (problem.code, problem.kind) == ("bad_policy", "main")
    site.offer(walltime=3600)
    assert (site.match(PLAIN).verdicts, site.matchmaker.problems("cedar")) == ("y", [])


def test_a_probe_is_repeated_hourly_until_it_shows_something_and_then_rarely(site):
    site.offer()
    site.report(starting=SMALL)
    assert not site.match(CVMFS, later=ASK_AGAIN - 60).probe_due
    assert site.match(CVMFS, later=ASK_AGAIN).probe_due
    assert site.unservable() == 0
    assert not site.match(CVMFS, samples=[site.worker()], later=RECHECK - 60).probe_due
    assert site.unservable() == 5
    assert site.match(CVMFS, later=RECHECK) == Match("?", learnt=True, probe_due=True)


@pytest.mark.parametrize(("shows", "probes"), [(False, 5), (True, 2)])
@pytest.mark.parametrize("kind", [{}, {"cpus": 2, "memory": 2048}, {"max_gpus": 1}])
def test_jobs_that_nothing_matches_cost_a_probe_an_hour_at_most(
    site, monkeypatch, kind, shows, probes
):
    typos = [
        job(CVMFS.ad["requirements"], shape) for shape in (SMALL, Shape(2), FAST_GPU.need.shape)
    ]
    site.offer(**kind)
    alone, began, probed_at, workers = site.starts(PLAIN), time.time(), [], []
    assert alone
    for now in range(0, 5 * 3600, 300):
        monkeypatch.setattr(time, "time", lambda now=now: began + now)
        started = site.starts(*typos, samples=workers)
        probed_at += [now] * len(started)
        site.report(starting=started[0] if started else None)
        workers = [site.worker(gpu=each.gpus and "[]") for each in started if shows]
        if probed_at[-1] < now and now % 1200 == 0:
            assert [each for each in site.starts(*typos, PLAIN) if not each.gpus] == alone
    assert len(probed_at) == probes
    assert all(later - earlier >= 3600 for earlier, later in pairwise(probed_at))


def test_a_probe_that_failed_is_repeated_as_the_sites_back_off_allows(site):
    site.offer()
    site.report(starting=SMALL)
    site.seen.note_failures("cedar", [Failure(0, "main", SMALL, "never joined")], time.time())
    assert site.match(CVMFS).probe_due


def test_what_was_learnt_outlives_a_restart_but_not_the_settings(site):
    site.offer()
    worker = site.worker(has_cvmfs_x="true", arch='"aarch64"')
    assert site.match(CVMFS, job('Arch == "X86_64"'), samples=[worker]).verdicts == "yn"
    site.matchmaker._seen = SeenWorkers(site.seen.take_unsaved(time.time()))
    site.offer(max_total=7)
    assert site.match(CVMFS).verdicts == "y"
    site.offer(queue="other")
    assert site.match(CVMFS, samples=[worker]) == Match("?", probe_due=True)


def test_one_suitable_node_is_enough_until_only_others_are_seen(site):
    site.offer()
    good, bad = site.worker("good", has_cvmfs_x="true"), site.worker("bad")
    assert site.match(CVMFS, samples=[good, *[bad] * 10]).verdicts == "y"
    site.seen.of("cedar", site.kind).variants[0].seen_at -= OUTDATED_AFTER
    assert site.match(CVMFS, samples=[bad]).verdicts == "n"


def test_a_worker_that_was_retiring_or_old_still_tells_of_new_ones(site):
    site.offer()
    worker = site.worker(glidewayretiring="true", glidein_todie="1")
    assert site.match(job("GLIDEIN_ToDie > time() + 3600"), samples=[worker]).verdicts == "y"


def test_workers_without_gpus_say_nothing_of_gpus(site):
    site.offer(max_gpus=2)
    assert site.match(FAST_GPU, CVMFS, samples=[site.worker()]) == Match("?n", probe_due=True)
    slow, fast = (site.worker(str(n), gpu=f"[Capability = {n}]") for n in (7, 8))
    assert site.match(FAST_GPU, samples=[slow]) == Match("n", learnt=True)
    assert site.match(FAST_GPU, samples=[fast]).verdicts == "y"


@pytest.mark.parametrize(
    ("capabilities", "verdicts"), [((8, 7), "yn"), ((7, 8), "yn"), ((8, 8), "yy"), ((7, 7), "nn")]
)
def test_each_of_a_workers_gpus_counts(site, capabilities, verdicts):
    site.offer(cpus=2, memory=2048, gpus=2)
    slot = ClassAd({name: ExprTree(text) for name, text in site.worker().ad.items()})
    slot.update({"GlidewayTag": new_tag("cedar", "main"), "TotalSlotGPUs": 2})
    slot["GlidewayProfile"] = site.kind.worker.id
    for index, capability in enumerate(capabilities):
        slot[f"GPUs_GPU_{index}"] = ClassAd({"Id": f"GPU-{index}", "Capability": capability})
    two = JobClass(Need(Shape(gpus=2), 1), FAST_GPU.ad | {"requestgpus": "2"})
    assert site.match(FAST_GPU, two, samples=[sample_of(slot)]).verdicts == verdicts


@pytest.mark.parametrize("how", [{"old": True}, {"start_script": "start.sh"}])
def test_a_kind_whose_workers_never_show_is_taken_on_trust(site, how):
    site.offer(**how)
    site.report(starting=SMALL)
    elsewhere = job(desired_sites='"oak"')
    assert site.match(CVMFS, elsewhere).verdicts == "nn"
    assert site.match(CVMFS, elsewhere, later=UNSEEN_AFTER + 1).verdicts == "yn"
    site.seen.note_failures("cedar", [Failure(0, "main", SMALL, "died")], time.time() + 2000)
    assert site.match(CVMFS, elsewhere, later=2001).verdicts == "yn"
    worker = site.worker(start="true")
    assert site.match(CVMFS, elsewhere, samples=[worker], later=3000).verdicts == "nn"


def test_free_slots_have_verdicts_and_merge_where_no_job_can_tell(site):
    site.offer()
    slots = [FreeSlot(Shape(walltime=left)) for left in (50, 60, 150, 0)]
    free = [SlotGroup({"start": "true", "opsys": '"LINUX"'}, slots), SlotGroup(None, slots[:1])]
    site.match(job(shape=Shape(walltime=100)), CVMFS, free=free)
    found = [(s.shape.walltime, s.count, s.verdicts) for s in site.matched.demand.free_slots]
    assert found == [(1, 2, "yn"), (100, 1, "yn"), (0, 1, "yn"), (1, 1, None)]


def test_a_site_cannot_declare_anothers_glideins_ended(site):
    own, other = new_tag("cedar", "main"), new_tag("oak", "main")
    site.offer()
    site.report(ended={own: 1, other: 0})
    assert site.matchmaker._interest().ended == {own: 1}


shapes = st.builds(Shape, *(st.integers(1, most) for most in (8, 9000, 9000)), st.integers(0, 2))


@given(shapes, shapes, st.booleans(), st.integers(0, 3000))
def test_a_kinds_ad_has_the_size_that_the_allocator_would_start(shape, largest, fixed, per_core):
    largest = Shape(largest.cpus + 4, 3 * largest.memory_mb, 3 * largest.disk_mb, largest.gpus)
    sizing = Sizing(Shape(0), largest, fixed, per_core)
    if glidein := size_for(sizing, shape):
        ads = kind_ads.settings_ad("s", Offer("k", sizing, 1)), kind_ads.with_sizes({}, shape)
        machine, job = (ClassAd({name: ExprTree(ad[name]) for name in ad}) for ad in ads)
        sizes = [ExprTree(name).eval(machine, job) for name in ("Cpus", "Memory", "Disk", "GPUs")]
        assert sizes == [glidein.cpus, glidein.memory_mb, 1024 * glidein.disk_mb, glidein.gpus]


def test_a_site_with_costly_policies_restarts_the_shared_matcher_once(site, monkeypatch):
    site.offer()
    offers = [
        replace(site.kind, kind=f"k{n}", worker=replace(site.kind.worker, start=f"{n} > 0"))
        for n in range(20)
    ]
    site.matchmaker.note_supply("liar", replace(site.supply, offers=offers))
    real = kind_ads.settings_ad
    monkeypatch.setattr(
        kind_ads,
        "settings_ad",
        lambda name, offer: (
            real(name, offer) | (bomb("start") | {"s60": offer.kind[1:]} if name == "liar" else {})
        ),
    )
    deaths = mock.Mock(wraps=site.matchmaker.process._culprit)
    monkeypatch.setattr(site.matchmaker.process, "_culprit", deaths)
    assert site.match(PLAIN).verdicts == "y"
    assert deaths.call_count == 1

    site.matchmaker.note_supply("liar", site.supply)  # it is mended
    monkeypatch.undo()
    matched = site.run(site.matchmaker._match_costly("liar"))
    site.run(site.matchmaker._slow_lane.close())
    assert matched.matches({"liar": site.supply}, time.time())["liar"]["main"].verdicts == "y"
