"""The settings that shape a worker's ad, and its profile. HTCondor's bindings evaluate START."""

import time
from pathlib import Path

import htcondor2  # noqa: F401  # it registers the stringList functions
import msgspec
import pytest
from classad2 import ClassAd, ExprTree
from hypothesis import given, settings
from hypothesis import strategies as st

from glideway.client.classad_settings import MAX_OWN_ATTRIBUTES, MAX_OWN_START, check_start
from glideway.client.glidein_settings import GlideinSettings, Kind
from glideway.client.glideins.worker.profile import profile
from glideway.common.config.loader import load
from glideway.common.errors import ConfigError
from glideway.common.messages.glideins import WorkerProfile


def of(kind=None, site="cedar", **values):
    glideins = GlideinSettings({"main": kind or Kind()}, collector="cm", **values)
    return profile(glideins, site, "main")


def starts(worker, job, **slot):
    later = dict.fromkeys(("GlidewayRetireTime", "GLIDEIN_ToRetire"), int(time.time()) + 1000)
    return ExprTree(worker.start).eval(ClassAd(worker.attributes | later | slot), ClassAd(job))


@pytest.fixture
def read(tmp_path):
    def read(site="", kind=""):
        (tmp_path / "f").write_text(f'collector = "cm"\n{site}\n[partitions.main]\n{kind}')
        return profile(load(GlideinSettings, tmp_path / "f"), "cedar", "main")

    return read


def test_a_kinds_attributes_override_and_both_starts_hold(read):
    worker = read(
        'attributes = { Region = "eu", N = 1, glidein_site = "CA" }\n'
        "start = '''\n  TARGET.A == \"a  (\"\n  || TARGET.B\n'''",
        'attributes = { REGION = "us" }\nstart = "TARGET.C"\nwalltime = "1h"',
    )
    expected = {"Region": "us", "N": 1, "GLIDEIN_Site": "CA", "GLIDEIN_Max_Walltime": 3300}
    assert worker.attributes.items() >= expected.items()
    assert starts(worker, {"A": "a  (", "C": True, "DESIRED_Sites": "ca"}) is True
    assert starts(worker, {"A": "a  (", "C": False}) is False
    assert starts(worker, {"A": "", "B": False, "C": True}) is False


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("attributes = 3", "must be a table"),
        ('attributes = { "a b" = 1 }', "not an attribute's name"),
        ("attributes = { glidewayTag = 1 }", "reserved"),
        ("attributes = { MEMORY = 1 }", "reserved"),
        ("attributes = { a = 1, A = 2 }", "the same attribute"),
        ("attributes = { a = [1] }", "must be true, false"),
        ("attributes = { a = nan }", "cannot hold"),
        ("attributes = { a = 9223372036854775808 }", "cannot hold"),
        ('attributes = { a = "x\\nSTART = true" }', "one line"),
        ("attributes = { a = 'x\\' }", "backslash"),
        ('cvmfs = ["a.org"]\nattributes = { has_cvmfs_a_org = true }', "remove it"),
        ('cvmfs = ["/cvmfs/a.org"]', "not the name of a repository"),
        ('wrapper = [""]', "must begin with a program"),
        ("start = 3", "in quotes"),
        ('start = "true) || (true"', "parentheses"),
        ('start = "true // why"', "comment"),
        ('start = "true /* why"', "comment"),
        ('start = "$(OTHER)"', "macro"),
        ("start = 'a == \"$ENV(HOME)\"'", "macro"),
        ("start = 'a == \"b'", "not closed"),
        ("start = 'a = 1'", "not a ClassAd expression"),
    ],
)
def test_a_bad_setting_says_why(read, line, cause):
    with pytest.raises(ConfigError, match=cause):
        read(line)


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.lists(st.sampled_from([*"()\"'\n\\", "true", "||", "?", ":", "//", "/*", "*/"])))
def test_no_accepted_start_overrides_the_other_clauses(pieces):
    try:
        start = check_start("true" + "".join(pieces))
    except ValueError:
        return
    assert starts(of(start=start), {}, GlidewayHealthy=False) is False
    assert starts(of(Kind(start="false"), start=start), {}) is not True


