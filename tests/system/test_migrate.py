"""A job that was written for pyglidein's worker runs on that of a migrated site."""

import shutil
from pathlib import Path

import pytest

from glideway.client.settings import ClientSettings
from glideway.common.config.loader import load
from tests.support import eventually, glideway
from tests.system.htcondor import pool  # noqa: F401
from tests.system.worker import advertised
from tests.system.worker import site as site

OLD_FILE = """
[Glidein]
site = Old Cedar
resourcename = cedar-cpu
[Cluster]
scheduler = slurm
walltime_hrs = 1
cpu_only = True
[CustomEnv]
GROUP = Alberta
"""
REQUIREMENTS = (
    *('GLIDEIN_Site == "Old Cedar"', 'GLIDEIN_SiteResource == "cedar-cpu"', "IS_GLIDEIN"),
    *("HAS_CVMFS_icecube_opensciencegrid_org", "ICECUBE_CVMFS_Exists", "OASIS_CVMFS_Exists"),
    *("PYGLIDEIN_RESOURCE_CVMFS", "!PYGLIDEIN_PARROT", "PYGLIDEIN_TIME_TO_LIVE > 1800"),
    *("GLIDEIN_Max_Walltime == 3300", 'GPU_NAMES == ""'),
)


@pytest.fixture
def start(site):
    """Starts a glidein with the worker's settings that `glideway migrate` prints."""
    toml = glideway("migrate", site.write("old.config", OLD_FILE)).stdout
    glideins = load(ClientSettings, site.write("site.toml", toml)).glideins
    names = ("attributes", "start", "cvmfs", "accept_jobs_for", "condor_config", "environment")
    settings = {name: getattr(glideins, name) for name in names}
    return lambda name: site.start(
        site=name, kind=glideins.partitions["main"], idle_exit=600, **settings
    )


@pytest.fixture
def mount_cvmfs():
    folders = [Path(f"/cvmfs/{name}.opensciencegrid.org") for name in ("icecube", "oasis")]

    def mount():  # the testbed's root is its own
        for folder in folders:
            (folder / "software").mkdir(parents=True)

    yield mount
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


def test_pyglideins_job_runs_and_a_node_without_cvmfs_takes_none(site, start, mount_cvmfs):
    start("bare")
    assert eventually(lambda: advertised("ICECUBE_CVMFS_Exists", "Start")) == [["false", "false"]]

    mount_cvmfs()
    start("renamed")
    output = site.submit(
        'echo "$GLIDEIN_Site/$GLIDEIN_SiteResource/$GOTO_NUM_THREADS"\n'
        "grep -E '^(GlidewaySite|CurrentRank) =' $_CONDOR_MACHINE_AD | sort",
        f"requirements = {' && '.join(REQUIREMENTS)}",
        '+Affiliation = "Alberta"',
    )
    assert output().splitlines() == [
        "Old Cedar/cedar-cpu/1",
        "CurrentRank = 100128.0",
        'GlidewaySite = "renamed"',
    ]
