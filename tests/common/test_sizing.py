import re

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


@pytest.mark.parametrize(
    "row",
    [
        '"Cpus": 8, "Memory": 16000, "GPUs": 1, "Disk": 9, "COUNT": 5',
        '"cpus": 8, "memory_mb": 16000, "gpus": 1, "Disk-MB": 9, "count": 5, "memory": 16000',
    ],
)
def test_a_demand_files_keys_may_be_spelt_as_people_do(tmp_path, row, caplog):
    (tmp_path / "state").write_text(f"[{{{row}}}]")
    assert read_needs(tmp_path / "state") == [Need(Shape(8, 16000, 9, 1), 5)]
    assert not caplog.text


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ('"cpus": 8, "gpu": 1', "'gpu' is unknown; did you mean `gpus`?"),
        ('"mem": 9', "'mem' is unknown; did you mean `memory`?"),
        ('"RequestCpus": 9', "did you mean `cpus`?"),
        ('"memory_gb": 9', "did you mean `memory`?"),
        ('"memory": 1, "Memory_MB": 2', "gives `memory` twice"),
    ],
)
def test_a_key_that_may_stand_for_a_size_is_refused(tmp_path, keys, cause):
    (tmp_path / "state").write_text(f'[{{"count": 5, {keys}}}]')
    with pytest.raises(ConfigError, match=re.escape(cause)):
        read_needs(tmp_path / "state")


def test_any_other_unknown_key_is_named_once(tmp_path, caplog):
    (tmp_path / "state").write_text('[{"count": 5, "comment": "x", "host": "y"}]')
    for _ in range(2):
        assert read_needs(tmp_path / "state") == [Need(Shape(1, 0), 5)]
    assert caplog.text.count("unknown keys are ignored: comment, host;") == 1
