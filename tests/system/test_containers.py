"""Pool jobs in containers, on the worker and real Apptainer, as docs/site/containers.md says."""

import shutil
from pathlib import Path

import pytest

from tests.support import eventually
from tests.system.htcondor import pool  # noqa: F401
from tests.system.worker import advertised
from tests.system.worker import site as site

APPTAINER = shutil.which("apptainer")


@pytest.fixture
def image(site):
    """A skeleton around the testbed's own /usr. HTCondor runs an image's test before each job."""
    image = site.folder / "image"
    actions = ".singularity.d/actions"
    for folder in ("usr", "etc", "tmp", "var/tmp", "proc", "sys", "dev", "home", actions):
        (image / folder).mkdir(parents=True)
    for link in ("bin", "sbin", "lib", "lib64"):
        (image / link).symlink_to(f"usr/{link}")
    for file in ("passwd", "group", "hosts", "nsswitch.conf"):
        shutil.copy(f"/etc/{file}", image / "etc")
    site.write(image / actions / "test", "#!/bin/sh\n", 0o755)
    return image


@pytest.mark.xfail(not APPTAINER, reason="the testbed needs micromamba", run=False)
def test_a_job_runs_in_its_image_where_the_worker_has_apptainer(site, image):
    own = shutil.copytree(image, site.folder / "own", symlinks=True)
    (own / "name").write_text("the job's image")
    config = {"SINGULARITY_BIND_EXPR": '"/usr"', "STARTER_JOB_ENVIRONMENT": '"PASSED=on"'}
    usual = {"idle_exit": 600, "condor_config": config}
    apptainer = str(Path(APPTAINER).resolve().parents[1])
    site.start(site="plain", **usual)
    site.start(site="nested", image=str(image), image_binds=["/usr", apptainer, str(own)], **usual)
    site.start(site="bare", image=str(image), image_binds=["/usr"], **usual)
    lines = (f"container_image = {own}/", "transfer_container = false")
    outputs = [
        site.submit(
            'cat /name; echo " $PASSED"; touch /tmp/a',
            *lines,
            f'requirements = GlidewaySite == "{name}"',
        )
        for name in ("plain", "nested")
    ]
    assert [output() for output in outputs] == ["the job's image on\n"] * 2
    eventually(lambda: len(advertised("Name")) == 3)
    assert sorted(advertised("GlidewaySite", "HasContainer", "HasSandboxImage")) == [
        ["bare", "undefined", "undefined"],
        ["nested", "true", "true"],
        ["plain", "true", "true"],
    ]