def test_the_largest_settings_fit_the_message():
    start = check_start("1" + " + 1" * (MAX_OWN_START // 4 - 1))
    kind = Kind(cpus=10**6, memory=10**9, gpus=1, os="el9", start=start)
    worker = of(kind, start=start, attributes={f"A{n}": n for n in range(MAX_OWN_ATTRIBUTES)})
    assert msgspec.json.decode(msgspec.json.encode(worker), type=WorkerProfile) == worker


@pytest.mark.parametrize(
    ("sites", "named"),
    [("oak, CEDAR", True), ("oak cedar", True), ("cedars,oak", False), (" ", None), (None, None)],
)
def test_site_lists(sites, named):
    assert starts(of(), {"DESIRED_Sites": sites}) is (named is not False)
    assert starts(of(), {"UNDESIRED_Sites": sites}) is (not named)


def test_a_site_list_can_name_a_site_with_a_space():
    assert starts(of(site="Oak Ridge"), {"DESIRED_Sites": "elm, Oak Ridge"}) is True


@pytest.mark.parametrize(
    ("kind", "slot", "taken"),
    [
        (Kind(gpu_only=True), {"GPUs": 0}, False),
        (Kind(max_gpus=2), {"GPUs": 1}, False),
        (Kind(max_gpus=2), {"GPUs": 0}, True),
        (Kind(cpus=8, memory=8000, gpus=2), {"GPUs": 2, "Cpus": 5, "Memory": 5000}, True),
        (Kind(cpus=8, memory=8000, gpus=2), {"GPUs": 2, "Cpus": 4, "Memory": 5000}, False),
        (Kind(cpus=8, memory=8000, gpus=2), {"GPUs": 2, "Cpus": 5, "Memory": 4999}, False),
        (Kind(cpus=8, memory=8000, gpus=2), {"GPUs": 1, "Cpus": 3, "Memory": 3000}, True),
        (Kind(cpus=2, memory=8000, gpus=2), {"GPUs": 2, "Cpus": 2, "Memory": 8000}, False),
    ],
)
def test_cpu_jobs_leave_room_for_unused_gpus(kind, slot, taken):
    job = {"RequestCpus": 1, "RequestMemory": 1000}
    assert starts(of(kind), job, **slot) is taken
    assert starts(of(kind), job | {"RequestGPUs": 1}, **slot) is True


def test_a_start_scripts_profile_has_only_what_the_settings_say():
    worker = of(Kind(os="el9", max_gpus=1), start_script=Path("s"), start="TARGET.A")
    assert worker.start_script
    assert starts(worker, {"A": True, "MaxRuntime": 10**9, "RequestOS": "el8"}, GPUs=1) is True
    assert starts(worker, {"A": True, "DESIRED_Sites": "oak"}) is False


def test_accept_jobs_for_is_at_most_the_lifetime():
    assert of(accept_jobs_for=60).accepts_for == 60
    assert of(accept_jobs_for=10**6).accepts_for == of().accepts_for == of().lifetime


def test_the_id_follows_what_can_change_the_ad():
    changed = [
        *(of(), of(site="oak"), of(image="a.sif"), of(tarball=Path("a")), of(wrapper=["a"])),
        *(of(cvmfs=["a"]), of(health_checks=[Path("a")]), of(setup=["a"]), of(Kind(queue="a"))),
        *(of(condor_config={"A": "1"}), of(Kind(directives=["-C a"])), of(attributes={"A": 1})),
    ]
    assert len({worker.id for worker in changed}) == len(changed)
    assert of(Kind(max_idle=1), max_total=1).id == of().id
