import pytest
from hypothesis import given
from hypothesis import strategies as st

from glideway.client.glidein_settings import Kind
from glideway.common.allocation.demand_file import read_needs
from glideway.common.allocation.sizing import allows, jobs_that_fit, size_for
from glideway.common.errors import ConfigError
from glideway.common.messages.glideins import Need, Shape


@pytest.mark.parametrize(
    ("kind", "job", "expected"),
    [
        (Kind(), Shape(2, 3000), (2, 3072, 0)),
        (Kind(max_memory=3010), Shape(2, 3000), (2, 3010, 0)),
        (Kind(memory_per_core=2000), Shape(1, 5000), (3, 5120, 0)),
        (Kind(memory_per_core=2000, max_cpus=2), Shape(1, 5000), None),
        (Kind(cpus=32, memory=64000), Shape(1, 100), (32, 64000, 0)),
        (Kind(cpus=2, memory=4000), Shape(4, 100), None),
        (Kind(gpu_only=True), Shape(1, 100), None),
        (Kind(gpu_only=True), Shape(1, 100, gpus=1), (1, 256, 1)),
        (Kind(cpu_only=True, max_gpus=4), Shape(1, 100, gpus=1), None),
        (Kind(min_cpus=4), Shape(2, 100), None),
        (Kind(walltime=3600), Shape(walltime=3500), None),
        (Kind(os="el9"), Shape(os="el7"), None),
    ],
)
def test_sizes(kind, job, expected):
    glidein = size_for(kind.sizing, job)
    assert (glidein and (glidein.cpus, glidein.memory_mb, glidein.gpus)) == expected


@given(
    st.builds(
        Kind,
        max_memory=st.integers(2000, 9000),
        min_memory=st.integers(0, 2000),
        max_gpus=st.integers(0, 2),
        memory_per_core=st.none() | st.integers(500, 3000),
    ),
    st.builds(
        Shape, st.integers(1, 9), st.integers(0, 9000), st.integers(0, 10**5), st.integers(0, 2)
    ),
)
def test_a_sized_glidein_runs_its_job_within_the_limits(kind, job):
    glidein = size_for(kind.sizing, job)
    assert glidein is None or (jobs_that_fit(glidein, job) and allows(kind.sizing, glidein))


def test_demand_files(tmp_path):
    file = tmp_path / "state"
    file.write_text('\ufeff[{"cpus": 1, "memory": 1500.5,\r\n"os": null, "count": "3"}]\r\n')
    assert read_needs(file) == [Need(Shape(1, 1501), 3)]
    file.write_text("")
    with pytest.raises(ConfigError, match="not a list of demand"):
        read_needs(file)
