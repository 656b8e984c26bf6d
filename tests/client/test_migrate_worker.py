"""A migrated worker's ad, judged by HTCondor. The expected values follow glidein_start.sh."""

import dataclasses
import re
import time

import htcondor2  # noqa: F401  # registers the stringList functions
import pytest
from classad2 import ClassAd, ExprTree

from glideway.client.glideins.worker.profile import profile
from tests.client.test_migrate import SITES, SMALL, loaded, notes, real, written

CVMFS = "HAS_CVMFS_icecube_opensciencegrid_org"


def small(folder, text):
    return written(folder, SMALL.format("slurm") + text)


def starts(settings, kind, *, age=0, job_gpus=0, **node):
    """Whether the kind's worker takes a job when it has run for `age` seconds."""
    worker, began = profile(settings.glideins, settings.site, kind), int(time.time()) - age
    ends = began + worker.lifetime
    times = {"GlidewayRetireTime": ends, "GLIDEIN_ToDie": ends}
    times["GLIDEIN_ToRetire"] = began + worker.accepts_for
    slot = ClassAd(worker.attributes | times | {CVMFS: True, "Cpus": 8, "Memory": 64000} | node)
    slot["Requirements"] = ExprTree(worker.start)
    job = {"Requirements": True, "RequestCpus": 1, "RequestMemory": 1, "RequestGPUs": job_gpus}
    return slot.symmetricMatch(ClassAd(job))


@pytest.mark.parametrize("name", SITES)
def test_a_real_site_keeps_its_names_cvmfs_and_retirement(name, tmp_path):
    site = re.search(r"^site = (\S+)", real(name).read_text(), re.MULTILINE)[1]
    settings = loaded(real(name), tmp_path)
    glideins = settings.glideins
    assert glideins.cvmfs == ["icecube.opensciencegrid.org", "oasis.opensciencegrid.org"]
    assert ("Alberta" in glideins.condor_config["RANK"]) == (name in ("cedar", "illume-v2"))
    glideins = dataclasses.replace(glideins, start_script=None)
    settings = dataclasses.replace(settings, site="renamed", glideins=glideins)
    for label, kind in glideins.partitions.items():
        ad = profile(glideins, settings.site, label).attributes
        assert (ad["GLIDEIN_Site"], ad["GLIDEIN_SiteResource"]) == (site, site)
        assert ad["GLIDEIN_Max_Walltime"] == kind.walltime - 300
        last, gpus = int(kind.walltime) - 300 - 1200, int(kind.gpu_only)
        assert starts(settings, label, job_gpus=gpus, age=last - 60)
        assert not starts(settings, label, job_gpus=gpus, age=last + 1)
        assert not starts(settings, label, job_gpus=gpus, **{CVMFS: False})


def test_a_worker_with_an_unused_gpu_takes_only_gpu_jobs(tmp_path):
    size = "".join(
        f"whole_node_{each}\n" for each in ("cpus=8", "memory=64000", "disk=9", "gpus=1")
    )
    settings = loaded(small(tmp_path, f"whole_node = True\n{size}"), tmp_path)
    assert not starts(settings, "main", GPUs=1)
    assert starts(settings, "main", GPUs=1, job_gpus=1)
    assert starts(settings, "main", GPUs=0)


@pytest.mark.parametrize(
    ("text", "site", "resource"),
    [
        ("[Glidein]\nresourcename = r", "a", "r"),
        ("[CustomEnv]\nSITE = b", "b", "b"),
        ("[Glidein]\nresourcename = r\n[CustomEnv]\nResourceName = ${SITE}-gpu", "a", "a-gpu"),
        ("[SubmitFile]\ncustom_header = export X='b c'\n[CustomEnv]\nSITE = \"$X\"", "b c", "b c"),
        ("[SubmitFile]\ncustom_header = export SITE=b", "a", "a"),
    ],
)
def test_the_names_are_those_that_reached_the_start_script(text, site, resource, tmp_path):
    attributes = loaded(small(tmp_path, text), tmp_path).glideins.attributes
    assert (attributes["GLIDEIN_Site"], attributes["GLIDEIN_SiteResource"]) == (site, resource)


def test_custom_variables_set_the_times_the_rank_and_attributes(tmp_path):
    text = r"""[CustomEnv]
RETIRETIME = '3600'
NOCLAIMTIME = '300'
GROUP = ice
DISABLE_STARTD_CHECKS = yes
_condor_STARTD_ATTRS = Region,Fast,Rack
_condor_Region = \"eu\"
_CONDOR_FAST = true
_condor_Rack = '7'
"""
    file = small(tmp_path, text)
    glideins = loaded(file, tmp_path).glideins
    assert (glideins.accept_jobs_for, glideins.idle_exit) == (19 * 3600 - 300, 300)
    assert glideins.attributes.items() >= {"Region": "eu", "Fast": True, "Rack": 7}.items()
    assert "PYGLIDEIN_RESOURCE_CVMFS" not in glideins.attributes
    assert not [key for key in notes(file) if "CustomEnv" in key]
    job = ClassAd({"RequestGPUs": 2, "RequestMemory": 500, "Affiliation": "ice"})
    assert ExprTree(glideins.condor_config["RANK"]).eval(ClassAd(), job) == 120500


@pytest.mark.parametrize(
    ("text", "key", "words", "todo"),
    [
        ("cvmfs = False", "[Cluster] cvmfs", "cvmfsexec", True),
        ("[CustomEnv]\nSITE = $(hostname)", "[CustomEnv] SITE", "not a plain name", True),
        ('[Glidein]\nresourcename = a"b', "[Glidein] resourcename", "not a plain name", True),
        ("[CustomEnv]\nRETIRETIME = 1h", "[CustomEnv] RETIRETIME", "not a plain number", True),
        ("[CustomEnv]\nRETIRETIME = 99999", "[CustomEnv] RETIRETIME", "not below", True),
        ("[CustomEnv]\n_condor_START = False", "[CustomEnv] _condor_START", "ignores", True),
        ("[CustomEnv]\nMEMORY = 9", "[CustomEnv] MEMORY", "set the size", True),
        ("[SubmitFile]\ncvmfs_job_wrapper = True", "[SubmitFile] cvmfs_job_wrapper", "USER_", True),
        ("[SubmitFile]\ncustom_header=SITE=b", "[SubmitFile] SITE in a custom line", "not", False),
        ("", "[StartdChecks] enable_startd_checks", "PYGLIDEIN_RESOURCE_GPU", False),
    ],
)  # fmt: skip
def test_what_is_not_carried_over_is_named(text, key, words, todo, tmp_path):
    note = notes(small(tmp_path, text))[key]
    assert words in note.text
    assert note.todo == todo
