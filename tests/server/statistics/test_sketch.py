import random
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import astuple

from glideway.server.statistics.sketch import Sketch

SHAPES = {
    "lognormal": lambda r: r.lognormvariate(4, 2.5),
    "pareto": lambda r: r.paretovariate(0.8),
    "mostly zero": lambda r: 0 if r.random() < 0.7 else r.expovariate(1 / 600),
    "two peaks": lambda r: r.choice([2, 86400]) * r.uniform(0.9, 1.1),
}


def exact(values):
    cuts = statistics.quantiles(values, n=100, method="inclusive")
    return statistics.fmean(values), min(values), cuts[49], cuts[94], cuts[98], max(values)


def sketch_of(values):
    sketch = Sketch()
    for value in values:
        sketch.add(value)
    return sketch


@pytest.mark.parametrize("count", [2, 7, 20_000])
@pytest.mark.parametrize("shape", SHAPES)
def test_quantiles_of_skewed_times_are_within_one_percent(shape, count):
    seeded = random.Random(1)
    values = [SHAPES[shape](seeded) for _ in range(count)]
    assert astuple(sketch_of(values).spread()) == pytest.approx(exact(values), rel=0.0101)


times = st.lists(st.just(0) | st.floats(0.1, 1e9), min_size=1, max_size=30)


@given(times, times)
def test_merged_sketches_are_as_good_as_one(some, others):
    merged = sketch_of(some)
    merged.merge(sketch_of(others))
    assert astuple(merged.spread()) == pytest.approx(exact(some + others), rel=0.0101)


def test_a_count_weighs_as_many_jobs():
    weighted = sketch_of([1000])
    weighted.add(10, 99)
    assert weighted.spread() == sketch_of([1000] + [10] * 99).spread()


def test_bins_are_bounded_for_any_times():
    assert len(sketch_of(1e11 * 0.99**power for power in range(20_000)).bins) < 1700
