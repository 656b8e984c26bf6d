import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glideway.client.monitoring.metrics import summarize
from glideway.common.errors import StateError
from glideway.common.messages.fields import MAX_COUNT
from glideway.common.messages.job_events import Start
from glideway.common.messages.report import Amount, Capacity, QueueMetrics, Section, SizeClass
from glideway.server.prediction.model import Margin
from glideway.server.prediction.predictor import Predictor
from tests.builders import NOW, job, node, snapshot


def section(*jobs, cpus=16, free=0, gpus=(0, 0), time=NOW, arrived=None, **fields):
    fields = {"nodes": [node((cpus, 0, gpus[0]), (free, 0, gpus[1]))], **fields}
    return summarize(snapshot(*jobs, time=time, **fields), arrived=arrived)[0]


def start(wait, cpus=1, walltime=3600, ago=0):
    return Start("main", cpus, 0, walltime, wait, ago)


def first_guess(seen, starts=(), cpus=1, gpus=0, walltime=0):
    predictor = Predictor()
    predictor.observe(NOW, seen, starts)
    return predictor.predict(cpus, gpus, walltime, NOW)[0]


def trained(wait_of, rounds=300):
    """At a full site that looks the same whenever a job arrives."""
    predictor, chance, now = Predictor(), random.Random(1), NOW
    for _ in range(rounds):
        cpus = chance.choice([1, 8])
        wait = wait_of(cpus, chance)
        predictor.observe(now, section(time=now), [])
        queued = job(cpus=cpus, walltime=3600, submitted_at=now + 30)
        predictor.observe(now + 60, section(queued, time=now + 60), [])
        now += 90 + wait
        predictor.observe(now, section(time=now), [start(wait, cpus, ago=60)])
        now += 60
    return predictor, now


def test_there_is_no_answer_before_a_queue_or_a_start():
    predictor = Predictor()
    predictor.observe(NOW, Section(), [])
    assert predictor.predict(1, 0, 0, NOW) is None
    assert first_guess(Section(), [start(3600)] * 3) == pytest.approx(3600, rel=0.05)


def test_free_room_is_a_short_wait_even_after_a_busy_time():
    assert first_guess(section(free=8)) < 30
    assert first_guess(section(free=8), [start(36000)]) < 120
    assert first_guess(section(free=8), cpus=12) > 600


@pytest.mark.parametrize("walltime", [0, 7200])
@pytest.mark.parametrize("age", [0, 600])
def test_a_long_queue_at_a_large_site_beats_a_short_one_at_a_small_site(walltime, age):
    queued = {"walltime": walltime, "submitted_at": NOW - age}
    large = section(job(count=20, **queued), cpus=2000)
    small = section(job(count=10, **queued), cpus=8)
    assert first_guess(large) < first_guess(small) / 5


def test_jobs_that_are_stuck_beside_free_room_mean_a_long_wait():
    assert first_guess(section(job(submitted_at=NOW - 7200), free=16)) > 7200


def test_only_gpu_jobs_wait_for_gpus():
    seen = section(job(gpus=1, count=10), cpus=1000, free=900, gpus=(2, 0))
    assert first_guess(seen) < 30
    assert first_guess(seen, gpus=1) > 3600


def test_a_site_without_capacity_or_size_classes_is_judged_by_its_queue():
    def guess(running, idle):
        return first_guess(Section(jobs=QueueMetrics(running=running, idle=idle)))

    assert guess(100, 0) < 30 < guess(2000, 20) < guess(8, 10)


def test_a_site_that_hides_its_queue_is_judged_by_its_starts():
    assert first_guess(section(all_users=False, nodes=None), [start(3600)]) > 3000


def test_it_learns_that_wide_jobs_wait_longer():
    predictor, now = trained(lambda cpus, _: 1000 * cpus)
    for cpus in 1, 8:
        p50, p95 = predictor.predict(cpus, 0, 3600, now)
        assert p50 == pytest.approx(1000 * cpus, rel=0.1)
        assert p50 < p95 < 8 * p50


@pytest.mark.parametrize("late", [1, 4])
def test_a_start_is_not_learnt_against_a_queue_that_held_the_job_itself(late):
    def guess(age):
        """The first tasks of an array start at once, by a time of arrival that is `late`."""
        predictor, now = Predictor(), NOW + late
        array = job(count=40, cpus=2, walltime=3600, submitted_at=NOW - age)
        predictor.observe(NOW, section(array), [])
        after = section(job(count=36, cpus=2, walltime=3600, submitted_at=now), time=now)
        predictor.observe(now, after, [start(0, cpus=2)])
        untaught = first_guess(after, [start(0, cpus=2)], cpus=2)
        return predictor.predict(2, 0, 0, now)[0] / untaught

    assert guess(age=0) == pytest.approx(1, rel=0.01)
    assert guess(age=60) < 0.2  # another job, which really passed the array


def test_the_median_ignores_rare_long_waits_and_the_p95_does_not():
    predictor, now = trained(lambda _, chance: 40_000 if chance.random() < 0.15 else 600)
    p50, p95 = predictor.predict(1, 0, 3600, now)
    assert 400 < p50 < 900
    assert p95 > 25_000


def test_a_run_of_late_misses_widens_the_p95_for_long_but_not_without_end():
    then, margin = Margin(), Margin()
    for _ in range(300):
        margin.learn(then.above(1), median=1, wait=12)
    widest = margin.above(1)
    assert then.above(1) < widest < 2 * then.above(1)
    for hits, narrowed in (3000, False), (3000, True):
        for _ in range(hits):
            margin.learn(margin.above(1), median=1, wait=0)
        assert (margin.above(1) < widest) is narrowed


def test_a_new_report_changes_the_answer_and_an_older_one_does_not():
    predictor = Predictor()
    predictor.observe(NOW, section(job(count=99)), [])
    full = predictor.predict(1, 0, 0, NOW)
    predictor.observe(NOW - 1, section(free=16), [start(1)])
    assert predictor.predict(1, 0, 0, NOW) == full
    predictor.observe(NOW + 1, section(free=16), [])
    assert predictor.predict(1, 0, 0, NOW + 1) < full


def test_a_loaded_predictor_goes_on_as_the_saved_one():
    saved, now = trained(lambda cpus, _: 1000 * cpus, rounds=20)
    loaded = Predictor.load(saved.dump())
    for each in saved, loaded:
        each.observe(now, section(time=now), [start(5000)])
    assert loaded.predict(2, 0, 60, now) == saved.predict(2, 0, 60, now)


def test_damaged_state_and_other_formats_are_refused():
    data = trained(lambda *_: 600, rounds=3)[0].dump()
    for bad in b"", data[:-1], b"\xff" + data[1:], data[:-1] + bytes([data[-1] ^ 1]):
        with pytest.raises(StateError, match="damaged, or from another release"):
            Predictor.load(bad)


def test_the_state_is_bounded():
    assert len(trained(lambda *_: 600, rounds=100)[0].dump()) < 12_000
    predictor = Predictor()
    queue = [job(cpus=2**size, walltime=99 << time) for size in range(8) for time in range(8)]
    for now in range(NOW, NOW + 300 * 60, 60):
        starts = [start(100, cpus, walltime=now) for cpus in range(1, 4)]
        predictor.observe(now, section(*queue, time=now, arrived={queue[0].id}), starts)
    assert 100_000 < len(predictor.dump()) < 150_000


_COUNTS = st.sampled_from([0, 1, 7, 10**6, MAX_COUNT])
_TIMES = st.sampled_from([0, 0.1, 30, 5000, 1e11])
_AMOUNTS = st.builds(Amount, _COUNTS, _COUNTS)
_QUEUES = st.builds(
    QueueMetrics,
    submitted=_COUNTS,
    running=_COUNTS,
    idle=_COUNTS,
    min_idle_time=st.none() | _TIMES,
    max_idle_time=st.none() | _TIMES,
)
_SIZES = st.builds(SizeClass, _COUNTS, st.booleans(), _COUNTS, _TIMES, _TIMES, _TIMES, _COUNTS)
_SECTIONS = st.builds(
    Section,
    jobs=_QUEUES | st.none(),
    glideins=_QUEUES,
    capacity=st.builds(Capacity, _AMOUNTS, _AMOUNTS, _AMOUNTS) | st.none(),
    waiting=st.lists(_SIZES, max_size=3) | st.none(),
    ending=st.lists(_COUNTS, max_size=32) | st.none(),
)
_STARTS = st.builds(Start, st.just(""), _COUNTS, _COUNTS, _COUNTS, _TIMES, _TIMES, _COUNTS)
_ODD = st.sampled_from([0, 1e-320, 60, -5, 1e308, math.inf, math.nan])


@given(
    st.lists(st.tuples(_TIMES, _SECTIONS, st.lists(_STARTS, max_size=3)), min_size=1, max_size=6),
    st.tuples(_COUNTS, _COUNTS, _ODD, _ODD),
)
def test_absurd_values_give_finite_answers(reports, question):
    predictor, now = Predictor(), 0
    for step, seen, starts in reports:
        now += step
        predictor.observe(now, seen, starts)
        p50, p95 = predictor.predict(*question)
        assert 0 <= p50 < p95 < math.inf
    assert Predictor.load(predictor.dump()).predict(*question) == (p50, p95)
